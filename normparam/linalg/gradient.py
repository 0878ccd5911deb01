"""The power estimate's factor with its derivative written out, which halves the kernels.

Autograd's own derivative of the same estimate serves wherever this cannot: see `NormSpec.apply`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from normparam._torch.runtime import direct_apply, is_eager, rows_of_length
from normparam.linalg.constants import constants
from normparam.linalg.estimate import NULL, longer
from normparam.linalg.matrix import as_matrix, no_autocast, times, unflatten, working_matrix


@constants
def _root(rows: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((1, 1), math.sqrt(rows), dtype=dtype, device=device)


def _factor(
    weight: Tensor, vectors: Tensor, target: Tensor, correction: Tensor, dim: int
) -> tuple[Tensor, ...]:
    """`scale_factor` of `power_sigma` in nine kernels, then what its derivative is made of."""
    matrix = as_matrix(weight, dim)
    rows, lengths = matrix.shape[0], matrix.new_empty(2)
    leading = rows_of_length(vectors[:1], _root(rows, matrix.dtype, matrix.device))
    image = leading.nan_to_num_(0.0, 0.0, 0.0).mm(matrix)
    first, second = lengths.unbind()
    torch.linalg.vector_norm(image, out=first)
    torch.linalg.vector_norm(matrix, out=second)
    size, floored = lengths.max(0, keepdim=True)  # sigma * sqrt(rows), and whether it is the floor
    torch.threshold_(size, NULL, math.sqrt(rows))  # a zero weight is divided by 1
    # sigma * correction in one kernel. `beta` adds nothing to a finite size, and turns one that has
    # overflowed into NaN, where infinity would silently scale the weight to zero.
    divisor = torch.addr(size, size, correction, beta=-1e-30, alpha=rows**-0.5)
    return target / divisor[0], size, floored, leading, image


class _Normalize(torch.autograd.Function):
    """`weight * factor`. Or, kept `apart`, a constant factor and the product divided by it."""

    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        state: tuple[Tensor, Tensor, Tensor],
        dim: int,
        apart: list[Tensor] | None,
    ) -> Tensor:
        factor, *parts = _factor(weight, *state, dim)
        ctx.dim, ctx.apart = dim, apart is not None
        ctx.save_for_backward(weight, factor, *parts)
        if apart is None:
            return times(weight, factor)
        apart.append(factor)
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        """`factor * (G - <G, W> Q / size**2)`, where Q is half the derivative of `size**2`."""
        weight, factor, size, floored, leading, image = ctx.saved_tensors
        matrix, slope = working_matrix(weight, ctx.dim), working_matrix(grad, ctx.dim)
        wide = matrix.shape[0] <= matrix.shape[1]
        factor = None if ctx.apart else factor
        if torch.is_grad_enabled():  # a second derivative needs these as functions of the weight
            with no_autocast(weight.device):
                image = leading.mm(matrix if wide else matrix.mT)
                saved, (size, floored) = size, longer(image, matrix)
            size = torch.threshold(size, NULL, math.sqrt(leading.shape[1]))
            factor = (size.detach() if factor is None else factor * saved) / size
        # Q is the matrix itself or `leading * image`. The share of the other one comes to zero.
        squares = (size.expand(2) * size).scatter_(0, floored, math.inf)
        whole, outer = (slope.reshape(-1).dot(matrix.reshape(-1)) / squares).unbind()
        column, row = (leading * outer, image) if wide else (image, leading * outer)
        in_place = is_eager(grad) and not torch.is_grad_enabled()
        add = Tensor.addcmul_ if in_place else Tensor.addcmul
        # Kept apart, the weight is shown to one product only, whose gradient nobody else holds.
        result = (add if ctx.apart else Tensor.addcmul)(slope, matrix, whole, value=-1)
        result = add(result, column.mT, row, value=-1)
        result = unflatten(result, weight.shape, ctx.dim)
        if factor is not None:
            in_place = in_place and result.dtype == weight.dtype and weight.is_contiguous()
            result = result.mul_(factor) if in_place else times(result, factor, weight)
        return result, None, None, None


_apply = direct_apply(_Normalize)


def normalized(weight: Tensor, state: tuple[Tensor, Tensor, Tensor], dim: int) -> Tensor:
    """A real weight of moderate size, normalized. `state` is vectors, target and correction."""
    if weight.requires_grad and torch.is_grad_enabled():
        return _apply(weight, state, dim, None)
    return times(weight, _factor(weight, *state, dim)[0])


def factored(
    weight: Tensor, state: tuple[Tensor, Tensor, Tensor], dim: int
) -> tuple[Tensor, Tensor]:
    """Two tensors whose product is `normalized`, in value and in every derivative."""
    if weight.requires_grad and torch.is_grad_enabled():
        factor: list[Tensor] = []
        return _apply(weight, state, dim, factor), factor[0]
    return weight, _factor(weight, *state, dim)[0]
