"""Deciding whether an update may go ahead, without making the host wait for a device."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normparam._torch.fused import lengths
from normparam._torch.wrappers import is_sharded, local
from normparam.averaging.core.sources import Inventory, Source
from normparam.linalg.matrix import autocast_off
from normparam.weights.blending import is_blendable


def _summaries(tensors: list[Tensor]) -> Tensor:
    """A few numbers that are all finite only if all the tensors' entries are."""
    if not tensors[0].is_cpu:
        return torch.stack(list(lengths(tensors, math.inf, tensors[0].dtype)))
    # On a CPU the largest magnitude takes many times as long as a sum, and a value is free to read.
    # Last to first, so that the blend begins with what is still in the cache.
    sums = torch.stack([tensor.sum() for tensor in reversed(tensors)])
    if sums.isfinite().all():
        return sums
    return torch.stack(
        [end for tensor in tensors for end in tensor.aminmax()]
    )  # a sum can overflow


def not_finite(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """A float32 scalar on `device`: 1 if any entry is a NaN or an infinity, else 0."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if is_blendable(tensor) and tensor.numel():
            real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            groups.setdefault((real.device, real.dtype), []).append(real)
    zeros = [_summaries(group).mul_(0).sum() for group in groups.values()]
    moved = [zero.to(device, torch.float32) for zero in zeros] or [
        torch.zeros((), dtype=torch.float32, device=device)
    ]
    return sum(moved[1:], moved[0]).nan_to_num_(1.0)


def on_any_rank(flags: Tensor, inventory: Inventory) -> Tensor:
    """Float `flags`, set where they are on any rank that holds the model's shards."""
    raws: list[Any] = [source.raw() for source in inventory.sources] if inventory.sharded else []
    device = flags.device
    for mesh in dict.fromkeys(raw.device_mesh for raw in raws if is_sharded(raw) and flags.numel()):
        flags = flags.to(mesh.device_type)
        for group in mesh.get_all_groups():
            dist.all_reduce(flags, dist.ReduceOp.MAX, group=group)
    return flags.to(device)


@autocast_off()
def are_finite(values: Sequence[Tensor], inventory: Inventory) -> bool:
    """Whether these are finite on every rank. Waits for the device."""
    return not on_any_rank(not_finite(values, torch.device("cpu")), inventory)


def _is_finite(source: Source) -> bool:
    tensors = [*source.raws(), *source.parameters()]
    return not not_finite([local(tensor).detach() for tensor in tensors], torch.device("cpu"))


def tell_skipped(updates: int, sources: Sequence[Source]) -> None:
    bad = (source.name for source in sources if source.is_there() and not _is_finite(source))
    warnings.warn(
        f"ModelAverage skipped the update after number {updates}, because "
        f"{next(bad, 'a live weight')} is not finite. The averages are unharmed. Restore "
        "the live model with copy_to_model() or from a checkpoint.",
        RuntimeWarning,
        stacklevel=2,
    )


class Verdict:
    """Flags on their way from the device, to be read once they are there."""

    def __init__(self, flags: Tensor) -> None:
        self._arrived = None
        if flags.is_cuda:
            flags, device = flags.to("cpu", non_blocking=True), flags.device
            self._arrived = torch.cuda.current_stream(device).record_event()
        self._flags = flags

    def is_in(self) -> bool:
        """Whether `read` would not wait."""
        return self._flags.is_cpu and (self._arrived is None or self._arrived.query())

    def read(self) -> list[bool]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [bool(flag) for flag in self._flags.reshape(-1).tolist()]
