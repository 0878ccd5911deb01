"""The state with which each kind of norm applies a given weight, for modules and state dicts."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from normparam.linalg.estimate import Sigma
from normparam.linalg.matrix import flatten, no_autocast, working_dtype
from normparam.linalg.spec import NormSpec


def weight_norm_parts(value: Tensor, shape: Sequence[int], old: Tensor) -> tuple[Tensor, Tensor]:
    """A weight norm's gain, of this `shape`, and direction.

    Where the gain is zero the direction is the `old` one, since zeros would give NaN.
    """
    gain = value.abs().to(working_dtype(value.dtype)).real.square().sum_to_size(shape).sqrt()
    return gain, torch.where(gain > 0, value, old.to(value))


def torch_vectors(weight: Tensor, dim: int, u: Tensor) -> tuple[Tensor, Tensor]:
    """Vectors near `u` with which torch's norm divides `weight` by 1."""
    with no_autocast(weight.device):
        matrix = flatten(weight, dim).to(working_dtype(weight.dtype))
        v = torch.nn.functional.normalize(matrix.mH.mv(u.to(matrix)), dim=0)
        image = matrix.mv(v)
        return image / image.conj().dot(image), v


def correction_for(
    spec: NormSpec, weight: Tensor, sigma: Sigma, target: Tensor, divisor: float
) -> Tensor:
    """The correction with which our norm, estimating `sigma`, applies `weight / divisor`."""
    return spec.factor(weight, sigma, target, None) * divisor


def target_reached(spec: NormSpec, weight: Tensor, sigma: Sigma) -> Tensor:
    """The target under which our norm leaves `weight` as it is."""
    return sigma.size * sigma.unit + spec.reserve(weight)
