"""One step of block power iteration, on a group of weights. Nothing here waits for the device."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from normparam.linalg.constants import constants
from normparam.linalg.matrix import Dense, Operator
from normparam.linalg.state import in_units, summary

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


@constants
def _zeros(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(rows, columns, dtype=dtype, device=device)


def padded(blocks: Sequence[Tensor], width: int) -> Tensor:
    """Blocks of one height as a batch, with zeros on their right. One kernel."""
    height, pieces = blocks[0].shape[0], []
    for block in blocks:
        pieces.append(block)
        if block.shape[1] < width:
            pieces.append(_zeros(height, width - block.shape[1], block.dtype, block.device))
    return torch.cat(pieces, 1).view(height, len(blocks), width).transpose(0, 1)


def cropped(batch: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """The inverse of `padded`, as views."""
    width = batch.shape[-1]
    pairs = zip(batch.unbind(), sizes, strict=True)
    return [block if size == width else block[:, :size] for block, size in pairs]


class Separate:
    """Operators of any shapes: a product for each, and nothing copied."""

    def __init__(self, operators: Sequence[Operator], sizes: Sequence[int]) -> None:
        self.operators, self.sizes = operators, sizes

    def _forward(self, batch: Tensor) -> list[Tensor]:
        pairs = zip(self.operators, cropped(batch, self.sizes), strict=True)
        return [operator.forward(block) for operator, block in pairs]

    def _back(self, halves: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.operators, halves, strict=True)
        return padded([operator.back(half) for operator, half in pairs], max(self.sizes))

    def _marks(self, images: Sequence[Tensor], exact: bool) -> Tensor:
        lengths = tuple([image.shape[1] for image in images])
        marks = summary(padded(images, max(lengths))[:, 0], lengths, exact)
        return in_units(marks, self.operators[0])

    def marks(self, probe: Tensor) -> Tensor:
        """The fingerprints."""
        pairs = zip(self.operators, cropped(probe, self.sizes), strict=True)
        return self._marks([operator.image(row) for operator, row in pairs], exact=True)

    def times(self, batch: Tensor) -> Tensor:
        """Each block times its `A A^H`."""
        return self._back(self._forward(batch))

    def times_and_marks(self, batch: Tensor, probe: Tensor) -> tuple[Tensor, Tensor]:
        """The same, and fingerprints that TF32 may round: their probe is just one more row."""
        halves = self._forward(torch.cat([batch, probe], 1))
        return self._back([h[:-1] for h in halves]), self._marks([h[-1:] for h in halves], False)

    def grams(self, probe: Tensor) -> Tensor:
        """Each whole `A A^H`, in the dtype and on the device of `probe`."""
        grams, width = [], max(self.sizes)
        for operator, size in zip(self.operators, self.sizes, strict=True):
            if isinstance(operator, Dense):
                half = operator.matrix
            else:
                half = operator.forward(identity(size, size, probe.dtype, probe.device))
            gram, margins = operator.back(half), (0, width - size) * 2
            grams.append(gram if size == width else torch.nn.functional.pad(gram, margins))
        return torch.stack(grams)


class Stacked:
    """Matrices of one shape, so small that copying them costs less than a call for each."""

    def __init__(self, matrices: list[Tensor]) -> None:
        self.matrices = torch.stack(matrices)

    def marks(self, probe: Tensor) -> Tensor:
        return summary((probe.mT * self.matrices).sum(1), (self.matrices.shape[2],))

    def times(self, batch: Tensor) -> Tensor:
        return batch.bmm(self.matrices).bmm(self.matrices.mH)

    def times_and_marks(self, batch: Tensor, probe: Tensor) -> tuple[Tensor, Tensor]:
        images = probe.bmm(self.matrices)[:, 0]
        return self.times(batch), summary(images, (images.shape[1],), exact=False)

    def grams(self, probe: Tensor) -> Tensor:
        return self.matrices.bmm(self.matrices.mH)
