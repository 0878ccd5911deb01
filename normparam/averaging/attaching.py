"""Calling a function once per real optimizer step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from normparam._torch.runtime import uncompiled
from normparam.spectral.triggers import advance_once, stepping


def innermost(optimizer: Any) -> Optimizer:
    """The torch optimizer inside accelerate's or Lightning's wrapper."""
    while isinstance(getattr(optimizer, "optimizer", None), Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected an optimizer, not a {type(optimizer).__name__}. Pass yours.")
    return optimizer


def after_each_step(optimizer: Optimizer, call: Callable[[Tensor | None], None]) -> RemovableHandle:
    """Call `call` after each step, once spectral-norm state has advanced.

    GradScaler does not call an ordinary optimizer when it skips. It does call a fused one, which
    skips on the device: then `call` is given a flag that says whether the step was taken.
    """

    @uncompiled
    def hook(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer in stepping():
            return
        # torch runs an optimizer's own hooks before the global ones.
        advance_once(optimizer, kwargs)
        overflow = getattr(optimizer, "found_inf", None)
        call(overflow.sum() == 0 if isinstance(overflow, Tensor) else None)

    return optimizer.register_step_post_hook(hook)
