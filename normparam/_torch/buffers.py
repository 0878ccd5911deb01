"""Reading a buffer in a compiled graph without the backward pass holding on to it."""

from __future__ import annotations

import torch
import torch.distributed as dist
from torch import Tensor

from normparam._torch.runtime import is_optimizing


# A compiler would drop a plain `clone`, and save its input instead.
@torch.library.custom_op("normparam::opaque_copy", mutates_args=())
def _opaque_copy(tensor: Tensor) -> Tensor:
    return tensor.clone()


_opaque_copy.register_fake(torch.empty_like)


def steady(buffer: Tensor) -> Tensor:
    """`buffer`, safe from DDP's broadcast between two compiled forwards and their backward.

    On older torch that broadcast counts as a write, which would make the backward pass raise.
    """
    if not is_optimizing():
        return buffer
    if buffer.requires_grad or not (dist.is_available() and dist.is_initialized()):
        return buffer
    copy: Tensor = _opaque_copy(buffer)
    return copy
