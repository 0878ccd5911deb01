"""Watching a forward pass for tensors that would be on two different devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from normparam._torch.runtime import map_leaves


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_leaves(lambda leaf: found.append(leaf) if isinstance(leaf, Tensor) else None, value)
    return found


def _is_move(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name in ("type_as", "new_tensor") or kwargs.get("device") is not None:
        return True
    return name == "to" and any(isinstance(a, torch.device | str | int | Tensor) for a in args[1:])


class DeviceUseRecorder(TorchFunctionMode):
    """Follows what comes from the replica's device, and what from the original's, until they meet.

    A tensor that is moved on the way, by `.to(x.device)` or the like, is no fault.
    """

    def __init__(self, local: list[Tensor], foreign: list[Tensor]) -> None:
        super().__init__()
        self._local = {id(tensor): tensor for tensor in local}
        # Each value keeps its tensor alive, so that no other takes over the id.
        self._foreign = {id(tensor): (tensor, {id(tensor)}) for tensor in foreign}
        self.clashes: set[int] = set()
        """The ids of the original's tensors that met one of the replica's."""

    def origins(self, tensors: list[Tensor]) -> set[int]:
        return {origin for t in tensors for origin in self._foreign.get(id(t), (t, ()))[1]}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs = tensors_in((args, kwargs))
        origins, name = self.origins(inputs), getattr(func, "__name__", "")
        is_local = any(id(tensor) in self._local for tensor in inputs)
        if origins and isinstance(result, Tensor) and _is_move(name, args, kwargs):
            result, origins, is_local = result.clone(), set(), True
        if is_local:
            self.clashes |= origins
        for tensor in tensors_in(result):
            if is_local and id(tensor) not in self._foreign:
                self._local[id(tensor)] = tensor
            elif origins:
                self._foreign.setdefault(id(tensor), (tensor, origins))
        return result
