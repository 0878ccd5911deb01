"""A PatchGAN discriminator at several scales."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from normparam.layers.checks import check_sizes

NormLayer = Callable[[int], nn.Module]


def _one_scale(
    channels: int, width: int, depth: int, norm_layer: NormLayer | None
) -> nn.Sequential:
    layers = [nn.Conv2d(channels, width, 4, 2, 1), nn.LeakyReLU(0.2)]
    channels = width
    for n in range(1, depth + 1):
        wider = width * min(2**n, 8)
        conv = nn.Conv2d(channels, wider, 4, 1 if n == depth else 2, 1)
        layers += [conv, norm_layer(wider) if norm_layer else nn.Identity(), nn.LeakyReLU(0.2)]
        channels = wider
    return nn.Sequential(*layers, nn.Conv2d(channels, 1, 4, 1, 1))


def _rename_old_keys(_: nn.Module, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Earlier checkpoints spell `model_<i>` as `model<i>`, or as `model` for a single scale."""
    for key in list(state):
        if old := re.match(rf"{re.escape(prefix)}model(\d*)\.", key):
            state[f"{prefix}model_{old[1] or 0}.{key[old.end() :]}"] = state.pop(key)


class MultiScaleDiscriminator(nn.Module):
    """BicycleGAN's discriminator. It returns a list of score maps, finest scale first.

    Args:
        input_nc: the input's channels.
        ndf: the finest scale's base width. Each further scale has half the width and size.
        n_layers: normalized convolutions per scale.
        norm_layer: builds a norm from a channel count. None for no norm.
        num_D: how many scales.

    >>> import torch
    >>> [tuple(m.shape) for m in MultiScaleDiscriminator(3, 4, num_D=2)(torch.ones(1, 3, 256, 256))]
    [(1, 1, 30, 30), (1, 1, 14, 14)]

    Reference: Zhu et al., "Toward Multimodal Image-to-Image Translation", 2017.
    """

    def __init__(
        self,
        input_nc: int,
        ndf: int = 64,
        n_layers: int = 3,
        norm_layer: NormLayer | None = nn.BatchNorm2d,
        num_D: int = 1,
    ) -> None:
        super().__init__()
        check_sizes(input_nc=input_nc, ndf=ndf, n_layers=n_layers, num_D=num_D)
        widths = [round(ndf / 2**scale) for scale in range(num_D)]
        if widths[-1] < 1:
            raise ValueError(
                f"ndf={ndf} leaves scale {num_D - 1} no channel. Raise ndf or lower num_D."
            )
        self.input_nc, self.n_layers, self.num_D = input_nc, n_layers, num_D
        for scale, width in enumerate(widths):
            self.add_module(f"model_{scale}", _one_scale(input_nc, width, n_layers, norm_layer))
        nn.Module.register_load_state_dict_pre_hook(self, _rename_old_keys)

    def forward(self, input: Tensor) -> list[Tensor]:
        least = (3 * 2**self.n_layers - 1) * 2 ** (self.num_D - 1) + 1
        if input.ndim < 3 or input.shape[-3] != self.input_nc or min(input.shape[-2:]) < least:
            raise ValueError(
                f"The input has shape {tuple(input.shape)}. Pass images of {self.input_nc} "
                f"channels and at least {least} pixels a side, or lower n_layers or num_D."
            )
        maps = []
        for scale in range(self.num_D):
            if scale:
                input = nn.functional.avg_pool2d(input, 3, 2, 1, count_include_pad=False)
            maps.append(getattr(self, f"model_{scale}")(input))
        return maps
