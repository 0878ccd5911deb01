"""Resuming an optimizer that was saved while a layer's weight still came before its bias."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def _fits(state: Mapping[str, Any], parameter: Tensor) -> bool:
    return any(isinstance(v, Tensor) and v.shape == parameter.shape for v in state.values())


def uncross(optimizer: Optimizer, raw_ids: Collection[int]) -> None:
    """Exchange the states of a raw weight and the parameter before it, if each has the other's.

    Optimizers are loaded by position, and parametrizing moves a weight behind its layer's bias.
    """
    state = optimizer.state
    for group in optimizer.param_groups:
        for bias, raw in itertools.pairwise(group["params"]):
            if id(raw) in raw_ids and bias in state and raw in state:
                crossed = _fits(state[bias], raw) and _fits(state[raw], bias)
                if crossed and not _fits(state[raw], raw):
                    state[bias], state[raw] = state[raw], state[bias]
