"""Spectral normalization as pure functions: nothing here keeps state or installs a hook."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from normparam._checks import check_count, check_positive
from normparam.linalg.batched import Job, next_states
from normparam.linalg.matrix import check_weight, sides
from normparam.linalg.spec import NormSpec
from normparam.linalg.state import State
from normparam.spectral.sync.registry import registry
from normparam.spectral.sync.untrained import jobs_outside

__all__ = ["advance_buffers", "init_state", "normalize", "power_step"]


def _check_state(weight: Tensor, state: Tensor, dim: int) -> None:
    check_weight(weight, dim)
    size = min(sides(weight.shape, dim))
    if state.ndim != 2 or state.shape[1] != size or not min(size, 1) <= state.shape[0] <= size:
        raise ValueError(
            f"State of shape {tuple(state.shape)} does not fit a weight of shape "
            f"{tuple(weight.shape)} with dim={dim}. Make it with init_state(weight, dim={dim})."
        )


def init_state(weight: Tensor, *, dim: int = 0, block_size: int = 8) -> Tensor:
    """Converged state for `weight`: its leading singular vectors on the short side, as rows.

    The state is at least float32. No random number is drawn from the global generator.

    Args:
        weight: a floating-point or complex tensor.
        dim: the axis that forms the matrix's rows; the rest are flattened.
        block_size: how many vectors to track, at most the short side.

    >>> init_state(torch.ones(100, 30)).shape
    torch.Size([8, 30])
    """
    check_weight(weight, dim)
    return NormSpec(dim).converged(weight, check_count("block_size", block_size)).vectors


def power_step(weight: Tensor, state: Tensor, *, dim: int = 0) -> Tensor:
    """New state after one block iteration on `weight`. A non-finite weight leaves it as it was.

    On a fixed weight, the estimate of the norm never falls.
    """
    _check_state(weight, state, dim)
    blank = NormSpec(dim).blank_state(weight, 1)
    # No weight has a fingerprint of NaN, so every finite one counts as moved.
    start = State(state.detach().clone(), blank.fingerprint * torch.nan, blank.correction)
    return next_states([Job(NormSpec(dim), weight.detach(), start)], "other")[0].vectors


def normalize(
    weight: Tensor, state: Tensor, target: Tensor | float = 1.0, *, dim: int = 0, clip: bool = False
) -> Tensor:
    """`weight * target / sigma`, differentiable to any order in the weight and the target.

    For any state, the result's norm lies between `target` and `target * sqrt(short side)`; for
    converged state it is `target`. With `clip`, a weight under the target is returned unchanged.

    >>> weight = torch.diag(torch.tensor([4.0, 1.0]))
    >>> normalize(weight, init_state(weight)).diagonal()
    tensor([1.0000, 0.2500])
    """
    _check_state(weight, state, dim)
    if not isinstance(target, Tensor):
        target = check_positive("target", target)
    return NormSpec(dim, clip).apply(weight, state, target)


def advance_buffers(
    model: nn.Module, params: Mapping[str, Tensor], buffers: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A copy of `buffers` whose spectral-norm state has followed `params` by one advance.

    Nothing is written: `model` only says where the parametrizations are. As in
    `functional_call`, a parameter that is left out is read from the model. Works under `vmap`.

    Args:
        model: the module that `functional_call` is given.
        params: the parameters after the update, by name.
        buffers: the buffers before it, by name.
    """
    jobs = jobs_outside(model, {**params, **buffers})
    if not torch.compiler.is_compiling():  # its guards would read a weak dictionary
        for path in jobs:
            if record := registry.records.get(model.get_submodule(path)):
                record.is_called = True
    keys = [f"{path}.{field}" for path in jobs for field in State._fields]
    # Cloned, because a group's results are views of one tensor.
    fresh = [tensor.clone() for state in next_states([*jobs.values()], "other") for tensor in state]
    return {**buffers, **dict(zip(keys, fresh, strict=True))}
