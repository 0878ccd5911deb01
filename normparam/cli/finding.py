"""Finding the model in a checkpoint, among optimizer state and wrappers' prefixes."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from normparam._torch.modules import EXTRA_STATE_KEY
from normparam._torch.wrappers import COMPILED_PREFIX
from normparam.checkpoints.containers import COUNTER, FOREIGN, STACK, under, without_used_scales
from normparam.checkpoints.mean import is_blendable

MAX_DEPTH = 16
State = dict[str, Any]


def _split_container(state: State) -> dict[str, State]:
    """The models in an averager's state dict, by name; or the dict itself, under ""."""
    if COUNTER in state and (stack := under(state, f"{STACK}.")):
        count = max(len(rows) for rows in stack.values())
        models = {
            f"{STACK}.{index}": {
                key: rows[index % len(rows)].clone() for key, rows in stack.items()
            }
            for index in range(count)
        }
        live = under(state, "module.")
        # A tied tensor is averaged once, under its first name.
        names = {v.data_ptr(): k for k, v in live.items() if k in stack and v.numel()}
        for key, value in live.items():
            if key not in stack and isinstance(value, Tensor) and value.data_ptr() in names:
                for model in models.values():
                    model[key] = model[names[value.data_ptr()]]
        return {**models, **({"module": live} if live else {})}
    for counter, *prefixes in FOREIGN:
        models = {prefix[:-1]: under(state, prefix) for prefix in prefixes if prefix}
        if counter in state and next(iter(models.values())):
            return {name: without_used_scales(model) for name, model in models.items() if model}
    return {"": state}


def _search(value: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, State]]:
    if not isinstance(value, Mapping | list | tuple) or id(value) in seen:
        return
    seen.add(id(value))
    if len(path) > MAX_DEPTH:
        raise ValueError(
            f"It nests more than {MAX_DEPTH} deep. Save the state dict nearer the top."
        )
    items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
    if {"state", "param_groups"} <= {key for key, _ in items}:
        return  # an optimizer
    inner = [
        found
        for key, item in items
        if not str(key).endswith(EXTRA_STATE_KEY)
        for found in _search(item, (*path, str(key)), seen)
    ]
    yield from inner
    own = {
        key: item
        for key, item in items
        if isinstance(key, str) and (isinstance(item, Tensor) or key.endswith(EXTRA_STATE_KEY))
    }
    weights = [k for k, v in own.items() if isinstance(v, Tensor) and is_blendable(v) and v.ndim]
    # Beside a nested model, loose tensors (fixed noise, a loss history) are not a second one.
    if any(not inner or "." in key or key.startswith("weight") for key in weights):
        for name, model in _split_container(own).items():
            yield "/".join((*path, name) if name else path) or ".", model


def _looks_like_weights(state: State) -> bool:
    return any("." in key or key.startswith(("weight", "bias")) for key in state)


def without_wrappers(state: State) -> State:
    """Drop each `_orig_mod.`, and each `module.` that is all its parent holds."""
    paths = [[part for part in key.split(".") if part != COMPILED_PREFIX] for key in state]
    children = collections.defaultdict(set)
    for parts in paths:
        for at, part in enumerate(parts):
            children[tuple(parts[:at])].add(part)
    keys = [
        ".".join(
            part
            for at, part in enumerate(parts)
            if at == len(parts) - 1 or children[tuple(parts[:at])] != {"module"}
        )
        for parts in paths
    ]
    if len(set(keys)) < len(keys):
        raise ValueError("Two keys differ only by a wrapper's prefix. Pass --keep-prefixes.")
    return dict(zip(keys, state.values(), strict=True))


def find_model(contents: Any, key: str | None) -> tuple[str, State]:
    """The one model in a file's contents, or the one called `key`, and its name."""
    models = dict(_search(contents, (), set()))
    if key is None:
        models = {name: m for name, m in models.items() if _looks_like_weights(m)} or models
    if not models:
        raise ValueError("It holds no model weights. Save model.state_dict().")
    names = ", ".join(list(models)[:12])
    if key is None and len(models) > 1:
        raise ValueError(f"It holds {len(models)} models. Choose one with --key: {names}.")
    if key is not None and key not in models:
        raise ValueError(f"It has no model called {key}. Choose one with --key: {names}.")
    name = key or next(iter(models))
    return name, models[name]
