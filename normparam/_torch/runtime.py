"""What torch is doing right now: tracing, transforming, or running a backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map
from torch.utils.hooks import RemovableHandle

F = TypeVar("F", bound=Callable[..., Any])

_PLAIN = (Tensor, nn.Parameter)
_transforming = torch._C._are_functorch_transforms_active
_dispatch_modes = torch._C._len_torch_dispatch_stack
_tracing = torch._C._is_tracing
_batched = torch._C._functorch.is_legacy_batchedtensor

foreach_copy_ = torch._foreach_copy_
map_leaves = tree_map


def is_concrete(tensor: Tensor) -> bool:
    """Whether `tensor` is ordinary data, with no compiler, tracer or transform looking on."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in _PLAIN
        or _transforming()
        or _dispatch_modes()
        or _tracing()
        or forward_ad._current_level >= 0
        or _batched(tensor)
    )


def is_optimizing() -> bool:
    """Whether `torch.compile` is tracing, and not for an export."""
    return torch.compiler.is_dynamo_compiling() and not torch.compiler._is_exporting_flag


def is_known_smaller(size: int, other: int) -> bool:
    """`size < other` while compiling, or False where a dynamic size would need a guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(size < other)


def uncompiled(function: F) -> F:
    """`torch.compiler.disable`, without importing the compiler until the first call."""
    return cast(F, functools.wraps(function)(_disable_dynamo(function)))


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without its Python preamble, which only serves `torch.func`."""
    return cast(Callable[..., Tensor], super(torch.autograd.Function, function).apply)  # type: ignore[misc]


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the current backward pass ends, or now if the engine is not running."""
    if torch._C._current_graph_task_id() == -1:
        callback()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def on_accumulate(parameter: Tensor, hook: Callable[[Tensor], None]) -> RemovableHandle:
    """Call `hook` when a gradient arrives, even if the parameter is frozen for now."""
    wanted = parameter.requires_grad
    parameter.requires_grad_(True)
    try:
        handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(hook)
        # `swap_tensors` leaves the table on the object but its C++ half on the old tensor.
        parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks
    finally:
        parameter.requires_grad_(wanted)
    return handle
