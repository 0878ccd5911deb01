"""Operations on many tensors in one kernel."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

SKIPS_ON_FLAG = {"cpu", "cuda"}
"""The devices that `lerp_unless` serves. MPS's kernel refuses the flag before torch 2.13."""


def lengths(tensors: Sequence[Tensor], order: float, dtype: torch.dtype) -> Sequence[Tensor]:
    """Each tensor's vector norm, as a scalar of `dtype`. They share a dtype and a device."""
    return torch._foreach_norm(list(tensors), order, dtype)


def copy_all(targets: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    """Copy any tensors, with one call for each pair of dtypes and of devices."""
    groups: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for target, value in zip(targets, values, strict=True):
        kind = target.dtype, target.device, value.dtype, value.device, value.layout
        if kind not in groups:
            groups[kind] = [], []
        groups[kind][0].append(target)
        groups[kind][1].append(value)
    for group in groups.values():
        torch._foreach_copy_(*group)


def lerp_unless(
    tensors: list[Tensor], ends: list[Tensor], share: float | Tensor, blocked: Tensor | None
) -> None:
    """Move contiguous real tensors towards `ends`, unless the float32 flag `blocked` is 1.

    Fused SGD is torch's only kernel that a flag on the device can switch off. With a weight decay
    of -1 its step is `tensor + share * (end - tensor)`, as `lerp`'s is for a share under a half.
    """
    torch._fused_sgd_(
        tensors,
        ends,
        [],
        weight_decay=-1.0,
        momentum=0.0,
        lr=-share,
        dampening=0.0,
        nesterov=False,
        maximize=False,
        is_first_step=False,
        found_inf=blocked,
    )


def flat(tensor: Tensor) -> Tensor:
    """A dense tensor in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,))
