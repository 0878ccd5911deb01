"""A constant gain, which sets a layer's effective learning rate."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from normparam._checks import check_flag, check_positive
from normparam._torch.modules import TRANSPOSED
from normparam.linalg.matrix import sides
from normparam.spectral.base import Parametrization


class ScaledLR(Parametrization):
    """The layer applies `gain * raw`, so an Adam step moves its weight `gain` times as far.

    Registered first, it divides the raw tensor by the gain, so no output changes; a layer that is
    tied to the same tensor sees that division. Registered after another parametrization, it
    multiplies that one's result.

    Args:
        multiplier: the gain.
        equalized: also multiply by `sqrt(2 / fan_in)` (Karras et al., 2018). A bias has no
            fan-in, and gets `multiplier` alone.

    >>> from torch.nn.utils.parametrize import register_parametrization
    >>> layer = register_parametrization(nn.Linear(8, 4), "weight", ScaledLR(equalized=True))
    >>> layer.parametrizations.weight[0]
    ScaledLR(gain=0.5)
    """

    _fixed = {"multiplier": check_positive, "equalized": check_flag}  # noqa: RUF012

    def __init__(self, multiplier: float = 1.0, *, equalized: bool = False) -> None:
        super().__init__()
        self.multiplier, self.equalized = multiplier, equalized

    def _take_effect(self, name: str) -> None:
        if name == "multiplier" and not self.bound:
            self.gain = self.multiplier

    def _bind(self, layer: nn.Module, name: str, weight: Tensor) -> None:
        self.gain = self.multiplier
        if self.equalized and weight.ndim > 1 and weight.numel():
            fan_in = sides(weight.shape, 0)[1]
            if isinstance(layer, TRANSPOSED):
                fan_in = sides(weight.shape, 1)[1] // layer.groups
            self.gain *= math.sqrt(2 / fan_in)

    def stored_action(self) -> float:
        return self.gain

    def forward(self, weight: Tensor) -> Tensor:
        if self.equalized and not self.bound and not torch.compiler.is_compiling():
            self.follower.runs_unbound(
                self, "it does not know its fan-in, and applies the multiplier alone"
            )
        return weight * self.gain

    def right_inverse(self, weight: Tensor) -> Tensor:
        self._check_assignment(weight)
        return weight / self.gain

    def extra_repr(self) -> str:
        return f"gain={self.gain:g}"
