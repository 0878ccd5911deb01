"""A weight cut into equal blocks, each with a norm of its own."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import threshold

from normparam.linalg.estimate import NULL, Sigma
from normparam.linalg.matrix import as_unit, working_matrix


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


def power_sigmas_of(batch: Tensor, vectors: Tensor, moderate: bool) -> Sigma:
    """`power_sigma` of each matrix in a batch."""
    unit: Tensor | float = 1.0
    if not moderate:
        unit = as_unit(batch.detach().abs().amax((1, 2)))
        batch = batch / unit[:, None, None]
    leading = vectors[:, :1].to(batch.dtype)
    leading = leading / torch.linalg.vector_norm(leading, dim=2, keepdim=True)
    image = leading.nan_to_num(0.0, 0.0, 0.0).bmm(batch)
    along, whole = ((x * x.conj()).real.sum((1, 2)) for x in (image, batch))
    square = torch.stack([along, whole / batch.shape[1]]).max(0).values
    return Sigma(threshold(square, NULL**2, 1.0).sqrt() * (square > NULL**2), unit)
