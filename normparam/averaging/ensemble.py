"""Running every average on one input."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normparam._torch.runtime import map_leaves


def _stack_leaves(*leaves: Any) -> Any:
    return torch.stack(leaves) if isinstance(leaves[0], Tensor) else leaves[0]


def run_all(
    template: nn.Module,
    tensors: dict[str, Tensor],
    models: Callable[[], list[nn.Module]],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`vmap` of `template` over stacked `tensors`, or a loop over `models` where torch has none."""

    def call(row: dict[str, Tensor]) -> Any:
        return torch.func.functional_call(template, row, args, kwargs)

    if tensors and not any(isinstance(m, nn.RNNBase | nn.RNNCellBase) for m in template.modules()):
        try:
            return torch.vmap(call, randomness="different")(tensors)
        except (RuntimeError, ValueError):
            pass  # No batching rule, or a branch on a value. A real error recurs in the loop.
    return map_leaves(_stack_leaves, *[model(*args, **kwargs) for model in models()])
