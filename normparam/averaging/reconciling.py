"""Giving each tracked tensor its policy and its rows, at first and when the model has changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from normparam._torch.layer_class import base_class
from normparam._torch.modules import bare_copy
from normparam._torch.wrappers import local
from normparam.averaging.initial_values import first_value
from normparam.averaging.options import POLICIES, Options, Rule
from normparam.averaging.tracked import Inventory, Tracked
from normparam.linalg.floats import not_finite
from normparam.linalg.matrix import autocast_off
from normparam.weights.blending import is_blendable, role_of
from normparam.weights.naming import covers, spellings


def _matches(rule: Rule, model: nn.Module, tracked: Tracked) -> bool:
    if isinstance(rule, str | type):
        return any(covers(rule, model, name) for name in tracked.names)
    return any(rule(name, tracked.raw()) for name in tracked.names)


def _names(pattern: str, model: nn.Module, tracked: Tracked) -> bool:
    return any(
        fnmatchcase(each, pattern) for name in tracked.names for each in spellings(model, name)
    )


def check_names(options: Options, model: nn.Module, tensors: Sequence[Tracked]) -> None:
    """Raise if a pattern names nothing: among good ones, a mistyped one would go unnoticed."""
    buffers = [each for each in tensors if not each.is_parameter]
    for pattern in options.buffer_rules():
        if pattern != "*" and not any(_names(pattern, model, each) for each in buffers):
            names = ", ".join(s.name for s in buffers[:8]) or "none, as the model has no buffer"
            raise ValueError(
                f"buffers has the pattern {pattern!r}, which matches no buffer. "
                f"Use names from: {names}."
            )
    example = f"Use names such as {tensors[0].name!r}." if tensors else "It has none."
    for argument in ("include", "exclude"):
        for rule in getattr(options, argument) or ():
            if isinstance(rule, str) and not any(_matches(rule, model, s) for s in tensors):
                raise ValueError(
                    f"{argument} has {rule!r}, which matches no tensor of the model. {example}"
                )


def _policy_of(options: Options, model: nn.Module, tracked: Tracked) -> Any:
    wanted = options.include is None or any(_matches(t, model, tracked) for t in options.include)
    if not wanted or any(_matches(rule, model, tracked) for rule in options.exclude or ()):
        return "excluded"
    raw = tracked.raw()
    if not tracked.is_dense:
        return "live"
    if raw.is_meta:
        raise ValueError(
            f"{tracked.name} has no values yet. Materialise the model before averaging it, or "
            "exclude what is offloaded."
        )
    rules = {} if tracked.is_parameter else options.buffer_rules()
    pattern = next((each for each in rules if each == "*" or _names(each, model, tracked)), "*")
    policy = rules.get(pattern, "average")
    role = role_of(tracked.attribute, raw, tracked.layer)
    if role == "structure" and not tracked.is_parameter and pattern == "*" and policy != "keep":
        return "live"
    has_mean = role == "value" or (role == "structure" and raw.is_floating_point())
    return "copy" if policy == "average" and not has_mean else policy


def stack_layers(like: Tracked, layers: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Several sets of one layer's tensors, by attribute, each with a leading axis for the set.

    `stack_module_state` is given the layer itself, made plain and holding just those tensors.
    One layer at a time, a model is never copied whole.
    """
    twins = []
    for tensors in layers:
        weights = {name: nn.Parameter(tensor, False) for name, tensor in tensors.items()}
        tables = (weights, {}) if like.is_parameter else ({}, tensors)
        twins.append(bare_copy(like.layer, base_class(like.layer), *tables))
    parameters, buffers = torch.func.stack_module_state(twins)
    return {name: tensor.detach() for name, tensor in {**parameters, **buffers}.items()}


def _home_of(tracked: Tracked, options: Options) -> tuple[torch.device, torch.dtype]:
    """Where and in which dtype the tensor's rows belong."""
    dtype, device = tracked.dtype, tracked.device
    if is_blendable(torch.empty(0, dtype=dtype, device="meta")):
        chosen = options if tracked.policy == "average" else options._replace(dtype=None)
        dtype = chosen.storage_dtype(dtype, tracked.is_parameter)
    if tracked.rows is not None and options.dtype is None:
        dtype = torch.promote_types(dtype, tracked.rows.dtype)
    home = torch.empty(0, device=options.device).device if options.device else device
    if options.capturable and home != device:
        raise ValueError(
            f"{tracked.name} is on {device}, and a CUDA graph cannot update its average on {home}. "
            "Leave out device= or capturable=."
        )
    return home, dtype


def _fill(chosen: Sequence[Tracked], options: Options, inventory: Inventory) -> None:
    """Give new tensors their rows, which start at the live values."""
    # A constant with infinities in it, such as an attention mask, cannot be blended.
    fixed = [each for each in chosen if not each.raw().requires_grad]
    flags = [float(not_finite([local(t.value())], t.device)) for t in fixed]
    for tracked, flag in zip(fixed, inventory.on_any_rank(torch.tensor(flags)), strict=True):
        if flag:
            tracked.guarded = False
            tracked.policy = "keep" if tracked.policy == "keep" else "copy"
    groups: dict[tuple[nn.Module, bool, int], list[Tracked]] = {}
    for tracked in chosen:
        frozen = tracked.is_parameter and not tracked.raw().requires_grad and not options.capturable
        count = 1 if frozen or tracked.policy != "average" else len(options.schedules)
        groups.setdefault((tracked.layer, tracked.is_parameter, count), []).append(tracked)
    for (*_, count), group in groups.items():
        values = {}
        for tracked in group:
            value = first_value(tracked).to(*_home_of(tracked, options))
            if tracked.policy == "average":
                value = value.nan_to_num(0.0, 0.0, 0.0)  # or it could never be blended away
            values[tracked.attribute] = value
        stacked = stack_layers(group[0], [values] * count)
        for tracked in group:
            tracked.rows = stacked[tracked.attribute]


def match(old: list[Tracked], inventory: Inventory) -> tuple[dict[Tracked, Tracked], str | None]:
    """For the inventory's tensors, the `old` ones that they were; or why those do not fit."""
    names = {each.name for each in inventory.tensors}
    known = {before.name: before for before in old}
    moved = {id(before.identity): before for before in old if before.name not in names}
    heirs = {}
    for tracked in inventory.tensors:
        before = known.get(tracked.name) or moved.pop(id(tracked.identity), None)
        if before is not None and (before.shape == tracked.shape or before.rows is None):
            heirs[tracked] = before
        elif before is not None and tracked.is_parameter:
            shapes = f"{tuple(tracked.shape)}, not {tuple(before.shape)}"
            return {}, f"its {tracked.name} has shape {shapes}"
    inherited = set(heirs.values())
    for before in old:
        if before not in inherited and before.rows is not None and before.is_parameter:
            return {}, f"it lacks {before.name}, or has tied it"
    return heirs, None


@autocast_off()
def give_rows(
    heirs: Mapping[Tracked, Tracked], model: nn.Module, inventory: Inventory, options: Options
) -> list[str]:
    """Pass the old averages on, and start the rest. Returns the parameters that start now."""
    for tracked in inventory.tensors:
        if (before := heirs.get(tracked)) is None:
            tracked.policy = _policy_of(options, model, tracked)
            continue
        tracked.policy, tracked.guarded, tracked.rows = before.policy, before.guarded, before.rows
        if tracked.rows is not None:
            tracked.rows = tracked.rows.to(*_home_of(tracked, options))
            if before.attribute == f"{tracked.attribute}_orig":  # pruning was made permanent
                tracked.rows = tracked.rows * (local(tracked.raw()) != 0).to(tracked.rows.device)
    if inventory.tensors and all(each.policy == "excluded" for each in inventory.tensors):
        raise ValueError("include and exclude leave nothing to average. Check them.")
    new = [each for each in inventory.tensors if each.rows is None and each.policy in POLICIES]
    _fill(new, options, inventory)
    return [each.name for each in new if each.is_parameter]
