"""Noticing that weights have moved: after an optimizer step, in a closure, or in backward."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from normparam._torch.runtime import after_backward, on_accumulate, uncompiled
from normparam._torch.wrappers import is_sharded
from normparam.spectral.stepping import advance_links

if TYPE_CHECKING:
    from normparam.spectral.stateful import Stateful


@dataclass
class _Watch:
    handles: list[RemovableHandle] = field(default_factory=list)
    unattended: bool = True
    """No optimizer has stepped since the last backward pass, so something else may have."""

    def unhook(self, _: object = None) -> None:
        for handle in self.handles:
            handle.remove()


_lock = threading.RLock()
_watched: weakref.WeakKeyDictionary[Stateful, _Watch] = weakref.WeakKeyDictionary()
_Match = tuple[list[int], list[tuple["weakref.ref[Stateful]", _Watch]]]
_matches: weakref.WeakKeyDictionary[Optimizer, _Match] = weakref.WeakKeyDictionary()
_due: list[weakref.ref[Stateful]] = []


def watch(link: Stateful, originals: Sequence[Tensor]) -> None:
    """Advance `link` from now on whenever these, its raw tensors, are trained."""
    _hook_optimizers()
    with _lock:
        record = _watched.setdefault(link, _Watch())
        _matches.clear()
    record.unhook()
    # The tensor may outlive the link, as it does when the norm is removed.
    hook = functools.partial(_on_gradient, weakref.ref(link, record.unhook), record)
    leaves = [tensor for tensor in originals if tensor.is_leaf and not tensor.is_inference()]
    record.handles = [on_accumulate(leaf, hook) for leaf in leaves]


def expect_moves(link: Stateful) -> None:
    """Have the next backward pass check `link`: a loaded run may have been moving it by hand."""
    if record := _watched.get(link):
        record.unattended = True


def _on_gradient(link: weakref.ref[Stateful], record: _Watch, _: Tensor) -> None:
    if record.unattended:
        _queue(link)
    record.unattended = True


@uncompiled
def _queue(link: weakref.ref[Stateful]) -> None:
    # Not now: a checkpointed segment may yet be recomputed, and must see the state it first saw.
    with _lock:
        _due.append(link)
    after_backward(_flush)


@uncompiled
def _flush() -> None:
    with _lock:
        links = dict.fromkeys(ref() for ref in _due)
        _due.clear()
    advance_links(link for link in links if link is not None)


def _matched(optimizer: Optimizer) -> list[tuple[weakref.ref[Stateful], _Watch]]:
    """The links that the optimizer moves, in the order of its parameters, which all ranks share."""
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    known = _matches.get(optimizer)
    if known is not None and known[0] == sizes:
        return known[1]
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    ranks = {id(parameter): rank for rank, parameter in enumerate(parameters)}
    found = []
    with _lock:
        for link, record in list(_watched.items()):
            place = link._place()
            own = [ranks[id(p)] for p in place[0].parameters() if id(p) in ranks] if place else []
            if own:
                found.append((min(own), weakref.ref(link), record))
        matched = [entry[1:] for entry in sorted(found, key=lambda entry: entry[0])]
        # FSDP2 swaps a layer's parameters in and out, so a miss may not be one next time.
        if not any(map(is_sharded, parameters)):
            _matches[optimizer] = (sizes, matched)
    return matched


def advance_optimizer(optimizer: Optimizer) -> None:
    """Advance every link whose weight this optimizer trains."""
    links = []
    for ref, record in _matched(optimizer):
        record.unattended = False
        links.append(ref())
    advance_links(link for link in links if link is not None)


@uncompiled
def _after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
    advance_optimizer(optimizer)


@uncompiled
def _trains_a_link(optimizer: Optimizer) -> bool:
    return bool(_matched(optimizer))


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    """A closure optimizer moves the weights many times in one step: advance before each call."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure) or isinstance(closure, nn.Module) or not _trains_a_link(optimizer):
        return None

    @functools.wraps(closure)
    def advancing(*closure_args: Any, **closure_kwargs: Any) -> Any:
        _after_step(optimizer, (), {})
        return closure(*closure_args, **closure_kwargs)

    if len(args) > 1:
        return (args[0], advancing, *args[2:]), kwargs
    return args, {**kwargs, "closure": advancing}


@functools.cache
def _hook_optimizers() -> None:
    """Install the two global hooks, on first use and not at import."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
