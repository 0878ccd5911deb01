"""The state with which our norm applies a given weight, for modules and state dicts."""

from __future__ import annotations

from torch import Tensor

from normparam.linalg.estimate import Sigma
from normparam.linalg.spec import NormSpec


def correction_for(
    spec: NormSpec, weight: Tensor, sigma: Sigma, target: Tensor, divisor: float
) -> Tensor:
    """The correction with which our norm, estimating `sigma`, applies `weight / divisor`."""
    return spec.factor(weight, sigma, target, None) * divisor


def target_reached(spec: NormSpec, weight: Tensor, sigma: Sigma) -> Tensor:
    """The target under which our norm leaves `weight` as it is."""
    return sigma.size * sigma.unit + spec.reserve(weight)
