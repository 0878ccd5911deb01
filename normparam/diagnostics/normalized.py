"""The spectral norms of a model, ours and torch's."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from normparam._torch import stock_norms
from normparam.linalg.spec import NormSpec
from normparam.spectral.norm import Norm
from normparam.weights.computed import Scaled, computed_in
from normparam.weights.naming import layers_of


class Normalized(NamedTuple):
    path: str
    layer: nn.Module
    name: str
    steps: list[Any]
    """The tensor's parametrizations, or its hook."""
    at: int
    """Which of them is the norm."""
    spec: NormSpec
    targets: list[float]
    """One for each block."""


def normalized_in(model: nn.Module) -> Iterator[Normalized]:
    for path, layer in layers_of(model):
        for name, computed in computed_in(layer).items():
            steps = computed.steps()[-1:] if isinstance(computed, Scaled) else computed.steps()
            for at, step in enumerate(steps):
                if isinstance(step, Norm):
                    targets = step.target.abs().tolist()
                    yield Normalized(path, layer, name, steps, at, step.spec, targets)
                elif stock_norms.is_spectral(step):
                    yield Normalized(path, layer, name, steps, at, NormSpec(step.dim), [1.0])
