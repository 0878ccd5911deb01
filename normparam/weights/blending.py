"""The one rule for what may be blended, in a running average, a soup or a mean of files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

Role = Literal["value", "exact", "structure", "codes"]
"""Only a value has a mean. The others are: a count, an index or a sign; a mask or a quantizer's
range, which says how the weights are used now; and quantized weights."""

_CODES = re.compile(r"weight|qzeros|_blocks$")


def is_blendable(tensor: Tensor) -> bool:
    """Whether its dtype has a mean."""
    return tensor.is_floating_point() or tensor.is_complex()


def is_codes(last: str, tensor: Tensor) -> bool:
    """Whether a tensor whose name ends in `last` holds quantized weights."""
    if is_blendable(tensor):
        return tensor.itemsize == 1
    small = tensor.ndim > 1 and tensor.itemsize == 1 and tensor.dtype is not torch.bool
    return "mask" not in last and (small or tensor.is_quantized or bool(_CODES.search(last)))


def role_of(name: str, tensor: Tensor, owner: nn.Module | Mapping[str, Any]) -> Role:
    """What the tensor `name` is. `owner` is its layer, or for a file, its state dict."""
    last = name.rpartition(".")[2]
    is_structure = False
    if isinstance(owner, nn.Module):
        exact, packed = last in getattr(owner, "never_average", ()), False
        is_structure = not isinstance(tensor, nn.Parameter) and (
            hasattr(owner, "calculate_qparams")
            or ("mask" in last and bool(((tensor == 0) | (tensor == 1)).all()))
        )
    else:  # a count sketch's signs lie beside its indices, and bitsandbytes packs codes as floats
        indices = owner.get(f"{name[:-1]}h") if last == "s" else None
        exact = isinstance(indices, Tensor) and not is_blendable(indices)
        exact, packed = exact and indices.shape == tensor.shape, f"{name}.absmax" in owner  # type: ignore[union-attr]
    if packed or is_codes(last, tensor):
        return "codes"
    if is_structure:
        return "structure"
    return "value" if is_blendable(tensor) and not exact else "exact"
