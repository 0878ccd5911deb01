"""Putting an average into the live model: for a while, or for good."""

from __future__ import annotations

import collections
import contextlib
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from normparam._torch.modules import buffers_of
from normparam._torch.runtime import map_leaves, other_versions
from normparam._torch.wrappers import is_sharded, local
from normparam.averaging.attributes import AttributeSync, caches_of
from normparam.averaging.tracker import Tracker
from normparam.averaging.writing import write_average
from normparam.linalg.matrix import autocast_off
from normparam.weights.computed import bypassed, refit_all, refresh_all
from normparam.weights.copying import attributes_of, skeleton
from normparam.weights.naming import layers_of


def _memory(tensor: Tensor) -> Tensor:
    # Through `.data`: the value is put back exactly, so a graph that saved it stays valid.
    return local(tensor).data


@contextlib.contextmanager
def preserved(tracker: Tracker, parameters: list[Tensor]) -> Iterator[None]:
    """Restore these parameters of the live model, and all its buffers, exactly and in place."""
    modules = list(tracker.model.modules())
    tables = [(buffers_of(module), dict(buffers_of(module))) for module in modules]
    tensors = {id(t): t for t in (*parameters, *tracker.model.buffers()) if not t.is_meta}
    memories = [(tensor, _memory(tensor)) for tensor in tensors.values()]
    backups = [m.to(tracker.options.device or m.device, copy=True) for _, m in memories]
    # A cache's bookkeeping, such as its length, goes back with it.
    tables += [(vars(layer), attributes_of(layer)) for layer in modules if caches_of(layer)]
    try:
        yield
    finally:
        # Autocast and FSDP2 each hold copies of the weights that are about to change.
        tracker.inventory.reshard()
        for (tensor, memory), backup in zip(memories, backups, strict=True):
            memory.copy_(backup)
            if not is_sharded(tensor):
                tensor.data = memory  # `right_inverse` gives a parameter new memory
        for table, before in tables:
            table.update(before)
        refresh_all(modules)
        torch.clear_autocast_cache()


@contextlib.contextmanager
def _overridden(tracker: Tracker, index: int) -> Iterator[None]:
    layers = dict(layers_of(tracker.model, insides=True))
    with contextlib.ExitStack() as undo:
        for (path, name), value in tracker.attributes[index].items():
            table = vars(layers[path]) if path in layers else {}
            if name in table:
                undo.callback(table.__setitem__, name, table[name])
                table[name] = value
        yield


@contextlib.contextmanager
def _backward_only_inside(sharded: Sequence[nn.Module]) -> Iterator[None]:
    """FSDP2 gathers its weights again for backward, where no version shows that they changed."""
    is_open = True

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

    with contextlib.ExitStack() as undo:
        for module in sharded:
            undo.enter_context(module.register_forward_hook(after_forward))
        try:
            yield
        finally:
            is_open = False


@contextlib.contextmanager
def swapped(tracker: Tracker, index: int) -> Iterator[None]:
    """Make the live model apply one average, then restore its weights and buffers exactly."""
    tracker.require_current()
    users = collections.Counter(id(each.identity) for each in tracker.tensors)
    values = {
        each: tracker.value(each, index, cast=False)
        for each in (tracker.tensors if tracker.started else ())
        if each.rows is not None or (each.table is None and users[id(each.identity)] > 1)
    }
    parameters = [p for each in values for p in each.parameters()]
    with contextlib.ExitStack() as undo:
        undo.enter_context(tracker.blocking("swapped()"))
        undo.enter_context(preserved(tracker, parameters))
        undo.enter_context(_overridden(tracker, index))
        undo.enter_context(other_versions([*parameters, *tracker.model.buffers()]))
        undo.enter_context(_backward_only_inside(tracker.inventory.fsdp))
        with torch.no_grad(), autocast_off():
            for tracked, value in values.items():
                alone = users[id(tracked.identity)] == 1
                # A sharded weight carries its own average, so that nothing is gathered.
                carries = tracked.sharded is not None and alone and len(tracked.raws()) == 1
                if tracked.table is not None or carries:
                    _memory(tracked.raw()).copy_(value)
                if computed := tracked.computed:
                    value = tracked.placed(value.to(tracked.device, tracked.dtype))
                    if alone and tracked.sharded is None and computed.writes_in_place():
                        computed.write(value)  # for a CUDA graph's replay
                        computed.hold(retarget=True)
                    undo.enter_context(bypassed(computed, None if carries else value))
            if not tracker.options.folded:
                refit_all(list(tracker.model.modules()))
            refresh_all(tracker.model.modules())
        torch.clear_autocast_cache()
        yield


class OpenSwap:
    """A swap to the first average that a callback opens at one event, and closes at another."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._undo: contextlib.ExitStack | None = None

    @property
    def is_open(self) -> bool:
        return self._undo is not None

    def open(self) -> None:
        if self._undo is None:
            undo = contextlib.ExitStack()
            undo.enter_context(swapped(self._tracker, 0))
            self._undo = undo

    def close(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo.close()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_open = self.is_open
        self.close()
        try:
            yield
        finally:
            if was_open:
                self.open()

    @contextlib.contextmanager
    def nested(self, index: int) -> Iterator[None]:
        """The user's own swap, which may come while this one is open."""
        with self.paused(), swapped(self._tracker, index):
            yield


@autocast_off()
def copy_to_model(tracker: Tracker, index: int) -> None:
    """Overwrite the live model, so that training goes on from the average."""
    tracker.require_current()
    changed = write_average(tracker, index, tracker.model)
    AttributeSync.override(tracker.attributes[index], dict(layers_of(tracker.model, insides=True)))
    if changed:
        warnings.warn(
            f"{changed[0]} (one of {len(changed)}) differs from its average, because its "
            "parametrization or a tie cannot produce that weight. Use averaged_model or swapped() "
            "for the exact average.",
            stacklevel=3,
        )


@contextlib.contextmanager
def scratch_model(tracker: Tracker, in_place: bool = False) -> Iterator[nn.Module]:
    """A model like the live one, whose tensors may be overwritten.

    It is a copy, which a thread that serves the live model cannot see. A sharded model cannot be
    copied, so that is used `in_place`, and restored afterwards.
    """
    tracker.require_current()
    if not (in_place or tracker.inventory.fsdp):
        yield skeleton(tracker.model)
        return
    parameters = [p for each in tracker.stored for p in each.parameters()]
    with tracker.blocking("averaged_state_dict()"), preserved(tracker, parameters):
        yield tracker.model


@contextlib.contextmanager
def as_live(tracker: Tracker, index: int, in_place: bool = False) -> Iterator[nn.Module]:
    """A `scratch_model` whose own state dict gives one average's outputs."""
    with scratch_model(tracker, in_place) as model:
        if changed := write_average(tracker, index, model, retarget=True):
            raise ValueError(
                f"{changed[0]} cannot take its average in the live layout, because its "
                "parametrization or a tie cannot produce that weight. Load the plain layout into "
                "normparam.fold(model), or average with remove_wn_wrapper=False."
            )
        yield model
