"""Finding the model in a checkpoint, among optimizer state and wrappers' prefixes."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam._messages import Argument, Message, listed
from normparam._torch.modules import EXTRA_STATE_KEY, PICKLED_TABLES
from normparam._torch.wrappers import COMPILED_PREFIX
from normparam.checkpoints.files import EXPORT
from normparam.checkpoints.limits import MAX_AVERAGES, Place, children, leaves
from normparam.checkpoints.stand_ins import Inert
from normparam.weights.averagers import COUNTER, FOREIGN, STACK, under, without_used_scales
from normparam.weights.blending import is_blendable
from normparam.weights.layouts import detect

State = dict[str, Any]
_MODEL_NAME = re.compile(r"model|net|state_dict|params|weights|(?<![a-z])ema|generator", re.I)


class _Candidate(NamedTuple):
    place: Place
    stored: State
    """The dict that it is, or is in."""
    build: Callable[[], State]
    holder: Any
    part: str
    """Its name within an averager's state dict."""


class Found(NamedTuple):
    """The chosen model of a file."""

    name: str
    state: State
    holder: Any
    """The dict of the file that its tensors are in."""
    prefix: str | None
    """What their keys start with there. None if they are rows of a stack."""
    left_out: collections.Counter[str]
    """How many other tensors the file has, by where they are."""
    rivals: list[str]
    """The names of the file's other models."""


def units(state: State) -> dict[str, list[str]]:
    """The keys that make up each tensor that the model applies, raw first, by its plain name."""
    entries = {key: entry for entry in detect(state) for key in entry.keys.values()}
    found: dict[str, list[str]] = {}
    for key in state:
        entry = entries.get(key)
        keys = found.setdefault(entry.name if entry else key, [])
        is_raw = entry and key in (entry.keys.get("raw"), entry.keys.get("original"))
        keys.insert(0 if is_raw else len(keys), key)
    return found


def _average(stack: State, live: State, index: int) -> State:
    """One row of a ModelAverage's stack, and from the live model what it does not store."""
    model = {key: rows[index % len(rows)].clone() for key, rows in stack.items()}
    parts = units(live)
    # A tied tensor is averaged once, under its first name. Not every format shows the tie.
    firsts = collections.defaultdict(list)
    for name in parts.keys() & stack.keys():
        firsts[getattr(live[parts[name][0]], "shape", None)].append(name)
    for name, keys in parts.items():
        if name in stack or stack.keys() & keys or name.rpartition("_")[0] in stack:
            continue
        value = live[keys[0]]
        alike = firsts[value.shape] if isinstance(value, Tensor) and is_blendable(value) else []
        twins = [n for n in alike if live[parts[n][0]].data_ptr() == value.data_ptr()] or [
            n for n in alike if torch.equal(live[parts[n][0]], value) and value.std() > 0
        ]
        model.update({name: model[twins[0]]} if twins else {key: live[key] for key in keys})
    return model


def _split_container(state: State) -> dict[str, Callable[[], State]]:
    """The models in an averager's state dict, by name; or the dict itself, under ""."""
    if COUNTER in state and (stack := under(state, f"{STACK}.")):
        counts = {len(v) if isinstance(v, Tensor) and v.ndim else 0 for v in stack.values()}
        if not 0 < min(counts) <= max(counts) <= MAX_AVERAGES:
            raise ValueError(
                f"Its stack of averages must have 1 to {MAX_AVERAGES} rows. Use a good copy."
            )
        live = under(state, "module.")
        models: dict[str, Callable[[], State]] = {
            f"{STACK}.{index}": functools.partial(_average, stack, live, index)
            for index in range(max(counts))
        }
        return {**models, **({"module": live.copy} if live else {})}
    for counter, *prefixes in FOREIGN:
        found = {prefix[:-1]: under(state, prefix) for prefix in prefixes if prefix}
        if counter in state and next(iter(found.values())):
            return {name: without_used_scales(model).copy for name, model in found.items() if model}
    return {"": state.copy}


def is_optimizer(value: Any) -> bool:
    return isinstance(value, dict) and "state" in value and "param_groups" in value


def _search(
    value: Any, place: Place, seen: dict[int, Place], aliases: dict[str, str]
) -> Iterator[tuple[str, _Candidate]]:
    if id(value) in seen:
        aliases["/".join(place)] = "/".join(seen[id(value)])
        return
    if not (items := children(value)):
        return
    seen[id(value)] = place
    if is_optimizer(value):
        return
    inner = [
        found
        for key, item in items
        if not str(key).endswith(EXTRA_STATE_KEY)
        for found in _search(item, (*place, str(key)), seen, aliases)
    ]
    yield from inner
    own = {
        key: item
        for key, item in items
        if isinstance(key, str)
        and (isinstance(item, Tensor) or key.endswith((EXTRA_STATE_KEY, "_packed_params")))
    }
    weights = [
        key
        for key, item in own.items()
        if key.endswith("_packed_params") or (isinstance(item, Tensor) and _is_weight(item))
    ]
    # Beside a nested model, loose tensors (fixed noise, a loss history) are not a second one.
    if any(not inner or "." in key or key.startswith("weight") for key in weights):
        for name, build in _split_container(own).items():
            found = _Candidate(place, own, build, value, name)
            yield "/".join((*place, name) if name else place) or ".", found


def _is_weight(tensor: Tensor) -> bool:
    return tensor.ndim > (0 if is_blendable(tensor) else 1)


def _likely(models: dict[str, _Candidate]) -> dict[str, _Candidate]:
    """Without those that are plainly a history or a sample, such as {"loss": tensor}."""
    stored = {id(model.stored): model.stored for model in models.values()}
    named = {
        at
        for at, state in stored.items()
        if any("." in key or key.startswith(("weight", "bias")) for key in state)
    }
    wide = {at for at, s in stored.items() if any(getattr(v, "ndim", 0) > 1 for v in s.values())}
    return {
        name: model
        for name, model in models.items()
        if id(model.stored) in (named if named & wide else named | wide)
        or not named
        or _MODEL_NAME.search(name.rpartition("/")[2])
    }


def plain_names(state: State) -> dict[str, str]:
    """Each key without `_orig_mod.`, and without a `module.` that is all its parent holds."""
    paths = [[part for part in key.split(".") if part != COMPILED_PREFIX] for key in state]
    root: dict[str, Any] = {}
    for parts in paths:
        functools.reduce(lambda node, part: node.setdefault(part, {}), parts, root)
    keys = []
    for parts in paths:
        node, kept = root, []
        for part in parts[:-1]:
            kept += [] if node.keys() == {"module"} else [part]
            node = node[part]
        keys.append(".".join(kept + parts[-1:]))
    if len(set(keys)) < len(keys):
        fix = Argument("keep_prefixes", True)
        raise ValueError(Message("Two keys differ only by a wrapper's prefix. Pass ", fix, "."))
    return dict(zip(state, keys, strict=True))


def _left_out(contents: Any, model: _Candidate, state: State) -> collections.Counter[str]:
    used = {id(tensor) for _, tensor in leaves(state)}
    used |= {id(model.stored.get(f"{STACK}.{key}")) for key in state}
    found: collections.Counter[str] = collections.Counter()
    for place, tensor in leaves(contents):
        if id(tensor) not in used:
            depth = next(n for n in range(len(place)) if place[: n + 1] != model.place[: n + 1])
            found["/".join((*place[:depth], place[depth].partition(".")[0]))] += 1
    return found


def _inert(value: Any, depth: int) -> dict[Place, Inert]:
    """The objects that stand for something in `value`, down to that depth."""
    found, seen, level = dict[Place, Inert](), set[int](), {Place(): value}
    for _ in range(depth + 1):
        found |= {place: item for place, item in level.items() if isinstance(item, Inert)}
        fresh = {id(item): (place, item) for place, item in level.items() if id(item) not in seen}
        seen.update(fresh)
        level = {(*at, str(k)): v for at, item in fresh.values() for k, v in children(item)}
    return found


def _has_parameters(value: Inert) -> bool:
    """Whether it stands for a module with weights of its own, or with layers."""
    state = value.made.state if isinstance(value.made.state, dict) else {}
    return any(children(state.get(table)) for table in PICKLED_TABLES)


def _pickled(place: Place, value: Inert, also: str = "") -> ValueError:
    where = f" under {'/'.join(place)}" if place else ""
    cause = f"It holds pickled code{where} ({value.made.by.name}), which is not loaded here. "
    return ValueError(Message(cause, EXPORT, also))


def _check_whole(contents: Any, name: str, model: _Candidate, is_named: bool) -> None:
    """Raise if weights that cannot be read are in the model, or could be the real model."""
    for key, value in children(model.holder):
        is_weight = isinstance(key, str) and ("." in key or key in ("weight", "bias"))
        if is_weight and isinstance(value, Inert) and not key.endswith(EXTRA_STATE_KEY):
            raise _pickled((*model.place, key), value)
    for place, value in ({} if is_named else _inert(contents, max(len(model.place), 1))).items():
        if _has_parameters(value):
            raise _pickled(place, value, Message(" Or pass ", Argument("key", name), "."))


def find_model(contents: Any, key: str | None) -> Found:
    """The one model in a file, or the one called `key`."""
    aliases: dict[str, str] = {}
    models = dict(_search(contents, (), {}, aliases))
    if not models:
        objects = sorted(_inert(contents, 2).items(), key=lambda each: not _has_parameters(each[1]))
        if objects:
            raise _pickled(*objects[0])
        raise ValueError("It holds no model weights. Save model.state_dict().")
    wanted, likely = key, _likely(models)
    for alias, first in reversed(aliases.items()):
        if wanted is not None and f"{wanted}/".startswith(f"{alias}/"):
            wanted = first + wanted.removeprefix(alias)
    if wanted is None:
        models = likely
    choose = Message(" Choose one with ", Argument("key"), f": {listed(models)}.")
    if wanted is None and len(models) > 1:
        raise ValueError(Message(f"It holds {len(models)} models.", choose))
    if wanted is not None and wanted not in models:
        raise ValueError(Message(f"It has no model called {key}.", choose))
    name = wanted or next(iter(models))
    model = models[name]
    _check_whole(contents, name, model, key is not None)
    state = model.build()
    if packed := next((key for key in state if key.endswith("_packed_params")), None):
        raise ValueError(
            f"{packed} is packed by torch's quantization. Use the model from before quantizing."
        )
    prefix = None if model.part.startswith(f"{STACK}.") else model.part and f"{model.part}."
    rivals = [other for other in likely if other != name]
    return Found(
        key or name, state, model.holder, prefix, _left_out(contents, model, state), rivals
    )
