"""The weighted mean of several trained models."""

from __future__ import annotations

import warnings
from collections.abc import Iterable

import torch
from torch import nn

from normparam._torch.layer_class import base_class
from normparam.averaging.reconciling import stack_layers
from normparam.averaging.tracked import Inventory
from normparam.checkpoints.lora import is_down
from normparam.checkpoints.mean import first_difference, shapes_of, shares
from normparam.linalg.matrix import autocast_off, working_dtype
from normparam.weights.blending import is_blendable, pruned_mean, role_of
from normparam.weights.computed import Pruned, computed_in, refresh_all
from normparam.weights.copying import independent_copy
from normparam.weights.naming import join, layers_of


def _other_layer(first: nn.Module, other: nn.Module) -> str | None:
    kinds = {path: base_class(layer) for path, layer in layers_of(first)}
    for path, layer in layers_of(other):
        if (kind := base_class(layer)) is not kinds.get(path, kind):
            return f"its {path or 'root'} is a {kind.__name__}, not a {kinds[path].__name__}"
    return None


@autocast_off()
def soup(models: Iterable[nn.Module], weights: Iterable[float] | None = None) -> nn.Module:
    """A new plain model, in eval mode, whose weights are the mean of those that `models` apply.

    Integer and boolean buffers, and a sketch's signs, are the first model's. Pruned models stay
    pruned wherever all of them are.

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
    for number, (member, state) in enumerate(zip(members, states, strict=True)):
        difference = first_difference(shapes_of(states[0]), shapes_of(state))
        if difference := difference or _other_layer(members[0], member):
            raise ValueError(
                f"Model {number} does not match model 0: {difference}. Use one architecture."
            )
    for name in filter(is_down, states[0]):
        if not all(
            torch.equal(state[name].to(states[0][name]), states[0][name]) for state in states
        ):
            warnings.warn(
                f"{name} is one factor of an adapter, and the mean of each factor is not the mean "
                "of the adapters. Merge them first, or use `normparam average` on their folders.",
                stacklevel=2,
            )
            break
    result = independent_copy(members[0], plain=True).eval()
    pruned = {
        join(path, name): each
        for path, layer in layers_of(result)
        for name, each in computed_in(layer, pruned=True).items()
        if isinstance(each, Pruned)
    }
    for tracked in Inventory(result, True).tensors:
        target = tracked.value()
        for number, state in enumerate(states):
            if not all(
                torch.equal(state[alias], state[tracked.name]) for alias in tracked.names[1:]
            ):
                raise ValueError(
                    f"Model {number} does not match model 0: its {tracked.names[1]} is not tied "
                    f"to {tracked.name}. Put a model without that tie first."
                )
        dtype = working_dtype(target.dtype) if is_blendable(target) else target.dtype
        values = [
            {tracked.attribute: state[tracked.name].to(target.device, dtype)} for state in states
        ]
        rows = stack_layers([(tracked, value) for value in values])[tracked.attribute]
        same = (rows == rows[0]).all(0)
        role = role_of(tracked.attribute, tracked.raw(), tracked.layer)
        if role == "codes" and not same.all():
            raise ValueError(
                f"{tracked.name} is quantized, and differs between the models. Average them before "
                "quantizing."
            )
        if role != "value":
            is_told = is_blendable(target) or role == "structure"
            if is_told and tracked.name.removesuffix("_mask") not in pruned and not same.all():
                warnings.warn(
                    f"The models differ in {tracked.name}, which cannot be blended, so the soup "
                    "has the first one's. Start all of them from one initialisation.",
                    stacklevel=2,
                )
            continue
        mean = torch.tensordot(rows.new_tensor(parts), rows, dims=1)
        if not (same | mean.isfinite()).all():
            raise ValueError(f"{tracked.name} is not finite in one of the models. Leave it out.")
        target.copy_(torch.where(same, rows[0], mean))
    for name, each in pruned.items():
        raw, mask = (tensor.detach() for tensor in each.raws())
        masks = [state[f"{name}_mask"].to(mask) for state in states]
        if not all(torch.equal(own, mask) for own in masks):
            raws = [
                state[f"{name}_orig"].to(raw.device, working_dtype(raw.dtype)) for state in states
            ]
            mean = torch.stack([p * w * m for p, w, m in zip(parts, raws, masks, strict=True)]).sum(
                0
            )
            for tensor, value in zip(
                (raw, mask), pruned_mean(mean, raw, torch.stack(masks).sum(0)), strict=True
            ):
                tensor.copy_(value)
    refresh_all(result.modules())
    return result
