"""What power iteration stores, and the fingerprint that tells when it is out of date."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from normparam.linalg.constants import constants
from normparam.linalg.matrix import Operator, Rescaled, on_host, probes, working_dtype

FINGERPRINT_SIZE = 5
# Well above the rounding noise of a float32 product, so that another device or thread count does
# not read as a move. Smaller moves are not lost: they add up until they show.
STILL = 1e-5

Cause = Literal["optimizer", "gradient", "other", "written"]
"""Why a step is taken: an optimizer has just moved the weight by its gradient; some loop probably
has; the weight may have changed in any way; or we have set it, and no step is to follow."""
JUMP = {"optimizer": 0.25, "gradient": 0.25, "other": 0.02, "written": math.inf}
"""A move by more than this share of the weight needs more steps than one."""
_CATCH_UP_DECAY = 0.93


class State(NamedTuple):
    """All that a power-iteration parametrization stores."""

    vectors: Tensor
    """Orthonormal rows on the short side, the best first."""
    fingerprint: Tensor
    """Of the weight that the vectors were last stepped on."""
    correction: Tensor
    """A further divisor: 1, unless a checkpoint's own estimate is being held."""

    def split(self) -> list[State]:
        """For a weight in chunks, whose fields each have a first axis for them: views of each."""
        fields = self.vectors.unbind(), self.fingerprint.unbind(), self.correction.split(1)
        return [State(*state) for state in zip(*fields, strict=True)]

    @staticmethod
    def joined(parts: Sequence[State]) -> State:
        """The inverse of `split`. The state of a whole weight is left as it is."""
        if len(parts) == 1:
            return parts[0]
        vectors, marks, corrections = zip(*parts, strict=True)
        return State(torch.stack(vectors), torch.stack(marks), torch.cat(corrections))


@constants
def _shares(lengths: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    shares = [[math.sqrt(max(lengths) / n)] * (FINGERPRINT_SIZE - 1) + [1 / n] for n in lengths]
    return torch.tensor(shares, dtype=dtype, device=device)


def summary(images: Tensor, lengths: tuple[int, ...], exact: bool = True) -> Tensor:
    """The fingerprint of each row: four fixed projections of it, then its mean magnitude.

    The rows are of these `lengths`, and padded with zeros. If `exact`, TF32 cannot round it.
    """
    across = probes(FINGERPRINT_SIZE - 1, max(lengths), images.dtype, images.device)
    projections = (images[:, None] * across).sum(-1) if exact else images.mm(across.mT)
    sums = [projections, torch.linalg.vector_norm(images, 1, -1, keepdim=True)]
    return torch.cat(sums, -1) * _shares(lengths, images.dtype, images.device)


def in_units(mark: Tensor, operator: Operator) -> Tensor:
    """A `Rescaled` operator's fingerprint as that of the original. It saturates on overflow."""
    if not isinstance(operator, Rescaled):
        return mark
    return torch.where(mark.isfinite(), (mark * operator.unit).nan_to_num(), math.nan)


def fingerprint(operator: Operator, vectors: Tensor) -> Tensor:
    """The `summary` of the operator's image of a fixed vector, on the side that `vectors` are on.

    It is linear in the weight, so it sees what norms miss, and it does not depend on the state.
    """
    image = operator.image(probes(1, vectors.shape[-1], vectors.dtype, vectors.device))
    return in_units(summary(image, (image.shape[1],))[0], operator)


def _gap(old: Tensor, new: Tensor, fields: int = FINGERPRINT_SIZE) -> tuple[Tensor, Tensor]:
    difference = new - old if fields == FINGERPRINT_SIZE else (new - old)[..., :fields]
    size, gap = (torch.linalg.vector_norm(x, math.inf, -1, keepdim=True) for x in (new, difference))
    gap = gap.nan_to_num(torch.finfo(gap.dtype).max)
    return gap, gap / size


def relative_gap(old: Tensor, new: Tensor, with_pending: bool = True) -> Tensor:
    """By what share of the weight of fingerprint `new` it differs from the one that gave `old`.

    It is 0 or NaN if that weight is not finite. `with_pending` counts catch-up steps as a gap.
    """
    return _gap(old, new, FINGERPRINT_SIZE - (not with_pending))[1]


@constants
def _thresholds(cause: Cause, dtype: torch.dtype, device: torch.device) -> Tensor:
    limits = [
        0.0 if cause == "written" else STILL,
        *[math.inf] * (FINGERPRINT_SIZE - 1),
        JUMP[cause],
    ]
    return torch.tensor(limits, dtype=dtype, device=device)


def next_fingerprint(old: Tensor, new: Tensor, cause: Cause) -> tuple[Tensor, Tensor]:
    """Whether the weight, whose fingerprint is now `new`, needs a step; and what to store then.

    After a jump, most of the gap is added to the stored scale. So the weight goes on counting as
    moved, for a number of steps that grows with the jump. Backward passes do not count down those
    steps, since a resumed run starts with passes that the whole run did not act on.
    """
    gap, share = _gap(old, new, FINGERPRINT_SIZE - (cause == "gradient"))
    over = share > _thresholds(cause, share.dtype, share.device)
    moved = over[..., :1]
    return moved, torch.where(
        moved, torch.addcmul(new, gap, over[..., 1:], value=_CATCH_UP_DECAY), old
    )


def resized(vectors: Tensor, shape: Sequence[int]) -> Tensor:
    """Stored `vectors` at the block size of `shape`. The estimate is unchanged.

    They are returned as they are if they differ from `shape` in anything else.
    """
    *blocks, count, size = shape
    if vectors.ndim < 2 or (*vectors.shape[:-2], vectors.shape[-1]) != (*blocks, size):
        return vectors
    if blocks:
        return torch.stack([resized(block, (count, size)) for block in vectors])
    if len(vectors) >= count:
        return vectors[:count].clone()
    rows = on_host(vectors)
    filler = probes(count - len(rows), size, rows.dtype, rows.device)
    basis = torch.linalg.qr(torch.cat([rows, filler]).mT).Q.mT
    return torch.cat([rows, basis[len(rows) :]]).to(working_dtype(vectors.dtype)).to(vectors.device)


def is_safe_to_square(mark: Tensor) -> bool:
    """Whether a weight of this fingerprint can grow or shrink 1e12-fold and still be squared.

    It reads the device.
    """
    sizes = [] if mark.is_meta else mark[..., -1].real.reshape(-1).tolist()
    return all(size == 0 or 2.0**-20 <= size <= 2.0**20 for size in sizes)
