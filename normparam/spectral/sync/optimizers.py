"""Deciding when to advance, from what the host can see: optimizer steps and backward passes.

An advance on a weight that has not moved changes nothing, so a needless one only costs time.
"""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from normparam._torch.lists import originals_of
from normparam._torch.runtime import (
    after_backward,
    calls_hooks,
    frames,
    on_accumulate,
    uncompiled,
    version_of,
)
from normparam._torch.wrappers import is_sharded
from normparam.spectral.advance import advance_norms
from normparam.spectral.sync import optimizer_state
from normparam.spectral.sync import untrained as strays

if TYPE_CHECKING:
    from normparam.spectral.norm import Norm

_TRUSTED_PASSES = 64


@dataclass
class _Watch:
    """One norm's backward passes since an optimizer last stepped its weight."""

    handles: list[RemovableHandle] = field(default_factory=list)
    raw_ids: set[int] = field(default_factory=set)
    stray: strays.Stray = field(default_factory=strays.Stray)
    unserved: int = 0
    versions: dict[int, int] = field(default_factory=dict)
    passes: int = 0
    recent: collections.deque[int] = field(default_factory=lambda: collections.deque([0], 8))
    """How many passes came before each of the last steps."""

    def note_step(self) -> None:
        self.stray.attend()
        self.recent.append(min(self.passes, _TRUSTED_PASSES))
        self.passes = 0
        self.versions.clear()

    def suspects_move(self, raw: Tensor) -> bool:
        """Count a pass. Has something other than an optimizer probably moved the weight?

        A write through `.data` leaves no trace, but then the optimizer's step is overdue.
        """
        self.stray.attend()
        self.passes += 1
        version = version_of(raw)
        written = self.versions.get(id(raw), version) != version
        self.versions[id(raw)] = version
        return written or self.passes > max(self.recent)

    def unhook(self) -> None:
        for handle in self.handles:
            handle.remove()


_Match = tuple["weakref.ref[Norm]", _Watch]
_lock = threading.RLock()
_watched: weakref.WeakKeyDictionary[Norm, _Watch] = weakref.WeakKeyDictionary()
_matches: weakref.WeakKeyDictionary[Optimizer, tuple[list[int], list[_Match]]]
_matches = weakref.WeakKeyDictionary()
_served: weakref.WeakKeyDictionary[Optimizer, object] = weakref.WeakKeyDictionary()
_due: list[weakref.ref[Norm]] = []


def watch(norm: Norm, originals: Sequence[Tensor] | None) -> None:
    """Advance `norm` from now on whenever these, its raw tensors, are trained. None stops that."""
    with _lock:
        record = _watched.pop(norm, None) or _Watch()
        record.unhook()
        _matches.clear()
        if originals is None:
            return
        _watched[norm] = record
    _hook_optimizers()
    # The tensor may outlive the norm, as it does when the norm is removed.
    hook = functools.partial(_on_gradient, weakref.ref(norm, lambda _: record.unhook()), record)
    leaves = [tensor for tensor in originals if tensor.is_leaf and not tensor.is_inference()]
    record.raw_ids = set(map(id, originals))
    record.handles = [on_accumulate(leaf, hook) for leaf in leaves]


def _records() -> list[tuple[Norm, _Watch]]:
    with _lock:
        return list(_watched.items())


def sharing(norm: Norm) -> list[Norm]:
    """The other norms that have one of this one's raw tensors."""
    own = set(map(id, originals_of(place[0]))) if (place := norm.place()) else set()
    return [other for other, record in _records() if other is not norm and own & record.raw_ids]


def note_call(norm: Norm) -> None:
    """The user advances `norm`, and needs no reminder."""
    if record := _watched.get(norm):
        record.stray.told = True


def _tick() -> None:
    strays.tick((norm, record.stray) for norm, record in _records())


def expect_moves(norm: Norm) -> None:
    """Have backward passes advance `norm` until the next step: a loaded run may be of any kind."""
    if record := _watched.get(norm):
        record.passes = 0
        record.recent.extend([0] * 8)


@uncompiled
def _on_gradient(norm: weakref.ref[Norm], record: _Watch, raw: Tensor) -> None:
    if record.suspects_move(raw):
        # Not now: a checkpointed segment may yet be recomputed, and must see the same state.
        with _lock:
            _due.append(norm)
        after_backward(_flush)


@uncompiled
def _flush() -> None:
    with _lock:
        norms = dict.fromkeys(ref() for ref in _due)
        _due.clear()
    if norms:
        advance_norms(norm for norm in norms if norm is not None)
        _tick()


@uncompiled
def _matched(optimizer: Optimizer) -> list[_Match]:
    """The norms that the optimizer moves, in the order of its parameters, which all ranks share."""
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    ids, known = list(map(id, parameters)), _matches.get(optimizer)
    if known is not None and known[0] == ids:
        return known[1]
    ranks = {each: rank for rank, each in enumerate(ids)}
    found = []
    with _lock:
        for norm, record in list(_watched.items()):
            place = norm.place()
            own = [ranks[id(p)] for p in place[0].parameters() if id(p) in ranks] if place else []
            if own:
                found.append((min(own), weakref.ref(norm), record))
        matched = [entry[1:] for entry in sorted(found, key=lambda entry: entry[0])]
        # FSDP2 swaps a layer's parameters in and out, so a miss may not be one next time.
        if not any(map(is_sharded, parameters)):
            _matches[optimizer] = (ids, matched)
    return matched


@uncompiled
def _advance(optimizer: Optimizer, leaving: Sequence[Optimizer] = ()) -> None:
    left = {id(record) for other in leaving for _, record in _matched(other)}
    matched = [match for match in _matched(optimizer) if id(match[1]) not in left]
    norms = []
    for ref, record in matched:
        record.note_step()
        if (norm := ref()) is not None:
            norms.append(norm)
            record.unserved = record.unserved + 1 if norm.due else 0
            if record.unserved == 8 and record.recent[-1]:
                record.stray.tell(
                    norm,
                    "is compiled under FSDP1, where its spectral norm cannot advance. Use "
                    "fully_shard, or leave this layer out of torch.compile.",
                )
    advance_norms(norms, trained=True)


@uncompiled
def stepping(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers whose `step` is still running around this one's hooks, and will call theirs.

    `super().step()` calls hooks too, as does an optimizer inside a wrapper. The stack is asked,
    since a depth counter would stay wrong after a step that raised.
    """
    names = _step_names(cast(type, type(optimizer)))
    owners = (f.f_locals.get("self") for f in frames() if f.f_code.co_name in names)
    return [owner for owner in owners if isinstance(owner, Optimizer) and calls_hooks(owner)]


@functools.cache
def _step_names(kind: type) -> set[str]:
    """`step` may be an alias of a method with another name."""
    steps = (inspect.unwrap(vars(cls)["step"]) for cls in kind.__mro__ if "step" in vars(cls))
    return {"step", *(getattr(step, "__name__", "step") for step in steps)}


def advance_once(optimizer: Optimizer, step: object) -> None:
    """Advance the optimizer's norms now, and not again for `step`, the kwargs its hooks share."""
    if _served.get(optimizer) is not step:
        _served[optimizer] = step
        _advance(optimizer)


@uncompiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    outer = stepping(optimizer)
    if _served.pop(optimizer, None) is not kwargs:
        _advance(optimizer, leaving=outer)
    if not outer:
        _tick()


@uncompiled
def _check_state(optimizer: Optimizer) -> None:
    raw_ids = {each for _, record in _matched(optimizer) for each in record.raw_ids}
    optimizer_state.uncross(optimizer, raw_ids)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """A closure optimizer may move the weights between its calls: advance there too."""
    if not torch.compiler.is_compiling() and optimizer_state.is_unchecked(optimizer):
        _check_state(optimizer)
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or isinstance(closure, nn.Module):
        return None
    if not _matched(optimizer) or optimizer in stepping(optimizer):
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


@functools.cache
def _hook_optimizers() -> None:
    """Install the two global hooks, on first use and not at import."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
