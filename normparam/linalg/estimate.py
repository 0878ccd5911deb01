"""The power estimate of a weight or its chunks, and the factor that takes it to a target."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import threshold

from normparam._torch.fused import lengths
from normparam._torch.runtime import is_optimizing, is_transforming
from normparam.linalg.constants import constants
from normparam.linalg.matrix import as_matrix, as_unit, peak_of, real_dtype, working_matrix

NULL = 1e-18
"""A length under this counts as zero: its square is about the smallest normal float32."""


class Sigma(NamedTuple):
    """A norm as `size * unit`. Kept apart, neither overflows when squared or differentiated."""

    size: Tensor
    """With one entry for each weight."""
    unit: Tensor | float
    """Carries no gradient."""

    def __float__(self) -> float:
        return float(self.size) * float(self.unit)

    @staticmethod
    def joined(parts: Sequence[Sigma]) -> Sigma:
        """Those of several weights as one."""
        if len(parts) == 1:
            return parts[0]
        units = [part.unit * torch.ones_like(part.size) for part in parts]
        return Sigma(torch.cat([part.size for part in parts]), torch.cat(units))


def direction(vectors: Tensor, dtype: torch.dtype) -> Tensor:
    """The first row at unit length, whatever the state holds; zero if it has no direction."""
    row = vectors[:1].to(dtype)
    return torch.nan_to_num(row / torch.linalg.vector_norm(row), 0.0, 0.0, 0.0)


def longer(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The larger of two tensors' lengths, and its index. Only that one gets a gradient."""
    # From squares, because the second derivative of torch's norm is NaN at zero.
    flat = [
        (x.mT if x.ndim == 2 and not x.is_contiguous() else x).reshape(-1) for x in (first, second)
    ]
    square, index = torch.stack([x.conj().dot(x).real for x in flat]).max(0, keepdim=True)
    return threshold(square, NULL**2, 1.0).sqrt() * (square > NULL**2), index


class _RowTimes(torch.autograd.Function):
    """`row @ matrix`, for a compiled graph.

    Inductor's `mv` is slow on a convolution's weight, and it fuses no `mm` into a derivative.
    """

    @staticmethod
    def forward(ctx: Any, row: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(row.conj())
        return row.mm(matrix)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, ctx.saved_tensors[0].reshape(-1, 1) * grad


def power_sigma(matrix: Tensor, vectors: Tensor, safe_to_square: bool) -> Sigma:
    """`|u A| / |u|` for the leading vector u, floored by the root mean square of A's row lengths.

    Both are lower bounds on the norm, and the floor is at least `norm / sqrt(rows)`. Unless its
    entries are `safe_to_square`, the matrix is rescaled first.
    """
    root, unit = math.sqrt(matrix.shape[0]), 1.0 if safe_to_square else peak_of(matrix)
    matrix = matrix if safe_to_square else matrix / unit
    row = direction(vectors, matrix.dtype) * root
    if is_optimizing() and not is_transforming():
        image = _RowTimes.apply(row, matrix)  # type: ignore[no-untyped-call]
    else:
        image = matrix.mT.mv(row[0])
    return Sigma(longer(image, matrix)[0] / root, unit)


@constants
def _roots(counts: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(counts, dtype=dtype, device=device).sqrt()


def power_sigmas(
    weights: Sequence[Tensor], dims: Sequence[int], vectors: Sequence[Tensor]
) -> Sigma:
    """`power_sigma` of weights of one dtype that are safe to square, with no gradient."""
    dtype = real_dtype(weights[0].dtype)
    leading = [block[:1] for block in vectors]
    images = [u.mm(as_matrix(w, dim)) for w, dim, u in zip(weights, dims, leading, strict=True)]
    found = [*lengths(leading + images, 2, dtype), *lengths(weights, 2, dtype)]
    before, after, whole = torch.stack(found).view(3, -1)
    floor = whole / _roots(tuple(u.shape[1] for u in leading), dtype, whole.device)
    return Sigma((after / before).nan_to_num_(0.0, 0.0, 0.0).maximum(floor), 1.0)


def scale_factor(sigma: Sigma, target: Tensor, correction: Tensor | None, clip: bool) -> Tensor:
    """What to multiply a weight of norm `sigma` by. It works entry by entry.

    A zero weight is divided by 1. Dividing by a small epsilon would make its first gradient huge.
    """
    size, unit = sigma
    null = size <= NULL
    factor = torch.where(null, 1.0 if clip else target, target / (size + null) / unit)
    factor = torch.where(size == math.inf, math.nan, factor.clamp_max(1.0) if clip else factor)
    # The reciprocal, so that backward does not hold a buffer that DDP rewrites on each forward.
    return factor if correction is None else factor * correction.reciprocal()


def as_matrices(weight: Tensor, dim: int, count: int, stacked: bool) -> Tensor:
    """The blocks as a batch in the working dtype, short side first."""
    matrix = working_matrix(weight, dim)
    rows = weight.movedim(dim, 0).shape[1] if stacked else len(matrix) // count
    batch = matrix.reshape(count, rows, -1)
    return batch if rows <= batch.shape[2] else batch.mT


def spread(factors: Tensor, weight: Tensor, dim: int) -> Tensor:
    """One factor for each block, in a shape that broadcasts over `weight`."""
    shape = [size if axis == dim % weight.ndim else 1 for axis, size in enumerate(weight.shape)]
    return factors[:, None].expand(-1, weight.shape[dim] // len(factors)).reshape(shape)


def power_sigmas_of(batch: Tensor, vectors: Tensor, safe_to_square: bool) -> Sigma:
    """`power_sigma` of each matrix in a batch."""
    unit: Tensor | float = 1.0
    if not safe_to_square:
        unit = as_unit(batch.detach().abs().amax((1, 2)))
        batch = batch / unit[:, None, None]
    leading = vectors[:, :1].to(batch.dtype)
    leading = leading / torch.linalg.vector_norm(leading, dim=2, keepdim=True)
    image = leading.nan_to_num(0.0, 0.0, 0.0).bmm(batch)
    along, whole = ((x * x.conj()).real.sum((1, 2)) for x in (image, batch))
    square = torch.stack([along, whole / batch.shape[1]]).max(0).values
    return Sigma(threshold(square, NULL**2, 1.0).sqrt() * (square > NULL**2), unit)
