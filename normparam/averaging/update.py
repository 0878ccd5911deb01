"""Moving every average towards the live model, in place and in few kernels."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam._torch.fused import SKIPS_ON_FLAG, copy_all, flat, lerp_unless
from normparam._torch.runtime import foreach_copy_
from normparam.averaging.clock import UpdateStep
from normparam.averaging.tracked import Live, Tracked
from normparam.linalg.matrix import lerp_stochastically, working_dtype

Mirrors = dict[Tracked, list[tuple[int, Tensor]]]
"""Flat tensors that are blended as a large tensor's row is, each with that row's index."""
_SMALL = 2**14  # tensors up to this size are packed, since a call costs more than their arithmetic
_PIECE = 2**23  # the most entries that a temporary holds
_BATCH = 2**20  # temporaries are blended once they hold this many, while they are still in cache


class _Pair(NamedTuple):
    """A run of entries in every row, and the live values for it. All are flat."""

    rows: Sequence[tuple[int, Tensor]]
    """Each with the index of its schedule."""
    value: Tensor


class _Pack(NamedTuple):
    """Small tensors side by side, so that one call serves them all."""

    members: list[int]
    pair: _Pair
    slots: list[Tensor]
    """Each member's part of `staged`."""
    staged: Tensor
    """The pair's value; or where the rows are on another device, its twin beside the model."""


class Stack:
    """Lays the tensors' rows out as the live tensors are, and blends them."""

    def __init__(self, tensors: Sequence[Tracked], count: int) -> None:
        self.tensors, self._count = tensors, count
        self.frozen: list[int] = []
        """Weights that are stored once for several schedules, for as long as they do not move."""
        self._packs: list[_Pack] = []
        self.large: dict[int, list[tuple[int, Tensor]]] = {}
        groups: dict[object, list[int]] = {}
        for at, tracked in enumerate(tensors):
            rows = tracked.rows
            if tracked.policy == "keep" or not rows.numel():
                continue
            if tracked.policy == "average" and len(rows) < count:
                self.frozen.append(at)
            elif rows[0].numel() > _SMALL:
                self.large[at] = list(enumerate(self._lay_out([at])))
            else:
                kind = tracked.policy, tracked.guarded, len(rows), rows.dtype, rows.device
                groups.setdefault((*kind, tracked.dtype, tracked.device), []).append(at)
        for members in groups.values():
            members.sort(key=lambda at: tensors[at].name)
            data = self._lay_out(members)
            dtype = working_dtype(data.dtype) if self._blends(members[0]) else data.dtype
            scratch = torch.empty_like(data[0], dtype=dtype)
            staged = scratch.to(tensors[members[0]].device)
            slots = [part[0] for part in self._parts(staged[None], members)]
            self._packs.append(_Pack(members, _Pair(list(enumerate(data)), scratch), slots, staged))
        self._slots = {at: s for p in self._packs for at, s in zip(p.members, p.slots, strict=True)}

    def _blends(self, at: int) -> bool:
        return self.tensors[at].policy == "average"

    def _parts(self, data: Tensor, members: Sequence[int]) -> Iterator[Tensor]:
        tensors = [self.tensors[at] for at in members]
        parts = data.split([each.shape.numel() for each in tensors], 1)
        for each, part in zip(tensors, parts, strict=True):
            yield part.as_strided((len(data), *each.shape), (data.shape[1], *each.strides))

    def _lay_out(self, members: Sequence[int]) -> Tensor:
        """Move these tensors' rows into one matrix, with a row for each schedule."""
        tensors = [self.tensors[at] for at in members]
        first = tensors[0].rows
        size = sum(each.shape.numel() for each in tensors)
        fits = first[0].stride() == tensors[0].strides and first.stride(0) == size
        if len(members) == 1 and fits:
            return first.as_strided((len(first), size), (size, 1))  # type: ignore[no-any-return]
        data: Tensor = first.new_empty(len(first), size)
        for tracked, part in zip(tensors, self._parts(data, members), strict=True):
            tracked.rows = part.copy_(tracked.rows)
        return data

    def stage(self, live: Live) -> list[Tensor]:
        """Gather the small tensors for `blend`. Returns what must be finite for it to go ahead."""
        for pack in self._packs:
            foreach_copy_(pack.slots, [live.tensors[at] for at in pack.members])
        checked = [p.staged for p in self._packs if self.tensors[p.members[0]].guarded]
        factors: dict[object, list[Tensor]] = {}
        for at, factor in live.factors.items():
            if at in self._slots:
                self._slots[at].mul_(factor)
            else:
                factors.setdefault(factor.device, []).append(factor)
        rest = [at for at in (*self.large, *self.frozen) if at not in live.factors]
        checked += [self._in_order(at, live) for at in rest if self.tensors[at].guarded]
        return checked + [torch.cat(group) for group in factors.values()]

    def _in_order(self, at: int, live: Live) -> Tensor:
        """The live tensor, flat and in the order of its rows."""
        tensor, tracked = live.tensors[at].data, self.tensors[at]
        if tensor.stride() != tracked.strides:
            tensor = tensor.new_empty_strided(tracked.shape, tracked.strides).copy_(tensor)
        return flat(tensor)

    def thawed(self, live: Live) -> list[bool]:
        """For each frozen weight, whether it has changed after all. Waits for the device."""
        found = []
        for at in self.frozen:
            rows = self.tensors[at].rows
            value = live.tensors[at] * live.factors[at] if at in live.factors else live.tensors[at]
            found.append(not torch.equal(rows[0], value.to(rows)))
        return found

    def blend(self, live: Live, tick: UpdateStep, mirrors: Mirrors) -> None:
        """Move each row towards the staged live values by its share, unless the tick is blocked."""
        batch = _Batch(tick)
        for pack in self._packs:
            if pack.staged is not pack.pair.value:
                pack.pair.value.copy_(pack.staged)
            (batch.blend if self._blends(pack.members[0]) else batch.copy)(pack.pair)
        for at, own in self.large.items():
            rows, like = own + mirrors.get(self.tensors[at], []), own[0][1]
            value, factor = self._in_order(at, live), live.factors.get(at)
            if not self._blends(at):
                batch.copy(_Pair(rows, (value if factor is None else value * factor).to(like)))
            elif factor is None and (value.dtype, value.device) == (like.dtype, like.device):
                batch.blend(_Pair(rows, value), len(value) * (self._count > 1))
            else:
                for start in range(0, len(value), _PIECE):
                    span = slice(start, start + _PIECE)
                    batch.convert(_Pair([(i, row[span]) for i, row in rows], value[span]), factor)
        batch.flush()


class _Batch:
    """Pairs that wait to be blended together."""

    def __init__(self, tick: UpdateStep) -> None:
        self._tick, self._size = tick, 0
        self._pairs: dict[tuple[Any, ...], tuple[list[Tensor], list[Tensor]]] = {}
        self._copies: tuple[list[Tensor], list[Tensor]] = [], []
        blocked = functools.cache(lambda device: tick.blocked.to(device))  # type: ignore[union-attr]
        self._blocked, self._allowed = blocked, functools.cache(lambda device: blocked(device) == 0)

    def _store(self, row: Tensor, value: Tensor) -> None:
        if self._tick.blocked is None:
            row.copy_(value)
        else:
            torch.where(self._allowed(row.device), value, row, out=row)

    def copy(self, pair: _Pair) -> None:
        for _, row in pair.rows:
            self._store(row, pair.value)

    def convert(self, pair: _Pair, factor: Tensor | None) -> None:
        """`blend` a value that must first be scaled, widened or moved."""
        row, value = pair.rows[0][1], pair.value
        dtype = working_dtype(row.dtype)
        if factor is None:
            new = torch.empty_like(row, dtype=dtype)
            targets, values = self._copies
            targets.append(new)
            values.append(value)
        else:
            new = (value * factor).to(row.device, dtype)
        self.blend(_Pair(pair.rows, new), len(new))

    def blend(self, pair: _Pair, size: int = 0) -> None:
        for index, row in pair.rows:
            rows, values = self._pairs.setdefault((index, row.dtype, row.device), ([], []))
            rows.append(row)
            values.append(pair.value)
        self._size += size
        if self._size >= _BATCH:
            self.flush()

    def flush(self) -> None:
        copy_all(*self._copies)
        for (index, *_), (rows, values) in self._pairs.items():
            self._lerp(rows, values, self._tick.shares[index])
        self._pairs, self._copies, self._size = {}, ([], []), 0

    def _lerp(self, rows: list[Tensor], values: list[Tensor], share: Any) -> None:
        number, _, blocked = self._tick
        device = rows[0].device
        share = share.to(device) if isinstance(share, Tensor) else share
        if rows[0].dtype == torch.bfloat16:
            for row, value in zip(rows, values, strict=True):
                for pieces in zip(row.split(_PIECE), value.split(_PIECE), strict=True):
                    self._store(pieces[0], lerp_stochastically(*pieces, share, number))
        elif device.type not in SKIPS_ON_FLAG or (isinstance(share, float) and share >= 0.5):
            # `lerp` starts from the nearer end, so that a share of 1 is an exact copy.
            whole = isinstance(share, float) and share == 1
            for row, value in zip(rows, values, strict=True):
                self._store(row, value if whole else row.lerp(value, share))
        else:
            if rows[0].is_complex():
                rows, values = ([torch.view_as_real(t) for t in each] for each in (rows, values))
            lerp_unless(rows, values, share, None if blocked is None else self._blocked(device))
