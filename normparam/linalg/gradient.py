"""The power estimate's factor with its derivative written out, which halves the kernels.

Autograd's own derivative of the same estimate serves wherever this cannot: see `NormSpec.apply`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import threshold

from normparam._torch.runtime import direct_apply, is_eager
from normparam.linalg.estimate import NULL, Estimate, longer, power_estimate
from normparam.linalg.matrix import as_matrix, no_autocast, times, unflatten, working_matrix


def _longer(image: Tensor, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`longer` in three kernels, and with no derivative."""
    lengths = image.new_empty(2)
    first, second = lengths.unbind()
    torch.linalg.vector_norm(image, out=first)
    torch.linalg.vector_norm(matrix, out=second)
    return lengths.max(0, keepdim=True)


def _factor(
    weight: Tensor, vectors: Tensor, target: Tensor, correction: Tensor, dim: int
) -> tuple[Tensor, Estimate]:
    matrix = as_matrix(weight, dim)
    size, floored, leading, image = power_estimate(matrix, vectors, _longer)
    root = math.sqrt(matrix.shape[0])
    size = threshold(size, NULL, root)  # a zero weight is divided by 1
    # size * correction / root in one kernel. `beta` adds nothing to a finite size, and turns one
    # that has overflowed into NaN, where infinity would silently scale the weight to zero.
    divisor = torch.addr(size, size, correction, beta=-1e-30, alpha=1 / root)
    return target / divisor[0], Estimate(size, floored, leading, image)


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
        factor, estimate = _factor(weight, *state, dim)
        ctx.dim, ctx.apart = dim, apart is not None
        ctx.save_for_backward(weight, factor, *estimate)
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
            size = threshold(size, NULL, math.sqrt(leading.shape[1]))
            factor = (size.detach() if factor is None else factor * saved) / size
        # Q is the matrix itself or `leading * image`. The share of the other one comes to zero.
        squares = (size.expand(2) * size).scatter_(0, floored, math.inf)
        whole, outer = (slope.reshape(-1).dot(matrix.reshape(-1)) / squares).unbind()
        column, row = (leading * outer, image) if wide else (image, leading * outer)
        result = torch.addcmul(slope, matrix, whole, value=-1)
        if is_eager(grad):
            result.addcmul_(column.mT, row, value=-1)
        else:
            result = torch.addcmul(result, column.mT, row, value=-1)
        result = unflatten(result, weight.shape, ctx.dim)
        return (result if factor is None else times(result, factor, weight)), None, None, None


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
