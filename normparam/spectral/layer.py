"""A layer that carries our parametrizations: its forward, its raw weights and its class."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch import layer_class, rnn
from normparam._torch.frames import is_parallelizing
from normparam._torch.handle import plain
from normparam._torch.lists import (
    cached,
    caching,
    lists_of,
    lone_member,
    members_of,
    original_of,
    originals_of,
    with_members,
)
from normparam._torch.modules import (
    RESET_METHODS,
    attribute_of,
    cast_override,
    convolve,
    convolves_as_stock,
    has_stock_conv_forward,
    load_override,
)
from normparam._torch.runtime import PLAIN, is_eager, is_known_smaller, is_optimizing
from normparam._torch.wrappers import is_sharded
from normparam.linalg.spec import NormSpec
from normparam.spectral import conv_norm
from normparam.spectral.base import NO_TENSOR_PARALLELISM, Parametrization, ours_in
from normparam.spectral.loading import load_layer
from normparam.spectral.norm import Norm
from normparam.weights.computed import FixedWeight, Passthrough, evaluate


@contextlib.contextmanager
def _exposed(plist: ParametrizationList) -> Iterator[None]:
    if plist.is_tensor:
        with with_members(plist, [Passthrough()]):
            yield
        return
    # There is no one raw tensor (weight norm has two), so lend what they make up.
    members = members_of(plist)
    first = next(
        index for index, member in enumerate(members) if isinstance(member, Parametrization)
    )
    before = evaluate(plist, first)
    lent = FixedWeight(before.clone())
    with with_members(plist, [lent]):
        yield
    if not torch.equal(lent.value, before):
        with with_members(plist, members[:first]):
            plist.right_inverse(lent.value)


@contextlib.contextmanager
def _all_exposed(layers: Iterable[nn.Module]) -> Iterator[list[ParametrizationList]]:
    plists = [plist for layer in layers for plist in lists_of(layer).values() if ours_in(plist)]
    with contextlib.ExitStack() as stack:
        for plist in plists:
            stack.enter_context(_exposed(plist))
        yield plists


@contextlib.contextmanager
def raw_weights(model: nn.Module) -> Iterator[None]:
    """Inside the block, `.weight` is the raw parameter, so `nn.init` and `apply(init)` reach it.

    On leaving, the state of every weight that changed is converged afresh. Writes outside the block
    reach the layer too, but converge once each, and not on a sharded weight.

    >>> from normparam import spectral_norm
    >>> layer = spectral_norm(nn.Linear(2, 2))
    >>> with raw_weights(layer):
    ...     _ = nn.init.constant_(layer.weight, 3.0)
    >>> layer.weight.detach()
    tensor([[0.5000, 0.5000],
            [0.5000, 0.5000]])
    """
    plists: list[ParametrizationList] = []
    try:
        with _all_exposed(model.modules()) as plists:
            yield
    finally:
        for plist in plists:
            Parametrization.follower.raw_written(plist)


@contextlib.contextmanager
def unwrapped(plist: ParametrizationList) -> Iterator[Tensor]:
    """The weight as it was before our parametrizations, to read or write. `ScaledLR` is undone."""
    first = members_of(plist)[0]
    gain = first.gain if isinstance(first, Parametrization) else 1.0
    with contextlib.nullcontext() if plist.is_tensor else _exposed(plist):
        raw = (plist.original if plist.is_tensor else plist()).detach()
        value = raw if gain == 1 else raw * gain
        yield value
        if gain != 1 and not torch.equal(value, raw * gain):
            raw.copy_(value / gain)


@contextlib.contextmanager
def reinitialising(layer: nn.Module) -> Iterator[None]:
    """Run the layer's own initialiser. It means the weight after any `ScaledLR`, not before."""
    plists = list(lists_of(layer).values())
    members = [member for plist in plists for member in ours_in(plist)]
    scaled = [
        (plist.original, first.gain)
        for plist in plists
        if isinstance(first := members_of(plist)[0], Parametrization) and first.gain != 1
    ]
    for original, gain in scaled:
        original.detach().mul_(gain)
    try:
        with _all_exposed([layer]):
            yield
    finally:
        for original, gain in scaled:
            original.detach().div_(gain)
        for member in members:
            member.restart()
        for plist in plists:
            Parametrization.follower.raw_written(plist)


_WIDE = (torch.float32, torch.float64)


def scales_input(spec: NormSpec, input: Tensor, weight: Tensor, compiling: bool) -> bool:
    # A certificate is a claim about the rounded weight, and may need the input's size checked.
    if spec.certified or spec.conv is not None or spec.chunks > 1:
        return False
    if type(input) is not Tensor or type(weight) not in PLAIN:
        return False
    if input.is_nested or input.is_meta or input.layout is not torch.strided:
        return False
    # In 16 bits the raw weight or the scaled input could leave the range.
    if input.dtype is not weight.dtype or weight.dtype not in _WIDE:
        return False
    if torch.is_autocast_enabled(input.device.type):
        return False
    if not compiling:
        return input.numel() < weight.numel() and is_eager(weight)
    # Here the factor's gradient comes from the input's, which must not be an extra cost.
    needless = torch.is_grad_enabled() and not input.requires_grad
    return not needless and is_known_smaller(input.numel(), weight.numel())


def _evaluate(plist: ParametrizationList) -> Tensor:
    member = lone_member(plist)
    # `torch.fx` hands out proxies for parameters, and records the list as one call.
    direct = isinstance(member, Parametrization) and isinstance(raw := original_of(plist), Tensor)
    value: Tensor = member.forward(raw) if direct and member.bound else plist()
    return value


def _read(plist: ParametrizationList) -> Tensor:
    return cached(plist, _evaluate) if caching() else _evaluate(plist)


def _applied(layer: Any, name: str) -> Tensor:
    """The tensor `name` for one of our own forwards, which never write to it."""
    if torch.compiler.is_dynamo_compiling():
        value: Tensor = getattr(layer, name)
        return value
    if (plist := lists_of(layer).get(name)) is None:
        return getattr(layer, name)  # type: ignore[no-any-return]
    with Parametrization.follower.used(plist):
        return _read(plist)


def _tensor_property(name: str) -> property:
    def read(self: Any) -> Tensor:
        if torch.compiler.is_dynamo_compiling():
            value: Tensor = self.parametrizations[name]()
            return value
        return Parametrization.follower.handed_out(self, name, _read)

    def write(self: Any, value: Tensor) -> None:
        plist, follower = lists_of(self)[name], Parametrization.follower
        if not follower.is_own_value(plist, value):
            plist.right_inverse(plain(value))
            follower.raw_written(plist)  # an earlier member may have projected the value

    return property(read, write)


def _scaling_norm(layer: nn.Module, input: Tensor) -> tuple[Norm, Tensor] | None:
    """The layer's norm and its raw weight, if it need not form the weight that it applies."""
    compiling = torch.compiler.is_compiling()
    # An export keeps the weight, for its runtime to fold into a constant.
    if not is_optimizing() if compiling else caching():
        return None
    plist = lists_of(layer)["weight"]
    norm = lone_member(plist)
    if not isinstance(norm, Norm):
        return None
    if not scales_input(norm.spec, input, raw := original_of(plist), compiling):
        return None
    return norm, raw


def _using(layer: nn.Module) -> contextlib.AbstractContextManager[object]:
    if torch.compiler.is_compiling():
        return contextlib.nullcontext()
    return Parametrization.follower.used(lists_of(layer)["weight"])


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    found, bias = _scaling_norm(self, input), attribute_of(self, "bias")
    usual = bias is None or (type(bias) in PLAIN and bias.dtype is input.dtype)
    if found and usual:
        with _using(self):
            if (output := found[0].linear(input, found[1], bias)) is not None:
                return output
    return nn.functional.linear(input, _applied(self, "weight"), bias)


def _conv_forward(self: Any, input: Tensor) -> Tensor:
    if found := _scaling_norm(self, input):
        with _using(self):
            if operands := found[0].operands(found[1]):
                return convolve(self, input * operands[1], operands[0])
    conv_norm.check_call(self, input, None)
    return convolve(self, input, _applied(self, "weight"))


def _transposed_forward(base: type[nn.Module]) -> Callable[..., Any]:
    def forward(self: Any, input: Tensor, output_size: list[int] | None = None) -> Any:
        conv_norm.check_call(self, input, output_size)
        return base.forward(self, input, output_size)

    return forward


def _guarded_setattr(base: type[nn.Module]) -> Callable[..., None]:
    def assign(self: nn.Module, name: str, value: Any) -> None:
        if name in conv_norm.ATTRIBUTES_READ and "weight" in lists_of(self):
            before, vars(self)[name] = vars(self)[name], value
            try:
                for member in ours_in(lists_of(self)["weight"]):
                    member.check_layer(self)
            finally:
                vars(self)[name] = before
        base.__setattr__(self, name, value)

    return assign


def _resetting(reset: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with reinitialising(self):
            return reset(self, *args, **kwargs)

    return method


def _refollow(layer: nn.Module) -> None:
    for plist in lists_of(layer).values():
        for member in ours_in(plist):
            member.follow(originals_of(plist))


def _behaviour(base: type[nn.Module], names: tuple[str, ...]) -> dict[str, Any]:
    def register_parameter(self: nn.Module, name: str, param: nn.Parameter | None) -> None:
        if is_sharded(param) and is_parallelizing():
            raise ValueError(f"This {base.__name__} is normalized. {NO_TENSOR_PARALLELISM}")
        # `layer.weight = other.weight` arrives here, and means: tie the two.
        plist = lists_of(self).get(name)
        if plist is None or param is None or not isinstance(members_of(plist)[0], Parametrization):
            return base.register_parameter(self, name, param)
        if param.shape != plist.original.shape:
            raise ValueError(
                f"{base.__name__}.{name} has shape {tuple(plist.original.shape)}, not "
                f"{tuple(param.shape)}. To resize it, remove the parametrization first."
            )
        plist.original = param
        for member in ours_in(plist):
            member.refit()

    inherited = rnn.overrides(base, _applied) if issubclass(base, nn.RNNBase) else {}

    def set_state(self: nn.Module, state: Any) -> None:
        inherited.get("__setstate__", base.__setstate__)(self, state)
        for plist in lists_of(self).values():
            for member in ours_in(plist):
                member.finish_unpickling()

    namespace: dict[str, Any] = {
        **inherited,
        **{name: _tensor_property(name) for name in names},
        **{m: _resetting(getattr(base, m)) for m in RESET_METHODS if hasattr(base, m)},
        **load_override(base, load_layer),
        **cast_override(base, _refollow),
        "register_parameter": register_parameter,
        "__setstate__": set_state,
        "__reduce_ex__": lambda self, _: layer_class.reduced(self, rebuild),
    }
    if "weight" in names and base.forward is nn.Linear.forward:
        namespace["forward"] = _linear_forward
    if "weight" in names and has_stock_conv_forward(base):
        namespace["__setattr__"] = _guarded_setattr(base)
        namespace["forward"] = (
            _conv_forward if convolves_as_stock(base) else _transposed_forward(base)
        )
    return namespace


def rebuild(base: Any, names: tuple[str, ...]) -> nn.Module:
    """An empty layer for unpickling. Stored pickles name this function: it must not move."""
    layer: nn.Module = object.__new__(layer_class.shared_class(base, names, _behaviour))
    return layer


def share(layer: nn.Module, name: str) -> None:
    """Give `layer`, on which `name` is being parametrized, the behaviour in this file."""
    layer_class.share(layer, name, _behaviour)
