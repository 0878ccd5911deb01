"""The one walker of objects: what a module's plain attributes and hooks lead to."""

from __future__ import annotations

import collections
import contextlib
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
