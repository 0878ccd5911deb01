"""Saving and loading averages: ours in a state dict or a pickle, and other averagers'."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from normparam import migrate
from normparam._checks import check_count
from normparam._torch.modules import EXTRA_STATE_KEY, Load
from normparam._torch.wrappers import (
    gathered,
    is_sharded,
    local,
    placed,
    sharded_like,
    unwrap,
    whole,
)
from normparam.averaging import writing
from normparam.averaging.clock import Clock
from normparam.averaging.options import Options
from normparam.averaging.tracked import Inventory, Tracked
from normparam.averaging.tracker import Tracker
from normparam.averaging.writing import scratch_model
from normparam.linalg.matrix import autocast_off
from normparam.schedules import Constant
from normparam.weights import native
from normparam.weights.computed import inputs_in, refit_all
from normparam.weights.converting import (
    COUNTER,
    SHADOWS,
    STACK,
    fold_state_dict,
    foreign,
    under,
    without_used_scales,
)
from normparam.weights.copying import independent_copy
from normparam.weights.naming import join, layers_of, resolve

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
            f"Expected a state dict, not a {type(state).__name__}. Pass a model's or an "
            "averager's .state_dict(), or what torch.load gives for a file of one."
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


_FROZEN = "frozen."


class KeyPath:
    """Lets `torch.distributed.checkpoint` follow each of the stack's keys as attributes."""

    def __getattr__(self, name: str) -> KeyPath:
        if name.startswith("__") or name == "_fqn_modifiers":
            raise AttributeError(name)
        return self


def encode_clock(clock: Clock, options: Options) -> Tensor:
    """Once averaging has begun, that is stored, so that no `start_iteration` can undo it."""
    if clock.updates > (delay := clock.delay(options)):
        clock = clock._replace(origin=delay, underway=1)
    fields = [*clock[1:4], clock.started + clock.underway]
    return torch.tensor([native.VERSION, len(options.schedules), *fields], device="cpu")


def _apart(rows: Any) -> Tensor:
    """Rows with memory of their own. Serializers mishandle a view of a pack."""
    alone = rows.is_contiguous() and rows.nbytes == rows.untyped_storage().nbytes()
    result: Tensor = rows if alone else rows.clone(memory_format=torch.contiguous_format)
    return result


def own_state(tracker: Tracker) -> dict[str, Tensor]:
    """All of a state dict but the live model."""
    tracker.require_free()
    tracker.follow(strict=False)
    clock = tracker.clock
    return {
        COUNTER: torch.tensor(clock.updates, device="cpu"),
        **{f"{STACK}.{t.name}": t.placed(_apart(t.rows), stacked=True) for t in tracker.stored},
        EXTRA_STATE_KEY: encode_clock(clock, tracker.options),
    }


def _by_plain_name(model: nn.Module, copy: bool) -> dict[str, Any]:
    """The model's state dict, in which no two tensors share memory. If `copy`, nor with it."""
    state, seen = {}, set()
    for key, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor):
            is_shared = copy or id(value) in seen
            seen.add(id(value))
            value = value.detach().clone() if is_shared else value.detach()
        state[resolve(model, key).plain] = value
    return state


def averaged_state(tracker: Tracker, index: int, layout: str) -> dict[str, Any]:
    if layout not in ("plain", "live"):
        raise ValueError(f'layout={layout!r} is not known. Pass "plain" or "live".')
    model = tracker.model
    if layout == "live":
        with writing.as_live(tracker, index) as scratch:
            values = _by_plain_name(scratch, copy=scratch is model)
        # The keys and the metadata, which torch's version checks read, are the live model's.
        state: dict[str, Any] = unwrap(model).state_dict()
        state.update({key: values[resolve(model, key).plain] for key in state})
        return state
    tracker.follow(strict=False)
    if not tracker.options.folded and tracker.lost is None:
        with writing.as_live(tracker, index) as scratch:
            return _by_plain_name(scratch, copy=scratch is model)
    state = {}
    for tracked in tracker.tensors:
        if tracked.rows is not None or tracked.is_there():
            value = tracker.value(tracked, index)
            dense = value.layout is torch.strided
            for name in tracked.names:
                copy = (
                    value.clone(memory_format=torch.contiguous_format) if dense else value.clone()
                )
                state[name] = tracked.placed(copy)
    for path, layer in layers_of(model, repeats=True):
        if type(layer).get_extra_state is not nn.Module.get_extra_state:
            state[join(path, EXTRA_STATE_KEY)] = layer.get_extra_state()
    return state


def _take(state: dict[str, Any], prefix: str) -> dict[str, Any]:
    taken = under(state, prefix)
    for key in taken:
        del state[prefix + key]
    return taken


def _translate(tracker: Tracker, load: Load) -> None:
    """Rewrite another averager's keys as ours."""
    state, prefix = load.state, load.prefix
    counter, average_prefix, live_prefix = foreign(under(state, prefix)) or (None, None, None)
    if counter is None or average_prefix is None:
        return
    average = named_tensors(tracker, _take(state, prefix + average_prefix))
    live = _take(state, prefix + live_prefix) if live_prefix else {}
    count = int(state.pop(prefix + counter))
    state.pop(f"{prefix}initted", None)
    clock = Clock(count, count, started=1)
    if count and counter != COUNTER:  # imaginaire's `start_iteration` is ours
        clock = clock.imported(count, tracker.options)
    state.update(
        {f"{prefix}module.{k}": v for k, v in (live or tracker.model.state_dict()).items()}
    )
    state.update({f"{prefix}{STACK}.{name}": value[None] for name, value in average.items()})
    state[prefix + COUNTER] = torch.tensor(count)
    state[prefix + EXTRA_STATE_KEY] = encode_clock(clock, tracker.options)


def _current(tracker: Tracker, given: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rows by name, without those of tensors that are read from the live model."""
    layers = layers_of(tracker.model) if tracker.options.folded else ()
    given = migrate.rows(given, {join(p, name) for p, layer in layers for name in inputs_in(layer)})
    unstored = {each.name for each in tracker.tensors if each.rows is None}
    return {name: rows for name, rows in given.items() if name not in unstored}


def load_own(tracker: Tracker, load: Load, strict: bool = False) -> None:
    """Load the stack and the clock, all or nothing, and take the stack's keys out of the state."""
    tracker.require_current()
    state, prefix, count = load.state, load.prefix, tracker.count
    given, errors = _current(tracker, _take(state, f"{prefix}{STACK}.")), []
    changes: dict[Tracked, Tensor] = {}
    for tracked in tracker.stored:
        key = f"{prefix}{STACK}.{tracked.name}"
        if tracked.name not in given:
            load.missing.append(key)
            continue
        rows, shapes = local(given.pop(tracked.name).detach()), [tracked.shape]
        live = state.get(f"{prefix}module.{tracked.name}")
        if live is not None and not tracked.is_parameter:
            shapes.append(live.shape)  # its layer may resize it on loading
        if rows.shape[1:] in shapes and rows.shape[:1] in ((count,), (1,)):
            changes[tracked] = rows
        else:
            errors.append(
                f"{key} has shape {tuple(rows.shape)}, not {(count, *shapes[0])}. "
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
        *counts, stage = (int(updates), 0, 0, 1) if rest is None else map(int, rest[2:].tolist())
        clock = Clock._make([int(updates), *counts, int(stage > 0), int(stage > 1)])
    if strict:
        errors += [f"It lacks {key}." for key in load.missing]
        errors += [f"It has an extra {key}." for key in load.unexpected]
    load.errors.extend(errors[:1])
    if not errors:
        tracker.resume(changes, clock)


def _checksum(tracked: Tracked) -> Tensor:
    data = whole(tracked.raw().detach()).flatten().view(torch.uint8)
    return nn.functional.pad(data, (0, -len(data) % 8)).view(torch.int64).sum().cpu()


class WithoutModel:
    """The averages and their counter, to be saved beside a model that is saved in its own way."""

    def __init__(self, tracker: Tracker, refresh: Callable[[], None]) -> None:
        self._tracker, self._refresh = tracker, refresh

    def state_dict(self) -> dict[str, Tensor]:
        """Whole tensors, so under FSDP2 every rank must ask."""
        tracker, state = self._tracker, own_state(self._tracker)
        for each in tracker.stored if tracker.lost is None else ():
            if each.is_parameter and not (each.computed or each.raw().requires_grad):
                has_moved = (each.rows != each.part().to(each.rows)).any().float()
                if not tracker.inventory.on_any_rank(has_moved):
                    del state[f"{STACK}.{each.name}"]
                    state[_FROZEN + each.name] = _checksum(each)
        return gathered(state)

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """All or nothing. Of a whole `ModelAverage`'s state dict, the live model is passed over."""
        tracker, own = self._tracker, own_state(self._tracker)
        state = {k: v for k, v in state_dict.items() if not k.startswith("module.")}
        frozen, state = _take(state, _FROZEN), placed(state, own)
        for name, checksum in frozen.items():
            each = tracker.inventory.by_name.get(name)
            if each is None or each.computed or _checksum(each) != checksum.cpu():
                raise RuntimeError(
                    f"The average was saved beside another frozen {name}, which it does not hold. "
                    "Load the model first, in the dtype that it had."
                )
            state[f"{STACK}.{name}"] = each.part()[None]
        extra = [key for key in state if key not in own and not key.startswith(f"{STACK}.")]
        load = Load(state, "", [], extra, [], lambda: None)
        load_own(tracker, load, strict=True)
        if load.errors:
            raise RuntimeError(
                f"The saved average does not fit. {load.errors[0]} Give ModelAverage, or the "
                "callback, the arguments that it was saved with."
            )
        self._refresh()


def load_into(tracker: Tracker, load: Load) -> None:
    """Load a whole state dict, ours or another averager's. torch loads the live model."""
    tracker.require_current()
    _translate(tracker, load)
    load_own(tracker, load)
    for key, value in _take(load.state, f"{load.prefix}module.").items():
        load.state[f"{load.prefix}module.{resolve(tracker.model, key).key}"] = value
    load.proceed()


def pickled(tracker: Tracker) -> dict[str, Any]:
    """Plain data alone. Views and tables are rebuilt, since they do not survive copying."""
    tracker.require_current()
    chosen = tracker.stored
    return {
        "options": tracker.options._asdict(),
        "clock": tracker.clock._asdict(),
        "names": [each.names for each in chosen],
        "rows": [_apart(each.rows) for each in chosen],
        "policies": [each.policy for each in chosen],
        "unguarded": [at for at, each in enumerate(chosen) if not each.guarded],
        "attributes": tracker.attributes,
    }


def unpickled(state: Mapping[str, Any], model: nn.Module, late: bool) -> Tracker:
    """`late` says that the model has been in its user's hands since it was unpickled."""
    tracker = Tracker(model, Options(**state["options"]))
    names = [each[0] for each in state["names"]]
    unguarded = {names[at] for at in state["unguarded"]}
    tracker.adopt_policies(dict(zip(names, state["policies"], strict=True)), unguarded)
    rows = _current(tracker, dict(zip(names, state["rows"], strict=True)))
    shapes = {each.name: each.shape for each in tracker.stored}
    if late and (unfit := [name for name, t in rows.items() if t.shape[1:] != shapes.get(name)]):
        raise RuntimeError(
            f"The model's {unfit[0]} was removed or resized between the copy or load of its "
            "ModelAverage and that average's first use. Call its state_dict() before the change."
        )
    changes = {each: rows[each.name] for each in tracker.stored if each.name in rows}
    tracker.resume(changes, Clock(**state["clock"]))
    for index, attributes in enumerate(state["attributes"]):
        tracker.attributes[index] |= attributes
    return tracker
