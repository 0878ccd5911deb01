"""torch's own spectral and weight norms, as hooks and as parametrizations, and its pruning."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm as SpectralHook
from torch.nn.utils.weight_norm import WeightNorm as WeightHook

Hook = SpectralHook | WeightHook
VECTOR_KEYS = ("_u", "_v")


def hooks_of(layer: nn.Module) -> dict[str, Hook]:
    """The layer's `spectral_norm` and `weight_norm` hooks, by tensor name."""
    hooks = layer._forward_pre_hooks.values()
    return {hook.name: hook for hook in hooks if isinstance(hook, Hook)}


def hook_tensors(hook: Hook) -> list[str]:
    """The names of the tensors that the hook computes its weight from."""
    suffixes = ("orig", "u", "v") if isinstance(hook, SpectralHook) else ("g", "v")
    return [f"{hook.name}_{suffix}" for suffix in suffixes]


def hook_value(layer: nn.Module, hook: Hook) -> Tensor:
    """The weight that the layer applies in eval mode. Nothing is written."""
    if isinstance(hook, SpectralHook):
        return hook.compute_weight(layer, do_power_iteration=False)
    value: Tensor = hook.compute_weight(layer)
    return value


def _is_stock(hook: object, kind: Any) -> bool:
    """A subclass that computes the weight in its own way does not count."""
    return isinstance(hook, kind) and type(hook).compute_weight is kind.compute_weight


def is_spectral(candidate: object) -> bool:
    """Whether a hook or a member is torch's spectral norm."""
    return _is_stock(candidate, SpectralHook) or isinstance(
        candidate, parametrizations._SpectralNorm
    )


def is_weight_norm(candidate: object) -> bool:
    return _is_stock(candidate, WeightHook) or isinstance(candidate, parametrizations._WeightNorm)


def vectors_of(member: nn.Module) -> tuple[Tensor, Tensor] | None:
    """The u and v of torch's parametrization. It has none on a vector."""
    if isinstance(member, parametrizations._SpectralNorm) and hasattr(member, "_u"):
        return member._u, member._v
    return None


def pruning_hooks(layer: nn.Module) -> dict[str, Any]:
    """The hooks of torch's pruning, by tensor name."""
    hooks = layer._forward_pre_hooks.values()
    return {hook._tensor_name: hook for hook in hooks if isinstance(hook, BasePruningMethod)}


def drop_hooks(layer: nn.Module, name: str, hooks: Sequence[object]) -> None:
    """Remove the `hooks` that compute the tensor `name`, and those that rename its keys."""
    tables: list[dict[int, Any]] = [
        layer._forward_pre_hooks,
        layer._state_dict_hooks,
        layer._load_state_dict_pre_hooks,
    ]
    for table in tables:
        for key, entry in list(table.items()):
            inner = getattr(entry, "hook", entry)
            serves = getattr(inner, "fn", None)
            if (
                any(entry is hook for hook in hooks)
                or (isinstance(serves, Hook) and serves.name == name)
                or (
                    getattr(inner, "__module__", None) == parametrizations.__name__
                    and inspect.getclosurevars(inner).nonlocals.get("name") == name
                )
            ):
                del table[key]
