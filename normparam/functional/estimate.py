"""The differentiable power estimate, and the factor that turns any estimate into a target."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from normparam.functional.matrix import peak_of


class Sigma(NamedTuple):
    """A norm as `size * unit`. Kept apart, neither overflows when squared or differentiated."""

    size: Tensor
    unit: Tensor
    """Carries no gradient."""


def direction(vectors: Tensor, dtype: torch.dtype) -> Tensor:
    """The leading vector at unit length, whatever the state holds; zero if it has no direction."""
    leading = vectors[0].detach().to(dtype)
    leading = torch.where(leading.isfinite(), leading, 0.0)
    leading = leading / peak_of(leading)
    length: Tensor = torch.linalg.vector_norm(leading)
    return leading / length.clamp_min(1.0)


def longest(candidates: Tensor, unit: Tensor) -> Sigma:
    """The length of the longer of two rows; the first wins a tie. Smooth where both are zero."""
    candidates = candidates / unit
    lengths = torch.linalg.vector_norm(candidates.detach(), dim=1)
    # Not `maximum`: at a tie that would blend two gradients, of which only one is a norm's.
    best = torch.where(lengths[1] > lengths[0], candidates[1], candidates[0])
    null = lengths.amax(0) < 1e-12
    size = torch.linalg.vector_norm(torch.where(null, 1.0, best))
    return Sigma(torch.where(null, 0.0, size), unit)


def power_estimate(matrix: Tensor, vectors: Tensor) -> Sigma:
    """`|u A| / |u|` for the leading vector u, floored by the longest row of A.

    Both are lower bounds on the norm, and the longest row is at least `norm / sqrt(rows)`.
    """
    unit = peak_of(matrix)
    lengths = torch.linalg.vector_norm(matrix.detach() / unit, dim=1)
    row = torch.arange(matrix.shape[0], device=matrix.device) == lengths.argmax()
    pair = torch.stack([direction(vectors, matrix.dtype), row.to(matrix.dtype)])
    return longest(pair @ matrix, unit)


def scale_factor(sigma: Sigma, target: Tensor | float, clip: bool) -> Tensor:
    """What to multiply a weight of norm `sigma` by.

    A zero weight is divided by 1. Dividing by a small epsilon would make its first gradient huge.
    """
    null = sigma.size == 0
    factor = target / torch.where(null, 1.0, sigma.size) / sigma.unit
    return torch.where(null | (factor > 1), 1.0, factor) if clip else factor
