"""Turning a model with derived weights into an independent copy of plain layers."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from normparam._torch import rnn, stock_norms
from normparam._torch.layer_class import base_class
from normparam._torch.lists import lists_of, originals_of
from normparam._torch.modules import (
    buffers_of,
    children_of,
    forget_compilation,
    join,
    parameters_of,
)
from normparam._torch.wrappers import is_fsdp, unwrap
from normparam.spectral.base import evaluate

M = TypeVar("M", bound=nn.Module)


def layers_of(
    model: nn.Module, *, unwrapped: bool = True, repeats: bool = False, insides: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules` without, by default, wrappers or the insides of parametrizations."""
    seen: set[nn.Module] = set()

    def walk(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
        module = unwrap(module) if unwrapped else module
        if repeats or module not in seen:
            seen.add(module)
            yield path, module
            for name, child in children_of(module).items():
                hidden = not insides and name == "parametrizations" and lists_of(module)
                if child is not None and not hidden:
                    yield from walk(join(path, name), child)

    return walk("", model)


def derived_names(layer: nn.Module) -> list[str]:
    """The layer's tensors that a parametrization or one of torch's two norm hooks computes."""
    return [*lists_of(layer), *stock_norms.hooks_of(layer)]


def raw_tensors(layer: nn.Module, name: str) -> list[Tensor]:
    """What the derived tensor `name` is computed from."""
    if name in lists_of(layer):
        return originals_of(lists_of(layer)[name])
    return [
        getattr(layer, raw) for raw in stock_norms.hook_tensors(stock_norms.hooks_of(layer)[name])
    ]


def applied(layer: nn.Module, name: str) -> Tensor:
    """The derived tensor `name` as the layer applies it in eval mode. Nothing is written."""
    if name in lists_of(layer):
        return evaluate(lists_of(layer)[name])
    with torch.no_grad():
        return stock_norms.hook_value(layer, stock_norms.hooks_of(layer)[name])


def independent_copy(model: M) -> M:
    """A deep copy without parallel or compile wrappers, even of a model that has just been run."""
    memo: dict[int, Any] = {}
    for module in model.modules():
        if is_fsdp(module):
            raise ValueError(
                "A model sharded by FSDP2 cannot be copied. Use ModelAverage's "
                "averaged_state_dict() or swapped(), or load the full state dict into a model "
                "that is not sharded."
            )
        for value in [*vars(module).values(), *buffers_of(module).values()]:
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, Tensor) and not item.is_leaf:  # torch refuses to copy these
                    memo[id(item)] = item.detach().clone()
    for module in reversed(list(model.modules())):
        if unwrap(module) is not module:
            memo[id(module)] = copy.deepcopy(unwrap(module), memo)
    result = copy.deepcopy(model, memo)
    for module in result.modules():
        forget_compilation(module)
    return result


def _make_plain(source: nn.Module, layer: nn.Module) -> None:
    """Strip `layer`, a copy of `source`, and give it the tensors that `source` applies."""
    object.__setattr__(layer, "__class__", base_class(source))
    if lists_of(source):
        del children_of(layer)["parametrizations"]
    parameters = parameters_of(layer)
    for hook in stock_norms.hooks_of(source).values():
        del vars(layer)[hook.name]
        for raw in stock_norms.hook_tensors(hook):
            delattr(layer, raw)
    stock_norms.drop_hooks(layer)
    for name in derived_names(source):
        value, raws = applied(source, name).clone(), raw_tensors(source, name)
        if isinstance(raws[0], nn.Parameter):
            parameters[name] = nn.Parameter(value, any(raw.requires_grad for raw in raws))
        else:
            layer.register_buffer(name, value)
    # Restore the usual order, for code that pairs two models' parameters by position.
    if isinstance(layer, nn.RNNBase):
        first = rnn.weight_names(layer)
    else:
        first = [name for name in derived_names(source) if "bias" not in name]
    for name in dict.fromkeys([*first, *parameters]):
        if name in parameters:
            parameters[name] = parameters.pop(name)
    rnn.restore_weight_list(layer)


def fold(model: M) -> M:
    """An independent copy of `model`, of plain layers, with the same eval outputs.

    Every parametrization is folded into its weight (ours, torch's, your own), and so are torch's
    `spectral_norm` and `weight_norm` hooks. DataParallel, DDP and compile wrappers are dropped.
    The result scripts, exports and unpickles without normparam.

    >>> from normparam import spectral_norm
    >>> fold(spectral_norm(nn.Linear(4, 2)))
    Linear(in_features=4, out_features=2, bias=True)
    """
    result = independent_copy(model)
    for (_, source), (_, layer) in list(zip(layers_of(model), layers_of(result), strict=True)):
        if derived_names(source):
            _make_plain(source, layer)
    return result
