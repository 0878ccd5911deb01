"""Each tracked tensor's policy and first values, at the start and when the model has changed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from normparam._torch.layer_class import base_class
from normparam._torch.modules import after_load, bare_copy
from normparam._torch.wrappers import is_under_fsdp1, local
from normparam.averaging.options import POLICIES, Options, Rule
from normparam.averaging.tracked import Inventory, Tracked
from normparam.linalg.matrix import autocast_off, flatten, not_finite, on_host
from normparam.linalg.tight import true_norm
from normparam.spectral.sync.triggers import unwatch_steps, watch_steps
from normparam.weights.computed import TorchNorm
from normparam.weights.mean import is_blendable, role_of
from normparam.weights.naming import covers, spellings

_FITTED = 0.7  # one iteration takes both cosines above this; random vectors are far below it


def _stock(tracked: Tracked) -> TorchNorm | None:
    return tracked.computed.torch_norm() if tracked.computed else None


def first_value(tracked: Tracked, exact: bool = False) -> Tensor:
    """This rank's part of what the layer applies, before any rounding to 16 bits.

    Where torch's own estimate has never run, and so is noise, the true norm stands in for it.
    """
    if (norm := tracked.norm()) is not None:
        raw = tracked.raw().detach()
        return local(raw) * norm.factor(raw).detach()
    value, stock = local(tracked.value()), _stock(tracked)
    if stock is None or not stock[0].isfinite().all() or stock[0].is_complex():
        return value
    weight, dim = stock[:2]
    matrix, u, v = on_host(flatten(weight, dim)), on_host(stock[2]), on_host(stock[3])
    pairs = (u, matrix @ v), (v, u @ matrix)
    if not exact and all(cosine_similarity(*pair, 0, 1e-300) > _FITTED for pair in pairs):
        return value
    return value * (float(u @ matrix @ v) / (true_norm(weight, dim) or 1.0))


def _checksum(tracked: Tracked) -> float | None:
    stock = _stock(tracked)
    return None if stock is None else float(stock[0].detach().abs().sum())


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class InitialValueWatcher:
    """Until it is closed, hands `reseed` the values of tensors that may have been overwritten."""

    def __init__(self, tensors: Sequence[Tracked], reseed: Callable[[str, Tensor], None]) -> None:
        self._reseed = weakref.WeakMethod(reseed)
        self._layers: dict[nn.Module, list[Tracked]] = {}
        for tracked in tensors:
            self._layers.setdefault(tracked.layer, []).append(tracked)
        self._checksums = {each.name: _checksum(each) for each in tensors}
        self._weights = {id(each.raw()) for each in tensors}
        on_load = weakref.WeakMethod(self._on_load)
        handles = [
            after_load(layer, lambda loaded: (call := on_load()) and call(loaded))
            for layer in self._layers
        ]
        self._unhook = weakref.finalize(self, _remove, handles)
        watch_steps(self)

    def close(self) -> None:
        self._unhook()
        unwatch_steps(self)

    def _offer(self, tracked: Tracked, exact: bool) -> None:
        # The next update refuses a model that FSDP1 has flattened since.
        reseed = None if any(map(is_under_fsdp1, tracked.layer.modules())) else self._reseed()
        if reseed is not None and tracked.is_there() and not tracked.raw().is_meta:
            reseed(tracked.name, first_value(tracked, exact))

    def _on_load(self, layer: nn.Module) -> None:
        for tracked in self._layers.get(layer, ()):
            self._offer(tracked, False)
            self._checksums[tracked.name] = _checksum(tracked)
            self._weights.update(map(id, tracked.raws()) if tracked.is_there() else ())

    def before_step(self, optimizer: Optimizer) -> None:
        stepped = (id(p) for group in optimizer.param_groups for p in group["params"])
        if self._weights.isdisjoint(stepped):
            return
        unwatch_steps(self)
        # Not buffers, which the first forward has already moved.
        for tracked in (each for own in self._layers.values() for each in own):
            checksum = self._checksums[tracked.name]
            is_weight = tracked.is_there() and tracked.is_parameter
            if is_weight and checksum != (_checksum(tracked) or 0):
                self._offer(tracked, checksum is not None)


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
    matches = {}
    for tracked in inventory.tensors:
        before = known.get(tracked.name) or moved.pop(id(tracked.identity), None)
        if before is not None and (before.shape == tracked.shape or before.rows is None):
            matches[tracked] = before
        elif before is not None and tracked.is_parameter:
            shapes = f"{tuple(tracked.shape)}, not {tuple(before.shape)}"
            return {}, f"its {tracked.name} has shape {shapes}"
    inherited = set(matches.values())
    for before in old:
        if before not in inherited and before.rows is not None and before.is_parameter:
            return {}, f"it lacks {before.name}, or has tied it"
    return matches, None


@autocast_off()
def give_rows(
    matches: Mapping[Tracked, Tracked], model: nn.Module, inventory: Inventory, options: Options
) -> list[str]:
    """Pass the old averages on, and start the rest. Returns the parameters that start now."""
    for tracked in inventory.tensors:
        if (before := matches.get(tracked)) is None:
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
