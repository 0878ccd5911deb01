"""Our own state-dict format. docs/formats.md describes it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from normparam._torch.modules import EXTRA_STATE_KEY
from normparam.linalg.conv import MODES, Axis, Geometry
from normparam.linalg.spec import NormSpec

VERSION = 2
SETTINGS_KEY = EXTRA_STATE_KEY
_MATRIX, _CONV, _GAIN, _SLACK_CONV = range(4)


class Settings(NamedTuple):
    """What one member does, so that a state dict can be folded without the model's code."""

    members: int
    """The length of its list, which shows whether a member without state is missing."""
    action: NormSpec | float
    """A normalization, or a constant gain."""
    version: int = VERSION


def check_version(version: float, what: str) -> None:
    if not version < VERSION + 0.5:
        raise ValueError(
            f"{what} has format version {version:g}, and this normparam reads up to {VERSION}. "
            "Upgrade normparam."
        )


def encode(settings: Settings) -> Tensor:
    """As floats, which survive the loops that average or cast every entry of a state dict."""
    action = settings.action
    if not isinstance(action, NormSpec):
        fields = [_GAIN, action]
    elif action.conv is None:
        fields = [_MATRIX, action.certified, action.clip, action.dim]
        fields += [action.chunks, action.stacked] if action.chunks > 1 else []
    else:
        conv = action.conv
        fields = [_CONV, action.certified, action.clip, conv.groups, MODES.index(conv.mode)]
        fields += [conv.transposed, *(number for axis in conv.axes for number in axis)]
        if action.slack is not None:
            fields = [_SLACK_CONV, round(1000 * action.slack), *fields[1:]]
    return torch.tensor(
        [settings.version, settings.members, *fields], dtype=torch.float32, device="cpu"
    )


def decode(stored: Tensor, key: str) -> Settings:
    """The inverse of `encode`. `key` is for messages."""
    damaged = ValueError(f"{key} is damaged. Restore the checkpoint from a good copy.")
    if not isinstance(stored, Tensor) or stored.ndim != 1 or len(stored) < 4:
        raise damaged
    if not stored.isfinite().all():
        raise damaged
    version, members, kind, *fields = (round(number) for number in stored.tolist())
    check_version(version, key)
    width = len(Axis._fields)
    if kind == _GAIN and len(fields) == 1:
        return Settings(members, float(stored[3]), version)
    if kind == _MATRIX and (len(fields) == 3 or (len(fields) == 5 and fields[3] > 1)):
        certified, clip, dim, chunks, stacked = [*fields, 1, 0][:5]
        spec = NormSpec(dim, bool(clip), bool(certified), None, chunks, bool(stacked))
        return Settings(members, spec, version)
    slack = None
    if kind == _SLACK_CONV:
        kind, slack = _CONV, fields.pop(0) / 1000
    if kind == _CONV and len(fields) % width == 5 and 0 <= fields[3] < len(MODES):
        axes = tuple(Axis(*fields[at : at + width]) for at in range(5, len(fields), width))
        conv = Geometry(axes, fields[2], MODES[fields[3]], bool(fields[4]))
        if axes and min(conv.groups, *(min(axis[:3]) for axis in axes)) > 0:
            spec = NormSpec(0, bool(fields[1]), bool(fields[0]), conv, slack=slack)
            return Settings(members, spec, version)
    raise damaged
