"""The weight that each layout applies, and the norm estimate that is part of it."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam.linalg.conv_geometry import Geometry
from normparam.linalg.matrix import flatten, on_host, sides
from normparam.linalg.spec import NormSpec
from normparam.weights import layouts, native
from normparam.weights.layouts import Entry


class AmbiguousAxisError(ValueError):
    """The keys do not say which axis a layer normalized along, and the answer matters."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.cause = (
            f"{name} has equal first and second axes, so its keys do not show whether it is a "
            "convolution (dim 0) or a transposed one (dim 1)."
        )
        super().__init__(f"{self.cause} Pass model=, or dims={{{name!r}: 0}} or 1.")


class UnknownParametrizationError(ValueError):
    """A parametrization cannot be worked out from keys alone."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} has a parametrization that its keys do not describe. Load the checkpoint "
            "into its model and call normparam.fold(model)."
        )


class Reading(NamedTuple):
    """A stored layer, which applies `raw / sigma`."""

    raw: Tensor
    sigma: float | None = None
    """The stored estimate, which may be far off or negative. None if `raw` is applied as it is."""
    dim: int = 0
    exact: Tensor | None = None
    """The applied weight itself, where the layout gives it."""
    estimate: float | None = None
    """The estimate of the norm of `raw`, where a target makes that differ from `sigma`."""
    conv: Geometry | None = None
    """Set where that is the norm of a convolution, not of a matrix."""
    blocks: Sequence[Reading] = ()
    """Of a weight in chunks, each one. The whole then reads as its applied weight, divided by 1."""

    def applied(self) -> Tensor:
        if self.exact is not None:
            return self.exact
        return self.raw if self.sigma is None else (on_host(self.raw) / self.sigma).to(self.raw)


def _bilinear(raw: Tensor, u: Tensor, v: Tensor, dim: int) -> tuple[float, float]:
    """`u^H M v`, and the cosine between u and M v."""
    u, image = on_host(u), on_host(flatten(raw, dim)) @ on_host(v)
    sigma = torch.vdot(u, image).real
    return float(sigma), float(sigma / (u.norm() * image.norm()))


def from_vectors(name: str, raw: Tensor, u: Tensor, v: Tensor | None, dim: int | None) -> Reading:
    """A layer that divides by `u^H M v`. `dim` is what the model or the user says, if anything."""
    fitting = [
        axis
        for axis in range(raw.ndim)
        if u.shape == raw.shape[axis : axis + 1]
        and (v is None or v.shape == sides(raw.shape, axis)[1:])
    ]
    if not fitting:
        raise ValueError(
            f"The stored vectors of {name} fit no axis of its shape {tuple(raw.shape)}. "
            "Check that all of the layer's keys come from one checkpoint."
        )
    if v is None:
        return Reading(raw, None, dim if dim in fitting else fitting[0])
    if dim is not None and dim % raw.ndim in fitting:
        fitting = [dim % raw.ndim]
    if fitting[:2] == [0, 1] and raw.ndim > 2 and len(u) > 1:
        # torch's last step sets u along M v (the hook) or v along M^H u (the parametrization).
        # That survives a later optimizer step as a cosine near 1, on the true axis alone.
        cosines = [_bilinear(raw, u, v, axis)[1] for axis in (0, 1)]
        if not (max(cosines) > 0.98 and min(cosines) < 0.7 and len(u) >= 8):
            raise AmbiguousAxisError(name)
        fitting = [cosines.index(max(cosines))]
    return Reading(raw, _bilinear(raw, u, v, fitting[0])[0], fitting[0])


def _one_step(name: str, raw: Tensor, u: Tensor) -> Reading:
    matrix = on_host(flatten(raw, 0))
    if u.numel() != len(matrix):
        raise ValueError(
            f"The stored vector of {name} does not fit its shape {tuple(raw.shape)}. "
            "Check that all of the layer's keys come from one checkpoint."
        )
    v = matrix.mT @ on_host(u).flatten()
    return Reading(raw, float((matrix @ v).norm() / v.norm()))


def _weight_normed(g: Tensor, v: Tensor) -> Tensor:
    axes = [axis for axis in range(v.ndim) if g.ndim == 0 or g.shape[axis] == 1]
    wide = on_host(v)
    length = torch.linalg.vector_norm(wide, dim=axes, keepdim=True) if axes else wide.abs()
    return (wide * (on_host(g) / length)).to(v)


def native_actions(entry: Entry, state: Mapping[str, Any]) -> list[NormSpec | float]:
    """What each member of one of our lists does, or an error if any member is not ours."""
    found = {
        int(part.split(".")[0]): native.decode(state[key], key)
        for part, key in entry.keys.items()
        if part.split(".")[0].isdigit() and part.split(".")[1:] == [native.SETTINGS_KEY]
    }
    whole = all(settings.members == len(found) for settings in found.values())
    if not whole or "original" not in entry.keys or sorted(found) != list(range(len(found))):
        raise UnknownParametrizationError(entry.name)
    return [found[index].action for index in range(len(found))]


def _native(entry: Entry, state: Mapping[str, Any]) -> Reading:
    def part(name: str) -> Tensor:
        if name not in entry.keys:
            raise ValueError(f"{entry.name} lacks its {name!r} key. Save the whole state dict.")
        value: Tensor = state[entry.keys[name]].detach()
        return value

    actions = native_actions(entry, state)
    value = raw = part("original")
    gain, norm = 1.0, None
    for index, action in enumerate(actions):
        if not isinstance(action, NormSpec):
            value, gain = value * action, gain * action
            continue
        action.check(value, entry.name)
        target, vectors, correction = part(f"{index}.target"), None, None
        if not action.certified:
            vectors, correction = part(f"{index}.vectors"), part(f"{index}.correction")
            if native.decode(part(f"{index}.{native.SETTINGS_KEY}"), entry.name).version < 2:
                correction = correction * native.version_1_divisor(action, value, vectors, target)
        sigma = action.sigma(value, vectors)
        factor = action.factor(value, sigma, target, correction)
        held = on_host(sigma.size) * torch.as_tensor(sigma.unit).cpu() / gain
        estimates = held if correction is None else held * on_host(correction)
        value, norm = action.scaled(value, factor), action
    if norm is None:
        return Reading(value)
    numbers = (1 / (gain * on_host(factor))).tolist(), estimates.tolist()
    blocks = [
        Reading(own, divisor, norm.single.dim, exact, estimate, norm.conv)
        for own, exact, divisor, estimate in zip(
            norm.blocks(raw), norm.blocks(value), *numbers, strict=True
        )
    ]
    return blocks[0] if norm.chunks == 1 else Reading(value, 1.0, norm.dim, value, blocks=blocks)


def read(entry: Entry, state: Mapping[str, Any], dim: int | None = None) -> Reading:
    """Work out what the layer of `entry` applies in eval mode."""
    if entry.layout == layouts.NATIVE:
        return _native(entry, state)
    if entry.layout in (layouts.UNKNOWN, layouts.HOOK_SUBCLASS):
        raise UnknownParametrizationError(entry.name)
    parts: dict[str, Tensor] = {role: state[key].detach() for role, key in entry.keys.items()}
    raw = parts["raw"]
    if "g" in parts:
        return Reading(_weight_normed(parts["g"], raw))
    if entry.layout == layouts.SCALED:
        raw = (raw * parts["scale"]).to(raw.dtype)
        if "u" not in parts:
            return Reading(raw)
    if entry.layout in (layouts.WRAPPER, layouts.BIGGAN):
        reading = _one_step(entry.name, raw, parts["u"])
    elif entry.layout == layouts.HOOK_V0:
        stored = parts["applied"]
        sigma = (on_host(raw) * on_host(stored).conj()).sum().real / on_host(stored).norm() ** 2
        # RealSN has the same keys, with a vector that is shaped like an image.
        axis = from_vectors(entry.name, raw, u, None, dim).dim if (u := parts["u"]).ndim == 1 else 0
        return Reading(raw, float(sigma), axis, stored)
    elif "u" not in parts:
        return Reading(raw, max(float(on_host(raw).norm()), 1e-12))
    else:
        reading = from_vectors(entry.name, raw, parts["u"], parts["v"], dim)
    if not 0 < abs(reading.sigma or 0.0) < torch.inf:
        raise ValueError(
            f"The stored norm estimate of {entry.name} is {reading.sigma}, so the layer gave no "
            "finite output when it was saved. Use an earlier checkpoint."
        )
    return reading


def warn_if_far(name: str, stored: float, norm: float) -> None:
    """Tell the user when a held estimate will give way to a quite different one."""
    if not 1 / 1.25 <= norm / stored <= 1.25:
        warnings.warn(
            f"{name} was saved with a norm estimate of {stored:.4g}, but its norm is {norm:.4g}. "
            "The estimate is kept, so outputs are unchanged, until the weight next moves; then "
            "they will jump. Call normparam.advance(model, converge=True) to make that jump now.",
            stacklevel=2,
        )


def gains(actions: Sequence[NormSpec | float]) -> float:
    """The product of the constant gains among `actions`."""
    product = 1.0
    for action in actions:
        product *= 1.0 if isinstance(action, NormSpec) else action
    return product
