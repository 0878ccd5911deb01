"""Power-function averaging profiles, `t ** gamma` up to an end step (Karras et al., 2023)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from normparam._checks import Argument, Message, check_positive

Profile = tuple[int, float]
"""An end step and a gamma."""


def exponent(width: float) -> float:
    """The gamma whose profile `t ** gamma` has standard deviation `width` on [0, 1]."""
    if check_positive("width", width) > math.sqrt(1 / 12):
        cause = " is wider than an equal average. Pass at most 0.288, such as 0.05."
        raise ValueError(Message(Argument("width", width), cause))
    low, high = 0.0, 1 / width
    for _ in range(100):
        gamma = (low + high) / 2
        too_wide = (gamma + 1) / ((gamma + 2) ** 2 * (gamma + 3)) > width**2
        low, high = (gamma, high) if too_wide else (low, gamma)
    return low


def _overlaps(first: Tensor, second: Tensor) -> Tensor:
    """Inner products of power-function profiles, each given as a row (end step, gamma)."""
    (ta, ga), (tb, gb) = first.mT[:, :, None], second.mT[:, None, :]
    ratio: Tensor = (ta / tb) ** torch.where(ta < tb, gb, -ga)
    overlaps: Tensor = (ga + 1) * (gb + 1) * ratio / ((ga + gb + 1) * torch.maximum(ta, tb))
    return overlaps


def best_mix(profiles: Sequence[Profile], target: Profile) -> tuple[list[float], float]:
    """The shares of `profiles`, summing to 1, that come nearest to `target` in least squares.

    Also the distance that is left, as a share of the target's length.
    """
    held = torch.tensor(profiles, dtype=torch.float64, device="cpu")
    goal = held.new_tensor([target])
    gram, wanted = _overlaps(held, held), _overlaps(held, goal)[:, 0]
    # Early profiles are narrow and tall. Scaled alike, only true redundancy is left to cut off.
    scale = gram.diagonal().rsqrt()
    inverse = torch.linalg.pinv(gram * scale * scale[:, None], rtol=1e-12, hermitian=True)
    mix = scale * (inverse @ (scale * wanted))
    mix /= mix.sum()
    squared = 1 + (mix @ gram @ mix - 2 * mix @ wanted) / _overlaps(goal, goal)
    return mix.tolist(), float(squared.clamp_min(0).sqrt())
