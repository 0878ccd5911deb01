"""Following weights that neither an optimizer nor a backward pass reaches: targets, EMAs, copies.

Time is counted in ticks, one for each step of any optimizer. A stray that has been seen to move is
advanced without asking. Any other is looked at now and then, which takes one read of the device.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from normparam._torch.lists import lone_member, originals_of
from normparam._torch.runtime import is_capturing
from normparam._torch.wrappers import is_flattened, is_sharded, local
from normparam.spectral.advance import advance_norms, moved_among, settle

if TYPE_CHECKING:
    from normparam.spectral.norm import Norm

_OFTEN, _SELDOM, _TRUSTED = 4, 32, 64
_PATIENCE = 8
_OUTSIDE = (
    "runs on tensors that are held outside its module, where spectral norm cannot follow them. "
    "After each change to them, call normparam.advance(module, tensors=those), with their dict or "
    "TensorDict. In TorchRL: advance(loss.qvalue_network, tensors=loss.qvalue_network_params), and "
    "the same for its target."
)
reads: dict[int, int] = {}
"""By a norm's id: that of the tensor which its forward was last given, since the last tick."""
_now = 0


@dataclass
class Stray:
    """What is known of one norm."""

    attended: float = -math.inf
    """When an optimizer or a backward pass last reached it."""
    checked: float = -math.inf
    moving_until: float = -math.inf
    wait: int = _OFTEN
    read: bool = False
    foreign_reads: int = 0
    checksum: float | None = None
    told: bool = False

    def attend(self) -> None:
        self.attended = _now

    def tell(self, norm: Norm, message: str) -> None:
        if not self.told:
            self.told = True
            warnings.warn(f"{norm.label} {message}", stacklevel=2)


def _watch_shard(norm: Norm, stray: Stray, raw: Tensor) -> None:
    """Advancing takes every rank, and nothing says that the others are here. So only look."""
    before, stray.checksum = stray.checksum, float(local(raw).detach().abs().sum())
    if before is not None and before != stray.checksum:
        stray.tell(
            norm,
            "is sharded, and is moved by something other than an optimizer, which its spectral "
            "norm cannot follow alone. Call normparam.advance(model) on all ranks after a change.",
        )


def _is_within_reach(
    norm: Norm, stray: Stray, given: int | None, outside: list[tuple[Norm, Stray]]
) -> bool:
    place = norm.place()
    if place is None or norm.vectors.is_inference():
        return False
    if is_flattened(place[0]):
        norm.due = True
        return False
    raw = originals_of(place[0])[-1]
    if is_sharded(raw):
        if not stray.told:
            _watch_shard(norm, stray, raw)
        return False
    if given not in (None, id(raw)) and lone_member(place[0]) is norm:
        stray.foreign_reads += 1
        if stray.foreign_reads >= _PATIENCE and not stray.told:
            outside.append((norm, stray))
    return not raw.is_meta


def tick(watched: Iterable[tuple[Norm, Stray]]) -> None:
    """Some model has just been trained."""
    global _now
    _now += 1
    moving, doubtful = [], {}
    outside: list[tuple[Norm, Stray]] = []
    for norm, stray in watched:
        if _now - stray.attended <= _SELDOM or is_capturing():
            continue
        given, age = reads.get(id(norm)), _now - stray.checked
        stray.read |= given is not None
        hot = _now <= stray.moving_until
        due = (hot and stray.read) or age >= (_OFTEN if stray.read else stray.wait)
        reachable = (due or given is not None) and _is_within_reach(norm, stray, given, outside)
        if due:
            stray.checked, stray.read = _now, False
            stray.wait = _OFTEN if hot else min(2 * stray.wait, _SELDOM)
            if reachable and hot:
                moving.append(norm)
            elif reachable:
                doubtful[norm] = stray
    reads.clear()
    for _, stray in outside[1:]:  # one warning speaks for a whole model
        stray.told = True
    for norm, stray in outside[:1]:
        stray.tell(norm, _OUTSIDE)
    advance_norms(moving)
    moved = moved_among(doubtful)
    settle(moved)
    for norm in moved:
        doubtful[norm].moving_until, doubtful[norm].wait = _now + _TRUSTED, _OFTEN
