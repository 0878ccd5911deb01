"""A tensor that hands in-place writes, to it or to its views, to a listener."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass as as_plain_tensors
from torch.utils._pytree import tree_map

from normparam._torch.runtime import uncompiled

_OPERATORS = "add sub mul truediv div floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
_WRITES = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
_METADATA = {"requires_grad_", "detach_", "share_memory_", "rename_", "as_strided_", "t_"}
_METADATA |= {"transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_"}
_UNTRACKED_VIEWS = {"numpy", "__array__", "__dlpack__"}
_FOREACH = "_foreach_"


class Write(NamedTuple):
    """One in-place operation on one handle."""

    name: str
    """Such as `mul_`, also for its foreach form; "out" for any function's `out=`."""
    target: Handle
    operands: list[Any]
    """The positional arguments after the target."""
    options: dict[str, Any]
    run: Callable[[Tensor], Any]
    """Does it, to this tensor in the place of the target."""
    differentiable: bool

    def tensors(self) -> list[Tensor]:
        """Those that it reads."""
        return _tensors((*self.operands, *self.options.values()))


class Listener(Protocol):
    """What a family of handles, which share one tensor's memory, reports to."""

    memory: Tensor

    def owner(self) -> Tensor | None:
        """The tensor whose Python attributes the handles show as their own."""

    def on_untracked_view(self) -> None:
        """The memory has been given to code whose writes cannot be seen."""

    def on_write(self, write: Write) -> Any:
        """Carry the write out, and return its result."""


def _is_write(name: str) -> bool:
    trailing = name.endswith("_") and not name.endswith("__")
    return name in _WRITES or (trailing and name not in _METADATA)


def _tensors(things: Any) -> list[Tensor]:
    if isinstance(things, tuple | list):
        return [tensor for thing in things for tensor in _tensors(thing)]
    return [things] if isinstance(things, Tensor) else []


def _handles(things: Any) -> list[Handle]:
    return [tensor for tensor in _tensors(things) if type(tensor) is Handle]


class _Related(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        # `torch.testing` compares two tensors only if one is an instance of the other's type.
        return type(instance) in (cls, nn.Parameter)


class Handle(Tensor, metaclass=_Related):
    """A computed tensor itself, in autograd's graph too. Only views of it are handles again."""

    listener: Listener

    def __getattr__(self, name: str) -> Any:
        if name == "_is_param":
            # The first run of a compiled graph refuses every tensor subclass but parameters, in
            # torch 2.13. It asks from inside an operation, where this class's hook is off.
            return not (torch._C._is_torch_function_enabled() or torch.compiler.is_compiling())
        # transformers marks a loaded parameter, and its initialisers look for the mark.
        listener = vars(self).get("listener")
        owner = None if listener is None else listener.owner()
        if owner is None or name not in vars(owner):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        return vars(owner)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "_is_param":
            return super().__setattr__(name, value)
        # `nn.Parameter(handle)` would keep this class. It is a new weight, so it reports nothing.
        vars(self).clear()
        return object.__setattr__(self, "__class__", nn.Parameter)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if func in _UNTRACED:
                return _call_uncompiled(func, types, args, kwargs or {})
            with as_plain_tensors():
                return func(*args, **(kwargs or {}))
        return _call(func, types, args, kwargs or {})


def _call(func: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = getattr(func, "__name__", "").partition(".")[0]
    if _is_write(name) or name == "__set__" or "out" in kwargs or kwargs.get("inplace"):
        return _write(func, name, args, kwargs)
    if not all(kind is Handle or kind is Tensor for kind in types):  # the other class decides
        return func(*tree_map(plain, args), **tree_map(plain, kwargs))
    return _read(func, name, args, kwargs)


_call_uncompiled = uncompiled(_call)
# The compiler leaves its graph for a write, and for `.data`, which is how most are made.
_UNTRACED = frozenset(
    [Tensor.data.__get__]  # type: ignore[attr-defined]
    + [getattr(Tensor, name) for name in dir(Tensor) if _is_write(name)]
    + [getattr(nn.init, name) for name in dir(nn.init) if _is_write(name)]
)
# These are run on a plain tensor, so that a copy, a file or a printout does not name our class.
_COPIES = {"__deepcopy__", "__reduce_ex__", "__repr__", "__format__", "tolist", *_UNTRACKED_VIEWS}


def plain(thing: Any) -> Any:
    """A handle as an ordinary tensor, with the same memory and gradient."""
    with as_plain_tensors():
        return thing.as_subclass(Tensor) if type(thing) is Handle else thing


def listened(tensor: Tensor, listener: Listener) -> Handle:
    """Turn `tensor`, which nobody else holds, into a handle."""
    object.__setattr__(tensor, "__class__", Handle)
    vars(tensor)["listener"] = listener
    return tensor  # type: ignore[return-value]


def _read(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with as_plain_tensors():
        if name in _COPIES and type(first := args[0]) is Handle:
            if name in _UNTRACKED_VIEWS:
                first.listener.on_untracked_view()
            # A leaf stays one, or it could not be copied.
            leaf = first.detach().requires_grad_(first.requires_grad)
            result = func(leaf if first.is_leaf else plain(first), *args[1:], **kwargs)
        else:
            result = func(*args, **kwargs)
        for value in result if isinstance(result, tuple | list) else (result,):
            if type(value) is Tensor and torch._C._has_storage(value):
                storage = value.untyped_storage()
                for source in _handles((*args, *kwargs.values())):
                    if source.listener.memory.untyped_storage() is storage:
                        listened(value, source.listener)
                        break
        return result


@uncompiled
def _write(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with as_plain_tensors():
        if name == "__set__":
            if func.__self__ is not Tensor.data or type(args[0]) is not Handle:
                return func(*args, **kwargs)
            _check_replacement(*args)
            with torch.no_grad():
                _write(Tensor.copy_, "copy_", args, {})
            return None
        if name.startswith(_FOREACH) and "out" not in kwargs and len(args[0]) > 1:
            for at in range(len(args[0])):
                own = [
                    each[at : at + 1] if isinstance(each, list | tuple) else each for each in args
                ]
                _write(func, name, own, kwargs)
            return args[0]
        first = args[0] if args else kwargs.get("tensor", kwargs.get("input"))
        targets = _handles(first if kwargs.get("out") is None else kwargs["out"])
        if not targets or not (kwargs.get("out") is not None or _changes_first(name, kwargs)):
            return _read(func, name, args, kwargs)
        return targets[0].listener.on_write(_described(func, name, args, kwargs, targets[0]))


def _changes_first(name: str, kwargs: dict[str, Any]) -> bool:
    return _is_write(name) or bool(kwargs.get("inplace"))


def _described(
    func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any], target: Handle
) -> Write:
    is_out = kwargs.get("out") is not None
    place = "out" if is_out else None if args else "tensor" if "tensor" in kwargs else "input"
    operands = list(args[place is None :])
    options = {key: value for key, value in kwargs.items() if key != place}

    def run(tensor: Tensor) -> Any:
        swap = functools.partial(tree_map, lambda leaf: tensor if leaf is target else leaf)
        if place is None:
            result = func(swap(args[0]), *args[1:], **kwargs)
        else:
            result = func(*args, **{**kwargs, place: swap(kwargs[place])})
        return tree_map(lambda leaf: target if leaf is tensor else leaf, result)

    shown = operands
    if name.startswith(_FOREACH):
        shown = [each[0] if isinstance(each, list | tuple) else each for each in operands]
    recorded = torch.is_grad_enabled() and getattr(func, "__module__", "") != "torch.nn.init"
    name = "out" if is_out else name.removeprefix(_FOREACH)
    return Write(name, target, shown, options, run, recorded and target.requires_grad)


def _check_replacement(old: Tensor, new: Tensor) -> None:
    wanted, given = ((tuple(t.shape), t.dtype, t.device) for t in (old, new))
    if wanted != given:
        raise ValueError(
            f"This weight is computed, with shape, dtype and device {wanted}, so its .data cannot "
            f"become {given}. Move or cast the layer with .to(), or remove the parametrization."
        )
