"""Spectral normalization as three pure functions."""

from __future__ import annotations

import math
import numbers

import torch
from torch import Tensor

from normparam.functional.iteration import step
from normparam.functional.matrix import (
    check_weight,
    double,
    flatten,
    no_autocast,
    sides,
    working_dtype,
)
from normparam.functional.recipe import Recipe


def check_count(name: str, value: int, least: int = 1) -> int:
    """`value` as an int, or an error unless it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name}={value!r} is not allowed. Pass an integer of {least} or more.")
    return int(value)


def check_positive(name: str, value: object, also: str = "") -> float:
    """`value` as a float, or an error unless it is a positive, finite number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        number = math.nan
    else:
        number = float(value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name}={value!r} is not allowed. Pass a positive, finite number{also}.")
    return number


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
    return Recipe(dim).converged(weight, check_count("block_size", block_size)).vectors


def singular_pair(weight: Tensor, dim: int) -> tuple[Tensor, Tensor, float]:
    """The leading left and right singular vectors of the flattened weight, and their value."""
    matrix = double(flatten(weight.detach(), dim))
    short = init_state(matrix, block_size=1)[0].conj().resolve_conj()
    if matrix.shape[0] <= matrix.shape[1]:
        u, v = short, torch.nn.functional.normalize(matrix.mH @ short, dim=0, eps=1e-300)
    else:
        v = short.conj().resolve_conj()
        u = torch.nn.functional.normalize(matrix @ v, dim=0, eps=1e-300)
    return u, v, float(torch.vdot(u, matrix @ v).real)


def power_step(weight: Tensor, state: Tensor, *, dim: int = 0) -> Tensor:
    """New state after one block iteration on `weight`. A non-finite weight leaves it as it was.

    On a fixed weight, the estimate of the norm never falls.
    """
    _check_state(weight, state, dim)
    state = state.detach().to(working_dtype(weight.dtype))
    if weight.numel() == 0:
        return state.clone()
    with no_autocast(weight.device):
        fresh = step(Recipe(dim).operator(weight.detach()), state)
    return torch.where(weight.isfinite().all(), fresh, state)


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
    return Recipe(dim, clip).apply(weight, state, target)
