"""One step of block power iteration, and the fingerprint that tells when one is due."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from normparam.functional.matrix import Operator, probes, tame

Probes = Callable[[int, int, torch.dtype, torch.device], Tensor]
Gram = Callable[[Tensor], Tensor]
"""A block of rows times `A A^H`, up to a positive factor for each matrix of a batch."""

FINGERPRINT_SIZE = 5
# Well above the rounding noise of a float32 product, so that another device or thread count does
# not read as a move. Smaller moves are not lost: they add up until they show.
_STILL = 1e-5


class State(NamedTuple):
    """All that a power-iteration parametrization stores. Leading batch axes are allowed."""

    vectors: Tensor
    """Orthonormal rows on the short side, the best first."""
    fingerprint: Tensor
    """Of the weight that the vectors were last stepped on."""
    correction: Tensor
    """A further divisor: 1, unless a checkpoint's own estimate is being held."""


def fingerprint(operator: Operator, vectors: Tensor, make: Probes = probes) -> Tensor:
    """Four fixed projections of the operator, then their typical size.

    They are linear in the weight, so they see what norms miss, and independent of the vectors'
    values, so one product serves for before and after a step.
    """
    image = operator.forward(make(1, vectors.shape[-1], vectors.dtype, vectors.device))
    across = make(FINGERPRINT_SIZE - 1, image.shape[-1], image.dtype, image.device)
    return torch.cat([image @ across.mT, image.abs().mean(-1, keepdim=True)], -1).squeeze(-2)


def has_moved(old: Tensor, new: Tensor) -> Tensor:
    """Whether fingerprint `new` is of a finite weight other than the one that gave `old`."""
    size = new.abs().amax(-1)
    return (size < torch.inf) & ~((new - old).abs().amax(-1) <= _STILL * size)


def gram_product(operator: Operator, block: Tensor) -> Tensor:
    """The `Gram` of an operator, rescaled between its two passes so that it cannot overflow."""
    return operator.back(tame(operator.forward(block)))


def is_small(count: int, size: int) -> bool:
    """Whether a step solves for the leading vector outright."""
    return size <= min(8 * count, 128)


def _high_power(matrix: Tensor) -> Tensor:
    """The 32768th power, up to scale: all but a projector onto the top eigenvectors.

    Squaring stands in for `eigh`, which would make the host wait for the device.
    """
    for _ in range(5):
        matrix = torch.linalg.matrix_power(tame(matrix), 8)
    return matrix


def _whole_image(times: Gram, vectors: Tensor, noise: Tensor) -> Tensor:
    """For a small operator, whose Gram matrix costs no more calls than a block does."""
    identity = torch.eye(vectors.shape[-1], dtype=vectors.dtype, device=vectors.device)
    gram = tame(times(identity))
    best = tame(vectors[..., :1, :].add(noise[..., :1, :], alpha=1e-6) @ _high_power(gram))
    return torch.cat([best, vectors[..., 1:, :] @ gram], -2)


def _block_image(times: Gram, vectors: Tensor) -> Tensor:
    """The block times `A A^H`, shifted, and recombined so that the Ritz vector leads."""
    image = tame(times(vectors))
    count = vectors.shape[-2]
    if count == 1:
        return image
    power = _high_power(image @ vectors.mH)
    weights = power.diagonal(dim1=-2, dim2=-1).abs()
    # Start from the present leader unless it has all but vanished: then no step loses ground.
    pivot = torch.cat([weights[..., :1] * 1000, weights[..., 1:]], -1).argmax(-1, keepdim=True)
    chosen = (torch.arange(count, device=image.device) == pivot).unsqueeze(-1)
    # Training flattens the top of the spectrum. Shifting it down by up to half doubles the gaps,
    # and provably cannot lower the estimate; a steep spectrum has a short last row, and no shift.
    shift = torch.linalg.vector_norm(image, dim=-1, keepdim=True).amin(-2, keepdim=True)
    image = image - 0.5 * shift * vectors
    best = tame((power * chosen).sum(-2, keepdim=True)) @ image
    # The old leader takes the pivot's row, which keeps the span.
    return torch.cat([best, torch.where(chosen, image[..., :1, :], image)[..., 1:, :]], -2)


def iterate(times: Gram, vectors: Tensor, noise: Tensor) -> Tensor:
    """One iteration: two passes over the weight, and the rest on small matrices."""
    count, size = vectors.shape[-2:]
    vectors = vectors.nan_to_num(0.0, 0.0, 0.0)
    if size == 1:
        return torch.ones_like(vectors)
    if is_small(count, size):
        image = _whole_image(times, vectors, noise)
    else:
        image = _block_image(times, vectors)
    # A trace of fixed noise revives null rows. The last row gets more, and so scouts for a large
    # singular value outside the block, which it finds even where the block is invariant.
    image = torch.nn.functional.normalize(image, dim=-1).add(noise, alpha=1e-7)
    if count > 1:
        image[..., -1, :].add_(noise[..., -1, :], alpha=0.02)
    fresh: Tensor = torch.linalg.qr(image.mT).Q.mT
    # Steady signs keep the vectors meaningful when a third-party EMA averages the buffer.
    flipped = (fresh * vectors.conj()).sum(-1, keepdim=True).real < 0
    return torch.where(flipped, -fresh, fresh)


def step(operator: Operator, vectors: Tensor, steps: int = 1) -> Tensor:
    """`vectors` after `steps` iterations on one operator."""
    count, size = vectors.shape
    noise = probes(count, size, vectors.dtype, vectors.device)
    for _ in range(steps):
        vectors = iterate(lambda block: gram_product(operator, block), vectors, noise)
    return vectors


def advanced(state: State, vectors: Tensor, current: Tensor) -> State:
    """`state` with the new `vectors`, or as it was where fingerprint `current` shows no move."""
    moved = has_moved(state.fingerprint, current)[..., None]
    return State(
        torch.where(moved[..., None], vectors, state.vectors),
        torch.where(moved, current, state.fingerprint),
        torch.where(moved, 1.0, state.correction),
    )
