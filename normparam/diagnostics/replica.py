"""Running one replica of a model, and naming what would break under DataParallel."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normparam._torch import rnn
from normparam._torch.frames import modules_that_raised
from normparam._torch.modules import buffers_of, children_of
from normparam._torch.rnn import WEIGHT_LIST
from normparam._torch.runtime import map_leaves
from normparam._torch.stock_norms import hooks_of, pruning_hooks
from normparam._torch.wrappers import (
    COMPILED_PREFIX,
    REGISTERED,
    is_compiled_in_place,
    replicate,
    unwrap,
    wrapped_name,
)
from normparam._undo import same_random_numbers
from normparam.diagnostics.touches import DeviceUseRecorder, tensors_in
from normparam.weights.computed import OwnMember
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


class Finding(NamedTuple):
    """One fault: the dotted path of the attribute at fault, and its effect and fix."""

    path: str
    message: str


_REBOUND = (
    "is rebound in forward, so it is written to a replica and lost. Register it as a buffer and "
    "update it in place with copy_(), or return it from forward."
)
_PLAIN = (
    "is a tensor in a plain attribute or container, so .to() misses it and it stays on one "
    "device. Use register_buffer, nn.Parameter or nn.ParameterList."
)
_SHARED = (
    "is changed in forward but shared by all replicas, whose threads race on it. Return the value "
    "from forward, or keep it in a buffer."
)
_ORIGINAL = (
    "leads to {what}, so every replica runs the original's tensors on the first device. Keep "
    "layers in attributes, nn.ModuleList or nn.ModuleDict, and look layers and methods up on self."
)
_COMPILED = (
    "is compiled, and a replica of it runs the original. Use DistributedDataParallel, or do not "
    "compile this part."
)
_RNN = (
    "is a derived RNN weight in a plain attribute, so .cuda() leaves it behind and cuDNN cannot "
    "flatten it. Derive it with a parametrization, such as normparam.SN()."
)


def structural_findings(model: nn.Module) -> Iterator[Finding]:
    """Faults that show without a forward pass."""
    for path, module in model.named_modules():
        if is_compiled_in_place(module) or wrapped_name(module) == COMPILED_PREFIX:
            yield Finding(path, _COMPILED)
        if isinstance(module, nn.RNNBase):
            cached = (name for name in rnn.weight_names(module) if name in vars(module))
            yield from (Finding(join(path, name), _RNN) for name in cached)


def _bindings(replica: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Each attribute, and for a tensor the memory that it points at."""
    own = {**vars(replica), **buffers_of(replica), **children_of(replica)}
    skipped = (*REGISTERED, *rnn.WEIGHT_LIST, *hooks_of(replica), *pruning_hooks(replica))
    return {
        name: (value, value.data if isinstance(value, Tensor) and not value.is_sparse else None)
        for name, value in own.items()
        if name not in skipped
    }


def _is_rebound(old: tuple[Any, Any] | None, new: tuple[Any, Any]) -> bool:
    if old is None:
        return True
    if old[0] is new[0]:
        return new[1] is not None and not new[1].is_set_to(old[1])
    return not (
        isinstance(new[0], int | float | str) and type(old[0]) is type(new[0]) and old[0] == new[0]
    )


def _record_reads(replica: nn.Module, original: nn.Module, reads: set[tuple[int, str]]) -> None:
    base = type(replica)

    def __getattribute__(self: nn.Module, name: str) -> Any:
        reads.add((id(original), name))
        return base.__getattribute__(self, name)

    with contextlib.suppress(TypeError):  # a class that refuses subclasses is blamed less exactly
        spy = type(base.__name__, (base,), {"__getattribute__": __getattribute__})
        object.__setattr__(replica, "__class__", spy)


def _blame(key: int, model: nn.Module, routes: list[Route]) -> Finding | None:
    """The attribute through which a replica got at the original's tensor with id `key`."""
    holders = [
        (path, module)
        for path, module in model.named_modules()
        if any(id(t) == key for t in (*module.parameters(), *module.buffers()))
    ]
    for route in routes:
        if key in route.found:
            modules = [m for m, _ in route.found.values() if isinstance(m, nn.Module)]
            if any(id(t) == key for m in modules for t in (*m.parameters(), *m.buffers())):
                return Finding(route.path, _ORIGINAL.format(what="layers outside the replica"))
            return Finding(route.found[key][1], _PLAIN)
    for path, module in reversed(holders):  # the innermost first
        for route in routes:
            if id(module) in route.found:
                what = f"the original {path or type(model).__name__}"
                return Finding(route.path, _ORIGINAL.format(what=what))
    if holders:
        return Finding(holders[-1][0], f"is reached by a name that {_ORIGINAL.format(what='it')}")
    return None


def _failure(error: Exception, paths: dict[int, str]) -> Finding:
    path = next(
        (paths[id(owner)] for owner in modules_that_raised(error) if id(owner) in paths), ""
    )
    return Finding(
        path,
        f"raises {error!r} in a replica but not in the original. A replica's parameters() is "
        "empty and its weights are plain tensors: take the device and dtype from the input.",
    )


def _fresh(inputs: Any) -> Any:
    def copy(leaf: Any) -> Any:
        is_tensor = isinstance(leaf, Tensor)
        return leaf.detach().requires_grad_(leaf.requires_grad).clone() if is_tensor else leaf

    return map_leaves(copy, inputs)


def run_replica(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], must_run: bool
) -> list[Finding]:
    """What one replica's forward shows. Nothing, or the model's error, if it cannot run itself."""
    routes = routes_of(model)
    names = {module: path for path, module in model.named_modules()}
    own = [*model.parameters(), *model.buffers()]
    held = [item for route in routes for item, _ in route.found.values()]
    # A plain scalar stays on the CPU, from where it mixes with any device.
    plain = [t for t in held if isinstance(t, Tensor) and (t.ndim or t.requires_grad)]
    copies = {id(tensor): tensor.clone() for tensor in own}
    replicas = replicate(model, lambda tensor: copies[id(tensor)])
    before = {module: _bindings(replica) for module, replica in replicas.items()}
    reads: set[tuple[int, str]] = set()
    for module, replica in replicas.items():
        _record_reads(replica, module, reads)
    inputs = _fresh((args, kwargs))
    touches = DeviceUseRecorder([*copies.values(), *tensors_in(inputs)], [*own, *plain])
    findings, failure = [], None
    with untouched(model, routes) as changed:
        try:
            with touches:
                output = replicas.get(unwrap(model), model)(*inputs[0], **inputs[1])
            touches.clashes |= touches.origins(tensors_in(output))
        except Exception as error:
            failure = _failure(error, {id(r): names[m] for m, r in replicas.items()})
        for module, replica in replicas.items():
            rebound = (
                n
                for n, new in _bindings(replica).items()
                if _is_rebound(before[module].get(n), new)
            )
            findings += [Finding(join(names[module], name), _REBOUND) for name in rebound]
    if failure is not None:
        with untouched(model, routes):
            inputs = _fresh((args, kwargs))
            try:
                model(*inputs[0], **inputs[1])
            except Exception:
                if must_run:
                    raise
                return []
        findings.append(failure)
    routes.sort(
        key=lambda route: (id(route.owner), route.attribute) not in reads
    )  # used ones first
    blamed = (_blame(id(t), model, routes) for t in (*own, *plain) if id(t) in touches.clashes)
    findings += [finding for finding in blamed if finding is not None]
    for route in routes:
        if changed & route.found.keys() and (id(route.owner), route.attribute) in reads:
            findings.append(Finding(route.path, _SHARED))
    return findings
