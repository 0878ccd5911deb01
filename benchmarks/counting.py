"""Counting, on any device, what a GPU would be asked to do. Counts are not times."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}
_FREE |= {"set_", "resize_", "_record_function_enter_new", "_record_function_exit"}
_SHAPE_ONLY = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_OVERWRITING = {"copy_", "_foreach_copy_", "zero_", "fill_"}
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "_linalg_eigh", "_linalg_svd"}
_WAITING |= {"_linalg_check_errors"}


def _is_dense(tensor: Tensor) -> bool:
    order = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride(axis))
    return tensor.permute(order).is_contiguous()


def _layout(tensor: Tensor) -> list[tuple[int, int]]:
    return [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] != 1]


def _launches(name: str, args: Any) -> int:
    if name == "linalg_qr":  # CUDA loops over the batch
        return int(args[0].shape[:-2].numel())
    if not name.startswith("_foreach"):
        return 1
    # The conditions of the fused path, from ATen/native/ForeachUtils.h.
    lists = [a for a in args if isinstance(a, list | tuple) and isinstance(a[0], Tensor)]
    alike = all(list(map(_layout, each)) == list(map(_layout, lists[0])) for each in lists)
    plain = all(_is_dense(t) and t.dtype == each[0].dtype for each in lists for t in each)
    return 1 if alike and plain else len(lists[0])


class Count(TorchDispatchMode):
    """Operations other than views, host reads, and the traffic of tensors of `big` entries up."""

    def __init__(self, big: int = 2**62) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.big, self.bytes, self.host_reads = big, 0, 0
        self.dispatched = 0
        """Every operation, views included: what the host pays for."""
        self.ops: collections.Counter[str] = collections.Counter()

    @property
    def kernels(self) -> int:
        return self.ops.total()

    def _size(self, things: Any) -> int:
        tensors = [t for t in tree_leaves(things) if isinstance(t, Tensor)]
        stored = [t for t in tensors if all(stride for _, stride in _layout(t))]
        return sum(t.nbytes for t in stored if t.numel() >= self.big)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        self.dispatched += 1
        if not (func.is_view or name in _FREE or torch.Tag.inplace_view in func.tags):
            self.ops[name] += _launches(name, args)
            self.host_reads += name in _WAITING
            if name not in _SHAPE_ONLY:
                self.bytes += self._size(args[1:] if name in _OVERWRITING else args)
            self.bytes += self._size(args[0] if name.endswith("_") else result)
        return result
