"""Catching up after a load and in `eval()`, where a model's weights may have been replaced.

transformers and accelerate put tensors straight into a model that was built on the meta device, and
skip the keys that it lacks.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from normparam._torch.frames import Pretrained, load_root_once, mode_root_once, pretrained_call
from normparam._torch.lists import originals_of
from normparam._torch.modules import after_load, children_of
from normparam._torch.runtime import is_observed, version_of
from normparam.linalg.state import JUMP
from normparam.spectral.base import Parametrization
from normparam.spectral.norm import Norm
from normparam.spectral.sync import untrained
from normparam.spectral.sync.registry import registry
from normparam.weights.naming import layers_of


def _versions(member: Parametrization) -> list[int] | None:
    place = member.place()
    return place and [version_of(raw) for raw in originals_of(place[0]) if not raw.is_inference()]


def note_load(member: Parametrization) -> None:
    """Refit the member when this load ends, if a layer that is tied to it overwrites its weight."""
    registry.record_of(member).loaded_versions = _versions(member)
    if (root := load_root_once()) is None:
        return

    def refit(model: nn.Module) -> None:
        handle.remove()
        for each in model.modules():
            if isinstance(each, Parametrization) and (record := registry.records.get(each)):
                loaded, record.loaded_versions = record.loaded_versions, None
                if loaded is not None and loaded != _versions(each):
                    each.refit()
        # Compiled inference has no first use that could catch up.
        norms = (each for each in model.modules() if isinstance(each, Norm) and not each.training)
        untrained.catch_up(untrained.jobs_of(norms), JUMP["other"], with_pending=False)

    handle = after_load(root, refit)


def give_state(member: Parametrization) -> None:
    """An empty member is about to run. `from_pretrained` runs it only to initialise the weight."""
    if pretrained_call() is None:
        member.finish_load()


def _saved_tensors(call: Pretrained) -> dict[str, Any]:
    """The whole checkpoint, mapped from its files, with the keys that the loader skipped."""
    from transformers.modeling_utils import load_state_dict

    return call.state | {k: v for file in call.files for k, v in load_state_dict(file).items()}


def finish_loading(root: nn.Module, paths: Mapping[Parametrization, str]) -> None:
    """Give state to each of the model's parametrizations that a loader left without it."""
    call = pretrained_call()
    if call is None or call.model is not root:
        for member in paths:
            if member.stage == "empty":
                member.finish_load()
        return
    # What was not in the checkpoint holds uninitialised memory, whatever it looks like.
    skipped = [path for member, path in paths.items() if member.finish_load(trust=False) is False]
    state = _saved_tensors(call) if skipped else {}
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


def check(module: nn.Module) -> None:
    """Bring every norm of the model whose `train` is reaching `module` up to date.

    The first use looks again, but compiled code has no such use. A shard is left to that, since one
    rank alone may call `eval`.
    """
    if (root := mode_root_once(module)) is None:
        return
    ours = {m: p for p, m in layers_of(root, insides=True) if isinstance(m, Parametrization)}
    finish_loading(root, ours)
    records = {m: r for m in ours if isinstance(m, Norm) and (r := registry.records.get(m))}
    jobs = {} if is_observed() else untrained.jobs_of(records)
    # A resumed target network takes its small step when the whole run did: at its first use.
    loaded = {norm: jobs.pop(norm) for norm in list(jobs) if records[norm].is_loaded}
    moved = untrained.catch_up(jobs) | untrained.catch_up(loaded, JUMP["other"], with_pending=False)
    for norm, record in records.items():
        # torch_ema may have copied its average in, and restore the weights before `train()`.
        record.moved_in_eval, record.needs_check = norm in moved and not module.training, True
        if (norm in jobs or norm in loaded) and (place := norm.place()):
            untrained.note_own(record, norm, place[0])
