"""The reverse of reading: the keys with which a layout applies a given weight."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from normparam.linalg import restating
from normparam.linalg.exact import singular_pair
from normparam.linalg.matrix import on_host
from normparam.linalg.spec import NormSpec
from normparam.weights import layouts, native
from normparam.weights.layouts import Entry
from normparam.weights.reading import gains, native_actions, read


def _native(entry: Entry, state: Mapping[str, Any], value: Tensor) -> dict[str, Tensor]:
    actions = native_actions(entry, state)
    value = value / gains(actions)
    parts = {"original": value}
    for index, action in enumerate(actions):
        settings = native.Settings(len(actions), action)
        parts[f"{index}.{native.SETTINGS_KEY}"] = native.encode(settings)
        if not isinstance(action, NormSpec):
            value = value * action
            continue
        target = state[entry.keys[f"{index}.target"]]
        if action.certified:  # it holds no estimate, so its target gives way
            bound = restating.target_reached(action, value, action.sigma(value, None))
            parts[f"{index}.target"] = bound.maximum(target * action.clip)
            continue
        held = action.converged(value, state[entry.keys[f"{index}.vectors"]].shape[-2])
        factor = restating.correction_for(
            action, value, action.sigma(value, held.vectors), target, 1.0
        )
        own = held._replace(correction=factor)._asdict()
        parts.update({f"{index}.{name}": tensor for name, tensor in own.items()})
    return parts


def restated(
    entry: Entry, state: Mapping[str, Any], value: Tensor, dim: int | None
) -> dict[str, Tensor]:
    """The keys of `entry` in `state`, changed so that its layer applies `value` in eval mode."""
    old = {role: state[key] for role, key in entry.keys.items()}
    parts = {"raw": value / old["scale"] if "scale" in old else value, "applied": value}
    if entry.layout == layouts.NATIVE:
        parts = _native(entry, state, value)
    elif "g" in old:
        parts["g"], parts["raw"] = restating.weight_norm_parts(value, old["g"].shape, old["raw"])
    elif "v" in old and entry.layout != layouts.WRAPPER:
        dim = read(entry, state, dim).dim
        parts["u"], parts["v"] = restating.torch_vectors(value, dim, singular_pair(value, dim)[0])
    new = {key: parts.get(role, old[role]).to(old[role]) for role, key in entry.keys.items()}
    got, wanted = on_host(read(entry, new, dim).applied()), on_host(value)
    noise = max(torch.finfo(part.dtype).eps for part in new.values() if part.is_floating_point())
    if not (got - wanted).norm() <= max(1e-5, 4 * noise) * wanted.norm():
        raise ValueError(
            f"{entry.name} cannot hold the mean in its layout ({entry.layout}). Write a "
            ".safetensors file, which has plain weights."
        )
    return new
