"""Writing an average, by name, into a model that the user has built."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from normparam._checks import listed
from normparam._torch.wrappers import is_sharded, local
from normparam._undo import Undo
from normparam.averaging.tracked import Inventory, Tracked, reshard
from normparam.averaging.tracker import Tracker, outside_autograd
from normparam.averaging.writing import preserve, write
from normparam.weights.computed import computed_in


def _memory(tensor: Tensor) -> object:
    """Equal for two tensors that are one."""
    part = local(tensor)
    has_address = part.layout is torch.strided and part.data_ptr()
    return (part.device, part.data_ptr()) if has_address else id(tensor)


def _split(tensor: Tensor) -> object:
    return (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


def _check_fits(own: Tracked, tracked: Tracked) -> None:
    ours, theirs = own.shaped(), tracked.shaped()
    if own.raw().is_meta:
        raise ValueError(f"The teacher's {own.name} has no values yet. Materialise it first.")
    if ours.shape != theirs.shape:
        raise ValueError(
            f"The teacher's {own.name} has shape {tuple(ours.shape)}, but the student's has "
            f"{tuple(theirs.shape)}. Build that layer alike in both."
        )
    if _split(ours) != _split(theirs):
        raise ValueError(
            f"The teacher's {own.name} is not sharded as the student's is. Apply fully_shard to "
            "both alike, before add_teacher."
        )


def _matches(tracker: Tracker, tensors: Sequence[Tracked]) -> dict[Tracked, Tracked]:
    """The student's tensor for each of a teacher's, but for those that both hold."""
    averaged = tracker.inventory.by_name
    shared = {_memory(tensor) for tensor in (*tracker.model.parameters(), *tracker.model.buffers())}
    tensors = [own for own in tensors if shared.isdisjoint(map(_memory, own.raws()))]
    if not tensors:
        raise ValueError(
            "The teacher has no weight of its own to write. Pass a separate model, such as "
            "copy.deepcopy(student)."
        )
    if lacking := [own.name for own in tensors if averaged.keys().isdisjoint(own.names)]:
        raise ValueError(
            f"The teacher has {listed(lacking, 3)}, which the average does not; it has names such "
            f"as {listed(averaged, 2)}. Name the layers alike, or pass the part of the teacher "
            "that has the student's names."
        )
    pairs = {}
    for own in tensors:
        tracked, *others = dict.fromkeys(averaged[name] for name in own.names if name in averaged)
        if others:
            raise ValueError(
                f"The teacher ties {tracked.name} to {others[0].name}, and the student does not. "
                "Tie them in both, or in neither."
            )
        _check_fits(own, tracked)
        pairs[own] = tracked
    return pairs


@dataclass(eq=False)
class Teacher:
    """A model, and which of its tensors takes which average."""

    model: nn.Module
    index: int
    buffers: bool
    _generation = 0

    def _match(self, tracker: Tracker) -> bool:
        """Pair the tensors again if either model has changed. Returns whether one has."""
        if self._generation:
            self._own.reshard()
            if self._generation == tracker.generation and self._own.is_current():
                return False
        reshard(self.model.modules())
        own, shared = Inventory(self.model, tracker.options.folded), {*tracker.inventory.modules}
        pairs = _matches(tracker, [t for t in own.tensors if self.buffers or t.is_parameter])
        self._own: Inventory = own
        self._pairs, self._generation = pairs, tracker.generation
        self._layers = [m for m in own.modules if m not in shared and computed_in(m, pruned=True)]
        # Such a weight may take one average and not the next, so each write is checked.
        users = collections.Counter(id(each.identity) for each in own.tensors)
        self._is_doubtful = any(
            users[id(t.identity)] > 1 or len(t.shape) < 2 or not t.computed.writes_in_place()
            for t in pairs
            if t.computed
        )
        return True

    @outside_autograd()
    def write(self, tracker: Tracker, name: str | None) -> None:
        """Write all of the average, or only the tensor `name`. On an error nothing is written."""
        if name is None or not self._generation:
            afresh = self._match(tracker) or self._is_doubtful or not tracker.options.folded
            pairs, layers = self._pairs, self._layers
            stored = dict(zip(tracker.stored, tracker.values(self.index), strict=True))
        else:  # a load is under way, and goes through the layers one at a time
            self._own.reshard()
            each = tracker.inventory.by_name[name]
            found = filter(None, map(self._own.by_name.get, each.names))
            there = (own for own in found if own in self._pairs and own.is_there())
            pairs = {own: each for own in there if local(own.shaped()).shape == each.shape}
            afresh, layers, stored = True, [own.layer for own in pairs], {}
        values = [
            stored[each] if each in stored else tracker.value(each, self.index, cast=False)
            for each in pairs.values()
        ]
        with Undo() as undo:
            if afresh and any(own.computed for own in pairs):
                preserve(undo, [m for layer in layers for m in layer.modules()], pairs, None)
            write([*pairs], values, layers, "afresh" if afresh else "step")
            undo.cancel()


class Teachers:
    """Those of one ModelAverage."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self.all = tracker, collections.OrderedDict[int, Teacher]()
        tracker.on_reseed = weakref.WeakMethod(self.refresh)

    def add(self, model: nn.Module, index: int, buffers: bool) -> RemovableHandle:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The teacher is a {type(model).__name__}. Pass the model itself.")
        if any(teacher.model is model for teacher in self.all.values()):
            raise ValueError("This model is already a teacher. Call remove() on its handle first.")
        self._tracker.require_current()
        teacher = Teacher(model, index, buffers)
        teacher.write(self._tracker, None)
        return self.keep(teacher)

    def keep(self, teacher: Teacher) -> RemovableHandle:
        handle = RemovableHandle(self.all)
        self.all[handle.id] = teacher
        return handle

    def refresh(self, name: str | None = None) -> None:
        """Bring each one up to date: all of it, or its tensor `name`."""
        if self._tracker.is_free and self._tracker.lost is None:
            for teacher in self.all.values():
                teacher.write(self._tracker, name)
