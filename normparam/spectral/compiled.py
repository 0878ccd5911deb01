"""Where a compiled layer does better to scale its input than its weight.

The compiler fuses that product into its neighbours, and the backward pass is spared two passes over
the weight. It underflows only where the raw weight's gradient would anyway.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from normparam._torch.runtime import is_known_smaller
from normparam.functional.recipe import Recipe


def scales_input(recipe: Recipe, input: Tensor, weight: Tensor) -> bool:
    return (
        # A certificate is a claim about the rounded weight, and may need the input's size checked.
        not recipe.certified
        and recipe.conv is None
        and type(input) is Tensor
        and type(weight) in (Tensor, nn.Parameter)
        and not (input.is_nested or input.is_meta)
        # In 16 bits the raw weight or the scaled input could leave the range.
        and input.dtype == weight.dtype
        and weight.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled(input.device.type)
        # The factor's gradient comes from the input's, which must not be an extra cost.
        and (input.requires_grad or not torch.is_grad_enabled())
        and is_known_smaller(input.numel(), weight.numel())
    )
