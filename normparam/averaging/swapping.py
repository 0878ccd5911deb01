"""Putting an average into the live model: for a while, or for good."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from normparam._torch.runtime import map_leaves, shift_versions
from normparam._undo import Undo
from normparam.averaging.attributes import override
from normparam.averaging.tracked import Inventory, Tracked
from normparam.averaging.tracker import Tracker
from normparam.averaging.writing import memory_of, preserve, write
from normparam.weights.computed import bypass
from normparam.weights.copying import skeleton
from normparam.weights.naming import layers_of


def _backward_only_inside(sharded: Sequence[nn.Module], undo: Undo) -> None:
    """FSDP2 gathers its weights again for backward, where no version shows that they changed."""
    is_open = [True]

    def check(_: Tensor) -> None:
        if not is_open:
            raise RuntimeError(
                "This forward pass ran inside swapped(), and its weights are gone. Call backward "
                "inside the block, or run the forward pass under torch.no_grad()."
            )

    def mark(leaf: object) -> None:
        if isinstance(leaf, Tensor) and leaf.grad_fn is not None:
            leaf.register_hook(check)

    def after_forward(module: nn.Module, inputs: object, output: object) -> None:
        map_leaves(mark, output)

    undo.add(is_open.clear)
    for module in sharded:
        undo.add(module.register_forward_hook(after_forward).remove)


def _swap_in(tracker: Tracker, index: int, undo: Undo) -> None:
    users = collections.Counter(id(each.identity) for each in tracker.tensors)
    values = {
        each: tracker.value(each, index, cast=False)
        for each in (tracker.tensors if tracker.started else ())
        if each.rows is not None or (each.computed and users[id(each.identity)] > 1)
    }
    modules, options = tracker.inventory.modules, tracker.options
    tracker.block("swapped()", undo)
    shift_versions(preserve(undo, modules, values, options.device), undo)
    override(tracker.attributes[index], dict(layers_of(tracker.model, insides=True)), undo)
    _backward_only_inside(tracker.inventory.fsdp, undo)
    written: dict[Tracked | Tensor, Tensor] = {}
    bypassed = []
    for each, value in values.items():
        alone = users[id(each.identity)] == 1
        # A sharded weight carries its own average, so that nothing is gathered.
        carries = each.sharded is not None and alone and len(each.raws()) == 1
        if each.computed is None or carries:
            written[memory_of(each.raw())] = value
        elif alone and each.sharded is None and each.computed.writes_in_place():
            written[each] = value  # for a CUDA graph's replay
        if each.computed:
            applied = None if carries else each.placed(value.to(each.device, each.dtype))
            bypassed.append((each.computed, applied))
    write([*written], [*written.values()], modules, "none" if options.folded else "afresh")
    with torch.no_grad():
        for computed, applied in bypassed:
            bypass(computed, applied, undo)


@contextlib.contextmanager
def swapped(tracker: Tracker, index: int) -> Iterator[None]:
    """Make the live model apply one average, then restore its weights and buffers exactly."""
    tracker.require_current()
    with Undo() as undo:
        _swap_in(tracker, index, undo)
        yield


class OpenSwap:
    """A swap that a callback opens at one event, and closes at another."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._undo = tracker, contextlib.ExitStack()
        self.index: int | None = None
        """Which average the model applies. None stands for its own weights."""

    def set(self, index: int | None) -> None:
        if index != self.index:
            self.index = None
            self._undo.close()
            if index is not None:
                self._undo.enter_context(swapped(self._tracker, index))
            self.index = index

    @contextlib.contextmanager
    def kept(self, index: int | None) -> Iterator[None]:
        """Set inside the block, and afterwards as it was."""
        before = self.index
        self.set(index)
        try:
            yield
        finally:
            self.set(before)


def _write_stored(tracker: Tracker, index: int, own: Inventory, retarget: bool = True) -> None:
    """Into the live model's tensors, or a copy's."""
    if tracker.started:
        targets = [own.by_name[each.name] for each in tracker.stored]
        write(targets, tracker.values(index), own.modules, retarget=retarget)


def copy_to_model(tracker: Tracker, index: int, retarget: bool = False) -> None:
    """Overwrite the live model, so that training goes on from the average."""
    tracker.require_current()
    with Undo() as undo:
        if any(each.computed for each in tracker.stored):  # nothing else can refuse a value
            preserve(undo, tracker.inventory.modules, tracker.stored, tracker.options.device)
        _write_stored(tracker, index, tracker.inventory, retarget)
        undo.cancel()
    override(tracker.attributes[index], dict(layers_of(tracker.model, insides=True)))


@contextlib.contextmanager
def _borrowed(tracker: Tracker, block: str, new_memory: bool = False) -> Iterator[nn.Module]:
    tracker.require_current()
    with Undo() as undo:
        tracker.block(block, undo)
        modules, device = tracker.inventory.modules, tracker.options.device
        preserve(undo, modules, tracker.stored, device, new_memory)
        yield tracker.model


def scratch_model(tracker: Tracker) -> contextlib.AbstractContextManager[nn.Module]:
    """A model like the live one, whose tensors may be overwritten.

    It is a copy, which a thread that serves the live model cannot see. A sharded model cannot be
    copied, so that is used itself, and restored afterwards.
    """
    tracker.require_current()
    if tracker.inventory.fsdp:
        return _borrowed(tracker, "averaged_state_dict()")
    return contextlib.nullcontext(skeleton(tracker.model))


@contextlib.contextmanager
def as_live(tracker: Tracker, index: int) -> Iterator[nn.Module]:
    """A `scratch_model` whose own state dict gives one average's outputs."""
    with scratch_model(tracker) as model:
        _write_stored(tracker, index, Inventory(model, tracker.options.folded))
        yield model


@contextlib.contextmanager
def for_saving(tracker: Tracker, index: int, new_memory: bool) -> Iterator[None]:
    """The same of the live model. In `new_memory`, a state dict stays the average afterwards."""
    with _borrowed(tracker, "a callback's save", new_memory):
        try:
            _write_stored(tracker, index, tracker.inventory)
        except (TypeError, ValueError) as error:
            raise type(error)(f"ModelAverageCallback cannot save the average. {error}") from None
        yield
