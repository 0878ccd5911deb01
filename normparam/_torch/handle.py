"""A tensor that reports in-place writes to it or to its views, before they happen."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Sequence
from types import CodeType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from normparam._torch.runtime import frames, uncompiled

_OPERATORS = "add sub mul truediv div floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_WRITES = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_METADATA = {"requires_grad_", "detach_", "share_memory_", "rename_", "as_strided_", "t_"}
_METADATA |= {"transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"}
_ESCAPES = {"numpy", "__array__", "__dlpack__"}


class Listener(Protocol):
    """What a family of handles, which share one tensor's memory, reports to."""

    memory: Tensor

    def owner(self) -> Tensor | None:
        """The tensor whose Python attributes the handles show as their own."""

    def on_read(self) -> None:
        """Values have been computed from the memory."""

    def on_escape(self) -> None:
        """The memory has been given to code whose writes cannot be seen."""

    def writing(
        self, blends: bool, differentiable: bool
    ) -> contextlib.AbstractContextManager[None]:
        """Entered around a write. It `blends` if it combines the old values with a tensor."""


def _is_write(name: str) -> bool:
    trailing = name.endswith("_") and not name.endswith("__")
    return name in _WRITES or (trailing and name not in _METADATA)


def _handles(things: Any) -> list[Handle]:
    return [leaf for leaf in tree_leaves(things) if type(leaf) is Handle]


def plain(thing: Any) -> Any:
    return thing.plain if type(thing) is Handle else thing


class _Related(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        # `torch.testing` compares two tensors only if one is an instance of the other's type.
        return type(instance) in (cls, nn.Parameter)


class Handle(Tensor, metaclass=_Related):
    """Stands for `plain`, on which every operation runs. Only views of it are handles again."""

    plain: Tensor
    listener: Listener

    def __new__(cls, tensor: Tensor, listener: Listener) -> Handle:
        self = tensor.as_subclass(cls)
        vars(self).update(plain=tensor, listener=listener)
        return self

    def __init__(self, tensor: Tensor, listener: Listener) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        # transformers marks a loaded parameter, and its initialisers look for the mark.
        marks = {} if (owner := self.listener.owner()) is None else vars(owner)
        if name not in marks:
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return marks[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_is_param":
            return super().__setattr__(name, value)
        # `nn.Parameter(handle)` would keep this class. It is a new weight, so it reports nothing.
        wanted = self.requires_grad
        vars(self).clear()
        object.__setattr__(self, "__class__", nn.Parameter)
        self.requires_grad_(wanted)
        return None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(func, args, kwargs or {})


@uncompiled
def _call(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "").removesuffix(".default")
    if name == "__set__" and func.__self__ is Tensor.data and type(args[0]) is Handle:
        _check_replacement(args[0].plain, plain(args[1]))
        _call(Tensor.copy_, (args[0].data, args[1].detach()), {})
        return None
    first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
    written = _handles(
        [kwargs.get("out"), first if _is_write(name) or kwargs.get("inplace") else None]
    )
    handles = _handles((args, kwargs))
    operands = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
    for handle in written:
        del operands[[id(each) for each in operands].index(id(handle))]
    if written:
        for handle in _handles(operands):
            handle.listener.on_read()
    blends = name not in ("copy_", "__setitem__", "fill_") and "out" not in kwargs
    blends = blends and any(plain(t).is_floating_point() or plain(t).is_complex() for t in operands)
    recorded = torch.is_grad_enabled() and getattr(func, "__module__", "") != "torch.nn.init"
    with contextlib.ExitStack() as stack:
        for handle in {id(each.listener): each for each in written}.values():
            differentiable = recorded and handle.plain.requires_grad
            stack.enter_context(handle.listener.writing(blends, differentiable))
        result = func(*tree_map(plain, args), **tree_map(plain, kwargs))
    if name in _ESCAPES:
        handles[0].listener.on_escape()
    if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
        return result
    return tree_map(functools.partial(_rewrapped, handles, name), result)


def _check_replacement(old: Tensor, new: Tensor) -> None:
    wanted, given = ((tuple(t.shape), t.dtype, t.device) for t in (old, new))
    if wanted != given:
        raise ValueError(
            f"This weight is computed, with shape, dtype and device {wanted}, so its .data cannot "
            f"become {given}. Move or cast the layer with .to(), or remove the parametrization."
        )


def _rewrapped(handles: list[Handle], name: str, value: Any) -> Any:
    if type(value) is not Tensor or value.layout is not torch.strided or name == "__deepcopy__":
        return value
    if torch._C._has_storage(value):
        for handle in handles:
            if value.untyped_storage() is handle.listener.memory.untyped_storage():
                return handle if value is handle.plain else Handle(value, handle.listener)
    if not (name.startswith("new") or name.endswith("_like")):
        for handle in handles:
            handle.listener.on_read()
    return value


@functools.lru_cache(maxsize=1024)
def _only_reads(code: CodeType, module: str) -> bool:
    if module.partition(".")[0] == "normparam" or module == "torch.nn.utils.parametrize":
        return True
    return code.co_name == "forward" and not any(n == "data" or _is_write(n) for n in code.co_names)


def caller_only_reads() -> bool:
    """Whether the caller's caller is our own code, or a `forward` that names no way to write."""
    frame = sys._getframe(2)
    return _only_reads(frame.f_code, frame.f_globals.get("__name__", ""))


def is_in_forward() -> bool:
    return any(frame.f_code is nn.Module._call_impl.__code__ for frame in frames())
