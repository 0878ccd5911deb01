"""Reading an average that something else has made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from normparam._checks import check_count
from normparam._torch.modules import EXTRA_STATE_KEY
from normparam._torch.wrappers import is_sharded, local, sharded_like, unwrap
from normparam.averaging.schedules import Constant
from normparam.averaging.swapping import scratch_model
from normparam.averaging.tracked import Inventory, Tracked
from normparam.averaging.tracker import Tracker
from normparam.linalg.matrix import autocast_off
from normparam.weights.averagers import SHADOWS, foreign, under, without_used_scales
from normparam.weights.computed import refit_all
from normparam.weights.converting import fold_state_dict
from normparam.weights.copying import independent_copy
from normparam.weights.naming import resolve

_NESTS = ("params_ema", "state_dict_ema", "model_ema", "G_ema", "g_ema", "generator_ema", "ema")


def named_tensors(tracker: Tracker, average: Mapping[str, Any]) -> dict[str, Tensor]:
    """One model's state dict, in any layout, under our tensors' names."""
    model = tracker.model
    names = tracker.inventory.by_name.keys()
    average = without_used_scales({resolve(model, k).plain: v for k, v in average.items()}, names)
    if tracker.options.folded:
        average = fold_state_dict(average, model)
    elif not names >= set(average):
        twin = independent_copy(model)
        twin.load_state_dict(average)
        refit_all(list(twin.modules()))
        average = {each.name: each.value() for each in Inventory(twin, False).tensors}
    found = {key: value for key, value in average.items() if not key.endswith(EXTRA_STATE_KEY)}
    for tracked in tracker.tensors:
        given = [found.pop(name) for name in tracked.names if name in found]
        if given:
            found[tracked.name] = given[0]
    return found


def _from_list(tracker: Tracker, shadows: Sequence[Tensor]) -> dict[str, Tensor]:
    """The averages that raw parameters make up, given in the order of the model's."""
    named = dict(unwrap(tracker.model).named_parameters())
    if len(shadows) != len(named):
        named = {name: p for name, p in named.items() if p.requires_grad}
    if len(shadows) != len(named):
        raise ValueError(
            f"shadow_params has {len(shadows)} tensors, and the model {len(named)} to train. "
            "Build the model as it was saved."
        )
    for (name, parameter), shadow in zip(named.items(), shadows, strict=True):
        if parameter.shape != shadow.shape:
            raise ValueError(
                f"shadow_params has shape {tuple(shadow.shape)} in the place of {name}, of shape "
                f"{tuple(parameter.shape)}. Build the model as it was saved."
            )
    given = {id(p): shadow for p, shadow in zip(named.values(), shadows, strict=True)}
    found = {t.name: given[id(t.identity)] for t in tracker.tensors if id(t.identity) in given}
    computed = {t.name for t in tracker.tensors if t.computed and t.name in found}
    if computed:
        with scratch_model(tracker) as model, torch.no_grad():
            kept = {id(p) for t in tracker.stored for p in t.parameters()}
            for live, own in zip(tracker.model.parameters(), model.parameters(), strict=True):
                if id(live) in given and (own is not live or id(live) in kept):
                    local(own).data.copy_(_own_part(given[id(live)], live))
            refit_all(model.modules())
            tensors = Inventory(model, True).tensors
            found.update({s.name: s.value().clone() for s in tensors if s.name in computed})
    return found


def _own_part(value: Tensor, like: Tensor | None) -> Tensor:
    if like is not None and not is_sharded(value) and value.shape == like.shape:
        value = sharded_like(value.to(like.device), like)
    return local(value.detach())


def _unpacked(tracker: Tracker, state: Mapping[str, Any]) -> tuple[dict[str, Tensor], int | None]:
    """The average's tensors, and its count of updates if `state` has one."""
    nest = next((state[key] for key in _NESTS if isinstance(state.get(key), Mapping)), None)
    if nest is not None:
        return _unpacked(tracker, nest)
    if found := foreign(state):
        count = None if found.counter is None else int(state[found.counter])
        if found.average is None:
            return _from_list(tracker, state[SHADOWS]), count
        return named_tensors(tracker, under(state, found.average)), count
    if not all(isinstance(v, Tensor) or k.endswith(EXTRA_STATE_KEY) for k, v in state.items()):
        raise ValueError(
            f"This is not a state dict: it has {', '.join(map(repr, list(state)[:6]))}. Pass the "
            "entry that holds the average."
        )
    return named_tensors(tracker, state), None


def _checked(tracker: Tracker, given: dict[str, Tensor]) -> dict[Tracked, Tensor]:
    fix = "Build the model as it was saved."
    changes = {}
    for tracked in tracker.tensors:
        value = given.pop(tracked.name, None)
        if tracked.rows is None:
            continue
        if value is None and tracked.is_parameter and tracked.identity.requires_grad:
            raise ValueError(f"The average lacks {tracked.name}. {fix}")
        changes[tracked] = _own_part(tracked.value() if value is None else value, tracked.sharded)
        if changes[tracked].shape != tracked.shape:
            shapes = f"{tuple(changes[tracked].shape)}, not {tuple(tracked.shape)}"
            raise ValueError(f"The average's {tracked.name} has shape {shapes}. {fix}")
    if given:
        raise ValueError(f"The average has an extra {next(iter(given))}. {fix}")
    return changes


@autocast_off()
def load_average(
    tracker: Tracker, state: Mapping[str, Any], index: int | None, num_updates: int | None
) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"Expected a state dict, not a {type(state).__name__}. Pass torch.load(path), or "
            ".state_dict()."
        )
    tracker.require_current()
    given, count = _unpacked(tracker, state)
    changes, options, clock = _checked(tracker, given), tracker.options, tracker.clock
    count = count if num_updates is None else check_count("num_updates", num_updates, 0)
    if count is None and clock.updates <= clock.delay(options):
        schedules = options.schedules if index is None else [options.schedules[index]]
        if not all(isinstance(schedule, Constant) for schedule in schedules):
            raise ValueError(
                "The state does not say how many updates the average has had, and a schedule's "
                "first ones would all but replace it. Pass num_updates=."
            )
        delay = clock.delay(options)
        clock = clock._replace(updates=delay, blended=delay, origin=delay, underway=1)
    if count is not None:
        clock = clock.imported(count, options)
    rows = {each: value[None] if index is None else value for each, value in changes.items()}
    tracker.edit(rows, index, "The average")
    tracker.resume({}, clock._replace(started=1))
