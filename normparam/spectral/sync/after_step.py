"""Calling a function once per real optimizer step."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from normparam._torch.frames import optimizers_around
from normparam._torch.hooks import has_step_hooks
from normparam._torch.runtime import calls_hooks, uncompiled
from normparam.spectral.sync.optimizers import advance_once

Call = Callable[[Tensor | None], None]


def innermost(optimizer: Any) -> Optimizer:
    """The torch optimizer inside accelerate's or Lightning's wrapper."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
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
