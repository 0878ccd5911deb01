"""Deciding whether an update may go ahead, without making the host wait for a device."""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normparam._torch.wrappers import is_sharded
from normparam.averaging.sources import Inventory
from normparam.checkpoints.mean import is_blendable


def all_finite(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """A boolean scalar on `device`."""
    # A finite sum is the quickest proof. An infinite one may have overflowed, and proves nothing.
    if all(tensor.is_cpu and cmath.isfinite(tensor.sum().item()) for tensor in tensors):
        return torch.ones((), dtype=torch.bool, device=device)
    extremes: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if is_blendable(tensor) and tensor.numel():
            real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            extremes.setdefault((real.device, real.dtype), []).extend(torch.aminmax(real))
    finite = torch.ones((), dtype=torch.bool, device=device)
    for group in extremes.values():
        finite &= torch.stack(group).isfinite().all().to(device)
    return finite


def on_every_rank(flags: Tensor, inventory: Inventory) -> Tensor:
    """Where `flags` is true on all the ranks that hold the model's shards."""
    if not inventory.sharded:
        return flags
    raws: list[Any] = [source.raw() for source in inventory.sources]
    for mesh in dict.fromkeys(raw.device_mesh for raw in raws if is_sharded(raw)):
        flags = flags.to(mesh.device_type, torch.int32)
        for group in mesh.get_all_groups():
            dist.all_reduce(flags, dist.ReduceOp.MIN, group=group)
    return flags.bool()


def is_free_to_read(flags: Tensor) -> bool:
    return flags.is_cpu


class Verdict:
    """Flags on their way from the device, to be read at the next update, when they are there."""

    def __init__(self, flags: Tensor) -> None:
        self._arrived = None
        if flags.is_cuda:
            flags, device = flags.to("cpu", non_blocking=True), flags.device
            self._arrived = torch.cuda.current_stream(device).record_event()
        self._flags = flags

    def read(self) -> list[bool]:
        if self._arrived is not None:
            self._arrived.synchronize()
        flags: list[bool] = self._flags.tolist()
        return flags
