"""The limits of floating point: finding what is not finite, and rounding without bias."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from normparam._torch.fused import lengths

_SPAN = 2**16  # float32 values between two bfloat16 ones
_STRIDE = 25033  # the golden section of that, which spreads neighbouring entries evenly
_PRIME = 2**31 - 1


def _summaries(tensors: list[Tensor]) -> Tensor:
    """A few numbers that are all finite only if all the tensors' entries are."""
    if not tensors[0].is_cpu:
        return torch.stack(list(lengths(tensors, math.inf, tensors[0].dtype)))
    # On a CPU the largest magnitude takes many times as long as a sum, and a value is free to read.
    # Last to first, so that the blend begins with what is still in the cache.
    sums = torch.stack([tensor.sum() for tensor in reversed(tensors)])
    if sums.isfinite().all():
        return sums
    return torch.stack([end for each in tensors for end in each.aminmax()])  # a sum can overflow


def not_finite(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """A float32 scalar on `device`: 1 if any entry is a NaN or an infinity, else 0."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel():
            real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            groups.setdefault((real.device, real.dtype), []).append(real)
    zeros = [_summaries(group).mul_(0).sum() for group in groups.values()]
    moved = [zero.to(device, torch.float32) for zero in zeros] or [
        torch.zeros((), dtype=torch.float32, device=device)
    ]
    return sum(moved[1:], moved[0]).nan_to_num_(1.0)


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
