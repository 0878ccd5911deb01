"""When a layer does better to scale its input than its weight.

That spares two passes over the weight in the forward pass and two in the backward pass.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from normparam._torch.runtime import is_eager, is_known_smaller
from normparam.linalg.spec import NormSpec


def scales_input(spec: NormSpec, input: Tensor, weight: Tensor) -> bool:
    # A certificate is a claim about the rounded weight, and may need the input's size checked.
    if spec.certified or spec.conv is not None or spec.chunks > 1:
        return False
    if type(input) is not Tensor or type(weight) not in (Tensor, nn.Parameter):
        return False
    if input.is_nested or input.is_meta or input.layout is not torch.strided:
        return False
    # In 16 bits the raw weight or the scaled input could leave the range.
    if input.dtype != weight.dtype or weight.dtype not in (torch.float32, torch.float64):
        return False
    if torch.is_autocast_enabled(input.device.type):
        return False
    if not torch.compiler.is_compiling():
        return is_eager(weight) and input.numel() < weight.numel()
    # Here the factor's gradient comes from the input's, which must not be an extra cost.
    needless = torch.is_grad_enabled() and not input.requires_grad
    return not needless and is_known_smaller(input.numel(), weight.numel())
