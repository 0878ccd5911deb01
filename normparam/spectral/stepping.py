"""Advancing many layers at once, with their small problems batched."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from normparam._torch.runtime import foreach_copy_, is_concrete
from normparam.functional.iteration import Probes, State, advanced, fingerprint, has_moved
from normparam.functional.matrix import Dense, Operator, as_matrix, no_autocast, probes
from normparam.spectral.sharded import operator_for

if TYPE_CHECKING:
    from normparam.spectral.stateful import Stateful

_SMALL = 2**15  # up to this many entries, copying a weight costs less than a call of its own
_BATCH = 64
_cached_probes = functools.lru_cache(maxsize=512)(probes)


class _Each:
    """Operators of one shape, as one with a batch axis."""

    def __init__(self, operators: Sequence[Operator]) -> None:
        self.operators = operators

    def forward(self, block: Tensor) -> Tensor:
        blocks = [block] * len(self.operators) if block.ndim == 2 else block.unbind()
        return torch.stack([op.forward(b) for op, b in zip(self.operators, blocks, strict=True)])

    def back(self, block: Tensor) -> Tensor:
        return torch.stack([op.back(b) for op, b in zip(self.operators, block, strict=True)])


def _advance_alike(links: Sequence[Stateful], weights: Sequence[Tensor]) -> None:
    recipe, concrete = links[0]._recipe, is_concrete(weights[0])
    operator: Operator
    if concrete and recipe.conv is None and weights[0].numel() <= _SMALL:
        operator = Dense(torch.stack([as_matrix(weight, recipe.dim) for weight in weights]))
    else:
        operator = _Each([operator_for(recipe, weight) for weight in weights])
    make: Probes = _cached_probes if concrete and recipe.conv is None else probes
    fields = list(zip(*[link._state() for link in links], strict=True))
    state = State(*map(torch.stack, fields))
    current = fingerprint(operator, state.vectors, make)
    # On a CPU the answer is free to read. Elsewhere the step runs, and is masked.
    if concrete and current.is_cpu and not has_moved(state.fingerprint, current).any():
        return
    state = advanced(operator, state, current, links[0].n_power_iterations, make)
    # Through `.data`: a graph that saved a buffer must not be invalidated by a masked no-op.
    foreach_copy_(
        [buffer.data for field in fields for buffer in field],
        [value for field in state for value in field.unbind()],
    )


def advance_links(links: Iterable[Stateful]) -> None:
    """Step each link whose weight has moved. Sharded ranks must pass them in the same order."""
    groups: dict[tuple[object, ...], list[tuple[Stateful, Tensor]]] = {}
    for link in links:
        weight = link._input() if link.tracks else None
        if weight is None or weight.is_meta or not weight.numel():
            continue
        key = (link._recipe, link.block_size, link.n_power_iterations)
        kind = (type(weight), weight.shape, weight.dtype, weight.device)
        groups.setdefault(key + kind, []).append((link, weight))
    for group in groups.values():
        weight = group[0][1]
        # A 16-bit weight is widened for the step, and a whole model's worth would not fit.
        size = _BATCH if weight.numel() <= _SMALL or weight.itemsize >= 4 else 1
        with torch.no_grad(), no_autocast(weight.device):
            for start in range(0, len(group), size):
                _advance_alike(*zip(*group[start : start + size], strict=True))
