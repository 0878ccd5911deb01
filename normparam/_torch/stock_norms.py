"""torch's own spectral and weight norms: the two hooks and the parametrization."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrizations
from torch.nn.utils.spectral_norm import SpectralNorm as SpectralHook
from torch.nn.utils.weight_norm import WeightNorm as WeightHook

from normparam._torch.lists import lists_of, members_of, originals_of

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


def is_spectral(candidate: object) -> bool:
    """Whether a hook or a member is torch's spectral norm."""
    return isinstance(candidate, SpectralHook | parametrizations._SpectralNorm)


def drop_hooks(layer: nn.Module) -> None:
    """Remove both norms' hooks, and the state-dict hooks that rename keys for them."""
    owners = (SpectralHook.__module__, WeightHook.__module__, parametrizations.__name__)
    tables: list[dict[int, Any]] = [
        layer._forward_pre_hooks,
        layer._state_dict_hooks,
        layer._load_state_dict_pre_hooks,
    ]
    for table in tables:
        for key, hook in list(table.items()):
            if getattr(getattr(hook, "hook", hook), "__module__", None) in owners:
                del table[key]


def is_weight_norm(candidate: object) -> bool:
    return isinstance(candidate, WeightHook | parametrizations._WeightNorm)


def spectral_vectors(
    layer: nn.Module,
) -> Iterator[tuple[str, Callable[[], Tensor], int, Tensor, Tensor]]:
    """For each of torch's spectral norms on the layer: its name, its input, its dim, u and v."""
    for hook in hooks_of(layer).values():
        if isinstance(hook, SpectralHook):
            raw, u, v = (getattr(layer, name) for name in hook_tensors(hook))
            yield hook.name, raw.detach, hook.dim, u, v
    for name, plist in lists_of(layer).items():
        members = members_of(plist)
        for index, member in enumerate(members):
            if isinstance(member, parametrizations._SpectralNorm) and hasattr(member, "_u"):

                def read(plist: Any = plist, prefix: list[nn.Module] = members[:index]) -> Tensor:
                    values = originals_of(plist)
                    for earlier in prefix:
                        values = [earlier(*values)]
                    return values[0]

                yield name, read, member.dim, member._u, member._v
