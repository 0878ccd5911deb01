"""Finding the models in a checkpoint, among optimizer state and wrappers' prefixes."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam._checks import Argument, Message, listed
from normparam._torch.modules import EXTRA_STATE_KEY, PICKLED_TABLES, UNSAVED_FIELD
from normparam._torch.wrappers import COMPILED_PREFIX
from normparam.checkpoints import unpickling
from normparam.checkpoints.files import EXPORT
from normparam.checkpoints.unpickling import (
    MAX_AVERAGES,
    MAX_DEPTH,
    MAX_LAYERS,
    Place,
    StandInObject,
    children,
    leaves,
)
from normparam.weights.converting import (
    COUNTER,
    SHADOWS,
    STACK,
    foreign,
    under,
    without_used_scales,
)
from normparam.weights.layouts import detect
from normparam.weights.mean import is_blendable

State = dict[str, Any]
_OUR_CALLBACK = re.compile(r"callbacks/ModelAverageCallback\[(.*)\]")


class Model(NamedTuple):
    """One of a file's models."""

    place: Place
    stored: State
    """The entries of the file that it is made from."""
    build: Callable[[], State]
    put: Callable[[str, Tensor], None]
    """Replaces one of the built tensors in the file."""
    is_row: bool = False
    """Whether it is one of a ModelAverage's averages, which are plain models."""
    labels: object = None
    """The names of its classes, which YOLO's modules hold."""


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


def _put_row(holder: State, index: int, name: str, value: Tensor) -> None:
    if (rows := holder.get(f"{STACK}.{name}")) is not None:
        holder[f"{STACK}.{name}"] = rows = rows.clone()
        rows[index % len(rows)] = value


def _put_key(holder: State, prefix: str, name: str, value: Tensor) -> None:
    if not prefix or prefix + name in holder:  # a part may be filled up from another model
        holder[prefix + name] = value


def _put_item(shadows: list[Tensor], name: str, value: Tensor) -> None:
    shadows[int(name.rpartition(".")[2])] = value


def _models_of(holder: State, own: State, place: Place, around: State) -> dict[str, Model]:
    """Those in an averager's state dict, by name; or the dict itself, under "".

    `around` is the model that our Lightning callback saves its state beside.
    """

    def part(prefix: str, build: Callable[[], State]) -> Model:
        return Model(place, own, build, functools.partial(_put_key, holder, prefix))

    if COUNTER in own and (stack := under(own, f"{STACK}.")):
        counts = {len(v) if isinstance(v, Tensor) and v.ndim else 0 for v in stack.values()}
        if not 0 < min(counts) <= max(counts) <= MAX_AVERAGES:
            raise ValueError(
                f"Its stack of averages must have 1 to {MAX_AVERAGES} rows. Use a good copy."
            )
        live = around | under(own, "module.")
        models = {
            f"{STACK}.{at}": Model(
                place,
                own,
                functools.partial(_average, stack, live, at),
                functools.partial(_put_row, holder, at),
                is_row=True,
            )
            for at in range(max(counts))
        }
        return models | ({"module": part("module.", live.copy)} if under(own, "module.") else {})
    if found := foreign(own):
        inner = {prefix: under(own, prefix) for prefix in found[1:] if prefix}
        return {p[:-1]: part(p, without_used_scales(v).copy) for p, v in inner.items() if v}
    return {"": part("", own.copy)}


def _tables_of(value: Any) -> list[Any] | None:
    """The parameters, buffers and layers of an object that stands for a module."""
    state = value.made.state if isinstance(value, StandInObject) else None
    if not isinstance(state, dict) or not isinstance(state.get(PICKLED_TABLES[0]), dict):
        return None
    parameters, buffers, layers = (children(state.get(name)) for name in PICKLED_TABLES)
    unsaved = state.get(UNSAVED_FIELD) if isinstance(state.get(UNSAVED_FIELD), set) else ()
    return [[*parameters, *(each for each in buffers if each[0] not in unsaved)], layers]  # type: ignore[operator]


def _state_of(module: StandInObject, allowance: Iterator[int]) -> State:
    """What its `state_dict` would give. A layer that is held twice counts twice."""
    state, waiting = State(), [("", module, 0)]
    for _ in allowance:
        if not waiting:
            return state
        prefix, layer, depth = waiting.pop()
        unpickling.check_depth(depth)
        tensors, layers = _tables_of(layer) or ((), ())
        if len(prefix) > unpickling.MAX_KEY:
            return {prefix: torch.empty(0)}  # which is then refused, as any long key
        if len(state) + len(tensors) + len(waiting) + len(layers) > MAX_LAYERS:
            break
        state |= {f"{prefix}{name}": value for name, value in tensors if value is not None}
        waiting += [(f"{prefix}{name}.", inner, depth + 1) for name, inner in layers[::-1]]
    raise ValueError(f"Its modules have over {MAX_LAYERS} layers or tensors, the limit. {EXPORT}")


def _put_data(state: State, name: str, value: Tensor) -> None:
    """The same object stays, for a module's other attributes that hold it, as an RNN's do."""
    state[name].data = value


def is_optimizer(value: Any) -> bool:
    return isinstance(value, dict) and "state" in value and "param_groups" in value


def _is_weight(tensor: Tensor) -> bool:
    return tensor.ndim > (0 if is_blendable(tensor) else 1)


def has_layers(state: Mapping[str, Any]) -> bool:
    """Whether its keys are those of layers, as a history's or a batch's are not."""
    return any("." in key or key.startswith(("weight", "bias")) for key in state)


class Contents:
    """The models in what a file of `size` bytes holds, by name."""

    def __init__(self, root: Any, size: int) -> None:
        self.root, self._size, self._objects = root, size, dict[Place, StandInObject]()
        self._seen, self._aliases = dict[int, Place](), dict[str, str]()
        self._unpacked, self._layers = 0, iter(range(MAX_LAYERS))
        self.models = dict(self._search(root, (), False))
        if not self.models:
            if objects := [each for each in self._objects.items() if len(each[0]) <= 2]:
                raise _pickled(*objects[0])
            raise ValueError("It holds no model weights. Save model.state_dict().")

    def _search(self, value: Any, place: Place, in_object: bool) -> Iterator[tuple[str, Model]]:
        if id(value) in self._seen:
            self._aliases["/".join(place)] = "/".join(self._seen[id(value)])
            return
        if not (isinstance(value, StandInObject) or children(value)) or len(place) > 3 * MAX_DEPTH:
            return
        self._seen[id(value)] = place
        if _tables_of(value):
            own = _state_of(value, self._layers)
            found = {
                "": Model(
                    place,
                    own,
                    own.copy,
                    functools.partial(_put_data, own),
                    labels=value.made.state.get("names"),
                )
            }
        elif isinstance(value, StandInObject):
            self._objects[place] = value
            yield from self._search(value.made.state, place, True)
            return
        elif place[-1:] == (SHADOWS,) and isinstance(value, list):
            own = {f"{SHADOWS}.{at}": each for at, each in enumerate(value)}
            found = {"": Model(place, own, own.copy, functools.partial(_put_item, value))}
        elif is_optimizer(value):
            return
        else:
            in_object |= place == ("hyper_parameters",)  # Lightning's
            inner = [
                each
                for key, item in children(value)
                if not str(key).endswith(EXTRA_STATE_KEY)
                for each in self._search(item, (*place, str(key)), in_object)
            ]
            yield from inner
            own = self._own(value, is_beside=bool(inner) or in_object)
            found = _models_of(value, own, place, self._around(place)) if own else {}
        # Modules may share their layers, so the limits hold for all of them together.
        self._unpacked += unpickling.size_of(own)
        unpickling.check_size(self._unpacked, self._size)
        for name, model in found.items() if own else ():
            yield "/".join((*place, name) if name else place) or ".", model

    def _own(self, holder: Any, is_beside: bool) -> State:
        """The holder's entries that make a model, if any do."""
        own = {
            key: item
            for key, item in children(holder)
            if isinstance(key, str)
            if isinstance(item, Tensor) or key.endswith((EXTRA_STATE_KEY, "_packed_params"))
        }
        weights = {
            key: item
            for key, item in own.items()
            if key.endswith("_packed_params") or (isinstance(item, Tensor) and _is_weight(item))
        }
        # Beside a nested model, loose tensors (fixed noise, a loss history) are not a second one.
        if not weights or (is_beside and not has_layers(weights)):
            return {}
        unread = ((str(k), v) for k, v in children(holder) if isinstance(v, StandInObject))
        return own | {k: v for k, v in unread if has_layers({k: v}) and not _tables_of(v)}

    def _around(self, place: Place) -> State:
        ours = _OUR_CALLBACK.fullmatch("/".join(place))
        state = self.root.get("state_dict") if ours else None
        if ours is None or not isinstance(state, dict):
            return {}
        plain = {key.replace(f"{COMPILED_PREFIX}.", ""): value for key, value in state.items()}
        return under(plain, ours[1] and f"{ours[1]}.")

    def name_for(self, key: str | None) -> str:
        """That of the one model, or of the one called `key`."""
        choose = Message(" Choose one with ", Argument("key"), f": {listed(self.models)}.")
        if key is None and len(self.models) > 1:
            raise ValueError(Message(f"It holds {len(self.models)} models.", choose))
        name = next(iter(self.models)) if key is None else key
        for alias, first in reversed(self._aliases.items()) if name not in self.models else ():
            if f"{name}/".startswith(f"{alias}/"):
                name = first + name.removeprefix(alias)
        if name not in self.models:
            raise ValueError(Message(f"It has no model called {key}.", choose))
        return name

    def state_of(self, name: str) -> State:
        """That model's state dict, or an error if part of it cannot be read."""
        state = self.models[name].build()
        for key, value in state.items():
            if key.endswith("_packed_params"):
                raise ValueError(
                    f"{key} is packed by torch's quantization. "
                    "Use the model from before quantizing."
                )
            if isinstance(value, StandInObject) and not key.endswith(EXTRA_STATE_KEY):
                raise _pickled((*self.models[name].place, key), value)
        return state

    def others(self, name: str, state: State) -> collections.Counter[str]:
        """How many tensors the file has beside this model's, by where they are."""
        model = self.models[name]
        used = {id(tensor) for _, tensor in leaves(state)}
        used |= {id(model.stored.get(f"{STACK}.{key}")) for key in state}
        found: collections.Counter[str] = collections.Counter()
        for place, tensor in leaves(self.root):
            if id(tensor) not in used:
                depth = next(n for n in range(len(place)) if place[: n + 1] != model.place[: n + 1])
                found["/".join((*place[:depth], place[depth].partition(".")[0]))] += 1
        return found


def _pickled(place: Place, value: StandInObject) -> ValueError:
    where = f" under {'/'.join(place)}" if place else ""
    cause = f"It holds pickled code{where} ({value.made.by.name}), which is not loaded here. "
    return ValueError(cause + EXPORT)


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
