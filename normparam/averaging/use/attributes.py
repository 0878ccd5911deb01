"""Keeping a copy's plain attributes, caches and hooks, which are not averaged, current."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from normparam._torch.modules import buffers_of, call_hooks_of, is_saved
from normparam.averaging.core.tracker import Attributes, Tracker
from normparam.spectral.base import Parametrization
from normparam.weights.copying import attributes_of, copy_attribute, parts_of, translator_for
from normparam.weights.naming import layers_of
from normparam.weights.walk import ATOMS, mark, survey


def structure_of(tracker: Tracker) -> list[Any]:
    """Equal for two looks at the live model, unless a copy of it would have to be made anew."""
    found: list[Any] = [tracker.generation]
    for module in tracker.model.modules():
        found += [type(module), *(key for table in call_hooks_of(module) for key in table)]
        if isinstance(module, Parametrization):
            found.append(module.stored_action())
    return found


def has_own_modes(layer: nn.Module) -> bool:
    return type(layer).train is not nn.Module.train and not isinstance(layer, Parametrization)


def caches_of(layer: nn.Module) -> dict[str, Any]:
    """The layer's buffers that are not saved."""
    return {name: each for name, each in buffers_of(layer).items() if not is_saved(layer, name)}


class _Look(NamedTuple):
    """One live layer at one moment."""

    marks: dict[str, Any]
    has_state: bool
    """It has caches or its own `train`, so its attributes only make sense together."""


def _look(layer: nn.Module, parts: Container[int]) -> _Look:
    marks: dict[str, Any] = {}
    has_state = has_own_modes(layer)
    for name, value in attributes_of(layer).items():
        if isinstance(value, ATOMS):
            marks[name] = value
        else:
            found = survey(value, parts)
            marks[name], has_state = found.leaves, has_state or found.has_tensors
    for name, cache in caches_of(layer).items():
        marks[name], has_state = cache is not None and mark(cache), True
    return _Look(marks, has_state)


def _has_tensors(layer: nn.Module, parts: Callable[[], Container[int]]) -> bool:
    values = [value for value in attributes_of(layer).values() if not isinstance(value, ATOMS)]
    return any(survey(value, parts()).has_tensors for value in values)


def _put(table: dict[str, Any], name: str, value: Tensor) -> bool:
    """Copy `value` in place if that can be done, since a CUDA graph may hold the address."""
    old = table.get(name)
    fits = isinstance(old, Tensor) and (old.shape, old.layout) == (value.shape, value.layout)
    if not fits or old.requires_grad or old.is_inference() or not old.is_contiguous():  # type: ignore[union-attr]
        return False
    old.copy_(value)  # type: ignore[union-attr]
    return True


class AttributeSync:
    """Remembers the live attributes that one copy was given, and gives it those that change."""

    def __init__(self, tracker: Tracker, twins: Mapping[str, nn.Module]) -> None:
        self._seen, self._unstored = self._survey(tracker)
        # What a class leaves out of its copies, as Lightning does its trainer, stays out.
        self._dropped = {
            (path, name)
            for path, layer in layers_of(tracker.model, insides=True)
            for name, value in attributes_of(layer).items()
            if path in twins and value is not None and vars(twins[path]).get(name) is None
        }

    @staticmethod
    def _survey(tracker: Tracker) -> tuple[dict[str, _Look], list[object]]:
        parts = parts_of(tracker.model)
        looks = {
            path: _look(layer, parts) for path, layer in layers_of(tracker.model, insides=True)
        }
        unstored = [mark(raw) for r in tracker.records if r.rows is None for raw in r.source.raws()]
        return looks, unstored

    def have_changed(self, tracker: Tracker) -> bool:
        # Masks and quantizers are often written through `.data`, which leaves no trace.
        if any(r.treatment == "live" or r.source.mask() is not None for r in tracker.records):
            return True
        return self._survey(tracker) != (self._seen, self._unstored)

    def update(self, tracker: Tracker, twins: Mapping[str, nn.Module]) -> None:
        """Give `twins`, by path, what has changed; and reset caches, which may hold old weights."""
        before, (self._seen, self._unstored) = self._seen, self._survey(tracker)
        layers = {p: m for p, m in layers_of(tracker.model, insides=True) if p in twins}
        # Most updates carry nothing, and need neither of these.
        pairs = ((m, twins[path]) for path, m in layers.items())
        translate = functools.cache(lambda: translator_for(tracker.model, pairs))
        own_parts = functools.cache(lambda: {id(twin) for twin in translate().twins.values()})
        for path, layer in layers.items():
            twin, old, new = twins[path], before[path], self._seen[path]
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

    @staticmethod
    def override(attributes: Attributes, twins: Mapping[str, nn.Module]) -> None:
        for (path, name), value in attributes.items():
            if path in twins:
                vars(twins[path])[name] = value
