"""The weighted mean of several trained models."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from normparam._torch.layer_class import base_class
from normparam.averaging.reconciling import stack_layers
from normparam.averaging.tracked import Inventory, Tracked
from normparam.averaging.writing import write
from normparam.linalg.matrix import autocast_off, working_dtype
from normparam.weights import lora
from normparam.weights.blending import is_blendable, pruned_mean, role_of
from normparam.weights.computed import computed_in
from normparam.weights.copying import independent_copy
from normparam.weights.mean import first_difference, shapes_of, shares
from normparam.weights.naming import join, layers_of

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


def _share_masks(name: str, states: Sequence[State]) -> None:
    """Give the states one mask for a pruned weight, under which each applies what it did."""
    raw, mask = f"{name}_orig", f"{name}_mask"
    masks, first = torch.stack([s[mask].to(states[0][mask]) for s in states]), states[0][raw]
    for state, own in zip(states, masks, strict=True) if (masks != masks[0]).any() else ():
        state[raw], state[mask] = pruned_mean(state[raw].to(first) * own, first, masks.sum(0))


def _mean(tracked: Tracked, states: Sequence[State], parts: Sequence[float]) -> Tensor:
    for number, state in enumerate(states):
        if not all(torch.equal(state[alias], state[tracked.name]) for alias in tracked.names[1:]):
            raise ValueError(
                f"Model {number} does not match model 0: its {tracked.names[1]} is not tied to "
                f"{tracked.name}. Put a model without that tie first."
            )
    role = role_of(tracked.attribute, tracked.raw(), tracked.layer)
    dtype = working_dtype(tracked.dtype) if role == "value" else tracked.dtype
    values = [{tracked.attribute: s[tracked.name].to(tracked.device, dtype)} for s in states]
    rows = stack_layers(tracked, values)[tracked.attribute]
    same = (rows == rows[0]).all(0)
    if same.all() or (role == "exact" and same.numel() == 1 and not is_blendable(rows)):  # a count
        return rows[0]
    if role != "value":
        fix = "Average them before quantizing" if role == "codes" else "Give all the same one"
        raise ValueError(f"The models differ in {tracked.name}, which has no mean. {fix}.")
    mean = torch.tensordot(rows.new_tensor(parts), rows, dims=1)
    if not (same | mean.isfinite()).all():
        raise ValueError(f"{tracked.name} is not finite in one of the models. Leave it out.")
    return torch.where(same, rows[0], mean)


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
    for path, layer in layers_of(result):
        for name in computed_in(layer, pruned=True):  # all others have been folded
            _share_masks(join(path, name), states)
    for tracked in Inventory(result, True).tensors:
        write([tracked], [_mean(tracked, states, parts)], [tracked.layer])
    return result.eval()
