"""Carrying a module's plain attributes and hooks over to a copy of the model.

`copy.deepcopy` leaves a closure pointing at the original, copies an optimizer's state, and raises
on a lock or on a tensor with a graph.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import enum
import functools
import itertools
import logging
import types
import weakref
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdRef

from normparam._torch.runtime import compiled_from, version_of

LIMIT = 2000
"""An attribute made of more objects than this is shared with the copy."""
ATOMS: tuple[type, ...] = (type(None), int, float, complex, str, bytes, type, enum.Enum)
ATOMS += (torch.dtype, torch.device, types.ModuleType, types.BuiltinFunctionType, logging.Logger)
CODE = (types.FunctionType, types.MethodType, functools.partial)
_COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
_TRAINERS = (Optimizer, LRScheduler)


def _held(cell: types.CellType) -> list[Any]:
    with contextlib.suppress(ValueError):  # its variable has no value yet
        return [cell.cell_contents]
    return []


def _globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The script's variables through which `function` could reach a model."""
    scope = function.__globals__
    named = {name: scope[name] for name in function.__code__.co_names if name in scope}
    return {
        name: value
        for name, value in named.items()
        if isinstance(value, (nn.Module, Tensor, *CODE))
        and (not isinstance(value, types.FunctionType) or value.__globals__ is scope)
    }


def _referent(reference: Any) -> Any:
    with contextlib.suppress(ReferenceError):
        return reference() if type(reference) is weakref.ref else reference.__repr__.__self__
    return None


def _is_weak(value: object) -> bool:
    return type(value) is weakref.ref or type(value) in weakref.ProxyTypes


def _contents(value: Any) -> Iterable[Any] | None:
    """What `value` refers to; None if one cannot look inside it."""
    if _is_weak(value):
        return [_referent(value)]
    if isinstance(value, dict):
        return itertools.chain(value, value.values())
    if isinstance(value, _COLLECTIONS):
        return value
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, types.FunctionType):
        if (original := compiled_from(value)) is not None:
            return [original]
        cells = [each for cell in value.__closure__ or () for each in _held(cell)]
        return [*cells, value.__defaults__, value.__kwdefaults__, *_globals_of(value).values()]
    return vars(value).values() if hasattr(value, "__dict__") else None


def mark(tensor: Tensor) -> object:
    """Equal for two looks at a tensor, unless it has been written in between."""
    return WeakIdRef(tensor), tensor.is_inference() or version_of(tensor)


@dataclass
class Survey:
    """What an attribute is made of."""

    leaves: list[Any] = field(default_factory=list)
    """Equal for two surveys, unless the attribute has changed."""
    reaches_model: bool = False
    has_tensors: bool = False
    is_data: bool = True
    """All of it can be copied: it is small, and holds no lock, file or the like."""


def survey(value: object, model: Container[int]) -> Survey:
    """Look through `value`, nearest things first. `model` has the ids of the model's parts."""
    found, seen, queue = Survey(), set(), [value]
    room = LIMIT
    for item in queue:
        if not _is_weak(item) and isinstance(item, ATOMS):
            found.leaves.append(item)
        elif id(item) in model:
            found.reaches_model = True
            found.leaves.append(id(item))
            room += 1
        elif id(item) in seen or issubclass(type(item), _TRAINERS):
            continue
        elif issubclass(type(item), Tensor):
            found.has_tensors = True
            found.leaves.append(mark(item))  # type: ignore[arg-type]
        elif hasattr(type(item), "__array_interface__"):
            found.has_tensors = True
            found.leaves.append(id(item))
        elif (contents := _contents(item)) is None:
            found.is_data = False
            found.leaves.append(id(item))
        else:
            seen.add(id(item))
            found.leaves.append(getattr(item, "__code__", None) if callable(item) else type(item))
            queue.extend(itertools.islice(contents, max(0, room + 1 - len(queue))))
            found.is_data &= len(queue) <= room and not hasattr(type(item), "__del__")
    return found


class Carrier:
    """Gives a value's counterpart in the copy. `twins` has those of the model's parts, by id."""

    def __init__(self, twins: dict[int, Any]) -> None:
        self.twins = twins
        self._made: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self.twins:
            return self.twins[id(value)]
        if id(value) not in self._made:
            self._made[id(value)] = value, self._make(value)
        return self._made[id(value)][1]

    def _note(self, value: Any, twin: Any) -> Any:
        """Before `twin` is filled, since `value` may contain itself."""
        self._made[id(value)] = value, twin
        return twin

    def _reaches(self, value: Any) -> bool:
        return survey(value, self.twins).reaches_model

    def _make(self, value: Any) -> Any:
        if _is_weak(value):
            twin = self.twins.get(id(_referent(value)))
            weak: Any = weakref.ref if type(value) is weakref.ref else weakref.proxy
            return value if twin is None else weak(twin)
        if isinstance(value, ATOMS):
            return value
        if isinstance(value, _TRAINERS):
            return None
        if isinstance(value, Tensor):
            return copy.deepcopy(value) if type(value) is nn.Parameter else value.detach().clone()
        if isinstance(value, CODE):
            return self._code(value) if self._reaches(value) else value
        found = survey(value, self.twins)
        if not (found.is_data or found.reaches_model):
            return value
        if isinstance(value, tuple | frozenset):
            return getattr(value, "_make", type(value))(map(self, value))
        twin = self._note(value, _shallow(value))
        if twin is not value and isinstance(value, (dict, *_COLLECTIONS)):
            self._refill(value, twin)
        if twin is not value and hasattr(twin, "__dict__"):
            vars(twin).update({name: self(item) for name, item in vars(twin).items()})
        return twin

    def _refill(self, value: Any, twin: Any) -> None:
        if isinstance(value, dict):
            twin.clear()
            for key, item in value.items():
                twin[self(key)] = self(item)
        else:
            twin.clear()
            (twin.update if isinstance(twin, set) else twin.extend)(map(self, value))

    def _code(self, value: Any) -> Any:
        if isinstance(value, types.MethodType):
            return types.MethodType(self(value.__func__), self(value.__self__))
        if isinstance(value, functools.partial):
            twin: Any = functools.partial(
                self(value.func), *self(value.args), **self(value.keywords)
            )
            return functools.update_wrapper(twin, twin.func) if vars(value) else twin
        if (original := compiled_from(value)) is not None:
            return self(original)
        old_cells = value.__closure__ or ()
        cells = [types.CellType() if self._reaches(_held(cell)) else cell for cell in old_cells]
        names = {name: item for name, item in _globals_of(value).items() if self._reaches(item)}
        scope = dict(value.__globals__) if names else value.__globals__
        twin = self._note(value, types.FunctionType(value.__code__, scope, closure=tuple(cells)))
        functools.update_wrapper(twin, value)
        del twin.__wrapped__
        scope.update({name: self(item) for name, item in names.items()})
        for name in ("__defaults__", "__kwdefaults__", "__wrapped__"):
            if (item := getattr(value, name, None)) is not None:
                setattr(twin, name, self(item) if self._reaches(item) else item)
        for old, new in zip(old_cells, cells, strict=True):
            if new is not old:
                new.cell_contents = self(old.cell_contents)
        return twin


def _shallow(value: Any) -> Any:
    if isinstance(value, nn.Module):  # a parametrized one refuses `copy.copy`
        twin = object.__new__(type(value))
        vars(twin).update(vars(value))
        return twin
    try:
        return copy.copy(value)
    except TypeError:
        return value
