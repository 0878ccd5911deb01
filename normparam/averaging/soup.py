"""The weighted mean of several trained models."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from normparam._torch.layer_class import base_class
from normparam.averaging.tracked import Inventory, Tracked
from normparam.averaging.writing import write
from normparam.linalg.matrix import autocast_off
from normparam.weights import lora
from normparam.weights.copying import independent_copy
from normparam.weights.mean import ModelMean, first_difference, masks_in, role_of, shapes_of, shares
from normparam.weights.naming import layers_of

State = dict[str, Tensor]


def _kinds(model: nn.Module) -> dict[str, str]:
    """Each layer's class, with the settings by which an adapter's tensors are applied."""
    kinds = {}
    for path, layer in layers_of(model):
        settings = {name: getattr(layer, name, None) for name in ("scaling", "merged")}
        plain = {k: v for k, v in settings.items() if isinstance(v, int | float | dict)}
        kinds[path] = base_class(layer).__name__ + f" with {plain}" * bool(plain)
    return kinds


def _check_have_a_mean(members: Sequence[nn.Module], states: Sequence[State]) -> None:
    first, kinds = states[0], _kinds(members[0])
    for number, (member, state) in enumerate(zip(members, states, strict=True)):
        others = (
            f"its {path or 'root'} is a {kind}, not a {kinds[path]}"
            for path, kind in _kinds(member).items()
            if kinds.get(path, kind) != kind
        )
        if difference := first_difference(shapes_of(first), shapes_of(state)) or next(others, None):
            raise ValueError(
                f"Model {number} does not match model 0: {difference}. Use one architecture."
            )
    pairs = [(pair.down, pair.up) for pair in lora.pairs_in(first)]
    lone = lora.unknown_factors(first, {name for pair in pairs for name in pair})
    for factors in [*pairs, *zip(lone)]:  # a product is linear in one factor, if only that differs
        if all(any(not torch.equal(s[k].to(first[k]), first[k]) for s in states) for k in factors):
            raise ValueError(
                f"{factors[0]} is a factor of an adapter, and the mean of each factor is not the "
                "mean of the adapters. Pass each model's merge_and_unload(), or use `normparam "
                "average` on their folders, which is exact."
            )


def _check_ties(tensors: Iterable[Tracked], states: Sequence[State]) -> None:
    for tracked, (number, state) in itertools.product(tensors, enumerate(states)):
        if not all(torch.equal(state[alias], state[tracked.name]) for alias in tracked.names[1:]):
            raise ValueError(
                f"Model {number} does not match model 0: its {tracked.names[1]} is not tied to "
                f"{tracked.name}. Put a model without that tie first."
            )


@autocast_off()
def soup(models: Iterable[nn.Module], weights: Iterable[float] | None = None) -> nn.Module:
    """A new plain model, in eval mode, whose weights are the mean of those that `models` apply.

    Counters are the first model's. Pruned models stay pruned wherever all of them are. Models
    that have no mean are refused: those that differ in indices, masks, quantized weights or both
    factors of an adapter.

    Args:
        models: of one architecture, normalized or not. They are not changed.
        weights: one for each model; they are scaled to sum to 1. Equal by default.

    >>> a, b = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    >>> _ = nn.init.constant_(a.weight, 1.0), nn.init.constant_(b.weight, 5.0)
    >>> soup([a, b], [3, 1]).weight.item()
    2.0

    Reference: Wortsman et al., "Model soups", 2022.
    """
    members = list(models) if isinstance(models, Iterable) else []
    if not members or not all(isinstance(member, nn.Module) for member in members):
        raise ValueError("soup needs a list of one or more models. Pass modules, not state dicts.")
    parts = shares(weights, len(members))
    states = [
        {name: s.value() for s in Inventory(member, True).tensors for name in s.names}
        for member in members
    ]
    _check_have_a_mean(members, states)
    result = independent_copy(members[0], plain=True)
    own = Inventory(result, True)
    _check_ties(own.tensors, states)
    roles = {t.name: role_of(t.attribute, t.raw(), t.layer) for t in own.tensors}
    masks = masks_in({name: states[0][name] for name in roles})
    mean = ModelMean(lambda name, _: roles[name], masks, {}, "Give all the models the same one.")
    for number, (state, share) in enumerate(zip(states, parts, strict=True)):
        if share:
            values = ((each.name, state[each.name].to(each.device)) for each in own.tensors)
            mean.add(values, share, f"model {number}")
    write(own.tensors, [*mean.result().values()], own.modules)
    return result.eval()
