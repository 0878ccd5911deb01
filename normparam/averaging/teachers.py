"""Writing an average, by name, into a model that the user has built."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from normparam._messages import listed
from normparam._torch.fused import copy_all
from normparam._torch.wrappers import is_sharded, local
from normparam.averaging.tracked import Inventory, Tracked, reshard
from normparam.averaging.tracker import Tracker
from normparam.linalg.matrix import autocast_off
from normparam.spectral.norm import Norm
from normparam.weights.computed import computed_in, refit_all, refresh_all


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
    if own.computed and (reason := own.computed.unwritable()):
        raise TypeError(
            f"The teacher's {own.name} {reason}, so the average cannot be assigned to it. Use "
            "normparam.fold(student) as the teacher."
        )


def _matches(tracker: Tracker, tensors: Sequence[Tracked]) -> list[tuple[Tracked, Tracked]]:
    """The student's tensor for each of a teacher's, but for those that both hold."""
    averaged = {name: each for each in tracker.tensors for name in each.names}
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
    pairs = []
    for own in tensors:
        tracked, *others = dict.fromkeys(averaged[name] for name in own.names if name in averaged)
        if others:
            raise ValueError(
                f"The teacher ties {tracked.name} to {others[0].name}, and the student does not. "
                "Tie them in both, or in neither."
            )
        _check_fits(own, tracked)
        pairs.append((own, tracked))
    return pairs


class _Plan:
    """Which of a teacher's tensors takes which average. It holds until either model changes."""

    def __init__(self, tracker: Tracker, model: nn.Module, buffers: bool) -> None:
        reshard(model.modules())
        self._generation = tracker.generation
        self.inventory = inventory = Inventory(model, tracker.options.folded)
        self.pairs = _matches(tracker, [s for s in inventory.tensors if buffers or s.is_parameter])
        self._by_name = collections.defaultdict(list)
        for own, tracked in self.pairs:
            self._by_name[tracked.name].append((own, tracked))
        self.hooked = [layer for layer in inventory.modules if computed_in(layer, pruned=True)]

    def only(self, name: str) -> list[tuple[Tracked, Tracked]]:
        """The pairs for one of the average's tensors, without a look at the whole teacher."""
        self.inventory.reshard()
        return [
            (own, each)
            for own, each in self._by_name.get(name, ())
            if own.is_there() and local(own.shaped()).shape == each.shape
        ]

    def is_current(self, tracker: Tracker) -> bool:
        self.inventory.reshard()
        return self._generation == tracker.generation and self.inventory.is_current()


class Teacher:
    def __init__(self, model: nn.Module, index: int, buffers: bool) -> None:
        self.model, self.index, self.buffers = model, index, buffers
        self._plan: _Plan | None = None

    def write(self, tracker: Tracker) -> None:
        """Write all of the average. On an error nothing is written."""
        plan = self._plan
        if plan is None or not plan.is_current(tracker):
            plan = _Plan(tracker, self.model, self.buffers)
        is_new, self._plan = plan is not self._plan, plan
        stored = dict(zip(tracker.stored, tracker.values(self.index), strict=True))
        self._assign(tracker, plan.pairs, stored, plan.hooked, afresh=is_new)

    def write_one(self, tracker: Tracker, name: str) -> None:
        """Write only the tensor `name`, which a load has changed before the first update."""
        if self._plan is None:
            self.write(tracker)
        else:
            pairs = self._plan.only(name)
            self._assign(tracker, pairs, {}, [own.layer for own, _ in pairs], afresh=True)

    def _assign(
        self,
        tracker: Tracker,
        pairs: Sequence[tuple[Tracked, Tracked]],
        stored: Mapping[Tracked, Tensor],
        layers: Sequence[nn.Module],
        afresh: bool,
    ) -> None:
        """Write the values, and fit these layers' norms to them: `afresh`, or by one step."""
        assert self._plan is not None
        targets, values, computed = [], [], []
        for own, tracked in pairs:
            value = (
                stored[tracked] if tracked in stored else tracker.value(tracked, self.index, False)
            )
            if own.computed:
                own.computed.write(tracked.placed(value.to(own.raw().device, own.raw().dtype)))
                computed.append(own.computed)
            else:
                targets.append(own.raw())
                values.append(value)
        copy_all(list(map(local, targets)) if self._plan.inventory.sharded else targets, values)
        if not tracker.options.folded:
            refit_all(layers)
        elif afresh:
            for each in computed:
                each.refit()
        elif norms := [m for each in computed for m in each.steps() if isinstance(m, Norm)]:
            Norm.advance_all(norms, "written")
        for each in computed:
            each.hold(retarget=True)
        refresh_all(layers)
        torch.clear_autocast_cache()  # which may hold casts of the old weights


class Teachers:
    """Those of one ModelAverage."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._all: collections.OrderedDict[int, Teacher] = collections.OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._all)

    def add(self, model: nn.Module, index: int, buffers: bool) -> RemovableHandle:
        if not isinstance(model, nn.Module):
            raise TypeError(f"The teacher is a {type(model).__name__}. Pass the model itself.")
        if any(teacher.model is model for teacher in self._all.values()):
            raise ValueError("This model is already a teacher. Call remove() on its handle first.")
        self._tracker.require_current()
        teacher = Teacher(model, index, buffers)
        self._write([teacher], None)
        return self._keep(teacher)

    def _keep(self, teacher: Teacher) -> RemovableHandle:
        handle = RemovableHandle(self._all)
        self._all[handle.id] = teacher
        self._tracker.watch_start(self.refresh)
        return handle

    def _write(self, teachers: Sequence[Teacher], name: str | None) -> None:
        with torch.inference_mode(False), torch.no_grad(), autocast_off():
            for teacher in teachers:
                if name is None:
                    teacher.write(self._tracker)
                else:
                    teacher.write_one(self._tracker, name)

    def refresh(self, name: str | None = None) -> None:
        """Bring each one up to date: all of it, or its tensor `name`."""
        if self._all and self._tracker.is_free and self._tracker.lost is None:
            self._write(list(self._all.values()), name)

    def pickled(self) -> list[tuple[Any, ...]]:
        return [(each.model, each.index, each.buffers) for each in self._all.values()]

    def restore(self, pickled: Sequence[tuple[Any, ...]]) -> None:
        for arguments in pickled:
            self._keep(Teacher(*arguments))
