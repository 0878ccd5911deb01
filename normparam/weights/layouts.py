"""Recognising normalized tensors in a state dict by their keys."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from normparam.weights.native import SETTINGS_KEY

NATIVE = "normparam"
SCALED = "imaginaire scaled"
WRAPPER = "SpectralNorm wrapper"
HOOK = "torch spectral hook"
HOOK_SUBCLASS = "subclass of torch's spectral hook"
HOOK_V0 = "torch spectral hook, version 0"
BIGGAN = "BigGAN"
PARAMETRIZED = "torch spectral parametrization"
WEIGHT_HOOK = "torch weight-norm hook"
WEIGHT_PARAMETRIZED = "torch weight-norm parametrization"
UNKNOWN = "unknown parametrization"

# Tried in order: the layout, then each part's suffix on the tensor's name.
_SUFFIXES = (
    (SCALED, {"raw": "_ori", "scale": "_scale", "u": "_u", "v": "_v"}),
    (SCALED, {"raw": "_ori", "scale": "_scale"}),
    (WRAPPER, {"raw": "_bar", "u": "_u", "v": "_v"}),
    (HOOK_SUBCLASS, {"raw": "_orig", "u": "_u", "v": "_v", "log": "_sigma"}),
    (HOOK, {"raw": "_orig", "u": "_u", "v": "_v"}),
    (HOOK_V0, {"raw": "_orig", "u": "_u", "applied": ""}),
    (WEIGHT_HOOK, {"raw": "_v", "g": "_g"}),
)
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


def _list_entry(name: str, parts: dict[str, str], state: Mapping[str, Any]) -> Entry:
    if any(part.endswith(f".{SETTINGS_KEY}") for part in parts):
        return Entry(name, NATIVE, parts)
    if set(parts) == {"original", "0._u", "0._v"}:
        roles = {"raw": parts["original"], "u": parts["0._u"], "v": parts["0._v"]}
        return Entry(name, PARAMETRIZED, roles)
    if set(parts) == {"original"} and state[parts["original"]].ndim == 1:
        return Entry(name, PARAMETRIZED, {"raw": parts["original"]})
    if set(parts) == {"original0", "original1"}:
        roles = {"g": parts["original0"], "raw": parts["original1"]}
        if _is_gain(state[roles["g"]], state[roles["raw"]]):
            return Entry(name, WEIGHT_PARAMETRIZED, roles)
    return Entry(name, UNKNOWN, parts)


def _is_gain(g: Tensor, v: Tensor) -> bool:
    """Whether `g` has the shape of a weight norm's gain: that of `v` on one axis at most."""
    kept = [axis for axis, size in enumerate(g.shape) if size != 1]
    fits = g.ndim == v.ndim and len(kept) <= 1 and all(g.shape[a] == v.shape[a] for a in kept)
    return g.ndim == 0 or fits


def _suffixed(key: str, tensors: Mapping[str, Any]) -> Iterator[Entry]:
    for layout, suffixes in _SUFFIXES:
        name = key.removesuffix(suffixes["raw"])
        keys = {role: name + suffix for role, suffix in suffixes.items()}
        if name == key or any(part not in tensors for part in keys.values()):
            continue
        if layout == WEIGHT_HOOK and not _is_gain(tensors[keys["g"]], tensors[key]):
            continue
        if layout == WRAPPER:
            name = re.sub(r"(^|\.)module\.([^.]+)$", r"\1\2", name)
        yield Entry(name, layout, keys)
    layer = key.removesuffix("weight")
    if layer != key and layer[-1:] in ("", ".") and f"{layer}u0" in tensors:
        keys = {"raw": key, "u": f"{layer}u0"}
        number = 0
        while f"{layer}u{number}" in tensors:  # later vectors and every `sv` are only for logs
            logs = [f"sv{number}", f"u{number}"] if number else ["sv0"]
            keys.update({log: layer + log for log in logs if layer + log in tensors})
            number += 1
        yield Entry(key, BIGGAN, keys)


def detect(state_dict: Mapping[str, Any]) -> list[Entry]:
    """Every normalized or parametrized tensor in `state_dict`, as (name, layout, keys).

    >>> from torch import nn
    >>> [(entry.name, entry.layout) for entry in detect(
    ...     nn.utils.spectral_norm(nn.Linear(2, 2)).state_dict())]
    [('weight', 'torch spectral hook')]
    """
    tensors = {key: value for key, value in state_dict.items() if isinstance(value, Tensor)}
    plists: dict[str, dict[str, str]] = {}
    entries = []
    for key in tensors:
        if match := _CHAINED.fullmatch(key):
            plists.setdefault(match["layer"] + match["name"], {})[match["part"]] = key
        elif entry := next(_suffixed(key, tensors), None):
            entries.append(entry)
    entries += [_list_entry(name, parts, tensors) for name, parts in plists.items()]
    order = {key: place for place, key in enumerate(tensors)}
    return sorted(entries, key=lambda entry: min(order[key] for key in entry.keys.values()))


def wrapped_siblings(entry: Entry, state: Mapping[str, Any]) -> dict[str, str]:
    """New names for the other tensors (the bias) that a `SpectralNorm(module)` wrapper holds."""
    inner = entry.keys.get("raw", "").rpartition(".")[0]
    outer = entry.name[: entry.name.rfind(".") + 1]
    if entry.layout != WRAPPER or f"{inner}." != f"{outer}module.":
        return {}
    return {
        key: outer + key.removeprefix(f"{inner}.")
        for key in state
        if key.startswith(f"{inner}.") and key not in entry.keys.values()
    }
