"""Everything that a model holds outside its registered tensors, and putting it all back."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normparam._torch.replicas import REGISTERED
from normparam._torch.rnn import WEIGHT_LIST
from normparam._undo import same_random_numbers
from normparam.weights.members import OwnMember
from normparam.weights.naming import join
from normparam.weights.walk import ATOMS, is_weak, slots_of, walk

_LIMIT = 10**5


class Route(NamedTuple):
    """A plain attribute of a module, which replicas share with the original."""

    owner: nn.Module
    attribute: str
    path: str
    found: dict[int, tuple[Any, str]]
    """What it leads to, by id, each with the path that reaches it."""


def routes_of(model: nn.Module) -> list[Route]:
    """Each plain attribute of each module. A route ends where it meets one of the model's own."""
    own = {id(module) for module in model.modules()}
    routes = []
    for path, module in model.named_modules():
        for attribute, value in vars(module).items():
            internal = isinstance(module, nn.RNNBase) and attribute in WEIGHT_LIST
            internal |= isinstance(module, OwnMember) and is_weak(value)  # forward never reads it
            if attribute in REGISTERED or internal or attribute == "_compiled_call_impl":
                continue
            route = Route(module, attribute, join(path, attribute), {})
            for visit in walk(value, own, _LIMIT):
                if id(visit.item) not in route.found:
                    route.found[id(visit.item)] = visit.item, route.path + visit.path()
            routes.append(route)
    return routes


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(a is b for a, b in zip(first, second, strict=True))


def _remember_tensor(tensor: Tensor) -> Callable[[], bool]:
    memory, values = tensor.data, tensor.detach().clone()

    def restore() -> bool:
        moved = not tensor.is_set_to(memory)
        if moved:
            tensor.data = memory
        changed = not ((memory == values) | (values.isnan() & memory.isnan())).all()
        if changed:
            memory.copy_(values)
        return moved or changed

    return restore


def _remember_fields(value: Any) -> Callable[[], bool]:
    slots, table = slots_of(value), _remember(getattr(value, "__dict__", None))

    def restore() -> bool:
        now = slots_of(value)
        changed = [name for name, item in slots.items() if now.get(name, now) is not item]
        for name in changed:
            object.__setattr__(value, name, slots[name])
        return bool(table and table()) or bool(changed)

    return restore


def _remember(value: Any) -> Callable[[], bool] | None:
    """A function that puts `value` back as it is now, and says whether it had changed."""
    if isinstance(value, Tensor):
        dense = value.layout is torch.strided and not value.is_meta
        return _remember_tensor(value) if dense else None
    if isinstance(value, torch.Generator):
        state = value.get_state()
        return lambda: value.set_state(state) is None
    if not isinstance(value, dict | list | set | collections.deque):
        return None if is_weak(value) or isinstance(value, ATOMS) else _remember_fields(value)

    def listing() -> list[Any]:
        return [*value, *value.values()] if isinstance(value, dict) else list(value)

    before = listing()

    def restore() -> bool:
        if _same(before, listing()):
            return False
        value.clear()
        if isinstance(value, dict):
            half = len(before) // 2
            for key, item in zip(before[:half], before[half:], strict=True):
                value[key] = item
        else:
            (value.update if isinstance(value, set) else value.extend)(before)
        return True

    return restore


@contextlib.contextmanager
def untouched(model: nn.Module, routes: list[Route]) -> Iterator[set[int]]:
    """Undo whatever the block does to the model or to the random generators.

    On leaving, the set holds the id of each object that had to be put back.
    """
    things = {key: item for route in routes for key, (item, _) in route.found.items()}
    modules = [*model.modules(), *(item for item in things.values() if isinstance(item, nn.Module))]
    for module in modules:
        tables = [vars(module).get(name) for name in (*REGISTERED, *WEIGHT_LIST)]
        own = (module, *tables, *module.parameters(False), *module.buffers(False))
        things.update({id(item): item for item in own})
    restorers = {key: _remember(item) for key, item in things.items()}
    changed: set[int] = set()
    try:
        with same_random_numbers(t.device for t in things.values() if isinstance(t, Tensor)):
            yield changed
    finally:
        changed.update(key for key, restore in restorers.items() if restore and restore())
