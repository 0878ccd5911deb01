"""One step of block power iteration, on a batch of blocks. Nothing here waits for the device."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from normparam.linalg.constants import constants

Gram = Callable[[Tensor], Tensor]
"""Each block of rows in a batch, times its own `A A^H`."""

# The roots of the second Chebyshev polynomial on [0, 1].
_ROOTS = (0.5 - math.sqrt(0.125), 0.5 + math.sqrt(0.125))


def is_small(count: int, size: int) -> bool:
    """Whether a step solves for the leading vector outright."""
    return size <= max(min(8 * count, 128), 2 * count)


@constants
def identity(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.eye(rows, columns, dtype=dtype, device=device)


@constants
def noise_levels(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """How much fixed noise each row of a block gets, as a column.

    A trace revives a null leader. The other rows get enough to keep the block's rank. The last
    scouts for a large singular value outside the block, even where the block is invariant.
    """
    row = torch.arange(count, device=device)[:, None]
    return torch.where(row == 0, 1e-7, torch.where(row == count - 1, 2e-2, 4e-3)).to(dtype)


@constants
def _flip(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The matrix that negates a block's first row."""
    return identity(count, count, dtype, device) * (1 - 2 * identity(count, 1, dtype, device))


@constants
def _start(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The leader's coordinates in its block, with a trace of the other rows."""
    return identity(1, count, dtype, device) + 1e-6


def _norm(tensor: Tensor, order: float, dim: int | tuple[int, int]) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(tensor, order, dim, keepdim=True)
    return norm


def _peak(matrices: Tensor) -> Tensor:
    return _norm(matrices, math.inf, (-2, -1))


def _top_vector(gram: Tensor, start: Tensor, squarings: int) -> Tensor:
    """`start @ gram ** (2 ** squarings)` at unit length; zero if there is no such direction.

    Squaring stands in for `eigh`, which would make the host wait for the device.
    """
    # With entries up to 1, the eigenvalues are up to the size. Their power must stay in range.
    at_once = int(math.log2(120 / math.log2(max(gram.shape[-1], 2))))
    # The last round is a short one, so that the row's length is in range too.
    for done in range(0, squarings + 1, at_once):
        gram = torch.linalg.matrix_power(gram / _peak(gram), 2 ** min(at_once, squarings - done))
    row = start @ gram
    return (row / _norm(row, 2, -1)).nan_to_num(0.0, 0.0, 0.0)


def _led_by(leader: Tensor, block: Tensor, count: int) -> Tensor:
    """The first `count` rows of `block`, after a reflection that puts `-leader @ block` first.

    `leader` is a unit row, whose first entry must not be negative.
    """
    axis = leader + identity(1, leader.shape[-1], leader.dtype, leader.device)
    share = axis[..., :count].mH / axis[..., :1].conj()
    return torch.addcmul(block[..., :count, :], share, axis @ block, value=-1)


def _orthonormal(rows: Tensor, signs: Tensor) -> Tensor:
    """`signs` times Gram-Schmidt on rows of about unit length, by two Cholesky factorizations.

    QR would loop over the batch on CUDA. So would a triangular solve over half a million columns
    (pytorch issue 187717), so the small factor is inverted instead. The shift keeps a block of low
    rank from failing.
    """
    count = rows.shape[-2]
    eye, eps = identity(count, count, rows.dtype, rows.device), torch.finfo(rows.dtype).eps
    for shift, start in ((8 * count * eps, eye), (eps, signs)):
        factor = torch.linalg.cholesky_ex(torch.baddbmm(eye, rows, rows.mH, beta=shift)).L
        rows = torch.linalg.solve_triangular(factor, start, upper=False, left=False).bmm(rows)
    return rows


def solve(gram: Tensor, vectors: Tensor, noise: Tensor) -> Tensor:
    """For a small operator: its leading vector, from the whole of `A A^H`, and rows to fill up."""
    count, size = vectors.shape[-2:]
    if size == 1:
        return torch.ones_like(vectors)
    leader = _top_vector(gram, torch.add(vectors[..., :1, :], noise[..., :1, :], alpha=10), 15)
    # The leader keeps its sign, which keeps it meaningful when a third-party EMA averages it.
    phase = torch.where(leader[..., :1] == 0, 1.0, leader[..., :1].sgn())
    rows = _led_by(leader / phase, identity(size, size, gram.dtype, gram.device), count)
    return phase * (_flip(count, gram.dtype, gram.device) @ rows)


def iterate(times: Gram, vectors: Tensor, image: Tensor, noise: Tensor) -> Tensor:
    """The block after one iteration. `image` is `times(vectors)`, the first of two such products.

    Training flattens the top of the spectrum. So the block is multiplied by the polynomial of
    degree 2 that is smallest below the block's own values, which cannot lower the estimate.
    """
    count, tiny = vectors.shape[-2], torch.finfo(image.dtype).tiny
    scale = _peak(image).clamp_min(tiny)
    image = image / scale
    projected = image @ vectors.mH
    edge = projected.diagonal(dim1=-2, dim2=-1).real.amin(-1)[..., None, None]
    image = torch.addcmul(image, edge, vectors, value=-_ROOTS[0])
    image = torch.addcmul(times(image) / scale, edge, image, value=-_ROOTS[1])
    signs = identity(count, count, image.dtype, image.device)
    if count > 1:
        ritz = _top_vector(projected, _start(count, image.dtype, image.device), 9)
        image, signs = _led_by(ritz, image, count), _flip(count, image.dtype, image.device)
    return _orthonormal(torch.addcdiv(noise, image, _norm(image, 2, -1).clamp_min(tiny)), signs)
