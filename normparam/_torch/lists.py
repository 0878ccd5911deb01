"""Reading and editing a `ParametrizationList`, whose modules are here called its members."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.modules import attribute_of, children_of, has_hooks
from normparam._undo import Undo


def lists_of(layer: nn.Module) -> dict[str, ParametrizationList]:
    """The layer's lists, by tensor name."""
    table = children_of(layer).get("parametrizations")
    return table._modules if isinstance(table, nn.ModuleDict) else {}  # type: ignore[return-value]


def members_of(plist: ParametrizationList) -> list[nn.Module]:
    return list(plist._modules.values())


def original_of(plist: ParametrizationList) -> Tensor:
    """The raw tensor of a list that has just one."""
    original: Tensor = attribute_of(plist, "original")
    return original


def originals_of(plist: ParametrizationList) -> list[Tensor]:
    """The raw tensors that the list starts from."""
    if plist.is_tensor:
        return [original_of(plist)]
    return [getattr(plist, f"original{n}") for n in range(plist.ntensors)]


def lone_member(plist: ParametrizationList) -> Any:
    """The list's only member, if running it directly skips no hook; else None."""
    members = plist._modules
    if len(members) != 1 or not plist.is_tensor:
        return None
    member = members["0"]
    return None if member is None or has_hooks(plist) or has_hooks(member) else member


def replace_members(plist: ParametrizationList, members: Sequence[nn.Module], undo: Undo) -> None:
    undo.add(setattr, plist, "_modules", plist._modules)
    plist._modules = {str(index): member for index, member in enumerate(members)}


@contextlib.contextmanager
def with_members(plist: ParametrizationList, members: Sequence[nn.Module]) -> Iterator[None]:
    """Run the list with other members for a while."""
    with Undo() as undo:
        replace_members(plist, members, undo)
        yield


def caching() -> bool:
    """Whether `parametrize.cached()` is active."""
    return bool(parametrize._cache_enabled)


def forget_cached() -> None:
    parametrize._cache.clear()


def _ingredients(module: nn.Module, found: list[Any]) -> list[Any]:
    found += [module, *module._parameters.values(), *module._buffers.values()]
    for child in module._modules.values():
        if child is not None:
            _ingredients(child, found)
    return found


def cached(
    plist: ParametrizationList, evaluate: Callable[[ParametrizationList], Tensor], kind: str = ""
) -> Tensor:
    """The list's value, of this `kind`, computed once per `parametrize.cached()` block.

    The key names every tensor that went in, so a copy, a replica or a `functional_call` gets its
    own value. The entry keeps those alive, so that no other object can take over their ids.
    """
    ingredients = _ingredients(plist, [])
    key = (kind, torch.is_grad_enabled(), *map(id, ingredients))
    cache: dict[Any, Any] = parametrize._cache
    if key not in cache:
        cache[key] = (evaluate(plist), ingredients)
    value: Tensor = cache[key][0]
    return value
