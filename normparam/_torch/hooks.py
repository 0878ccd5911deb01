"""Hooks that we put on a user's module or optimizer for a while."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle


class Transient:
    """A hook that does nothing in a copy or a pickle, and needs no normparam there."""

    def __init__(self, function: Callable[[Any], object]) -> None:
        self.function = function

    def __call__(self, module: nn.Module, *_: Any) -> None:
        self.function(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (0, "__init__")  # a builtin that takes any arguments and returns None


def after_load(module: nn.Module, function: Callable[[Any], object]) -> RemovableHandle:
    """Call `function(module)` when a state dict has been loaded into it and its children."""
    table = module._load_state_dict_post_hooks  # a scripted module refuses the public method
    handle = RemovableHandle(table)
    table[handle.id] = Transient(function)
    return handle


def has_step_hooks(optimizer: object) -> bool:
    """False for a wrapper that skipped `Optimizer.__init__`."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")
