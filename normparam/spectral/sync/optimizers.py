"""Advancing after an optimizer's step, and between the calls of its closure.

An advance on a weight that has not moved changes nothing, so a needless one only costs time.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from normparam._torch.frames import optimizers_around
from normparam._torch.modules import parameters_of
from normparam._torch.runtime import is_capturing, uncompiled, version_of
from normparam._torch.wrappers import is_sharded
from normparam.spectral.norm import Norm
from normparam.spectral.sync import gradients, optimizer_state, untrained
from normparam.spectral.sync.registry import Record, StepWatcher, registry

_PATIENCE = 8


def hook_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def watch_steps(watcher: StepWatcher) -> None:
    """Tell `watcher` before any optimizer steps, for as long as it lives."""
    registry.step_watchers.add(watcher)
    registry.install(hook_optimizers)


def unwatch_steps(watcher: StepWatcher) -> None:
    registry.step_watchers.discard(watcher)


@uncompiled
def _matched(optimizer: Optimizer) -> list[Record]:
    """The norms that the optimizer lists, in the order of its parameters, which all ranks share."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    ids, known = list(map(id, parameters)), registry.optimizer_record(optimizer)
    if known.parameter_ids == ids:
        return known.matches
    ranks = {each: rank for rank, each in enumerate(ids)}
    found = {}
    with registry.lock:
        for record in registry.all_records():
            member = record.member() if record.follows else None
            place = None if member is None else member.place()
            own = [ranks[id(p)] for p in place[0].parameters() if id(p) in ranks] if place else []
            if own and place and isinstance(member, Norm):
                found[record] = min(own)
                untrained.note_own(record, member, place[0])
        known.matches = sorted(found, key=found.__getitem__)
        # FSDP2 swaps a layer's parameters in and out, so a miss may not be one next time.
        known.parameter_ids = None if any(map(is_sharded, parameters)) else ids
    return known.matches


def _has_gradient(norm: Norm) -> bool:
    """An optimizer passes over a weight without one. Ranks must agree, so for a shard: could it?"""
    place = norm.place()
    for raw in parameters_of(place[0]).values() if place else ():
        if raw.requires_grad and (raw.grad is not None or is_sharded(raw)):
            return True
    return False


@uncompiled
def _advance(optimizer: Optimizer, leaving: Sequence[Optimizer] = ()) -> None:
    """Advance the optimizer's norms, but for those that the optimizers around it will."""
    left = {record for other in leaving for record in _matched(other)}
    trained: list[Norm] = []
    for record in _matched(optimizer):
        norm: Any = record.member()
        if norm is None or record in left:
            continue
        gradients.note_step(record)
        record.is_listed = True
        if _has_gradient(norm):
            untrained.note_trained(record)
            trained.append(norm)
            record.stepped = {id(p): version_of(p) for p in parameters_of(norm.place()[0]).values()}
        record.steps_due = record.steps_due + 1 if norm.stage == "due" else 0
        if record.steps_due == _PATIENCE and record.recent[-1]:
            raise RuntimeError(
                f"{norm.label} is compiled under FSDP1, where its spectral norm cannot advance. "
                "Use fully_shard, or leave this layer out of torch.compile."
            )
    Norm.advance_all(trained, "optimizer")


def advance_once(optimizer: Optimizer, step: object) -> None:
    """Advance the optimizer's norms now, and not again for `step`, the kwargs its hooks share."""
    known = registry.optimizer_record(optimizer)
    if known.served is not step:
        known.served = step
        _advance(optimizer)


@uncompiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    if not registry.records:
        return
    outer, known = optimizers_around(optimizer), registry.optimizer_record(optimizer)
    served, known.served = known.served, None
    if served is not kwargs:
        _advance(optimizer, leaving=[each for each in outer if isinstance(each, Optimizer)])
    if not outer:
        registry.steps += 1
        untrained.tick()


@uncompiled
def _prepare(optimizer: Optimizer) -> None:
    for watcher in [] if is_capturing() else list(registry.step_watchers):
        watcher.before_step(optimizer)
    known = registry.optimizer_record(optimizer)
    if known.state_id != id(optimizer.state):
        known.state_id = id(optimizer.state)
        raw_ids = {each for record in _matched(optimizer) for each in record.raw_ids}
        optimizer_state.uncross(optimizer, raw_ids)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """A closure optimizer may move the weights between its calls: advance there too."""
    if not torch.compiler.is_compiling():
        _prepare(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or isinstance(closure, nn.Module):
        return None
    if not _matched(optimizer) or optimizer in optimizers_around(optimizer):
        return None
    calls = itertools.count()

    @functools.wraps(closure)
    def advancing(*closure_args: Any, **closure_kwargs: Any) -> Any:
        if next(calls):
            _advance(optimizer)
        return closure(*closure_args, **closure_kwargs)

    if len(args) > 1:
        return (args[0], advancing, *args[2:]), kwargs
    return args, {**kwargs, "closure": advancing}
