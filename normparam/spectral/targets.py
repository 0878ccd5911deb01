"""A norm's target: one number for each block, in a buffer or a parameter."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from normparam._torch.runtime import is_eager
from normparam._torch.wrappers import local, sharded_like
from normparam.linalg.matrix import real_dtype
from normparam.spectral.sharded import sigma_for

if TYPE_CHECKING:
    from normparam.spectral.norm import Norm


def create(norm: Norm, weight: Tensor, value: float) -> None:
    # Never a scalar, and learnt in the weight's own dtype: FSDP2 shards nothing else.
    dtype = weight.real.dtype if norm.learnable else real_dtype(weight.dtype)
    target = torch.full((norm.spec.chunks,), value, dtype=dtype, device=weight.device)
    if norm.learnable:
        norm.target = nn.Parameter(target)
    else:
        norm.register_buffer("target", target)


def assign(norm: Norm, values: Tensor) -> None:
    local(norm.target).data.copy_(local(sharded_like(values, norm.target)))


def reached_by(norm: Norm, weight: Tensor) -> Tensor:
    """The target under which `weight` would be left as it is."""
    sigma = sigma_for(norm.spec, weight, norm.vectors.to(weight.device) if norm.tracks else None)
    return sigma.size * sigma.unit + norm.spec.reserve(weight)


def take_from(norm: Norm, weight: Tensor, divisor: float) -> None:
    """Make the target the norm of `weight / divisor`. One that has none counts as 1."""
    found = reached_by(norm, weight)
    usable = (found > norm.spec.reserve(weight)) & (found < math.inf)
    assign(norm, torch.where(usable, found, 1.0) / abs(divisor))


def shown(norm: Norm) -> float | list[float] | None:
    """For printing; None where it cannot be read."""
    if not norm.bound or norm.awaits_target or not is_eager(norm.target) or norm.target.is_meta:
        return None
    values = [float(f"{abs(value):.6g}") for value in norm.target.tolist()]
    return values[0] if len(set(values)) == 1 else values
