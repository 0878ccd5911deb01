"""The power estimate's factor with its derivative written out, in as few operations as we know.

On small layers, and on a GPU, a step costs what the host takes to issue it. So views count here as
kernels do. Autograd's own derivative of the same estimate serves wherever this cannot: see
`NormSpec.apply`.

With `size` for sigma times the root of the short side, the weight's gradient is
`factor * (G - <G, W> Q / size**2)`. G is that of the normalized weight. Q is half the derivative of
`size**2`: the weight itself where the floor decides, else the outer product `leading * image`.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional

from normparam._torch.runtime import direct_apply, is_eager, is_wanted, rows_of_length
from normparam.linalg.constants import eager_constants
from normparam.linalg.estimate import NULL, longer
from normparam.linalg.matrix import no_autocast, times, unflatten, working_matrix

Stored = tuple[Tensor, Tensor, Tensor]
"""A norm's vectors, target and correction."""


class _Estimate(NamedTuple):
    factor: Tensor
    size: Tensor
    along: Tensor
    """The length of `image`. It is under `size` where the floor, the Frobenius norm, decides."""
    leading: Tensor
    image: Tensor


@eager_constants
def _root(rows: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((1, 1), math.sqrt(rows), dtype=dtype, device=device)


def _estimate(matrix: Tensor, state: Stored) -> _Estimate:
    """`scale_factor` of `power_sigma`, in nine kernels. The factor has shape (1, 1)."""
    vectors, target, correction = state
    rows, columns = matrix.shape
    short = rows if rows <= columns else columns
    leading = rows_of_length(vectors[:1], _root(short, matrix.dtype, matrix.device))
    leading.nan_to_num_(0.0, 0.0, 0.0)
    image = leading.mm(matrix) if rows <= columns else functional.linear(leading, matrix)
    along, floor = vector_norm(image, 2, 1), vector_norm(matrix)
    size = torch.threshold_(along.maximum(floor), NULL, math.sqrt(short))  # zero is divided by 1
    # sigma * correction in one kernel. `beta` adds nothing to a finite size, and turns one that has
    # overflowed into NaN, where infinity would silently scale the weight to zero.
    divisor = torch.addr(size, size, correction, beta=-1e-30, alpha=short**-0.5)
    return _Estimate(target.div(divisor), size, along, leading, image)


def _differentiable(matrix: Tensor, saved: _Estimate) -> _Estimate:
    """The same values as functions of the weight, for a second derivative."""
    with no_autocast(matrix.device):
        image = saved.leading.mm(matrix if matrix.shape[0] <= matrix.shape[1] else matrix.mT)
        size, is_floor = longer(image, matrix)
    size = torch.threshold(size, NULL, math.sqrt(min(matrix.shape)))
    factor = saved.factor * saved.size / size
    return _Estimate(factor, size, size.detach() * (1 - is_floor), saved.leading, image)


def _radial(inner: Tensor, found: _Estimate, wide: bool) -> tuple[Tensor, Tensor, Tensor]:
    """`-inner * Q / size**2`: the share of the weight to subtract, and two rows' outer product."""
    size = found.size
    share = inner.div(size).div(size)
    is_along = found.along.floor_divide(size.detach() if size.requires_grad else size)
    floored = share.addcmul(share, is_along, value=-1)
    leading = found.leading.mul(floored.sub(share))
    return (floored, leading, found.image) if wide else (floored, found.image, leading)


class _Normalize(torch.autograd.Function):
    """`weight * factor`. Or, kept `apart`, a constant factor and the product divided by it."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, state: Stored, dim: int, apart: list[Tensor] | None
    ) -> Tensor:
        found = _estimate(working_matrix(weight, dim), state)
        ctx.dim, ctx.apart, ctx.found = dim, apart is not None, found
        ctx.save_for_backward(weight)
        if apart is None:
            return _scaled(weight, found.factor)
        apart.append(found.factor)
        return weight.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        (weight,), found = ctx.saved_tensors, ctx.found
        matrix, slope = working_matrix(weight, ctx.dim), working_matrix(grad, ctx.dim)
        factor = None if ctx.apart else found.factor
        if torch.is_grad_enabled():
            constant, found = found.factor, _differentiable(matrix, found)
            factor = found.factor / constant if ctx.apart else found.factor
        inner = slope.reshape(-1).dot(matrix.reshape(-1))
        floored, column, row = _radial(inner, found, matrix.shape[0] <= matrix.shape[1])
        in_place = is_eager(grad) and not torch.is_grad_enabled()
        add = Tensor.addcmul_ if in_place else Tensor.addcmul
        # Kept apart, the weight is shown to one product only, whose gradient nobody else holds.
        result = (add if ctx.apart else Tensor.addcmul)(slope, matrix, floored, value=-1)
        result = add(result, column.t(), row)
        in_place = in_place and result.dtype == weight.dtype and weight.is_contiguous()
        if factor is not None and in_place:
            result, factor = result.mul_(factor), None
        result = unflatten(result, weight.shape, ctx.dim)
        return result if factor is None else _scaled(result, factor, weight), None, None, None


class _Linear(torch.autograd.Function):
    """A Linear layer that never forms its weight, nor the gradient G of that."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, state: Stored
    ) -> Tensor:
        ctx.found, product = _estimate(weight, state), functional.linear(input, weight)
        ctx.save_for_backward(input, weight, product)
        return _with_bias(product, ctx.found.factor, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, Any, Any, None]:
        input, weight, product = ctx.saved_tensors
        found, again = ctx.found, torch.is_grad_enabled()
        wants_input, wants_weight, wants_bias, _ = ctx.needs_input_grad
        wants_weight = wants_weight and is_wanted(ctx, 1)
        if again:
            found = _differentiable(weight, found)
        rows, columns = weight.shape
        shape = input.shape
        if len(shape) != 2:
            input, grad = input.reshape(-1, columns), grad.reshape(-1, rows)
        scaled, to_input, to_weight = grad.mul(found.factor), None, None
        if wants_input:
            to_input = scaled.mm(weight) if len(shape) == 2 else scaled.mm(weight).reshape(shape)
        if wants_weight:
            product = functional.linear(input, weight) if again else product
            inner = scaled.reshape(-1).dot(product.reshape(-1))  # factor * <G, W>
            floored, column, row = _radial(inner, found, rows <= columns)
            # The outer product is one more sample in the batch.
            to_weight = torch.cat([scaled, column]).t().mm(torch.cat([input, row]))
            add = Tensor.addcmul if again or not is_eager(grad) else Tensor.addcmul_
            to_weight = add(to_weight, weight, floored, value=-1)
        return to_input, to_weight, grad.sum(0) if wants_bias else None, None


def _scaled(tensor: Tensor, factor: Tensor, like: Tensor | None = None) -> Tensor:
    return times(tensor, factor if tensor.ndim > 1 else factor[0], like)


def _with_bias(product: Tensor, factor: Tensor, bias: Tensor | None) -> Tensor:
    factor = factor if product.ndim > 1 else factor[0]
    return product * factor if bias is None else torch.addcmul(bias, product, factor)


_normalize, _linear = direct_apply(_Normalize), direct_apply(_Linear)


def covers(dtype: torch.dtype, state: Stored) -> bool:
    """Whether the state is all in the working `dtype`, and needs no gradient."""
    vectors, target, correction = state
    return vectors.dtype is target.dtype is correction.dtype is dtype and not target.requires_grad


def _is_permutable(weight: Tensor, dim: int) -> bool:
    """Whether it is channels-last with its vectors on the rows, so the columns' order is free."""
    if dim or weight.ndim < 4 or weight.stride(1) != 1 or weight.is_contiguous():
        return False
    return len(weight) ** 2 <= weight.numel() and weight.movedim(1, -1).is_contiguous()


def normalized(weight: Tensor, state: Stored, dim: int) -> Tensor:
    """A real weight that is safe to square, normalized."""
    if _is_permutable(weight, dim):
        return normalized(weight.movedim(1, -1), state, dim).movedim(-1, 1)
    if weight.requires_grad and torch.is_grad_enabled():
        return _normalize(weight, state, dim, None)
    return _scaled(weight, _estimate(working_matrix(weight, dim), state).factor)


def factored(weight: Tensor, state: Stored, dim: int) -> tuple[Tensor, Tensor]:
    """Two tensors whose product is `normalized`, in value and in every derivative."""
    if _is_permutable(weight, dim):
        moved, scale = factored(weight.movedim(1, -1), state, dim)
        return moved.movedim(-1, 1), scale
    if weight.requires_grad and torch.is_grad_enabled():
        factor: list[Tensor] = []
        return _normalize(weight, state, dim, factor), factor[0][0]
    return weight, _estimate(working_matrix(weight, dim), state).factor[0]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None, state: Stored) -> Tensor:
    """`functional.linear` with the `normalized` weight, which is float32 or float64."""
    if weight.requires_grad and torch.is_grad_enabled():
        return _linear(input, weight, bias, state)
    return _with_bias(functional.linear(input, weight), _estimate(weight, state).factor, bias)
