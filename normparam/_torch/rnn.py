"""Overrides that keep derived weights out of an RNN's cached weight list.

torch stores the list on the layer, where a derived weight goes stale, drags its graph into copies,
and is shared between threads. Here the list lives only for one call, on the calling thread.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

_local = threading.local()


@contextlib.contextmanager
def _pinned(layer: nn.Module, weights: list[Any]) -> Iterator[None]:
    outer = getattr(_local, "pins", {})
    _local.pins = {**outer, id(layer): weights}
    try:
        yield
    finally:
        _local.pins = outer


def _evaluate(layer: Any) -> list[Any]:
    return [getattr(layer, name) for name in layer._flat_weights_names]


def _flat_weights(layer: Any) -> list[Any]:
    if not torch.compiler.is_dynamo_compiling():
        pinned: list[Any] | None = getattr(_local, "pins", {}).get(id(layer))
        if pinned is not None:
            return pinned
    return _evaluate(layer)


def needs_flatten(weight: Tensor) -> bool:
    """Whether cuDNN will run this weight, and so wants all of them in one buffer."""
    return weight.is_cuda and torch.backends.cudnn.is_acceptable(weight)


def _without_weights(method: Callable[..., Any]) -> Callable[..., Any]:
    """`method`, shown a scratch list: it only does the list's bookkeeping."""

    def wrapper(self: Any, *args: Any) -> Any:
        with _pinned(self, [None] * len(vars(self).get("_flat_weights_names", ()))):
            return method(self, *args)

    return wrapper


def _skip(*_: Any) -> None:
    """Nothing is cached between calls, so there is nothing to store, refresh or flatten."""


def overrides(base: type[nn.RNNBase], read: Callable[[Any, str], Tensor]) -> dict[str, Any]:
    """Class members for a parametrized subclass of `base`, whose forward `read`s each weight."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return base.forward(self, *args, **kwargs)
        weights = [read(self, name) for name in self._flat_weights_names]
        flatten = needs_flatten(weights[0]) and not torch.compiler.is_compiling()
        if flatten:
            # The flatten repoints each tensor's storage. Give it temporaries, or the parameters
            # would move on every call, under the optimizer, DDP's buckets and CUDA graphs.
            weights = [weight.clone() for weight in weights]
        with _pinned(self, weights):
            if flatten:
                nn.RNNBase.flatten_parameters(self)
            return base.forward(self, *args, **kwargs)

    # RNNBase's own only copies the cached list.
    replicate = base._replicate_for_data_parallel
    if replicate is nn.RNNBase._replicate_for_data_parallel:
        replicate = nn.Module._replicate_for_data_parallel

    return {
        "forward": forward,
        "_flat_weights": property(_flat_weights, _skip),
        "_init_flat_weights": _skip,
        "_update_flat_weights": _skip,
        "flatten_parameters": _skip,
        "__setattr__": _without_weights(base.__setattr__),
        "__setstate__": _without_weights(base.__setstate__),
        "_replicate_for_data_parallel": replicate,
    }


def drop_weight_list(layer: nn.Module) -> None:
    """Release the list that the stock class had cached."""
    if isinstance(layer, nn.RNNBase):
        vars(layer).update(_flat_weights=[], _flat_weight_refs=[])


def restore_weight_list(layer: nn.Module) -> None:
    """Rebuild the cached list of a layer that has gone back to a stock class."""
    if isinstance(layer, nn.RNNBase):
        weights = _evaluate(layer)
        vars(layer).update(_flat_weights=weights, _flat_weight_refs=[*map(weakref.ref, weights)])
        nn.RNNBase.flatten_parameters(layer)


def weight_names(layer: nn.RNNBase) -> list[str]:
    """The RNN's weights and biases, in the order that it registers them."""
    return list(layer._flat_weights_names)


WEIGHT_LIST = ("_flat_weights", "_flat_weight_refs", "_flat_weights_names")
