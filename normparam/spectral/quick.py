"""The power estimate for ordinary eager code on a CPU, in a fraction of the operations.

There a scalar can be read for free, so the rare cases (an active floor, extreme scales, clipping)
are tested for and handed to the general formula, rather than computed on every call. Whatever
needs more than a first derivative in reverse mode is handed over too.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam._torch.runtime import direct_apply, is_concrete
from normparam.functional.matrix import flatten
from normparam.functional.recipe import Recipe

_DTYPES = (torch.float32, torch.float64)


class Measured(NamedTuple):
    """`factor` scales the weight, and its gradient is `-factor * outer(left, right) / square`."""

    factor: float
    square: float
    left: Tensor
    right: Tensor
    recipe: Recipe
    leading: Tensor
    target: float


def measure(recipe: Recipe, weight: Tensor, state: dict[str, Any]) -> Measured | None:
    """The scale factor as a number, or None where the general formula is needed."""
    vectors, target = state.get("vectors"), state.get("target")
    if (
        vectors is None
        or target is None
        or recipe.conv is not None
        or not is_concrete(weight)
        or not weight.is_cpu
        or weight.dtype not in _DTYPES
        or vectors.dtype is not weight.dtype
        or target.requires_grad
        or not weight.numel()
    ):
        return None
    matrix = flatten(weight.detach(), recipe.dim)
    rows, columns = matrix.shape
    leading = torch.select_copy(vectors, 0, 0)  # the buffer may advance before the backward pass
    if rows <= columns:
        left = leading
        right = image = matrix.t().mv(leading)
        floor = torch.linalg.vector_norm(matrix, dim=1).max().item()
    else:
        right = leading
        left = image = matrix.mv(leading)
        floor = _longest_column(matrix)
    square, length = image.dot(image).item(), leading.dot(leading).item()
    if not (1e-20 < square < 1e20 and 0.25 < length < 4):
        return None
    sigma = math.sqrt(square / length)
    goal = abs(target.item())
    # One row is its own floor, up to rounding.
    if not floor <= sigma * (1 + 1e-6 * (1 in (rows, columns))) or (recipe.clip and sigma <= goal):
        return None
    goal /= state["correction"].item()
    return Measured(goal / sigma, square, left, right, recipe, leading, goal)


def _longest_column(matrix: Tensor) -> float:
    # Batch norm has torch's one quick reduction down columns that needs no temporary.
    mean, variance = torch.batch_norm_update_stats(matrix, None, None, 0.0)
    return math.sqrt(len(matrix) * variance.addcmul_(mean, mean).max().item())


def _general(weight: Tensor, measured: Measured) -> Tensor:
    recipe = measured.recipe._replace(clip=False)
    scaled = recipe.apply(weight, measured.leading[None], abs(measured.target))
    return scaled if measured.target >= 0 else -scaled


def _by_autograd(ctx: Any, output_of: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The backward pass through the general formula, for when it is itself being transformed."""
    graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Views, so that a tensor which also feeds another input is differentiated here only once.
        inputs = [
            None if tensor is None else tensor.view_as(tensor) for tensor in ctx.saved_tensors
        ]
        output = output_of(*inputs)
    needs = ctx.needs_input_grad[: len(inputs)]
    wanted: list[Any] = [tensor for tensor, need in zip(inputs, needs, strict=True) if need]
    grads = iter(torch.autograd.grad(output, wanted, grad, create_graph=graph))
    return (*[next(grads) if need else None for need in needs], None)


def _is_first_order(grad: Tensor) -> bool:
    return not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")) and is_concrete(grad)


class _Scale(torch.autograd.Function):
    """`weight * factor`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, measured: Measured) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.measured = measured
        return weight * measured.factor

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        measured: Measured = ctx.measured
        if not _is_first_order(grad) or grad.is_sparse:
            return _by_autograd(ctx, lambda weight: _general(weight, measured), grad)
        (weight,) = ctx.saved_tensors
        factor, dim = measured.factor, measured.recipe.dim
        along = grad.reshape(-1).dot(weight.reshape(-1)).item()
        result = torch.addr(
            flatten(grad, dim),
            measured.left,
            measured.right,
            beta=factor,
            alpha=-factor * along / measured.square,
        )
        if dim == 0:
            return result.reshape(weight.shape), None
        return result.reshape(weight.movedim(dim, 0).shape).movedim(0, dim), None


class _Tap(torch.autograd.Function):
    """The weight itself, for a caller that scales its input instead and shows this to nobody.

    The gradient that comes back is therefore ours alone, and takes the rank-1 term in place.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, measured: Measured) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.measured = measured
        return weight

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        measured: Measured = ctx.measured
        if not _is_first_order(grad):
            return _by_autograd(ctx, lambda w: _general(w, measured) / measured.factor, grad)
        grad = grad.contiguous()
        _add_rank_one(grad.view(len(measured.left), -1), ctx.saved_tensors[0], measured)
        return grad, None


def _add_rank_one(grad: Tensor, weight: Tensor, measured: Measured) -> None:
    along = grad.ravel().dot(weight.ravel()).item()
    grad.addr_(measured.left, measured.right, alpha=-along / measured.square)


def _linear_weight_grad(
    grad: Tensor, input: Tensor, weight: Tensor, input_grad: Tensor | None, measured: Measured
) -> Tensor:
    factor, size = measured.factor, weight.numel()
    if input_grad is None or input.numel() >= size:
        result = torch.addmm(weight, grad.t(), input, beta=0, alpha=factor)
        _add_rank_one(result, weight, measured)
        return result
    # The input's gradient gives the same inner product as the weight's, from fewer entries.
    alpha = -input_grad.ravel().dot(input.ravel()).item() / measured.square
    if size > 16 * max(input.numel(), 4096):
        # The rank-1 term rides along as one more row of the batch.
        rows = torch.vstack([grad * factor, measured.left * alpha])
        return rows.t().mm(torch.vstack([input, measured.right]))
    result = torch.addmm(weight, grad.t(), input, beta=0, alpha=factor)
    return result.addr_(measured.left, measured.right, alpha=alpha)


class _Linear(torch.autograd.Function):
    """`linear(input, weight * factor, bias)` on 2-D input, with no weight-sized temporary."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, measured: Measured
    ) -> Tensor:
        ctx.save_for_backward(input, weight, bias)
        ctx.measured = measured
        if bias is None:
            return input.mm(weight.t()).mul_(measured.factor)
        return torch.addmm(bias, input, weight.t(), alpha=measured.factor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        measured: Measured = ctx.measured
        if not _is_first_order(grad):
            linear = torch.nn.functional.linear
            return _by_autograd(ctx, lambda x, w, b: linear(x, _general(w, measured), b), grad)
        input, weight, _ = ctx.saved_tensors
        for_input, for_weight, for_bias, _ = ctx.needs_input_grad
        factor = measured.factor
        # With beta=0 the first argument is not read: this is a scaled product in one call.
        input_grad = torch.addmm(input, grad, weight, beta=0, alpha=factor) if for_input else None
        weight_grad = None
        if for_weight:
            weight_grad = _linear_weight_grad(grad, input, weight, input_grad, measured)
        return input_grad, weight_grad, grad.sum(0) if for_bias else None, None


scale = direct_apply(_Scale)
_tap = direct_apply(_Tap)
_linear = direct_apply(_Linear)


def _is_ordinary(input: Tensor, weight: Tensor) -> bool:
    return (
        type(input) is Tensor
        and not input.is_nested
        and input.layout is torch.strided
        and input.dtype is weight.dtype
        and not torch.is_autocast_enabled("cpu")
    )


def operands(
    recipe: Recipe, state: dict[str, Any], input: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor] | None:
    """A convolution's input and kernel with the factor on the input, where that is the smaller."""
    if recipe.dim != 0 or not _is_ordinary(input, weight) or input.numel() >= weight.numel():
        return None
    measured = measure(recipe, weight, state)
    if measured is None or not 1e-6 < abs(measured.factor) < 1e6:
        return None
    return input * measured.factor, _tap(weight, measured)


def linear(
    recipe: Recipe, state: dict[str, Any], input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor | None:
    """A normalized linear layer's output, or None where the weight has to be formed."""
    if (
        recipe.dim != 0
        or not _is_ordinary(input, weight)
        or weight.ndim != 2
        or (measured := measure(recipe, weight, state)) is None
    ):
        return None
    if input.ndim == 2:
        return _linear(input, weight, bias, measured)
    output = _linear(input.reshape(-1, input.shape[-1]), weight, bias, measured)
    return output.view(*input.shape[:-1], len(weight))
