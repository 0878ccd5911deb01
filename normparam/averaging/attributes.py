"""Keeping a copy's plain attributes, caches and hooks, which are not averaged, current."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from normparam._torch.modules import buffers_of, call_hooks_of, is_saved
from normparam._undo import Undo
from normparam.averaging.tracker import Attributes, Tracker
from normparam.spectral.base import Parametrization
from normparam.weights.copying import attributes_of, copy_attribute, parts_of, translator_for
from normparam.weights.naming import layers_of
from normparam.weights.walk import ATOMS, Survey, mark, survey


class Structure:
    """The live model's classes, hooks and settings, a change in which needs a new copy."""

    def __init__(self, tracker: Tracker) -> None:
        self._generation, self._parts = tracker.generation, tracker.inventory.modules
        self._hooks = [table for module in self._parts for table in call_hooks_of(module)]
        self._ours = [module for module in self._parts if isinstance(module, Parametrization)]
        self._seen = self._look()

    def _look(self) -> tuple[list[Any], ...]:
        keys = list(itertools.chain.from_iterable(filter(None, self._hooks)))
        return list(map(type, self._parts)), keys, [each.stored_action() for each in self._ours]

    def has_changed(self, tracker: Tracker) -> bool:
        return self._generation != tracker.generation or self._look() != self._seen


def has_own_modes(layer: nn.Module) -> bool:
    """Whether its `train` may change weights. That of transformers' models only picks kernels."""
    train = type(layer).train
    is_plain = train is nn.Module.train or train.__module__ == "transformers.modeling_utils"
    return not is_plain and not isinstance(layer, Parametrization)


def caches_of(layer: nn.Module) -> dict[str, Any]:
    """The layer's buffers that are not saved."""
    return {name: each for name, each in buffers_of(layer).items() if not is_saved(layer, name)}


class _LayerState(NamedTuple):
    """One live layer at one moment."""

    marks: dict[str, Any]
    has_state: bool
    """It has caches or its own `train`, so its attributes only make sense together."""
    is_fixed: bool
    """Nothing in it can change, unless an attribute is assigned."""


def _is_constant(value: object) -> bool:
    return isinstance(value, ATOMS) or (type(value) is tuple and all(map(_is_constant, value)))


def _look(layer: nn.Module, surveyed: Callable[[Any], Survey]) -> _LayerState:
    marks: dict[str, Any] = {}
    has_state, is_fixed = has_own_modes(layer), True
    for name, value in attributes_of(layer).items():
        if _is_constant(value):
            marks[name] = value
        else:
            found = surveyed(value)
            marks[name], has_state, is_fixed = found.leaves, has_state or found.has_tensors, False
    for name, cache in caches_of(layer).items():
        marks[name], has_state = cache is not None and mark(cache), True
    return _LayerState(marks, has_state, is_fixed and not has_state)


def _has_tensors(layer: nn.Module, parts: Callable[[], Container[int]]) -> bool:
    values = [value for value in attributes_of(layer).values() if not _is_constant(value)]
    return any(survey(value, parts()).has_tensors for value in values)


def _values(layers: Iterable[nn.Module]) -> Iterator[Any]:
    """Every attribute of these layers. It takes no Python for each."""
    return itertools.chain.from_iterable(map(dict.values, map(vars, layers)))


def _put(table: dict[str, Any], name: str, value: Tensor) -> bool:
    """Copy `value` in place if that can be done, since a CUDA graph may hold the address."""
    old = table.get(name)
    fits = isinstance(old, Tensor) and (old.shape, old.layout) == (value.shape, value.layout)
    if not fits or old.requires_grad or old.is_inference() or not old.is_contiguous():  # type: ignore[union-attr]
        return False
    old.copy_(value)  # type: ignore[union-attr]
    return True


class AttributeSync:
    """Remembers the live attributes that one copy was given, and gives it those that change.

    Most layers hold only constants. Those are looked into only when one has been assigned.
    """

    def __init__(self, tracker: Tracker, twins: Mapping[str, nn.Module]) -> None:
        self._layers = dict(layers_of(tracker.model, insides=True))
        self._parts = parts_of(tracker.model)
        self._unstored = [each for each in tracker.tensors if each.rows is None]
        # Masks and quantizers are often written through `.data`, which leaves no trace.
        self._traceless = any(
            each.policy == "live" or each.mask() is not None for each in tracker.tensors
        )
        self._seen, self._raws = self._looks(self._layers), self._marks()
        self._remember()
        self._twin_ids: list[int] = []
        # What a class leaves out of its copies, as Lightning does its trainer, stays out.
        self._dropped = {
            (path, name)
            for path, layer in self._layers.items()
            for name, value in attributes_of(layer).items()
            if path in twins and value is not None and vars(twins[path]).get(name) is None
        }

    def _remember(self) -> None:
        self._held = list(_values(self._layers.values()))
        self._varying = [path for path, look in self._seen.items() if not look.is_fixed]

    def _was_assigned(self) -> bool:
        now = list(_values(self._layers.values()))
        return len(now) != len(self._held) or not all(map(operator.is_, now, self._held))

    def _looks(self, paths: Iterable[str]) -> dict[str, _LayerState]:
        found: dict[int, Survey] = {}  # many layers may hold one config

        def surveyed(value: Any) -> Survey:
            if id(value) not in found:
                found[id(value)] = survey(value, self._parts)
            return found[id(value)]

        return {path: _look(self._layers[path], surveyed) for path in paths}

    def _marks(self) -> list[object]:
        return [mark(raw) for each in self._unstored for raw in each.raws()]

    def have_changed(self) -> bool:
        if self._traceless or self._marks() != self._raws:
            return True
        looks = self._looks(self._layers if self._was_assigned() else self._varying)
        return any(look != self._seen[path] for path, look in looks.items())

    def update(self, tracker: Tracker, twins: Mapping[str, nn.Module]) -> None:
        """Give `twins`, by path, what has changed; and reset caches, which may hold old weights."""
        everywhere = (
            self._was_assigned() or list(map(id, _values(twins.values()))) != self._twin_ids
        )
        looks = self._looks(self._layers if everywhere else self._varying)
        before, self._seen, self._raws = self._seen, self._seen | looks, self._marks()
        if everywhere:
            self._remember()
        if looks:
            self._give(tracker, twins, before, looks)
            self._twin_ids = list(map(id, _values(twins.values())))

    def _give(
        self,
        tracker: Tracker,
        twins: Mapping[str, nn.Module],
        before: Mapping[str, _LayerState],
        looks: Mapping[str, _LayerState],
    ) -> None:
        # Most updates give nothing, and need neither of these.
        pairs = ((layer, twins[path]) for path, layer in self._layers.items() if path in twins)
        translate = functools.cache(lambda: translator_for(tracker.model, pairs))
        own_parts = functools.cache(lambda: {id(twin) for twin in translate().twins.values()})
        for path in (path for path in looks if path in twins):
            layer, twin, old, new = self._layers[path], twins[path], before[path], looks[path]
            whole = new.has_state or _has_tensors(twin, own_parts)
            if not whole and old == new:
                continue
            for name in old.marks.keys() - new.marks.keys():
                vars(twin).pop(name, None)
            for name, value in attributes_of(layer).items():
                same = name in old.marks and old.marks[name] == new.marks[name]
                if (same and not whole) or (path, name) in self._dropped:
                    continue
                is_own = isinstance(value, Tensor) and id(value) not in translate().twins
                if not (is_own and _put(vars(twin), name, value)):
                    copy_attribute(translate(), twin, name, value, path)
            table = buffers_of(twin)
            for name, cache in caches_of(layer).items():
                if cache is None or not _put(table, name, cache):
                    like = cache if table.get(name) is None else table[name]
                    table[name] = None if cache is None else cache.detach().to(like, copy=True)


def override(
    attributes: Attributes, layers: Mapping[str, nn.Module], undo: Undo | None = None
) -> None:
    """Give the layers, by path, the attributes in which an average differs from the live model."""
    for (path, name), value in attributes.items():
        if path in layers and name in (table := vars(layers[path])):
            if undo is not None:
                undo.add(table.__setitem__, name, table[name])
            table[name] = value
