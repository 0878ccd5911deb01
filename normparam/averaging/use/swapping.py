"""Putting an average into the live model: for a while, or for good."""

from __future__ import annotations

import collections
import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from normparam._torch.modules import buffers_of
from normparam._torch.wrappers import is_sharded, local
from normparam.averaging.core.tracker import Tracker
from normparam.averaging.use import writing as imposing
from normparam.averaging.use.attributes import Companions, caches_of
from normparam.linalg.matrix import autocast_off
from normparam.weights.computed import layers_of, rerun_hooks, solve_afresh
from normparam.weights.copying import attributes_of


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
        for layer in modules:
            rerun_hooks(layer)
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
def swapped(tracker: Tracker, index: int) -> Iterator[None]:
    """Make the live model apply one average, then restore its weights and buffers exactly."""
    tracker.require_free()
    tracker.follow()
    users = collections.Counter(id(record.identity) for record in tracker.records)
    values = {
        record: tracker.value(record, index, cast=False)
        for record in (tracker.records if tracker.started else ())
        if record.rows is not None
        or (record.source.table is None and users[id(record.identity)] > 1)
    }
    parameters = [p for record in values for p in imposing.parameters_behind(record.source)]
    with contextlib.ExitStack() as undo:
        undo.enter_context(tracker.blocking("swapped()"))
        undo.enter_context(preserved(tracker, parameters))
        undo.enter_context(_overridden(tracker, index))
        with torch.no_grad():
            for record, value in values.items():
                source, alone = record.source, users[id(record.identity)] == 1
                # A sharded weight carries its own average, so that nothing is gathered.
                carries = record.sharded is not None and alone and len(source.raws()) == 1
                if source.table is not None or carries:
                    _memory(source.raw()).copy_(value)
                if source.table is None:
                    value = record.placed(value.to(record.kind.device, record.kind.dtype))
                    if alone and record.sharded is None:
                        imposing.impose_in_place(source, value)  # for a CUDA graph's replay
                    undo.enter_context(imposing.bypassed(source, None if carries else value))
            if not tracker.options.folded:
                solve_afresh(list(tracker.model.modules()))
            for layer in tracker.model.modules():
                rerun_hooks(layer)
        torch.clear_autocast_cache()
        yield


@autocast_off()
def make_live(tracker: Tracker, index: int, retarget: bool = False) -> list[str]:
    """Overwrite the live model with one average. Returns the weights that it cannot reproduce.

    With `retarget`, a certified norm's target gives way to the average's bound.
    """
    records = tracker.stored if tracker.started else []
    derived = [record for record in records if record.source.table is None]
    for record in derived:
        imposing.check_assignable(record.source)
    with torch.no_grad():
        values = {record: record.placed(tracker.value(record, index)) for record in derived}
        for record, value in values.items():
            imposing.assign(record.source, value)
        # Plain tensors go last: where one is also a derived weight's raw tensor, it wins.
        for record in records:
            if record.source.table is not None:
                local(record.source.raw()).copy_(tracker.value(record, index, cast=False))
        if records:
            solve_afresh(list(tracker.model.modules()))
        for record in derived:
            imposing.cancel_norms(record.source, retarget)
        for layer in tracker.model.modules():
            rerun_hooks(layer)
        torch.clear_autocast_cache()  # which holds casts of the old weights
        return [r.name for r, value in values.items() if not imposing.applies(r.source, value)]


def copy_to_model(tracker: Tracker, index: int) -> None:
    """`make_live` for good, so that training goes on from the average."""
    tracker.require_free()
    tracker.follow()
    changed = make_live(tracker, index)
    Companions.override(tracker.attributes[index], dict(layers_of(tracker.model, insides=True)))
    if changed:
        warnings.warn(
            f"{changed[0]} (one of {len(changed)}) differs from its average, because its "
            "parametrization or a tie cannot produce that weight. Use averaged_model or swapped() "
            "for the exact average.",
            stacklevel=3,
        )


@contextlib.contextmanager
def as_live(tracker: Tracker, index: int) -> Iterator[None]:
    """Inside the block the live model's own state dict gives one average's outputs."""
    tracker.require_free()
    tracker.follow()
    parameters = [p for record in tracker.stored for p in imposing.parameters_behind(record.source)]
    with tracker.blocking("averaged_state_dict()"), preserved(tracker, parameters):
        if changed := make_live(tracker, index, retarget=True):
            raise ValueError(
                f"{changed[0]} cannot take its average in the live layout, because its "
                "parametrization or a tie cannot produce that weight. Load the plain layout into "
                "normparam.fold(model), or average with remove_wn_wrapper=False."
            )
        yield


def cloned(state: dict[str, Any]) -> dict[str, Any]:
    """A state dict with memory of its own. Its metadata is kept, for torch's version checks."""
    for key, value in state.items():
        state[key] = value.clone() if isinstance(value, Tensor) else value
    return state
