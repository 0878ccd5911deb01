"""Running every average on one input."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normparam._torch.runtime import map_leaves
from normparam.averaging.attributes import has_own_modes
from normparam.averaging.tracker import Tracker
from normparam.linalg.matrix import autocast_off
from normparam.weights.computed import refresh_all

_NO_MEMORY = re.compile("out of memory|allocate memory|not enough memory|ALLOC_FAILED")


def _stack_leaves(*leaves: Any) -> Any:
    return torch.stack(leaves) if isinstance(leaves[0], Tensor) else leaves[0]


def _maps(layer: nn.Module) -> bool:
    """Not a recurrent layer, nor one that may cache or merge its weights on entering eval mode."""
    return not (has_own_modes(layer) or isinstance(layer, nn.RNNBase | nn.RNNCellBase))


@autocast_off()
def _stacked(tracker: Tracker, model: Callable[[int], nn.Module]) -> dict[str, Tensor]:
    if not tracker.options.folded:  # each average has spectral-norm state of its own
        parameters, buffers = torch.func.stack_module_state([*map(model, range(tracker.count))])
        return {**parameters, **buffers}
    tensors = {}
    for tracked in tracker.stored:
        rows = tracked.rows
        if not tracker.started or tracked.mask() is not None:
            rows = torch.stack([tracker.value(tracked, index) for index in range(tracker.count)])
        rows = rows.to(tracked.device, tracked.dtype)
        tensors[tracked.name] = rows.expand(tracker.count, *tracked.shape)
    return tensors


def run_all(
    tracker: Tracker,
    model: Callable[[int], nn.Module],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`vmap` of the first model over the stack, or a loop over the models where that cannot be."""
    template = model(0)

    def call(row: dict[str, Tensor]) -> Any:
        return torch.func.functional_call(template, row, args, kwargs)

    tracker.follow()
    # A capturable average's model has a hook that writes to its tensors.
    plain = not (tracker.options.capturable or any(tracker.attributes))
    if tracker.stored and plain and all(map(_maps, template.modules())):
        try:
            return torch.vmap(call, randomness="different")(_stacked(tracker, model))
        except (RuntimeError, ValueError) as error:
            # No batching rule, or a branch on a value. A fault of the model's recurs in the loop.
            if isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
                raise
        finally:
            refresh_all(template.modules())
    return map_leaves(_stack_leaves, *[model(at)(*args, **kwargs) for at in range(tracker.count)])
