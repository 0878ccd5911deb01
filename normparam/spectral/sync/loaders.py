"""Completing a load that went round `load_state_dict`, as transformers' and accelerate's do.

They put tensors straight into a model that was built on the meta device, and skip unknown keys.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from normparam._torch.modules import children_of
from normparam.spectral.base import Parametrization, pretrained_call


def _saved_tensors(call: dict[str, Any]) -> dict[str, Any]:
    """The whole checkpoint, mapped from its files, with the keys that the loader skipped."""
    state = dict(call.get("state_dict") or {})
    for file in call.get("checkpoint_files") or ():
        from transformers.modeling_utils import load_state_dict

        state.update(load_state_dict(file))
    return state


def finish_loading(root: nn.Module, paths: Mapping[Parametrization, str]) -> None:
    """Give state to each of the model's parametrizations that a loader left without it."""
    call = pretrained_call()
    if call is None:
        for member in paths:
            if member.unloaded:
                member.arrive()
        return
    # What was not in the checkpoint holds uninitialised memory, whatever it looks like.
    skipped = [path for member, path in paths.items() if member.arrive(trust=False) is False]
    state = _saved_tensors(call) if skipped and call.get("model") is root else {}
    base = getattr(root, "base_model_prefix", "") + "."
    for path in dict.fromkeys(path.rpartition("parametrizations.")[0] for path in skipped):
        layer = root.get_submodule(path[:-1])
        others = tuple(f"{name}." for name in children_of(layer) if name != "parametrizations")
        # A checkpoint may be of the model with its head, or without.
        for prefix in (path, path.removeprefix(base), base + path):
            own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
            if own:
                own = {key: value for key, value in own.items() if not key.startswith(others)}
                layer.load_state_dict(own, strict=False)
                break
