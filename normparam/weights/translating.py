"""Making a module's plain attributes and hooks anew, so that they point at a copy of the model.

`copy.deepcopy` leaves a closure pointing at the original, copies an optimizer's state, and raises
on a lock or on a tensor with a graph.
"""

from __future__ import annotations

import copy
import functools
import types
import weakref
from typing import Any

from torch import Tensor, nn

from normparam._torch.runtime import compiled_from
from normparam.weights.walk import (
    ATOMS,
    CODE,
    COLLECTIONS,
    TRAINERS,
    cell_contents,
    globals_of,
    is_generator,
    is_weak,
    referent,
    slots_of,
    survey,
)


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
