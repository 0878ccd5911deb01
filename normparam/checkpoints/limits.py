"""What a file may hold. A small file past these limits could cost any time or memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

MAX_DEPTH = 16
MAX_KEY = 1000
MAX_AVERAGES = 1000
MAX_JSON = 2**26
MAX_CLASSES = 200
MAX_LAYERS = 100_000
_EXPANSION, _ALLOWANCE = 100, 2**24
Place = tuple[str, ...]


def children(value: Any) -> list[tuple[Any, Any]]:
    """What a dict, list or tuple holds, by key."""
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(
            f"It nests more than {MAX_DEPTH} deep. Save the state dict nearer the top."
        )


def leaves(
    value: Any, place: Place = (), seen: set[int] | None = None
) -> Iterator[tuple[Place, Tensor]]:
    """Every tensor in `value`. A container that is held twice is read once."""
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        yield place, value
    elif id(value) not in seen and (items := children(value)):
        seen.add(id(value))
        check_depth(len(place))
        for key, item in items:
            if len(name := str(key)) > MAX_KEY:
                raise ValueError(
                    f"It has a key of {len(name)} characters ({name[:20]}...), and the limit is "
                    f"{MAX_KEY}. Save it under a shorter one."
                )
            yield from leaves(item, (*place, name), seen)


def check_size(size: int, stored: int) -> None:
    """Raise if `stored` bytes on disk unpack to too many."""
    if size > _EXPANSION * stored + _ALLOWANCE:
        raise ValueError(
            f"It unpacks to {size:.3g} bytes from {stored:.3g}, and the limit is {_EXPANSION} "
            f"times its size plus {_ALLOWANCE // 2**20} MiB. Save it uncompressed, with "
            ".contiguous() copies of expanded tensors."
        )


def size_of(contents: Any) -> int:
    """The bytes of all its tensors, were each unpacked. Raises if it nests past the limits."""
    dense = [tensor for _, tensor in leaves(contents) if tensor.layout is torch.strided]
    return sum(t.itemsize * math.prod(max(n, 1) for n in t.shape) for t in dense)


def check_contents(contents: Any, stored: int) -> None:
    """Raise if `contents`, read from `stored` bytes, is past a limit."""
    check_size(size_of(contents), stored)
