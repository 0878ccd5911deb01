"""The behaviour of a layer that carries one of our parametrizations."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch import layer_class
from normparam._torch.chains import cached, caching, chains_of, links_of, lone_link, originals_of
from normparam._torch.modules import (
    CONVS,
    RESET_METHODS,
    TRANSPOSED,
    cast_override,
    convolve,
    convolves_as_stock,
    load_override,
)
from normparam._torch.runtime import is_optimizing
from normparam.functional.conv_geometry import covers
from normparam.functional.recipe import Recipe
from normparam.spectral.adoption import adopt_foreign_keys
from normparam.spectral.link import Link, own_links
from normparam.spectral.raw import reinitialising


def _evaluate(chain: ParametrizationList) -> Tensor:
    link = lone_link(chain)
    value: Tensor = link.forward(chain.original) if isinstance(link, Link) else chain()
    return value


def _tensor_property(name: str) -> property:
    def read(self: Any) -> Tensor:
        if torch.compiler.is_compiling():
            value: Tensor = self.parametrizations[name]()
            return value
        chain = chains_of(self)[name]
        return cached(chain, _evaluate) if caching() else _evaluate(chain)

    def write(self: Any, value: Tensor) -> None:
        chain = chains_of(self)[name]
        chain.right_inverse(value)
        for link in own_links(chain):
            link._refit()  # an earlier link may have projected the value

    return property(read, write)


def _shortcut(layer: nn.Module) -> tuple[Link, Tensor] | None:
    """The weight's one link and its raw tensor, where the layer need not form the weight."""
    # An export keeps the weight, for its runtime to fold into a constant.
    if not is_optimizing() and (torch.compiler.is_compiling() or caching()):
        return None
    chain = chains_of(layer)["weight"]
    link = lone_link(chain)
    return (link, chain.original) if isinstance(link, Link) else None


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    if found := _shortcut(self):
        output = found[0]._linear(input, found[1], self.bias)
        if output is not None:
            return output
    return nn.functional.linear(input, self.weight, self.bias)


def _check_size(layer: Any, input: Tensor, output_size: object) -> None:
    for link in layer.parametrizations["weight"]:
        recipe = link._action() if isinstance(link, Link) else None
        if not isinstance(recipe, Recipe) or recipe.conv is None:
            continue
        sizes = input.shape[-len(recipe.conv.axes) :]
        if not covers(recipe.conv, sizes):
            raise ValueError(
                f"{layer_class.base_class(layer).__name__} was normalized for "
                f"input_size={tuple(axis.size for axis in recipe.conv.axes)}, which says nothing "
                f"of this input's {tuple(sizes)}. Register ConvSpectralNorm with that size, or "
                "with none to cover every size."
            )
        if output_size is not None and not recipe.certified:
            raise ValueError(
                "output_size changes the operator that ConvSpectralNorm is tracking. "
                'Set output_padding on the layer, or use method="certified".'
            )


def _conv_forward(base: type[nn.Module]) -> Callable[..., Any]:
    stock = convolves_as_stock(base)

    def forward(self: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if stock and not (args or kwargs) and (found := _shortcut(self)):
            operands = found[0]._operands(input, found[1])
            if operands is not None:
                return convolve(self, *operands)
        _check_size(self, input, args[0] if args else kwargs.get("output_size"))
        return base.forward(self, input, *args, **kwargs)

    return forward


def has_stock_conv_forward(base: type[nn.Module]) -> bool:
    stock = CONVS if convolves_as_stock(base) else TRANSPOSED
    return any(base.forward is conv.forward for conv in stock)


def _resetting(reset: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with reinitialising(self):
            return reset(self, *args, **kwargs)

    return method


def _refollow(layer: nn.Module) -> None:
    for chain in chains_of(layer).values():
        for link in own_links(chain):
            link._follow(originals_of(chain))


def _members(base: type[nn.Module], names: tuple[str, ...]) -> dict[str, Any]:
    def register_parameter(self: nn.Module, name: str, param: nn.Parameter | None) -> None:
        # `layer.weight = other.weight` arrives here, and means: tie the two.
        chain = chains_of(self).get(name)
        if chain is None or param is None or not isinstance(links_of(chain)[0], Link):
            return base.register_parameter(self, name, param)
        if param.shape != chain.original.shape:
            raise ValueError(
                f"{base.__name__}.{name} has shape {tuple(chain.original.shape)}, not "
                f"{tuple(param.shape)}. To resize it, remove the parametrization first."
            )
        chain.original = param
        for link in own_links(chain):
            link._refit()

    members: dict[str, Any] = {
        **{name: _tensor_property(name) for name in names},
        **{m: _resetting(getattr(base, m)) for m in RESET_METHODS if hasattr(base, m)},
        **load_override(base, adopt_foreign_keys),
        **cast_override(base, _refollow),
        "register_parameter": register_parameter,
        "__reduce_ex__": lambda self, _: layer_class.reduced(self, rebuild),
    }
    if "weight" in names and base.forward is nn.Linear.forward:
        members["forward"] = _linear_forward
    if "weight" in names and has_stock_conv_forward(base):
        members["forward"] = _conv_forward(base)
    return members


def rebuild(base: Any, names: tuple[str, ...]) -> nn.Module:
    """An empty layer for unpickling. Stored pickles name this function: it must not move."""
    layer: nn.Module = object.__new__(layer_class.shared_class(base, names, _members))
    return layer


def share(layer: nn.Module, name: str) -> None:
    """Give `layer`, on which `name` is being parametrized, the behaviour in this file."""
    if not layer_class.share(layer, name, _members):
        warnings.warn(
            f"{type(layer).__name__} keeps torch's own parametrized class, because torch "
            f"{torch.__version__} or another library builds it in a way that normparam does not "
            "know. It trains correctly, but pickling, reset_parameters, input-size checks and "
            "other libraries' checkpoints are as in torch. Parametrize before any other wrapping, "
            "and upgrade normparam.",
            stacklevel=2,
        )
