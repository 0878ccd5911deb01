"""The ways in which a weight is stored as other tensors: one class for each.

A class works on the parts alone, so they may come from a state dict or from a live layer.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam import migrate
from normparam.linalg import spec
from normparam.linalg.batched import Job, caught_up
from normparam.linalg.conv import Geometry
from normparam.linalg.matrix import flatten, no_autocast, on_host, sides, working_dtype
from normparam.linalg.spec import NormSpec
from normparam.linalg.state import State
from normparam.linalg.tight import singular_pair
from normparam.weights import native

FAR = 1.25
"""A held norm that differs from its target by more than this factor would jump too far."""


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


def fitting_axes(raw: Tensor, u: Tensor, v: Tensor | None) -> list[int]:
    """Those along which these could be the singular vectors of `raw`."""
    return [
        axis
        for axis in range(raw.ndim)
        if u.shape == raw.shape[axis : axis + 1]
        and (v is None or v.shape == sides(raw.shape, axis)[1:])
    ]


def from_vectors(name: str, raw: Tensor, u: Tensor, v: Tensor | None, dim: int | None) -> Reading:
    """A layer that divides by `u^H M v`. `dim` is what the model or the user says, if anything."""
    if not (fitting := fitting_axes(raw, u, v)):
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


def gains(actions: Sequence[NormSpec | float]) -> float:
    """The product of the constant gains among `actions`."""
    product = 1.0
    for action in actions:
        product *= 1.0 if isinstance(action, NormSpec) else action
    return product


Parts = Mapping[str, Tensor]
"""The tensors that one weight is made of, by their role."""


class Layout:
    """This base is a layout whose tensors do not give its weight."""

    def __init__(self, name: str, **suffixes: str) -> None:
        self.name, self.suffixes = name, suffixes

    def matches(self, name: str, parts: Parts) -> bool:
        """Whether the shapes of a complete set of parts prove that they make the weight `name`."""
        return True

    def read(self, name: str, parts: Parts, dim: int | None) -> Reading:
        """What the layer applies in eval mode. `dim` is the axis that a model or a user gives."""
        raise UnknownParametrizationError(name)

    def write(self, old: Parts, value: Tensor) -> dict[str, Tensor]:
        """The new parts with which the layer applies `value`, but for a spectral norm."""
        return {"raw": value}


class TorchSpectral(Layout):
    """`raw / (u^H M v)`. On a vector, torch stores no u and v, and divides by the length."""

    def matches(self, name: str, parts: Parts) -> bool:
        return bool(fitting_axes(parts["raw"], parts["u"], parts["v"]))

    def read(self, name: str, parts: Parts, dim: int | None) -> Reading:
        if "u" in parts:
            return from_vectors(name, parts["raw"], parts["u"], parts["v"], dim)
        if dim is None:  # any parametrization without state leaves the same key
            raise UnknownParametrizationError(name)
        return Reading(parts["raw"], max(float(on_host(parts["raw"]).norm()), 1e-12))

    @staticmethod
    def vectors_of_one(weight: Tensor, dim: int, u: Tensor) -> tuple[Tensor, Tensor]:
        """Vectors near `u` with which torch's norm divides `weight` by 1."""
        with no_autocast(weight.device):
            matrix = flatten(weight, dim).to(working_dtype(weight.dtype))
            v = torch.nn.functional.normalize(matrix.mH.mv(u.to(matrix)), dim=0)
            image = matrix.mv(v)
            return image / image.conj().dot(image), v


class TorchSpectralSubclass(Layout):
    """DUE's and i-ResNet's, which do not store their coefficient."""

    def matches(self, name: str, parts: Parts) -> bool:
        return parts["log"].numel() == 1


class TorchSpectralV0(Layout):
    """It stores the applied weight too. So does RealSN, whose vector is shaped like an image."""

    def matches(self, name: str, parts: Parts) -> bool:
        return parts["applied"].shape == parts["raw"].shape != parts["u"].shape

    def read(self, name: str, parts: Parts, dim: int | None) -> Reading:
        raw, u, stored = parts["raw"], parts["u"], parts["applied"]
        sigma = (on_host(raw) * on_host(stored).conj()).sum().real / on_host(stored).norm() ** 2
        axis = from_vectors(name, raw, u, None, dim).dim if u.ndim == 1 else 0
        return Reading(raw, float(sigma), axis, stored)

    def write(self, old: Parts, value: Tensor) -> dict[str, Tensor]:
        return {"raw": value, "applied": value}


class OneStep(Layout):
    """It takes a power step from `u` in every forward, so it can only apply a norm of about 1."""

    def matches(self, name: str, parts: Parts) -> bool:
        raw, u = parts["raw"], parts["u"]
        if "v" in parts:
            return 0 in fitting_axes(raw, u, parts["v"])
        return raw.ndim > 1 and u.shape == (1, len(raw))

    def read(self, name: str, parts: Parts, dim: int | None) -> Reading:
        matrix = on_host(flatten(parts["raw"], 0))
        v = matrix.mT @ on_host(parts["u"]).flatten()
        return Reading(parts["raw"], float((matrix @ v).norm() / v.norm()))


class ScaledRate(Layout):
    """imaginaire's `raw * scale`, perhaps under torch's spectral norm."""

    def matches(self, name: str, parts: Parts) -> bool:
        has_norm = "u" not in parts or HOOK.matches(name, parts)
        return parts["scale"].numel() == 1 and has_norm

    def read(self, name: str, parts: Parts, dim: int | None) -> Reading:
        raw = (parts["raw"] * parts["scale"]).to(parts["raw"].dtype)
        return HOOK.read(name, {**parts, "raw": raw}, dim) if "u" in parts else Reading(raw)

    def write(self, old: Parts, value: Tensor) -> dict[str, Tensor]:
        return {"raw": value / old["scale"]}


class WeightNorm(Layout):
    """`g * raw / |raw|`, over the axes where g has size 1."""

    def matches(self, name: str, parts: Parts) -> bool:
        g, v = parts["g"], parts["raw"]
        kept = [axis for axis, size in enumerate(g.shape) if size != 1]
        fits = g.ndim == v.ndim and len(kept) <= 1 and all(g.shape[a] == v.shape[a] for a in kept)
        # Two of one shape prove nothing, but for torch's own keys on a layer with one input.
        is_torchs = name.rpartition(".")[2] == "weight" and v.ndim > 1 and kept in ([], [0])
        return (g.ndim == 0 or fits) and (g.numel() < v.numel() or is_torchs or not self.suffixes)

    def read(self, name: str, parts: Parts, dim: int | None) -> Reading:
        g, v = on_host(parts["g"]), on_host(parts["raw"])
        axes = [axis for axis in range(v.ndim) if g.ndim == 0 or g.shape[axis] == 1]
        length = torch.linalg.vector_norm(v, dim=axes, keepdim=True) if axes else v.abs()
        return Reading((v * (g / length)).to(parts["raw"]))

    def write(self, old: Parts, value: Tensor) -> dict[str, Tensor]:
        """Where the gain is zero the direction is the old one, since zeros would give NaN."""
        squares = value.abs().to(working_dtype(value.dtype)).real.square()
        gain = squares.sum_to_size(old["g"].shape).sqrt()
        return {"g": gain, "raw": torch.where(gain > 0, value, old["raw"].to(value))}


class Native(Layout):
    """A list of our own parametrizations. A part's role is its key below the list."""

    def _actions(self, name: str, parts: Parts) -> Sequence[NormSpec | float]:
        """What each member does, or an error if any member is not ours."""
        found = {
            int(role.split(".")[0]): native.decode(value, f"{name}'s {role}")
            for role, value in parts.items()
            if role.split(".")[0].isdigit() and role.split(".")[1:] == [native.SETTINGS_KEY]
        }
        whole = all(settings.members == len(found) for settings in found.values())
        if not whole or "original" not in parts or sorted(found) != list(range(len(found))):
            raise UnknownParametrizationError(name)
        return [found[index].action for index in range(len(found))]

    def read(self, name: str, parts: Parts, dim: int | None) -> Reading:
        def part(role: str) -> Tensor:
            if role not in parts:
                raise ValueError(f"{name} lacks its {role!r} key. Save the whole state dict.")
            return parts[role]

        actions = self._actions(name, parts)
        value = raw = part("original")
        gain, norm = 1.0, None
        for index, action in enumerate(actions):
            if not isinstance(action, NormSpec):
                value, gain = value * action, gain * action
                continue
            action.check(value, name)
            target, vectors, correction = part(f"{index}.target"), None, None
            if not action.certified:
                vectors, correction = part(f"{index}.vectors"), part(f"{index}.correction")
                version = native.decode(part(f"{index}.{native.SETTINGS_KEY}"), name).version
                correction = correction * migrate.divisor(version, action, value, vectors, target)
                # It may have been saved between a copy into the weight and its next use.
                state = State(vectors, part(f"{index}.fingerprint"), correction)
                jobs = (
                    {index: Job(action, value, state)}
                    if value.numel() and not value.is_meta
                    else {}
                )
                vectors, _, correction = caught_up(jobs, with_pending=False).get(index, state)
            sigma = action.sigma(value, vectors)
            factor = action.factor(value, sigma, target, correction)
            held = on_host(sigma.size) * torch.as_tensor(sigma.unit).cpu() / gain
            estimates = held if correction is None else held * on_host(correction)
            value, norm = action.scaled(value, factor), action
        if norm is None:
            return Reading(value)
        numbers = (1 / (gain * on_host(factor))).tolist(), estimates.tolist()
        blocks = [
            Reading(own, divisor, norm.single().dim, exact, estimate, norm.conv)
            for own, exact, divisor, estimate in zip(
                norm.blocks(raw), norm.blocks(value), *numbers, strict=True
            )
        ]
        return (
            blocks[0] if norm.chunks == 1 else Reading(value, 1.0, norm.dim, value, blocks=blocks)
        )

    def write(self, old: Parts, value: Tensor) -> dict[str, Tensor]:
        actions = self._actions("", old)
        value = value / gains(actions)
        parts = {"original": value}
        for index, action in enumerate(actions):
            settings = native.Settings(len(actions), action)
            parts[f"{index}.{native.SETTINGS_KEY}"] = native.encode(settings)
            if not isinstance(action, NormSpec):
                value = value * action
                continue
            target = old[f"{index}.target"]
            if action.certified:  # it holds no estimate, so its target gives way
                bound = spec.target_reached(action, value, action.sigma(value, None))
                parts[f"{index}.target"] = bound.maximum(target * action.clip)
                continue
            held = action.converged(value, old[f"{index}.vectors"].shape[-2])
            factor = spec.correction_for(
                action, value, action.sigma(value, held.vectors), target, 1.0
            )
            own = held._replace(correction=factor)._asdict()
            parts.update({f"{index}.{name}": tensor for name, tensor in own.items()})
        return parts


NATIVE = Native("normparam")
UNKNOWN = Layout("unknown parametrization")
PARAMETRIZED = TorchSpectral("torch spectral parametrization")
WEIGHT_PARAMETRIZED = WeightNorm("torch weight-norm parametrization")
SCALED = ScaledRate("imaginaire scaled", raw="_ori", scale="_scale")
WRAPPER = OneStep("SpectralNorm wrapper", raw="_bar", u="_u", v="_v")
HOOK = TorchSpectral("torch spectral hook", raw="_orig", u="_u", v="_v")
WEIGHT_HOOK = WeightNorm("torch weight-norm hook", raw="_v", g="_g")
BIGGAN = OneStep("BigGAN")
_SUFFIXED = (  # tried in this order
    ScaledRate(SCALED.name, **SCALED.suffixes, u="_u", v="_v"),
    SCALED,
    WRAPPER,
    TorchSpectralSubclass("subclass of torch's spectral hook", **HOOK.suffixes, log="_sigma"),
    HOOK,
    TorchSpectralV0("torch spectral hook, version 0", raw="_orig", u="_u", applied=""),
    WEIGHT_HOOK,
)
_BY_NAME = {
    each.name: each
    for each in (*_SUFFIXED, NATIVE, UNKNOWN, PARAMETRIZED, WEIGHT_PARAMETRIZED, BIGGAN)
}
_CHAINED = re.compile(
    r"(?P<layer>(?:.*?\.)??)parametrizations\.(?P<name>[^.]+)\.(?P<part>.+)", re.S
)


class Entry(NamedTuple):
    """One normalized tensor of a state dict."""

    name: str
    """The key that a plain layer would have."""
    layout: str
    keys: dict[str, str]
    """The state dict's keys that make it up, by their role."""


def _parts(keys: Mapping[str, str], state: Mapping[str, Any]) -> dict[str, Tensor]:
    return {role: state[key].detach() for role, key in keys.items()}


def _list_entry(name: str, parts: dict[str, str], state: Mapping[str, Any]) -> Entry:
    if any(part.endswith(f".{native.SETTINGS_KEY}") for part in parts):
        return Entry(name, NATIVE.name, parts)
    if set(parts) == {"original"} and state[parts["original"]].ndim == 1:
        return Entry(name, PARAMETRIZED.name, {"raw": parts["original"]})
    for layout, roles in (
        (PARAMETRIZED, {"original": "raw", "0._u": "u", "0._v": "v"}),
        (WEIGHT_PARAMETRIZED, {"original0": "g", "original1": "raw"}),
    ):
        keys = {role: parts[part] for part, role in roles.items() if part in parts}
        if parts.keys() == roles.keys() and layout.matches(name, _parts(keys, state)):
            return Entry(name, layout.name, keys)
    return Entry(name, UNKNOWN.name, parts)


def _complete_sets(key: str, tensors: Parts) -> Iterator[tuple[Layout, str, dict[str, str]]]:
    """Each layout whose raw weight `key` could be, with the weight's name and all its keys."""
    for layout in _SUFFIXED:
        name = key.removesuffix(layout.suffixes["raw"])
        keys = {role: name + suffix for role, suffix in layout.suffixes.items()}
        if name != key and all(part in tensors for part in keys.values()):
            outer = re.sub(r"(^|\.)module\.([^.]+)$", r"\1\2", name)
            yield layout, outer if layout is WRAPPER else name, keys
    layer = key.removesuffix("weight")
    if layer != key and layer[-1:] in ("", ".") and {f"{layer}u0", f"{layer}sv0"} <= tensors.keys():
        keys, number = {"raw": key, "u": f"{layer}u0", "sv0": f"{layer}sv0"}, 1
        while f"{layer}u{number}" in tensors:  # later vectors and every `sv` are only for logs
            logs = f"sv{number}", f"u{number}"
            keys.update({log: layer + log for log in logs if layer + log in tensors})
            number += 1
        yield BIGGAN, key, keys


def entries_of(state: Mapping[str, Any], known: Mapping[str, bool]) -> list[Entry]:
    """`detect`, where it is `known` of some keys whether they are a computed weight's parts."""
    tensors = {key: value for key, value in state.items() if isinstance(value, Tensor)}
    plists: dict[str, dict[str, str]] = {}
    entries = []
    for key in tensors:
        if match := _CHAINED.fullmatch(key):
            plists.setdefault(match["layer"] + match["name"], {})[match["part"]] = key
            continue
        for layout, name, keys in _complete_sets(key, tensors):
            told = {known.get(each) for each in keys.values()}
            if told == {True} or (told != {False} and layout.matches(name, _parts(keys, tensors))):
                entries.append(Entry(name, layout.name, keys))
                break
    entries += [_list_entry(name, parts, tensors) for name, parts in plists.items()]
    order = {key: place for place, key in enumerate(tensors)}
    return sorted(entries, key=lambda entry: min(order[key] for key in entry.keys.values()))


def detect(state_dict: Mapping[str, Any]) -> list[Entry]:
    """Every normalized or parametrized tensor in `state_dict`, as (name, layout, keys).

    It takes all of a layout's keys, with shapes that fit. Any other tensor is an ordinary one.

    >>> from torch import nn
    >>> [(entry.name, entry.layout) for entry in detect(
    ...     nn.utils.spectral_norm(nn.Linear(2, 2)).state_dict())]
    [('weight', 'torch spectral hook')]
    """
    return entries_of(state_dict, {})


def read(entry: Entry, state: Mapping[str, Any], dim: int | None = None) -> Reading:
    """Work out what the layer of `entry` applies in eval mode."""
    reading = _BY_NAME[entry.layout].read(entry.name, _parts(entry.keys, state), dim)
    is_divided = reading.exact is None and reading.sigma is not None
    if is_divided and not 0 < abs(reading.sigma or 0.0) < torch.inf:
        raise ValueError(
            f"The stored norm estimate of {entry.name} is {reading.sigma}, so the layer gave no "
            "finite output when it was saved. Use an earlier checkpoint."
        )
    return reading


def restated(
    entry: Entry, state: Mapping[str, Any], value: Tensor, dim: int | None
) -> dict[str, Tensor] | None:
    """The keys of `entry` with which its layer applies `value` in eval mode, if there are such."""
    layout, old = _BY_NAME[entry.layout], _parts(entry.keys, state)
    parts = layout.write(old, value)
    if "v" in old and layout is not WRAPPER:
        dim = read(entry, state, dim).dim
        parts["u"], parts["v"] = HOOK.vectors_of_one(value, dim, singular_pair(value, dim)[0])
    new = {key: parts.get(role, old[role]).to(old[role]) for role, key in entry.keys.items()}
    got, wanted = on_host(read(entry, new, dim).applied()), on_host(value)
    noise = max(torch.finfo(part.dtype).eps for part in new.values() if part.is_floating_point())
    return new if (got - wanted).norm() <= max(1e-5, 4 * noise) * wanted.norm() else None


def wrapped_siblings(entry: Entry, state: Mapping[str, Any]) -> dict[str, str]:
    """New names for the other tensors (the bias) that a `SpectralNorm(module)` wrapper holds."""
    inner = entry.keys.get("raw", "").rpartition(".")[0]
    outer = entry.name[: entry.name.rfind(".") + 1]
    if entry.layout != WRAPPER.name or f"{inner}." != f"{outer}module.":
        return {}
    return {
        key: outer + key.removeprefix(f"{inner}.")
        for key in state
        if key.startswith(f"{inner}.") and key not in entry.keys.values()
    }
