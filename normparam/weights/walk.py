"""What a module's plain attributes and hooks lead to, and their counterparts in a copy.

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
import random
import types
import weakref
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.weak import WeakIdRef

from normparam._torch.runtime import compiled_from, version_of

LIMIT = 2000
"""An attribute made of more objects than this is shared with a copy of the model."""
ATOMS: tuple[type, ...] = (type(None), int, float, complex, str, bytes, type, enum.Enum)
ATOMS += (torch.dtype, torch.device, types.ModuleType, types.BuiltinFunctionType, logging.Logger)
CODE = (types.FunctionType, types.MethodType, functools.partial)
COLLECTIONS = (list, tuple, set, frozenset, collections.deque)
TRAINERS = (Optimizer, LRScheduler)


def cell_contents(cell: types.CellType) -> list[Any]:
    with contextlib.suppress(ValueError):  # its variable has no value yet
        return [cell.cell_contents]
    return []


def globals_of(function: types.FunctionType) -> dict[str, Any]:
    """The script's variables through which `function` could reach a model."""
    scope = function.__globals__
    named = {name: scope[name] for name in function.__code__.co_names if name in scope}
    return {
        name: value
        for name, value in named.items()
        if isinstance(value, (nn.Module, Tensor, *CODE))
        and (not isinstance(value, types.FunctionType) or value.__globals__ is scope)
    }


def referent(reference: Any) -> Any:
    with contextlib.suppress(ReferenceError):
        return reference() if type(reference) is weakref.ref else reference.__repr__.__self__
    return None


def is_generator(value: object) -> bool:
    """Whether it is torch's, Python's or NumPy's source of random numbers."""
    kind = type(value)
    return kind in (torch.Generator, random.Random) or kind.__module__.startswith("numpy.random")


def is_weak(value: object) -> bool:
    return type(value) is weakref.ref or type(value) in weakref.ProxyTypes


def slots_of(value: object) -> dict[str, Any]:
    """The object's filled `__slots__`, by their real names."""
    slots = [
        slot
        for cls in type(value).__mro__
        if "__slots__" in vars(cls)
        for slot in vars(cls).values()
        if isinstance(slot, types.MemberDescriptorType)
    ]
    found = {}
    for slot in slots:
        with contextlib.suppress(AttributeError):
            found[slot.__name__] = slot.__get__(value)
    return found


class Step(NamedTuple):
    """How one object holds another: as an attribute, as an item, or with no name."""

    form: str = ""
    key: object = None

    def __str__(self) -> str:
        return self.form.format(self.key)


def _unnamed(items: Iterable[Any]) -> Iterator[tuple[Step, Any]]:
    return zip(itertools.repeat(Step()), items)


def _contents(value: Any) -> Iterable[tuple[Step, Any]] | None:
    """What `value` refers to; None if one cannot look inside it."""
    if is_weak(value):
        return _unnamed([referent(value)])
    if isinstance(value, types.MethodType):
        return _unnamed([value.__self__, value.__func__])
    if isinstance(value, functools.partial):
        return _unnamed([value.func, *value.args, *value.keywords.values()])
    if isinstance(value, types.FunctionType):
        if (original := compiled_from(value)) is not None:
            return _unnamed([original])
        cells = [each for cell in value.__closure__ or () for each in cell_contents(cell)]
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return _unnamed([*cells, *defaults, *globals_of(value).values()])
    items: Iterable[tuple[Step, Any]] = ()
    if isinstance(value, dict):
        items = itertools.chain(((Step("[{!r}]", k), v) for k, v in value.items()), _unnamed(value))
    elif isinstance(value, COLLECTIONS):
        items = ((Step("[{}]", at), item) for at, item in enumerate(value))
    elif not hasattr(value, "__dict__") and not slots_of(value):
        return None
    named = {**getattr(value, "__dict__", {}), **slots_of(value)}
    return itertools.chain(items, ((Step(".{}", name), item) for name, item in named.items()))


class Visit(NamedTuple):
    item: Any
    parent: Visit | None
    step: Step
    is_open: bool
    """Whether the walk goes on into all that it holds, or has been there already."""

    def path(self) -> str:
        """From the walk's start, such as `.blocks[0]`."""
        return "" if self.parent is None else self.parent.path() + str(self.step)


def _is_end(item: object) -> bool:
    kind = type(item)  # `isinstance` would look through a weak proxy
    return issubclass(kind, (*ATOMS, Tensor, *TRAINERS)) or hasattr(kind, "__array_interface__")


def walk(value: object, model: Container[int], limit: int) -> Iterator[Visit]:
    """All that `value` leads to, nearest things first, up to `limit` objects.

    It does not enter tensors, optimizers, or the parts of the `model`, which are given by id.
    """
    queue: list[tuple[Any, Visit | None, Step]] = [(value, None, Step())]
    seen = set()
    for item, parent, step in queue:
        limit += id(item) in model
        if _is_end(item) or id(item) in model or id(item) in seen:
            yield Visit(item, parent, step, id(item) in seen)
            continue
        contents, room = _contents(item), max(0, limit - len(queue))
        inner = [] if contents is None else list(itertools.islice(contents, room + 1))
        visit = Visit(item, parent, step, contents is not None and len(inner) <= room)
        seen.update([id(item)] * visit.is_open)
        queue += [(each, visit, way) for way, each in inner[:room]]
        yield visit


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
    """Sum up a walk through `value`. `model` has the ids of the model's parts."""
    found = Survey()
    for item, _, _, is_open in walk(value, model, LIMIT):
        kind = type(item)
        leaf: object = id(item)
        if issubclass(kind, ATOMS):
            leaf = item
        elif id(item) in model:
            found.reaches_model = True
        elif issubclass(kind, Tensor):
            found.has_tensors, leaf = True, mark(item)
        elif hasattr(kind, "__array_interface__"):
            found.has_tensors = True
        elif is_open:
            found.is_data &= not hasattr(kind, "__del__")
            leaf = item.__code__ if kind is types.FunctionType else kind
        elif not issubclass(kind, TRAINERS):
            found.is_data = False
        found.leaves.append(leaf)
    return found


class Translator:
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
        if is_weak(value):
            twin = self.twins.get(id(referent(value)))
            weak: Any = weakref.ref if type(value) is weakref.ref else weakref.proxy
            return value if twin is None else weak(twin)
        if isinstance(value, ATOMS):
            return value
        if is_generator(value):
            return copy.deepcopy(value)
        if isinstance(value, TRAINERS):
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
        if twin is not value and isinstance(value, (dict, *COLLECTIONS)):
            self._refill(value, twin)
        if twin is not value and hasattr(twin, "__dict__"):
            vars(twin).update({name: self(item) for name, item in vars(twin).items()})
        for name, item in slots_of(twin).items() if twin is not value else ():
            object.__setattr__(twin, name, self(item))  # a frozen dataclass refuses `setattr`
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
        cells = [
            types.CellType() if self._reaches(cell_contents(cell)) else cell for cell in old_cells
        ]
        names = {name: item for name, item in globals_of(value).items() if self._reaches(item)}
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
