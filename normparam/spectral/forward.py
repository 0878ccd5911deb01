"""When a layer does better to scale its input than its weight.

That spares two passes over the weight in the forward pass and two in the backward pass.
"""

from __future__ import annotations

import torch
from torch import Tensor

from normparam._torch.runtime import PLAIN, is_eager, is_known_smaller
from normparam.linalg.spec import NormSpec

_WIDE = (torch.float32, torch.float64)


def scales_input(spec: NormSpec, input: Tensor, weight: Tensor, compiling: bool) -> bool:
    # A certificate is a claim about the rounded weight, and may need the input's size checked.
    if spec.certified or spec.conv is not None or spec.chunks > 1:
        return False
    if type(input) is not Tensor or type(weight) not in PLAIN:
        return False
    if input.is_nested or input.is_meta or input.layout is not torch.strided:
        return False
    # In 16 bits the raw weight or the scaled input could leave the range.
    if input.dtype is not weight.dtype or weight.dtype not in _WIDE:
        return False
    if torch.is_autocast_enabled(input.device.type):
        return False
    if not compiling:
        return input.numel() < weight.numel() and is_eager(weight)
    # Here the factor's gradient comes from the input's, which must not be an extra cost.
    needless = torch.is_grad_enabled() and not input.requires_grad
    return not needless and is_known_smaller(input.numel(), weight.numel())
