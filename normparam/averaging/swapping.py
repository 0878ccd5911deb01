"""Putting an average into the live model: for a while, or for good."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normparam._torch import stock_norms
from normparam._torch.lists import lists_of, members_of, with_members
from normparam._torch.modules import Hooked, buffers_of
from normparam._torch.wrappers import is_sharded, local, whole
from normparam.averaging.mirrors import solve_afresh
from normparam.averaging.sources import Source, reshard
from normparam.averaging.tracker import Tracker
from normparam.checkpoints.reading import gains
from normparam.linalg.matrix import on_host
from normparam.spectral.base import ours_in
from normparam.spectral.fold import raw_tensors
from normparam.spectral.norm import Norm
from normparam.spectral.raw import Constant, Passthrough


class _Unsaveable(Passthrough, Hooked):
    """Marks a bypassed list, whose keys would not describe the weight that it applies."""

    def _on_save(self, state: dict[str, Any], prefix: str) -> None:
        raise RuntimeError(
            "A model with normalized layers cannot be saved inside swapped(). Save "
            "averaged_state_dict() for the average, or state_dict() after the block."
        )


def _memory(tensor: Tensor) -> Tensor:
    # Through `.data`: the value is put back exactly, so a graph that saved it stays valid.
    return local(tensor).data


@contextlib.contextmanager
def _preserved(tensor: Tensor, device: torch.device | None) -> Iterator[None]:
    backup = _memory(tensor).to(device or tensor.device, copy=True)
    try:
        yield
    finally:
        _memory(tensor).copy_(backup)


def _bypass(source: Source, value: Tensor, shared: bool) -> contextlib.AbstractContextManager[None]:
    plist = lists_of(source.layer).get(source.attribute)
    if plist is None:
        hook = stock_norms.hooks_of(source.layer)[source.attribute]
        return stock_norms.hook_bypassed(source.layer, hook, whole(value).clone())
    return with_members(
        plist, [_Unsaveable()] if shared else [Constant(whole(value)), _Unsaveable()]
    )


@contextlib.contextmanager
def swapped(tracker: Tracker, model: nn.Module, index: int) -> Iterator[None]:
    """Make `model` apply one average, then restore its weights and buffers exactly."""
    tracker.require_live()
    rows = tracker.rows(model)
    sources, device = tracker.inventory.sources, tracker.options.device
    with contextlib.ExitStack() as undo:
        # Autocast and FSDP2 each hold copies of the weights that are about to change.
        undo.callback(torch.clear_autocast_cache)
        for module in model.modules():
            undo.callback(buffers_of(module).update, dict(buffers_of(module)))
        for buffer in model.buffers():
            undo.enter_context(_preserved(buffer, device))
        users = [id(source.raw()) for source in sources] if tracker.inventory.sharded else []
        for at, source in enumerate(sources):
            raw, value = source.raw(), rows[at][index % len(rows[at])]
            # A sharded weight carries its own average, so that nothing is gathered.
            in_place = source.table is not None or (
                is_sharded(raw)
                and len(raw_tensors(source.layer, source.attribute)) == 1
                and users.count(id(raw)) == 1
            )
            if in_place:
                if source.is_parameter:
                    undo.enter_context(_preserved(raw, device))
                _memory(raw).copy_(value)
            if source.table is None:
                value = tracker.placed(at, value.to(raw.device, raw.dtype))
                undo.enter_context(_bypass(source, value, in_place))
        if not tracker.options.folded:
            solve_afresh(list(model.modules()))
        torch.clear_autocast_cache()
        undo.callback(reshard, tracker.inventory.fsdp)
        undo.callback(setattr, tracker, "lent", False)
        tracker.lent = True
        yield


def _assign_derived(source: Source, value: Tensor) -> None:
    layer, name = source.layer, source.attribute
    plist, raws = lists_of(layer).get(name), raw_tensors(layer, name)
    if plist is not None and len(ours_in(plist)) == len(plist):
        gain = gains([member.stored_action() for member in ours_in(plist)])
        local(raws[0]).copy_(local(value) / gain)
    elif plist is not None:
        setattr(layer, name, value)
    elif stock_norms.is_spectral(hook := stock_norms.hooks_of(layer)[name]):
        raws[0].copy_(value)
    else:
        raws[0].copy_(torch.norm_except_dim(value, 2, hook.dim))
        raws[1].copy_(value)


def make_live(tracker: Tracker, model: nn.Module, index: int) -> None:
    """Overwrite the live model with one average, so that training goes on from it."""
    tracker.require_live()
    if not tracker.clock.started:
        return
    sources = tracker.inventory.sources
    for source in sources:
        plist = lists_of(source.layer).get(source.attribute) if source.table is None else None
        for member in [] if plist is None else members_of(plist):
            if not hasattr(member, "right_inverse"):
                raise TypeError(
                    f"{source.name} is parametrized by {type(member).__name__}, which has no "
                    "right_inverse, so the average cannot be assigned to it. Add one, or build "
                    "the ModelAverage with remove_wn_wrapper=False."
                )
    values = [tracker.placed(at, value) for at, value in enumerate(tracker.row(model, index))]
    pairs = list(zip(tracker.inventory.sources, values, strict=True))
    derived = [(source, value) for source, value in pairs if source.table is None]
    with torch.no_grad():
        for source, value in derived:
            _assign_derived(source, value)
        # Plain tensors go last: where one is also a derived weight's raw tensor, it wins.
        for source, value in pairs:
            if source.table is not None:
                local(source.raw()).copy_(local(value))
        solve_afresh(list(model.modules()))
        changed = [source.name for source, value in derived if not _reproduce(source, value)]
    if changed:
        warnings.warn(
            f"{changed[0]} (one of {len(changed)}) differs from its average, because its "
            "parametrization or a tie cannot produce that weight. Use averaged_model or swapped() "
            "for the exact average.",
            stacklevel=3,
        )


def _reproduce(source: Source, value: Tensor) -> bool:
    """Whether the layer applies `value`, after holding its norm where one of ours can."""
    plist = lists_of(source.layer).get(source.attribute)
    if plist is not None and len(ours_in(plist)) == len(plist):
        for member in ours_in(plist):
            weight = member.current_input() if isinstance(member, Norm) and member.tracks else None
            if isinstance(member, Norm) and weight is not None:
                member.hold(weight, 1.0)  # an average lies inside the target, not on it
    got, wanted = on_host(whole(source.value())), on_host(whole(value))
    tolerance = max(1e-4, 2 * torch.finfo(value.dtype).eps)
    return bool((got - wanted).norm() <= tolerance * wanted.norm())
