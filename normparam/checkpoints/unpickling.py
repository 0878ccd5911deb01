"""Reading a torch file safely: limits on what it holds, and stand-ins for other people's objects.

A small file past the limits could cost any time or memory. torch's restricted loader calls only
what is on its list. Each name that is not gets a class of ours there, whose objects only remember
how they were made.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import pickle
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

MAX_DEPTH = 16
MAX_KEY = 1000
MAX_AVERAGES = 1000
MAX_JSON = 2**26
MAX_CLASSES = 200
MAX_LAYERS = 100_000
_EXPANSION, _ALLOWANCE = 100, 2**24
Place = tuple[str, ...]


def children(value: Any) -> list[tuple[Any, Any]]:
    """What a dict, list or tuple holds, by key."""
    if isinstance(value, Mapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(
            f"It nests more than {MAX_DEPTH} deep. Save the state dict nearer the top."
        )


def leaves(
    value: Any, place: Place = (), seen: set[int] | None = None
) -> Iterator[tuple[Place, Tensor]]:
    """Every tensor in `value`. A container that is held twice is read once."""
    seen = set() if seen is None else seen
    if isinstance(value, Tensor):
        yield place, value
    elif id(value) not in seen and (items := children(value)):
        seen.add(id(value))
        check_depth(len(place))
        for key, item in items:
            if len(name := str(key)) > MAX_KEY:
                raise ValueError(
                    f"It has a key of {len(name)} characters ({name[:20]}...), and the limit is "
                    f"{MAX_KEY}. Save it under a shorter one."
                )
            yield from leaves(item, (*place, name), seen)


def check_size(size: int, stored: int) -> None:
    """Raise if `stored` bytes on disk unpack to too many."""
    if size > _EXPANSION * stored + _ALLOWANCE:
        raise ValueError(
            f"It unpacks to {size:.3g} bytes from {stored:.3g}, and the limit is {_EXPANSION} "
            f"times its size plus {_ALLOWANCE // 2**20} MiB. Save it uncompressed, with "
            ".contiguous() copies of expanded tensors."
        )


def size_of(contents: Any) -> int:
    """The bytes of all its tensors, were each unpacked. Raises if it nests past the limits."""
    dense = [tensor for _, tensor in leaves(contents) if tensor.layout is torch.strided]
    return sum(t.itemsize * math.prod(max(n, 1) for n in t.shape) for t in dense)


def check_contents(contents: Any, stored: int) -> None:
    """Raise if `contents`, read from `stored` bytes, is past a limit."""
    check_size(size_of(contents), stored)


_MADE = "normparam.made"
_UNKNOWN = re.compile(r"Unsupported global: GLOBAL (\S+) was not")
_FILLED = re.compile(r"Can only (SETITEM|append|extend).* but got <class 'stand_in\.(\d+)'>")


class StandInObject:
    """Stands for an object. `made` says of what class, and from what."""

    made: Construction

    def __setstate__(self, state: Any) -> None:
        self.made.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        """Later versions of torch refuse this themselves, in these words."""
        raise pickle.UnpicklingError(f"Can only SETITEM for dict, but got {type(self)}")


@dataclasses.dataclass(eq=False, repr=False)
class Construction:
    by: StandIn
    arguments: tuple[Any, ...]
    called: bool
    """Whether the class was called, rather than its `__new__`."""
    state: Any = None


class StandIn(type):
    """The type of the classes that stand for a class or a function."""

    name: str
    owner: StandIns
    holds: type
    """What its objects are. The loader puts items only into a real dict or list."""
    lookup: Construction | None
    """Set if it is an attribute of another, which pickle gets with `getattr`."""

    def __call__(cls, *arguments: Any) -> Any:
        made = Construction(cls, arguments, called=True)
        if cls.name == "builtins.getattr" and list(map(type, arguments)) == [StandIn, str]:
            return cls.owner.add(f"{arguments[0].name}.{arguments[1]}", made)
        return _build(made)


def _new(cls: StandIn, *arguments: Any) -> Any:
    return _build(Construction(cls, arguments, called=False))


def _build(made: Construction) -> Any:
    if made.by.holds is list:
        return [made]  # a list has no attributes
    if made.by.holds is dict:
        items: dict[Any, Any] = collections.OrderedDict()
        vars(items)[_MADE] = made
        return items
    inert: StandInObject = object.__new__(made.by)  # type: ignore[arg-type]
    inert.made = made
    return inert


def made_of(value: Any) -> Construction | None:
    """How `value` was made, if it stands for something."""
    if type(value) is list:
        made = value[0] if value else None
    elif type(value) is collections.OrderedDict:
        made = vars(value).get(_MADE)
    else:
        made = value.made if isinstance(value, StandInObject) else None
    return made if isinstance(made, Construction) else None


class StandIns:
    """The stand-ins that one file needs, as far as they are known."""

    def __init__(self) -> None:
        self.classes: dict[str, StandIn] = {}
        self._allowed = 0

    def add(self, name: str, lookup: Construction | None = None) -> StandIn:
        if name not in self.classes:
            members = {"__module__": "stand_in", "__new__": _new, "name": name, "owner": self}
            members |= {"holds": StandInObject, "lookup": lookup}
            self.classes[name] = StandIn(str(len(self.classes)), (StandInObject,), members)
        return self.classes[name]

    def add_all(self, names: Iterable[str]) -> None:
        for name in sorted(names)[: MAX_CLASSES + 1]:
            self.add(name)

    def allowed(self) -> contextlib.AbstractContextManager[Any]:
        """Put them on the loader's list, for one load."""
        self._allowed = len(self.classes)
        return torch.serialization.safe_globals([(cls, name) for name, cls in self.classes.items()])

    def learn(self, error: Exception) -> bool:
        """Adapt to what a load refused. False if another load would fare no better."""
        if not isinstance(error, pickle.UnpicklingError):
            return False
        if unknown := _UNKNOWN.search(str(error)):
            self.add(unknown[1] if "." in unknown[1] else f"builtins.{unknown[1]}")
        elif filled := _FILLED.search(str(error)):
            for cls in self.classes.values():
                if cls.__name__ == filled[2] and cls.holds is StandInObject:
                    cls.holds = dict if filled[1] == "SETITEM" else list
                    return True
        return len(self.classes) > self._allowed


class _Pickler(pickle._Pickler):  # noqa: SLF001  # the one in C would import each class
    """Writes each stand-in as what it stands for."""

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        this: Any = self
        made = obj.lookup if isinstance(obj, StandIn) else made_of(obj)
        if isinstance(obj, StandIn) and made is None:
            module, _, name = obj.name.rpartition(".")
            this.write(pickle.GLOBAL + f"{module}\n{name}\n".encode())
        elif made is None or id(obj) in this.memo:
            super().save(obj, save_persistent_id)  # type: ignore[misc]
        else:
            self._emit(pickle.REDUCE if made.called else pickle.NEWOBJ, made.by, made.arguments)
            this.memoize(obj)
            state = made.state
            if isinstance(obj, list):
                for item in obj[1:]:
                    self._emit(pickle.APPEND, item)
            elif isinstance(obj, dict):
                state = {key: value for key, value in vars(obj).items() if key != _MADE} or None
                for key, item in obj.items():
                    self._emit(pickle.SETITEM, key, item)
            if state is not None:
                self._emit(pickle.BUILD, state)

    def _emit(self, opcode: bytes, *operands: Any) -> None:
        for operand in operands:
            self.save(operand)
        self.write(opcode)  # type: ignore[attr-defined]


PICKLE: Any = types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)
"""For `torch.save(..., pickle_module=)`."""
