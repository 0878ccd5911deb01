"""A ModelAverage's part of a state dict: our keys, and other averagers'."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from normparam._torch.modules import EXTRA_STATE_KEY, Load
from normparam._torch.wrappers import local, resolve
from normparam.averaging.mirrors import solve_afresh
from normparam.averaging.sources import Inventory
from normparam.averaging.tracker import Clock, Tracker
from normparam.checkpoints import fold_state_dict, native
from normparam.spectral.fold import independent_copy

STACK, COUNTER = "averages", "num_updates_tracked"
# Each other averager's counter, the prefix of its average, and that of its live model.
FOREIGN = (
    ("n_averaged", "module.", None),
    ("step", "ema_model.", "online_model."),
    (COUNTER, "averaged_model.", "module."),
)


class KeyPath:
    """Lets `torch.distributed.checkpoint` follow each of the stack's keys as attributes."""

    def __getattr__(self, name: str) -> KeyPath:
        if name.startswith("__") or name == "_fqn_modifiers":
            raise AttributeError(name)
        return self


def encode_clock(clock: Clock, count: int) -> Tensor:
    return torch.tensor([native.VERSION, count, *clock[1:]], device="cpu")


def save(tracker: Tracker, state: dict[str, Any], prefix: str) -> None:
    tracker.require_live()
    state[prefix + COUNTER] = torch.tensor(tracker.clock.updates, device="cpu")
    for at, source in enumerate(tracker.inventory.sources):
        rows = tracker.stack.stored(at)
        state[f"{prefix}{STACK}.{source.name}"] = tracker.placed(at, rows, stacked=True)


def _take(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {
        key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)
    }


def without_used_scales(state: Mapping[str, Any], keep: Collection[str] = ()) -> dict[str, Any]:
    """Drop the `weight_scale` and `bias_scale` that imaginaire leaves beside a folded tensor."""
    return {
        key: value
        for key, value in state.items()
        if key in keep
        or not (
            key.endswith(("weight_scale", "bias_scale")) and key.removesuffix("_scale") in state
        )
    }


def _as_rows(tracker: Tracker, model: nn.Module, average: Mapping[str, Any]) -> dict[str, Tensor]:
    """Another averager's one model, under our sources' names."""
    sources = tracker.inventory.sources
    names = {name for source in sources for name in (source.name, *source.aliases)}
    average = without_used_scales({resolve(model, k).plain: v for k, v in average.items()}, names)
    if tracker.options.folded:
        average = fold_state_dict(average, model)
    else:
        twin = independent_copy(model)
        twin.load_state_dict(average)
        solve_afresh(list(twin.modules()))
        average = {source.name: source.value() for source in Inventory(twin, False).sources}
    aliases = {alias for source in sources for alias in source.aliases}
    return {
        key: value[None]
        for key, value in average.items()
        if key not in aliases and not key.endswith(EXTRA_STATE_KEY)
    }


def _translate(tracker: Tracker, model: nn.Module, load: Load) -> None:
    """Rewrite another averager's keys as ours."""
    state, prefix = load.state, load.prefix
    found = [
        keys
        for keys in FOREIGN
        if prefix + keys[0] in state and any(key.startswith(prefix + keys[1]) for key in state)
    ]
    if not found:
        return
    counter, average_prefix, live_prefix = found[0]
    rows = _as_rows(tracker, model, _take(state, prefix + average_prefix))
    live = _take(state, prefix + live_prefix) if live_prefix else {}
    count = int(state.pop(prefix + counter))
    state.pop(f"{prefix}initted", None)
    if 0 < count < tracker.options.start_iteration and counter != COUNTER:
        warnings.warn(
            f"The loaded average has had {count} updates, but start_iteration is "
            f"{tracker.options.start_iteration}, so the next update will overwrite it with the "
            "live model. Pass start_iteration=0 to go on averaging.",
            stacklevel=2,
        )
    state.update({f"{prefix}module.{k}": v for k, v in (live or model.state_dict()).items()})
    state.update({f"{prefix}{STACK}.{name}": value for name, value in rows.items()})
    state[prefix + COUNTER] = torch.tensor(count)
    state[prefix + EXTRA_STATE_KEY] = encode_clock(
        Clock(count, count, started=1), tracker.stack.count
    )


def load_into(tracker: Tracker, model: nn.Module, load: Load) -> None:
    """Load the stack and the clock, all or nothing, and leave the live model's keys for torch."""
    tracker.require_live()
    tracker.follow(model)
    _translate(tracker, model, load)
    state, prefix, count = load.state, load.prefix, tracker.stack.count
    for key, value in _take(state, f"{prefix}module.").items():
        state[f"{prefix}module.{resolve(model, key).key}"] = value
    given, changes, errors = _take(state, f"{prefix}{STACK}."), {}, []
    for at, (source, own) in enumerate(
        zip(tracker.inventory.sources, tracker.stack.rows, strict=True)
    ):
        key = f"{prefix}{STACK}.{source.name}"
        if source.name not in given:
            load.missing.append(key)
            continue
        rows = local(given.pop(source.name).detach())
        if rows.shape[1:] == own.shape[1:] and rows.shape[:1] in ((count,), (1,)):
            changes[at] = rows.to(own)
        else:
            errors.append(
                f"{key} has shape {tuple(rows.shape)}, not {(count, *own.shape[1:])}. "
                "Build the model as it was saved."
            )
    load.unexpected.extend(f"{prefix}{STACK}.{name}" for name in given)
    updates, rest = state.pop(prefix + COUNTER, None), state.get(prefix + EXTRA_STATE_KEY)
    if updates is None:
        load.missing.append(prefix + COUNTER)
    clock = tracker.clock
    if rest is not None:
        native.check_version(int(rest[0]), prefix + EXTRA_STATE_KEY)
        if int(rest[1]) != count:
            fix = "Give ModelAverage as many schedules as it was saved with."
            errors = [f"The checkpoint has {int(rest[1])} averages, not {count}. {fix}"]
    if updates is not None:
        fields = (int(updates), 0, 0, 1) if rest is None else map(int, rest[2:].tolist())
        clock = Clock(int(updates), *fields)
    load.errors.extend(errors[:1])
    if not errors:
        with torch.inference_mode(False), torch.no_grad():
            tracker.stack.replace(changes)
        tracker.clock = clock
    load.proceed()
