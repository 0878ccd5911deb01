"""Following weights that no optimizer trains: target networks, EMAs and copies.

Any training step is a tick. A norm whose layer has run since the last tick takes the same masked
step as a trained one. Any other, idle or compiled, is looked at on a fixed interval.
"""

from __future__ import annotations

import contextlib
from typing import Any

from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.lists import lone_member, originals_of
from normparam._torch.modules import parameters_of
from normparam._torch.runtime import has_values, is_capturing
from normparam._torch.wrappers import is_flattened, is_sharded, local
from normparam.linalg.batched import Job, gaps
from normparam.linalg.matrix import read_all
from normparam.linalg.state import STILL
from normparam.spectral.norm import Norm
from normparam.spectral.sync.registry import Record, registry

CATCH_UP = 4
"""The iterations of a step that stands in for several."""
_INTERVAL = 4
_TRAINED_FOR = 32  # ticks after its own last step, as a GAN's generator is between the critic's
_PATIENCE = 8
_OUTSIDE = (
    "runs on tensors that are held outside its module, where spectral norm cannot follow them. "
    "After each change to them, call normparam.advance(module, tensors=those), with their dict or "
    "TensorDict. In TorchRL: advance(loss.qvalue_network, tensors=loss.qvalue_network_params), and "
    "the same for its target."
)


def note_use(record: Record, plist: ParametrizationList) -> None:
    """The layer runs, on the raw tensor that the list has at this moment."""
    record.used_on = id(parameters_of(plist).get("original"))


def tell_if_shard_moved(record: Record) -> None:
    """Warn if a sharded weight has changed.

    Advancing it is a collective call, which the other ranks may not make.
    """
    if record.shard_moved:
        record.tell(
            "is sharded, and is moved by something other than an optimizer, which its spectral "
            "norm cannot follow alone. Call normparam.advance(model) on all ranks after a change."
        )


def _check_shard(record: Record, plist: ParametrizationList) -> None:
    part = local(originals_of(plist)[-1]).detach()
    if not record.told and has_values(part):
        before, record.checksum = record.checksum, float(part.abs().sum())
        record.shard_moved |= before is not None and before != record.checksum


def _can_advance(norm: Norm, plist: ParametrizationList) -> bool:
    """Its owner may have freed the weight, or cut it down to another shape."""
    if not norm.follows or norm.stage == "empty" or not has_values(norm.vectors):
        return False
    if is_flattened(plist):
        return True  # which makes it due
    if not all(has_values(raw) and not is_sharded(raw) for raw in originals_of(plist)):
        return False
    return lone_member(plist) is not norm or norm.spec.fits(plist.original, norm.vectors)


def _look(norms: list[Norm]) -> None:
    """Catch up with those that have moved. It takes one pass over each, and one read for all."""
    jobs: dict[Norm, Job] = {}
    for norm in norms:
        # Another author's parametrization may fail on a model that its owner is not using.
        with contextlib.suppress(Exception):
            jobs |= Norm.jobs([norm])
    found = zip(jobs, read_all(gaps(list(jobs.values()))), strict=True)
    Norm.advance_all([norm for norm, gap in found if gap > STILL], "other", CATCH_UP)


def tick(by_optimizer: bool = False) -> None:
    """Some model has just been trained."""
    used: list[Norm] = []
    unseen: list[Norm] = []
    outside: list[Record] = []
    for record in registry.all_records():
        used_on, record.used_on = record.used_on, None
        record.since_trained += 1
        if by_optimizer and record.stepped_by == "nobody":
            record.stepped_by = "others"
        if not record.follows or record.since_trained <= _TRAINED_FOR or is_capturing():
            continue
        norm: Any = record.member()
        record.since_looked += 1
        is_time = record.since_looked >= _INTERVAL
        if norm is None or not (used_on or is_time) or (place := norm.place()) is None:
            continue
        plist = place[0]
        if not is_flattened(plist) and is_sharded(originals_of(plist)[-1]):
            if is_time or record.checksum is None:
                record.since_looked = 0
                _check_shard(record, plist)
            if used_on:
                tell_if_shard_moved(record)
            continue
        record.since_looked = 0
        if (
            used_on
            and not is_flattened(plist)
            and used_on != id(parameters_of(plist).get("original"))
        ):
            record.outside_uses += 1
            outside += [record] * (record.outside_uses >= _PATIENCE and not record.told)
        elif _can_advance(norm, plist):
            (used if used_on else unseen).append(norm)
    Norm.advance_all(used, "other")
    _look(unseen)
    for record in outside[1:]:  # one warning speaks for a whole model
        record.told = True
    for record in outside[:1]:
        record.tell(_OUTSIDE)
