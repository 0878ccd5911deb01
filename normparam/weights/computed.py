"""Tensors that a layer computes from others: by a parametrization, or by a hook that we know."""

from __future__ import annotations

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod

from normparam._torch import stock_norms
from normparam._torch.lists import lists_of, originals_of
from normparam._torch.modules import children_of, join, parameters_of, pre_hooks_of
from normparam._torch.wrappers import unwrap, whole
from normparam.linalg.exact import singular_pair
from normparam.linalg.matrix import autocast_off
from normparam.spectral.base import evaluate
from normparam.spectral.geometry import check_unchanged
from normparam.spectral.norm import Norm

SCALED = ("weight", "bias")
"""What imaginaire's hook computes, each as `<name>_ori * <name>_scale`."""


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


def scaling_hook(layer: nn.Module) -> int | None:
    """The key of imaginaire's hook among the layer's pre-hooks."""
    if "weight_ori" not in parameters_of(layer) or not hasattr(layer, "weight_scale"):
        return None
    hooks = {k: h for k, h in pre_hooks_of(layer).items() if not isinstance(h, stock_norms.Hook)}
    keys = [key for key, hook in hooks.items() if len(hooks) == 1 or hasattr(hook, "weight_name")]
    return keys[0] if len(keys) == 1 else None


def scaled_names(layer: nn.Module) -> list[str]:
    if scaling_hook(layer) is None:
        return []
    return [name for name in SCALED if parameters_of(layer).get(f"{name}_ori") is not None]


def derived_names(layer: nn.Module) -> list[str]:
    """The layer's tensors that a parametrization or a known hook computes."""
    names = [*lists_of(layer), *stock_norms.hooks_of(layer), *scaled_names(layer)]
    return list(dict.fromkeys(names))


def hooks_inputs(layer: nn.Module) -> list[str]:
    """The names of all that the known hooks read. A plain layer has none of them."""
    hooks = stock_norms.hooks_of(layer).values()
    names = [name for hook in hooks for name in stock_norms.hook_tensors(hook)]
    if scaled_names(layer):
        names += [f"{name}_{part}" for name in SCALED for part in ("ori", "scale")]
    return names


def raw_tensors(layer: nn.Module, name: str) -> list[Tensor]:
    """What the derived tensor `name` is computed from."""
    if name in lists_of(layer):
        return originals_of(lists_of(layer)[name])
    if name in scaled_names(layer):
        return [getattr(layer, f"{name}_ori")]
    hook = stock_norms.hooks_of(layer)[name]
    return [getattr(layer, raw) for raw in stock_norms.hook_tensors(hook)]


def _scaled(layer: nn.Module, name: str) -> Tensor:
    value: Tensor = getattr(layer, f"{name}_ori").detach() * getattr(layer, f"{name}_scale")
    return value


@autocast_off()
def applied(layer: nn.Module, name: str) -> Tensor:
    """The derived tensor `name` as the layer applies it in eval mode. Nothing is written."""
    if name in lists_of(layer):
        if name == "weight":
            check_unchanged(layer)
        return evaluate(lists_of(layer)[name])
    hook = stock_norms.hooks_of(layer).get(name)
    inputs: Any = layer
    with torch.no_grad():
        if hook is None:
            return _scaled(layer, name)
        if name in scaled_names(layer):
            first, *rest = stock_norms.hook_tensors(hook)
            given = {first: _scaled(layer, name), **{each: getattr(layer, each) for each in rest}}
            inputs = SimpleNamespace(**given)
        return stock_norms.hook_value(inputs, hook)


@autocast_off()
def stock_spectral(layer: nn.Module) -> dict[str, tuple[Tensor, int, Tensor, Tensor]]:
    """By name, for each of torch's spectral norms on the layer: its input, its dim, u and v."""
    with torch.no_grad():
        return {
            name: (_scaled(layer, name) if name in scaled_names(layer) else whole(read()), *rest)  # type: ignore[misc]
            for name, read, *rest in stock_norms.spectral_vectors(layer)
        }


@autocast_off()
def solve_afresh(modules: list[nn.Module]) -> None:
    """Fit spectral-norm state, ours and torch's, to raw weights that have just been overwritten."""
    with torch.no_grad():
        for module in modules:
            if isinstance(module, Norm):
                module.refit(always=True)
            for weight, dim, u, v in stock_spectral(module).values():
                left, right, _ = singular_pair(weight, dim)
                u.copy_(left)
                v.copy_(right)


def rerun_hooks(layer: nn.Module) -> None:
    """Bring up to date the plain attributes that the known hooks, and pruning, set in forward."""
    if not pre_hooks_of(layer):
        return
    with torch.no_grad():
        for name in set(derived_names(layer)) - set(lists_of(layer)):
            setattr(layer, name, applied(layer, name))
        for hook in pre_hooks_of(layer).values():
            if isinstance(hook, BasePruningMethod):
                hook(layer, ())
