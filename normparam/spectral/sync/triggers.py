"""Advancing trained weights: after a step, between a closure's calls, or after a backward pass.

An advance on a weight that has not moved changes nothing, so a needless one only costs time.
"""

from __future__ import annotations

import collections
import functools
import itertools
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from normparam._torch.frames import optimizers_around
from normparam._torch.lists import originals_of
from normparam._torch.modules import has_step_hooks, parameters_of
from normparam._torch.runtime import (
    after_backward,
    calls_hooks,
    is_capturing,
    on_gradient,
    uncompiled,
    version_of,
    when_traced,
)
from normparam._torch.wrappers import is_sharded
from normparam.spectral.norm import Norm
from normparam.spectral.sync import untrained
from normparam.spectral.sync.registry import NormRecord, StepWatcher, norms_of, registry

_TRUSTED_PASSES = 64


def watch(record: NormRecord, originals: Sequence[Tensor]) -> None:
    """Hook these raw tensors, in place of any earlier ones, if the norm advances by itself."""
    record.unhook()
    record.hooks = [
        on_gradient(raw, functools.partial(_on_gradient, record, at))
        for at, raw in enumerate(originals)
        if record.follows and raw.is_leaf and not raw.is_inference()
    ]


def note_step(record: NormRecord) -> None:
    """An optimizer has stepped the weight."""
    record.recent.append(min(record.passes, _TRUSTED_PASSES))
    record.passes = 0
    record.versions.clear()


def expect_moves(record: NormRecord) -> None:
    """Have backward passes advance the norm until the next step: a loaded run may have none."""
    record.passes, record.is_listed, record.began_at = 0, False, registry.steps
    record.recent.extend([0] * 8)
    record.stepped.clear()


@when_traced
def _note_compiled_backward() -> None:
    registry.ticks += 1  # from now on, a weight that no optimizer steps is looked at in each call


def _on_gradient(record: NormRecord, at: int, _: Tensor) -> None:
    return _note_compiled_backward() if torch.compiler.is_compiling() else _count_pass(record, at)


@uncompiled
def _count_pass(record: NormRecord, at: int) -> None:
    """Count a pass, and advance if something other than an optimizer has probably moved the weight.

    A write through `.data` leaves no trace, but then the optimizer's step is overdue.
    """
    member = record.member()
    if member is None or (place := member.place()) is None:
        return
    raw = originals_of(place[0])[at]
    # A target network that is not detached gets gradients too, but nobody clears them.
    if raw.grad is None or record.is_listed or registry.steps == record.began_at:
        untrained.note_trained(record)
    record.passes += 1
    version = version_of(raw)
    written = record.versions.get(at, version) != version
    record.versions[at] = version
    if written or record.passes > max(record.recent):
        # Not now: a checkpointed segment may yet be recomputed, and must see the same state.
        with registry.lock:
            registry.pending_advances.append(record)
        after_backward(_advance_pending)


@uncompiled
def _advance_pending() -> None:
    with registry.lock:
        records, registry.pending_advances = list(dict.fromkeys(registry.pending_advances)), []
    if records:
        # Gradients also pass through weights that are frozen by being left out of the optimizer.
        passed = [r for r in records if not r.is_listed and registry.steps > r.began_at]
        Norm.advance_all(norms_of([r for r in records if r not in passed]), "gradient")
        Norm.advance_all(norms_of(passed), "other")
        untrained.tick()


def _fits(state: Mapping[str, Any], parameter: Tensor) -> bool:
    return any(isinstance(v, Tensor) and v.shape == parameter.shape for v in state.values())


def uncross(optimizer: Optimizer, raw_ids: Collection[int]) -> None:
    """Exchange the states of a raw weight and the parameter before it, if each has the other's.

    Optimizers are loaded by position, and parametrizing moves a weight behind its layer's bias.
    """
    state = optimizer.state
    for group in optimizer.param_groups:
        for bias, raw in itertools.pairwise(group["params"]):
            if id(raw) in raw_ids and bias in state and raw in state:
                crossed = _fits(state[bias], raw) and _fits(state[raw], bias)
                if crossed and not _fits(state[raw], raw):
                    state[bias], state[raw] = state[raw], state[bias]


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
def _matched(optimizer: Optimizer) -> list[NormRecord]:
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
        note_step(record)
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
        uncross(optimizer, raw_ids)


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


Call = Callable[[Tensor | None], None]


def innermost(optimizer: Any) -> Optimizer:
    """The torch optimizer inside accelerate's, Lightning's or Opacus' wrapper."""
    for name in ("optimizer", "original_optimizer"):
        if isinstance(inner := getattr(optimizer, name, None), Optimizer):
            return innermost(inner)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected an optimizer, not a {type(optimizer).__name__}. Pass yours.")
    return optimizer


def _after_method(optimizer: Optimizer, call: Call) -> RemovableHandle:
    """For a wrapper that skips `Optimizer.__init__`, and so has no hooks."""
    calls: collections.OrderedDict[int, Call] = collections.OrderedDict()
    handle, inner = RemovableHandle(calls), optimizer.step
    calls[handle.id] = call

    @functools.wraps(type(optimizer).step)
    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        result = inner(*args, **kwargs)
        if not getattr(optimizer, "step_was_skipped", False):  # accelerate's, around DeepSpeed's
            for each in calls.values():
                each(None)
        return result

    vars(step).update(getattr(inner, "__dict__", {}))  # a scheduler's note that it has wrapped it
    vars(optimizer)["step"] = types.MethodType(step, optimizer)
    return handle


def after_each_step(optimizer: Optimizer, call: Call) -> RemovableHandle:
    """Call `call` after each step, once spectral-norm state has advanced.

    GradScaler does not call an ordinary optimizer when it skips. It does call a fused one, which
    skips on the device: then `call` is given a flag that is 1 if it did.
    """
    if not (has_step_hooks(optimizer) and calls_hooks(optimizer)):
        return _after_method(optimizer, call)

    @uncompiled
    def hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer in optimizers_around(optimizer):
            return
        # torch runs an optimizer's own hooks before the global ones.
        advance_once(optimizer, kwargs)
        overflow = getattr(optimizer, "found_inf", None)
        call(overflow.sum().ne(0).float() if isinstance(overflow, Tensor) else None)

    return optimizer.register_step_post_hook(hook)
