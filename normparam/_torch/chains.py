"""Reading and editing a `ParametrizationList`, here called a chain of links."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.modules import children_of, has_hooks


class Registration(NamedTuple):
    """The arguments of a `register_parametrization` call in progress."""

    layer: nn.Module
    name: str
    link: nn.Module


def registration(depth: int) -> Registration | None:
    """The `register_parametrization` call that is at most `depth` frames up, if there is one.

    torch never tells a parametrization its layer, and its hooks fire only after the layer has been
    changed, or not at all. The call's own arguments are there before anything has happened.
    """
    frame: Any = sys._getframe(1)
    for _ in range(depth + 1):
        if frame is None:
            break
        if frame.f_code.co_name == "register_parametrization" and frame.f_globals is vars(
            parametrize
        ):
            found = [frame.f_locals.get(n) for n in ("module", "tensor_name", "parametrization")]
            return None if any(value is None for value in found) else Registration(*found)
        frame = frame.f_back
    return None


def chains_of(layer: nn.Module) -> dict[str, ParametrizationList]:
    """The layer's chains, by tensor name."""
    table = children_of(layer).get("parametrizations")
    return children_of(table) if isinstance(table, nn.ModuleDict) else {}


def links_of(chain: ParametrizationList) -> list[nn.Module]:
    return list(children_of(chain).values())


def original_names(chain: ParametrizationList) -> list[str]:
    return ["original"] if chain.is_tensor else [f"original{n}" for n in range(chain.ntensors)]


def originals_of(chain: ParametrizationList) -> list[Tensor]:
    """The raw tensors that the chain starts from."""
    return [getattr(chain, name) for name in original_names(chain)]


def lone_link(chain: ParametrizationList) -> Any:
    """The chain's only link, if running it directly skips no hook; else None."""
    links = chain._modules
    if len(links) != 1 or not chain.is_tensor:
        return None
    link = links["0"]
    return None if link is None or has_hooks(chain) or has_hooks(link) else link


@contextlib.contextmanager
def relinked(chain: ParametrizationList, links: Sequence[nn.Module]) -> Iterator[None]:
    """Run the chain with other links for a while."""
    own = chain._modules
    chain._modules = {str(index): link for index, link in enumerate(links)}
    try:
        yield
    finally:
        chain._modules = own


def caching() -> bool:
    """Whether `parametrize.cached()` is active."""
    return bool(parametrize._cache_enabled)


def _ingredients(module: nn.Module, found: list[Any]) -> list[Any]:
    found += [module, *module._parameters.values(), *module._buffers.values()]
    for child in module._modules.values():
        if child is not None:
            _ingredients(child, found)
    return found


def cached(chain: ParametrizationList, evaluate: Callable[[ParametrizationList], Tensor]) -> Tensor:
    """The chain's value, computed once per `parametrize.cached()` block.

    The key names every tensor that went in, so a copy, a replica or a `functional_call` gets its
    own value. The entry keeps those alive, so that no other object can take over their ids.
    """
    ingredients = _ingredients(chain, [])
    key = (torch.is_grad_enabled(), *map(id, ingredients))
    cache: dict[Any, Any] = parametrize._cache
    if key not in cache:
        cache[key] = (evaluate(chain), ingredients)
    value: Tensor = cache[key][0]
    return value
