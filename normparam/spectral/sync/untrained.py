"""Following weights that no optimizer trains: target networks, EMAs and copies.

Any training step is a tick. Beside a training run, such a norm catches up before each eager call
of its model; elsewhere, before the first after a load or `eval()`. That changes nothing where the
weight has not moved, so a checkpointed segment is recomputed with the same state.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.frames import export_call_once, outermost_call, running_modules
from normparam._torch.lists import lone_member, members_of, originals_of
from normparam._torch.modules import buffers_of
from normparam._torch.runtime import (
    PLAIN,
    has_values,
    is_capturing,
    is_wrapped,
    unobserved,
    unwrapped_values,
    version_of,
)
from normparam._torch.wrappers import is_flattened, is_fsdp_managed
from normparam._undo import Undo
from normparam.linalg.batched import Job, caught_up, gaps, store
from normparam.linalg.state import JUMP, STILL, State
from normparam.spectral.norm import Norm
from normparam.spectral.sync.registry import NormRecord, registry


def jobs_outside(model: nn.Module, given: Mapping[str, Tensor]) -> dict[str, Job]:
    """A job for each norm, by its path. A parameter that is not `given` is read from the model."""
    own: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own.update(model.named_buffers(remove_duplicate=False))
    for name in given:
        if name not in own:
            raise ValueError(
                f"The model has no tensor named {name!r}. "
                "Pass dicts made from this model's named_parameters() and named_buffers()."
            )
    # By identity, since a tied tensor is given under one name only.
    values = {id(own[name]): value for name, value in given.items()}

    def read(tensor: Tensor) -> Tensor:
        return values.get(id(tensor), tensor).detach()

    jobs = {}
    for path, plist in model.named_modules():
        members = members_of(plist) if isinstance(plist, ParametrizationList) else []
        for index, norm in enumerate(members):
            if not (isinstance(norm, Norm) and norm.tracks):
                continue
            inputs = tuple(map(read, originals_of(plist)))
            for member in members[:index]:
                tensors = [*member.named_parameters(), *member.named_buffers()]
                copies = {name: read(tensor).clone() for name, tensor in tensors}
                inputs = (torch.func.functional_call(member, copies, inputs),)
            names = [f"{path}.{index}.{field}" for field in State._fields]
            if any(name not in given for name in names):
                raise ValueError(
                    f"buffers lacks the state of {path}. Pass dict(model.named_buffers()), whole."
                )
            state = State(*[given[name] for name in names])
            jobs[f"{path}.{index}"] = Job(
                norm.spec, inputs[0], state, norm.n_power_iterations, norm.safe_to_square
            )
    return jobs


def advance_outside(model: nn.Module, tensors: Any, converge: bool) -> None:
    """Advance the state among `tensors` in place, once for each index of their stacked axes."""
    flat = tensors.flatten_keys(".") if hasattr(tensors, "flatten_keys") else tensors
    given: dict[str, Tensor] = dict(flat.items())
    own = dict(model.named_buffers(remove_duplicate=False))
    stacks: tuple[int, ...] = ()
    for name in given.keys() & own.keys():
        if name.rpartition(".")[2] in State._fields:
            stacks = given[name].shape[: given[name].ndim - own[name].ndim]
            if 0 in given[name].stride():  # expanded from one model's, but each needs its own
                given[name].data = given[name].data.contiguous()
    jobs = [
        job
        for index in itertools.product(*map(range, stacks))
        for job in jobs_outside(model, {name: t[index] for name, t in given.items()}).values()
    ]
    if not converge:
        states = caught_up(dict(enumerate(jobs)))
        return store([jobs[at].state for at in states], states.values())
    for job in jobs:
        fresh = job.spec.converged(job.weight, job.state.vectors.shape[-2])
        for buffer, value in zip(job.state, fresh, strict=True):
            buffer.data.copy_(value)
    return None


_TRAINED_FOR = 32  # ticks after its own last step, as a GAN's generator is between the critic's
_STALE = 5e-3  # over a cast to bfloat16


def note_own(record: NormRecord, norm: Norm, plist: ParametrizationList) -> None:
    """The tensors that the layer holds now are its own. Some loaders replace them unseen."""
    record.raw_ids, record.vectors_id = set(map(id, originals_of(plist))), id(norm.vectors)


def note_trained(record: NormRecord) -> None:
    record.trained_at, record.needs_check, record.is_loaded = registry.ticks, False, False


def _now(record: NormRecord, raw: Tensor) -> tuple[int, int, object]:
    # A copy through `.data` leaves no trace, so beside a training run each call must look.
    call = outermost_call() if registry.ticks > record.built_at else None
    return registry.ticks, 0 if raw.is_inference() else version_of(raw), call


def _is_own(record: NormRecord, plist: ParametrizationList, raw: Tensor) -> bool:
    return id(raw) in record.raw_ids or is_fsdp_managed(plist)


def _is_due(record: NormRecord, raw: Tensor) -> bool:
    is_trained = registry.ticks - record.trained_at <= _TRAINED_FOR
    if is_trained and id(raw) in record.stepped:  # unless it has been written since its step
        is_trained = record.stepped[id(raw)] == version_of(raw)
    return record.needs_check or not (is_trained or record.checked_at == _now(record, raw))


def _may_resume(record: NormRecord, raw: Tensor) -> bool:
    """Whether an optimizer may yet take the catch-up steps that were due when it was saved."""
    return record.is_loaded and raw.requires_grad


def _is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and not is_wrapped(tensor) and has_values(tensor)


def jobs_of(norms: Iterable[Norm]) -> dict[Norm, Job]:
    """For those that follow, and whose weight is whole. Its owner may have sharded or freed it."""
    jobs: dict[Norm, Job] = {}
    for norm in norms:
        place = norm.place() if norm.follows and norm.stage == "ready" else None
        if place is None or is_flattened(plist := place[0]):
            continue
        if not all(map(_is_ordinary, (*originals_of(plist), *norm.state()))):
            continue
        if lone_member(plist) is norm:
            if norm.spec.fits(plist.original, norm.vectors):
                jobs[norm] = norm.job(plist.original.detach())
            continue
        # Another author's parametrization may fail on a model that its owner is not using.
        with contextlib.suppress(Exception):
            jobs |= Norm.jobs([norm])
    return jobs


def catch_up(jobs: dict[Any, Job], least: float = STILL, with_pending: bool = True) -> set[Any]:
    """Bring their state up to date in place. Returns those whose weight had moved."""
    with registry.lock:
        states = unobserved(lambda: caught_up(jobs, least, with_pending)) if jobs else {}
        unobserved(lambda: store([jobs[key].state for key in states], states.values()))
    return set(states)


def use_fresh_state(norm: Norm, undo: Undo, always: bool = False) -> None:
    """Until `undo`, give the norm state that is up to date. A mere read must not change a run."""
    record, place = registry.records.get(norm), norm.place()
    if record is None or place is None or not record.follows or is_flattened(place[0]):
        return
    raw = originals_of(place[0])[-1]
    is_due = not _is_own(record, place[0], raw) or _is_due(record, raw)
    if (always or is_due) and _is_ordinary(raw) and not is_capturing():
        with_pending = is_due and not _may_resume(record, raw)
        for state in unobserved(
            lambda: caught_up(jobs_of([norm]), with_pending=with_pending)
        ).values():
            own = buffers_of(norm)
            undo.add(own.update, {name: own[name] for name in state._fields})
            own.update(state._asdict())


def _due_in(model: nn.Module) -> dict[Norm, NormRecord] | None:
    """The model's norms, if all of them are to be checked."""
    found = {}
    for norm in (each for each in model.modules() if isinstance(each, Norm)):
        record, place = registry.records.get(norm), norm.place()
        if record and record.follows and place and not is_flattened(place[0]):
            raw = originals_of(place[0])[-1]
            if not (_is_own(record, place[0], raw) and _is_due(record, raw)):
                return None
            found[norm] = record
    return found


def _check_together(norm: Norm, record: NormRecord, raw: Tensor) -> None:
    """With all the norms of the largest running module that has no others, in one batch."""
    groups = (due for due in map(_due_in, running_modules()) if due and norm in due)
    records = next(groups, {norm: record})
    jobs = unobserved(lambda: jobs_of(records))
    # A run that has been resumed must not take a step that the whole run did not.
    is_training = norm.training and raw.requires_grad and torch.is_grad_enabled()
    least = JUMP["gradient"] if record.is_loaded and is_training else STILL
    moved = catch_up(jobs, least, with_pending=not _may_resume(record, raw))
    for each in {norm, *jobs}:
        own, place = records[each], each.place()
        own.checked_at = place and _now(own, originals_of(place[0])[-1])
        own.needs_check = own.is_loaded = False
        own.moved_in_eval |= each in moved and not each.training


def _refuse_if_stale(norm: Norm) -> None:
    """Under `vmap` over the weights, there is nowhere to keep new state."""
    with torch.no_grad():
        found = [unwrapped_values(gap)[0] for gap in gaps([*Norm.jobs([norm]).values()], False)]
    if unobserved(lambda: any(bool((gap > _STALE).any()) for gap in found)):
        raise RuntimeError(
            f"{norm.label} runs under vmap on weights that have changed, where its spectral norm "
            "cannot follow them. Before the first step and after each, call normparam.advance("
            "module, tensors=those), with their dict or TensorDict. In TorchRL: advance(loss."
            "qvalue_network, tensors=loss.qvalue_network_params), and the same for its target."
        )


def before_use(record: NormRecord, norm: Norm, plist: ParametrizationList) -> Undo | None:
    """The layer is about to apply its weight. Returns what is to be undone after that."""
    raws = originals_of(plist)
    if raws and id(raws[-1]) in record.raw_ids and not _is_due(record, raws[-1]):
        return None
    if is_flattened(plist):  # FSDP1 shows the weight to the forward alone
        if norm.stage == "ready" and _is_due(record, norm.vectors) and not record.is_loaded:
            Norm.jobs([norm])  # which makes it due
        record.checked_at = _now(record, norm.vectors)
        record.needs_check = record.is_loaded = False
        return None
    is_own = _is_own(record, plist, raw := raws[-1])
    if (is_own and not _is_due(record, raw)) or is_capturing():
        return None
    if not _is_ordinary(raw):
        if type(raw) in PLAIN and unwrapped_values(raw)[1] and not record.is_called:
            _refuse_if_stale(norm)
    elif is_own:
        _check_together(norm, record, raw)
    elif id(norm.vectors) != record.vectors_id and 0 not in norm.vectors.stride():
        catch_up(unobserved(lambda: jobs_of([norm])))  # the state has come with the weight
    else:
        use_fresh_state(norm, undo := Undo())
        return undo
    return None


def on_trace() -> None:
    """A norm is being compiled, or exported with the state that it has."""
    if (call := export_call_once()) is None:
        registry.has_unseen_uses = True
    elif (tensors := call[1]) is not None:
        jobs = unobserved(lambda: jobs_outside(call[0], tensors))
        own = {path: job for path, job in jobs.items() if _is_ordinary(job.weight)}
        norms = {call[0].get_submodule(path): job for path, job in own.items()}
        for norm in catch_up(
            {n: job for n, job in norms.items() if n.auto_advance}, with_pending=False
        ):
            registry.record_of(norm).needs_check = True  # an EMA may be swapped out again


def tick() -> None:
    """Some model has just been trained."""
    unseen = []
    for record in registry.all_records() if registry.has_unseen_uses and not is_capturing() else ():
        is_seen = record.checked_at is not None and record.checked_at[0] == registry.ticks
        if record.follows and not is_seen and registry.ticks - record.trained_at > _TRAINED_FOR:
            unseen.append(record.member())
    catch_up(jobs_of(norm for norm in unseen if isinstance(norm, Norm)))
    registry.ticks += 1
