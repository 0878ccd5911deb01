"""Turning a model that was trained by any method into one with a guarantee."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from normparam._checks import notify
from normparam._torch import stock_norms
from normparam._torch.modules import CONVS, TRANSPOSED, has_stock_conv_forward, in_mode
from normparam.linalg.conv import Geometry, covers
from normparam.linalg.matrix import autocast_off, on_host
from normparam.linalg.spec import NormSpec
from normparam.linalg.tight import gain_found, proved_norm
from normparam.spectral.base import Parametrization
from normparam.spectral.conv_norm import geometry_of
from normparam.spectral.norm import Norm
from normparam.weights.computed import Scaled, computed_in
from normparam.weights.copying import independent_copy
from normparam.weights.layouts import gains
from normparam.weights.naming import join, layers_of


class Normalized(NamedTuple):
    path: str
    layer: nn.Module
    name: str
    steps: list[Any]
    """The tensor's parametrizations, or its hook."""
    at: int
    """Which of them is the norm."""
    spec: NormSpec
    targets: list[float]
    """One for each block."""


def normalized_in(model: nn.Module) -> Iterator[Normalized]:
    for path, layer in layers_of(model):
        for name, computed in computed_in(layer).items():
            steps = computed.steps()[-1:] if isinstance(computed, Scaled) else computed.steps()
            for at, step in enumerate(steps):
                if isinstance(step, Norm):
                    targets = step.target.abs().tolist()
                    yield Normalized(path, layer, name, steps, at, step.spec, targets)
                elif stock_norms.is_spectral(step):
                    yield Normalized(path, layer, name, steps, at, NormSpec(step.dim), [1.0])


M = TypeVar("M", bound=nn.Module)
_NEAR = 0.9


def _geometries(model: nn.Module, example: Any) -> dict[nn.Module, set[Geometry]]:
    """Each way in which each convolution is run on the example."""
    convs = [layer for layer in model.modules() if isinstance(layer, CONVS + TRANSPOSED)]
    seen: dict[nn.Module, set[Geometry]] = {layer: set() for layer in convs}

    def record(layer: Any, args: Sequence[Tensor], kwargs: dict[str, Any], output: Tensor) -> None:
        if not has_stock_conv_forward(type(layer)):
            return
        kernel, input = layer.weight.shape[2:], args[0] if args else kwargs["input"]
        found = geometry_of(layer, kernel, input.shape[-len(kernel) :])
        if found.transposed:  # the call may have asked for an output size
            pairs = zip(found.axes, output.shape[-len(kernel) :], strict=True)
            axes = [
                a._replace(
                    output_padding=n + a.before + a.after - (a.size - 1) * a.stride - a.reach
                )
                for a, n in pairs
            ]
            found = found._replace(axes=tuple(axes))
        seen[layer].add(found)

    hooks = [layer.register_forward_hook(record, with_kwargs=True, prepend=True) for layer in convs]
    with torch.no_grad(), in_mode(list(model.modules()), False):
        model(*example) if isinstance(example, tuple) else model(example)
    for hook in hooks:
        hook.remove()
    return seen


def _uses(found: Normalized, twin: Any, seen: set[Geometry] | None) -> list[Geometry | None]:
    """What each block of the weight is used as: convolutions, or None for a matrix."""
    if seen is None or found.name != "weight":
        return [None]
    chunks, groups, label = found.spec.chunks, twin.groups, join(found.path, found.name)
    if not has_stock_conv_forward(type(twin)):
        raise ValueError(
            f"{label} belongs to a convolution with a forward of its own, so its operator is "
            "unknown. Use torch's Conv layer, with any padding as a layer before it."
        )
    if chunks > 1 and (found.spec.dim > 1 or (groups % chunks and chunks % groups)):
        raise ValueError(
            f"The chunks of {label} are not convolutions themselves. Cut it along a channel axis, "
            "in whole groups."
        )
    kernel = twin.weight.shape[2:]
    groups = max(groups // chunks, 1) if found.spec.dim == 0 else groups
    any_size = geometry_of(twin, kernel, [0] * len(kernel))
    return [each._replace(groups=groups) for each in seen or [any_size]]


def _is_proved(found: Normalized, uses: list[Geometry | None]) -> bool:
    """Whether the layer's own certificate covers these uses."""
    own = found.spec.conv
    if not found.spec.certified or found.at + 1 < len(found.steps):
        return False
    if own is None:
        return uses == [None]
    return all(
        use is not None and covers(own, [axis.size or 2**62 for axis in use.axes]) for use in uses
    )


@autocast_off()
def _fit(
    block: Tensor, found: Normalized, uses: list[Geometry | None], target: float, label: str
) -> None:
    """Rescale `block` in place, until it is proved to be under `target` as it is stored."""
    dim = found.spec.single().dim

    def proved() -> float:
        return max(proved_norm(block, dim, use, patient=True) for use in uses)

    def reached() -> float:
        return max(gain_found(block, dim, use) for use in uses)

    if not block.isfinite().all():
        raise ValueError(f"{label} is not finite. Use an earlier checkpoint.")
    if _is_proved(found, uses) and (found.spec.clip or reached() >= _NEAR * target):
        return
    value, bound = on_host(block).clone(), proved()
    if not bound or (found.spec.clip and bound <= target):
        return
    factor, caution = 1.0, 1e-6
    while True:  # rounding moves the norm, so the proof is of the rounded weight
        factor *= target / bound * max(1 - caution, 0.5)
        block.copy_(value * factor)
        bound, caution = proved(), 10 * caution
        if not bound < math.inf:
            raise ValueError(f"{label} overflows {block.dtype} at its target. Use a wider dtype.")
        if bound <= target:
            break
    if (share := reached() / target if target else 1.0) < _NEAR:
        notify(
            f"{label} is under its target, but may reach only {share:.0%} of it: the bound is "
            "loose for its padding at this size. Zero and circular padding are the tightest.",
        )


def certify(model: M, example_input: Tensor | tuple[Any, ...]) -> M:
    """A plain copy in which each normalized weight is rescaled to be provably within its target.

    A convolution is bounded as an operator, on inputs of the sizes that the example gives it,
    even if it was trained on its flattened kernel's norm. That can change the outputs a lot, so
    evaluate the copy. A clipped weight is only ever shrunk. `model` is not changed.

    Args:
        model: with our spectral norms or torch's, by any method.
        example_input: the model's input, or a tuple of its arguments.

    >>> from normparam import lipschitz_bound, spectral_norm
    >>> conv, x = spectral_norm(nn.Conv2d(3, 8, 3)), torch.ones(1, 3, 8, 8)
    >>> lipschitz_bound(conv, x) > 1 >= lipschitz_bound(certify(conv, x), x)
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass an nn.Module.")
    plain, layers = independent_copy(model, plain=True), list(normalized_in(model))
    if not layers:
        raise ValueError(
            "The model has no spectral norm, so it has no targets. Pass it before folding, or call "
            "apply_spectral_norm on it first."
        )
    twins, seen = dict(layers_of(plain)), _geometries(plain, example_input)
    for found in layers:
        twin, label = twins[found.path], join(found.path, found.name)
        later = found.steps[found.at + 1 :]
        if other := next((step for step in later if not isinstance(step, Parametrization)), None):
            raise ValueError(
                f"{label} passes through {type(other).__name__} after its norm, so its target "
                "says nothing of the layer. Register the norm last."
            )
        gain = abs(gains([step.stored_action() for step in later]))
        uses = _uses(found, twin, seen.get(twin))
        blocks = found.spec.blocks(getattr(twin, found.name).detach())
        for block, target in zip(blocks, found.targets, strict=True):
            _fit(block, found, uses, gain * target, label)
    return plain
