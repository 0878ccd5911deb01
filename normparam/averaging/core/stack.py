"""Moving every average towards the live model, in place and in few kernels."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam._torch.fused import SKIPS_ON_FLAG, copy_all, lerp_unless
from normparam._torch.runtime import foreach_copy_
from normparam.averaging.core.clock import Tick
from normparam.averaging.core.records import Record
from normparam.averaging.core.rounding import lerp_stochastically
from normparam.averaging.core.sources import Live
from normparam.linalg.matrix import working_dtype

_SMALL = 2**14  # tensors up to this size are packed, since a call costs more than their arithmetic
_PIECE = 2**23  # the most entries that a temporary holds
_BATCH = 2**20  # temporaries are blended once they hold this many, while they are still in cache


def _flat(tensor: Tensor) -> Tensor:
    """A dense tensor in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,))


class _Pair(NamedTuple):
    """A run of entries in every row, and the live values for it. All are flat."""

    rows: Sequence[Tensor]
    value: Tensor


class _Pack(NamedTuple):
    """Small tensors side by side, so that one call serves them all."""

    members: list[int]
    pair: _Pair
    slots: list[Tensor]
    """Each member's part of the pair's value."""


class Stack:
    """Lays the records' rows out as the live tensors are, and blends them."""

    def __init__(self, records: Sequence[Record], count: int) -> None:
        self.records, self._count = records, count
        self.frozen: list[int] = []
        """Weights that are stored once for several schedules, for as long as they do not move."""
        self._packs: list[_Pack] = []
        self._large: dict[int, Sequence[Tensor]] = {}
        groups: dict[object, list[int]] = {}
        for at, record in enumerate(records):
            rows: Any = record.rows
            if record.treatment == "keep" or not rows.numel():
                continue
            if record.treatment == "average" and len(rows) < count:
                self.frozen.append(at)
            elif rows[0].numel() > _SMALL:
                self._large[at] = self._lay_out([at]).unbind()
            else:
                kind = record.treatment, record.guarded, len(rows), rows.dtype, rows.device
                groups.setdefault((*kind, *record.kind[1:3]), []).append(at)
        for members in groups.values():
            members.sort(key=lambda at: records[at].name)
            data = self._lay_out(members)
            dtype = working_dtype(data.dtype) if self._blends(members[0]) else data.dtype
            scratch = torch.empty_like(data[0], dtype=dtype)
            slots = [part[0] for part in self._parts(scratch[None], members)]
            self._packs.append(_Pack(members, _Pair(data.unbind(), scratch), slots))
        self._slots = {at: s for p in self._packs for at, s in zip(p.members, p.slots, strict=True)}

    def _blends(self, at: int) -> bool:
        return self.records[at].treatment == "average"

    def _parts(self, data: Tensor, members: Sequence[int]) -> Iterator[Tensor]:
        kinds = [self.records[at].kind for at in members]
        parts = data.split([kind.shape.numel() for kind in kinds], 1)
        for kind, part in zip(kinds, parts, strict=True):
            yield part.as_strided((len(data), *kind.shape), (data.shape[1], *kind.strides))

    def _lay_out(self, members: Sequence[int]) -> Tensor:
        """Move these records' rows into one matrix, with a row for each schedule."""
        records = [self.records[at] for at in members]
        first: Any = records[0].rows
        size = sum(record.kind.shape.numel() for record in records)
        fits = first[0].stride() == records[0].kind.strides and first.stride(0) == size
        if len(members) == 1 and fits:
            return first.as_strided((len(first), size), (size, 1))  # type: ignore[no-any-return]
        data: Tensor = first.new_empty(len(first), size)
        for record, part in zip(records, self._parts(data, members), strict=True):
            record.rows = part.copy_(record.rows)  # type: ignore[arg-type]
        return data

    def stage(self, live: Live) -> list[Tensor]:
        """Gather the small tensors for `blend`. Returns what must be finite for it to go ahead."""
        for pack in self._packs:
            foreach_copy_(pack.slots, [live.tensors[at] for at in pack.members])
        checked = [p.pair.value for p in self._packs if self.records[p.members[0]].guarded]
        factors: dict[object, list[Tensor]] = {}
        for at, factor in live.factors.items():
            if at in self._slots:
                self._slots[at].mul_(factor.to(self._slots[at].device))
            else:
                factors.setdefault(factor.device, []).append(factor)
        rest = [at for at in (*self._large, *self.frozen) if at not in live.factors]
        checked += [self._in_order(at, live) for at in rest if self.records[at].guarded]
        return checked + [torch.cat(group) for group in factors.values()]

    def _in_order(self, at: int, live: Live) -> Tensor:
        """The live tensor, flat and in the order of its rows."""
        tensor, kind = live.tensors[at].data, self.records[at].kind
        if tensor.stride() != kind.strides:
            tensor = tensor.new_empty_strided(kind.shape, kind.strides).copy_(tensor)
        return _flat(tensor)

    def thawed(self, live: Live) -> list[bool]:
        """For each frozen weight, whether it has changed after all. Waits for the device."""
        found = []
        for at in self.frozen:
            rows: Any = self.records[at].rows
            value = live.tensors[at] * live.factors[at] if at in live.factors else live.tensors[at]
            found.append(not torch.equal(rows[0], value.to(rows)))
        return found

    def blend(self, live: Live, tick: Tick) -> None:
        """Move each row towards the staged live values by its share, unless the tick is blocked."""
        batch = _Batch(tick)
        for pack in self._packs:
            (batch.blend if self._blends(pack.members[0]) else batch.copy)(pack.pair)
        for at, rows in self._large.items():
            value, factor = self._in_order(at, live), live.factors.get(at)
            if not self._blends(at):
                batch.copy(_Pair(rows, (value if factor is None else value * factor).to(rows[0])))
            elif factor is None and (value.dtype, value.device) == (rows[0].dtype, rows[0].device):
                batch.blend(_Pair(rows, value), len(value) * (self._count > 1))
            else:
                for start in range(0, len(value), _PIECE):
                    span = slice(start, start + _PIECE)
                    batch.convert(_Pair([row[span] for row in rows], value[span]), factor)
        batch.flush()


class _Batch:
    """Pairs that wait to be blended together."""

    def __init__(self, tick: Tick) -> None:
        self._tick, self._size = tick, 0
        self._pairs: dict[object, list[_Pair]] = {}
        self._copies: tuple[list[Tensor], list[Tensor]] = [], []
        self._allowed = functools.cache(lambda device: tick.blocked.to(device) == 0)  # type: ignore[union-attr]

    def _store(self, row: Tensor, value: Tensor) -> None:
        if self._tick.blocked is None:
            row.copy_(value)
        else:
            torch.where(self._allowed(row.device), value, row, out=row)

    def copy(self, pair: _Pair) -> None:
        for row in pair.rows:
            self._store(row, pair.value)

    def convert(self, pair: _Pair, factor: Tensor | None) -> None:
        """`blend` a value that must first be scaled, widened or moved."""
        row, value = pair.rows[0], pair.value
        dtype = working_dtype(row.dtype)
        if factor is None:
            new = torch.empty_like(row, dtype=dtype)
            targets, sources = self._copies
            targets.append(new)
            sources.append(value)
        else:
            new = (value * factor).to(row.device, dtype)
        self.blend(_Pair(pair.rows, new), len(new))

    def blend(self, pair: _Pair, size: int = 0) -> None:
        self._pairs.setdefault((pair.rows[0].dtype, pair.rows[0].device), []).append(pair)
        self._size += size
        if self._size >= _BATCH:
            self.flush()

    def flush(self) -> None:
        copy_all(*self._copies)
        for pairs in self._pairs.values():
            for index, share in enumerate(self._tick.shares):
                self._lerp([pair.rows[index] for pair in pairs], [p.value for p in pairs], share)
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
            lerp_unless(rows, values, share, None if blocked is None else blocked.to(device))
