"""One shared class per (base class, tensor names), in place of torch's one class per layer.

torch's class is shared with the layer's copies yet edited on every register and remove, refuses to
pickle, and differs between like layers, which defeats stacking and compile caches. Ours is never
left edited: torch's edits are undone as soon as they are made, and the layer changes class instead.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from normparam._torch import rnn
from normparam._torch.lists import lists_of

Behaviour = Callable[[type[nn.Module], tuple[str, ...]], dict[str, Any]]
"""Gives the properties and methods of the class for a base and its parametrized names."""


def base_class(layer: nn.Module) -> type[nn.Module]:
    """The layer's class without the subclasses that parametrizing it added."""
    cls: type[nn.Module] = type(layer)
    recorded: type[nn.Module] | None = getattr(cls, "_normparam_base", None)
    if recorded is not None:
        return recorded
    for candidate in cls.__mro__[:-1]:
        if is_generated(candidate):
            return candidate.__bases__[0]
    return cls


def is_generated(cls: type) -> bool:
    return cls.__name__ == f"Parametrized{cls.__bases__[0].__name__}"


def is_shared(layer: nn.Module) -> bool:
    return "_normparam_base" in vars(type(layer))


@functools.cache
def shared_class(base: Any, names: tuple[str, ...], behaviour: Behaviour) -> type[Any]:
    """The class of every `base` layer whose tensors `names` are parametrized."""
    own = behaviour(base, names) if names else {}

    def undoing_removal(register: Callable[..., None]) -> Callable[..., None]:
        # torch deletes the property from the class, drops the list, then registers the tensor.
        def method(self: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
            if name not in names or name in lists_of(self):
                return register(self, name, *args, **kwargs)
            setattr(cls, name, own[name])
            rest = tuple(other for other in names if other != name)
            object.__setattr__(self, "__class__", shared_class(base, rest, behaviour))
            register(self, name, *args, **kwargs)
            if not rest:
                rnn.restore_weight_list(self)

        return method

    namespace = {
        # Tracers and the compiler recognise parametrized layers by this module name.
        "__module__": parametrize.__name__,
        "_normparam_base": base,
        **own,
    }
    for method in ("register_parameter", "register_buffer"):
        namespace[method] = undoing_removal(own.get(method, getattr(base, method)))
    # `base` must come first and alone: torch restores the class from `__bases__[0]`.
    cls = type(f"Parametrized{base.__name__}", (base,), namespace)
    return cls


def share(layer: nn.Module, added: str, behaviour: Behaviour) -> None:
    """Move `layer`, on which torch is registering `added`, to its shared class."""
    existing = lists_of(layer)
    if added not in existing:
        delattr(type(layer), added)  # torch has just put it on a class that others may be using
    names = tuple(sorted({*existing, added}))
    base: Any = base_class(layer)
    object.__setattr__(layer, "__class__", shared_class(base, names, behaviour))
    rnn.drop_weight_list(layer)


def reduced(layer: nn.Module, rebuild: Callable[..., nn.Module]) -> tuple[Any, ...]:
    """What `__reduce_ex__` returns, with the unimportable class replaced by a call to `rebuild`."""
    stock: Any = object.__reduce_ex__(layer, 2)
    _, _, state, *rest = stock
    if isinstance(state, dict):
        state = {key: value for key, value in state.items() if key != "_compiled_call_impl"}
    return (rebuild, (base_class(layer), tuple(sorted(lists_of(layer)))), state, *rest)
