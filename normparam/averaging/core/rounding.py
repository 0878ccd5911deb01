"""Blending into bfloat16, whose 8 bits would lose a small increment to the nearest value."""

from __future__ import annotations

import torch
from torch import Tensor

_SPAN = 2**16  # float32 values between two bfloat16 ones
_STRIDE = 25033  # the golden section of that, which spreads neighbouring entries evenly
_PRIME = 2**31 - 1


def _offset(number: int | Tensor) -> int | Tensor:
    hashed = (number * 1103515245 + 1597334677) % _PRIME
    for _ in range(3):
        hashed = (hashed * hashed + 12345) % _PRIME
    return hashed % _SPAN


def lerp_stochastically(
    row: Tensor, value: Tensor, share: float | Tensor, number: int | Tensor
) -> Tensor:
    """`lerp`, rounded up or down with the odds that leave its mean unchanged.

    The noise is a hash of the update's `number` and the entry's place, so it needs no generator.
    """
    largest = torch.finfo(row.dtype).max
    exact = row.float().lerp_(value.float(), share).clamp_(-largest, largest)
    noise = torch.arange(len(row), dtype=torch.int32, device=row.device).bitwise_and_(_SPAN - 1)
    noise.mul_(_STRIDE).add_(_offset(number)).bitwise_and_(_SPAN - 1)
    exact.view(torch.int32).add_(noise).bitwise_and_(-_SPAN)
    return exact.to(row.dtype)
