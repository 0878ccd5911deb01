"""The stack: every average of every tensor, a row per schedule, updated in place."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from normparam._torch.runtime import foreach_copy_
from normparam.averaging.sources import Live, Policy
from normparam.checkpoints.mean import is_blendable
from normparam.linalg.matrix import working_dtype

_SMALL = 2**14  # tensors up to this size are packed, since a call costs more than their arithmetic
_CHUNK = 2**19  # the most entries that a temporary holds


class _Holder(nn.Module):
    """One tensor as a module, which is what `stack_module_state` takes."""

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.register_buffer("value", value)


def stacked(values: Sequence[Tensor]) -> Tensor:
    """One tensor of several models, with a leading axis for the model."""
    result: Tensor = torch.func.stack_module_state([_Holder(v) for v in values])[1]["value"]
    return result


def storage_dtype(tensor: Tensor) -> torch.dtype:
    return working_dtype(tensor.dtype) if is_blendable(tensor) else tensor.dtype


def scaled(live: Live, at: int) -> Tensor:
    """One live tensor as its layer applies it, in at least float32."""
    value = live.tensors[at].to(storage_dtype(live.tensors[at]))
    return value * live.factors[at] if at in live.factors else value


@dataclass
class _Pack:
    """Small tensors side by side, so that one call serves them all."""

    members: list[int]
    rows: tuple[Tensor, ...]
    scratch: Tensor
    slots: list[Tensor]
    """Each member's part of the scratch."""


def _chunks(rows: Tensor, value: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Matching pieces of a stacked tensor and a live one, of at most about `_CHUNK` entries."""
    if value.numel() <= _CHUNK:
        yield rows, value
    elif len(value) == 1:
        yield from _chunks(rows[:, 0], value[0])
    else:
        step = max(1, _CHUNK // value[0].numel())
        for pieces in zip(rows.split(step, 1), value.split(step), strict=True):
            yield from _chunks(*pieces)


def _blend(row: Tensor, value: Tensor, share: float, allowed: Tensor | None) -> None:
    # `lerp` leaves an unchanged entry exactly as it is, and never rounds beta itself.
    row.lerp_(value if allowed is None else torch.where(allowed.to(row.device), value, row), share)


class Stack:
    """`rows[i]` holds source i with a leading axis: `count` long, or 1 where all would be equal."""

    def __init__(self, rows: list[Tensor], policies: list[Policy], count: int) -> None:
        self.rows, self.policies, self.count = rows, policies, count
        self.unguarded: set[int] = set()
        self._pack()

    @classmethod
    def of(
        cls,
        live: Live,
        policies: list[Policy],
        frozen: list[bool],
        count: int,
        device: torch.device | None,
    ) -> Stack:
        rows = []
        for at, is_frozen in enumerate(frozen):
            value = scaled(live, at).to(device or live.tensors[at].device).contiguous()
            if policies[at] == "average":
                value = value.nan_to_num(0.0, 0.0, 0.0)  # or it could never be blended away
            rows.append(stacked([value] * (1 if is_frozen or policies[at] != "average" else count)))
        return cls(rows, policies, count)

    def _pack(self) -> None:
        groups: dict[object, list[int]] = {}
        self._large, self._frozen, self._copied = [], [], []
        for at, (rows, policy) in enumerate(zip(self.rows, self.policies, strict=True)):
            if policy == "copy":
                self._copied.append(at)
            elif policy == "average" and len(rows) < self.count:
                self._frozen.append(at)
            elif policy == "average" and rows[0].numel() <= _SMALL:
                groups.setdefault((rows.device, rows.dtype), []).append(at)
            elif policy == "average":
                self._large.append(at)
        self._packs = []
        self._slot_of: dict[int, Tensor] = {}
        for members in groups.values():
            shapes = [self.rows[at].shape for at in members]
            sizes = [self.rows[at][0].numel() for at in members]
            data = torch.cat([self.rows[at][..., None].flatten(1) for at in members], 1)
            scratch = torch.empty_like(data[0])
            slots = []
            for at, shape, part, slot in zip(
                members, shapes, data.split(sizes, 1), scratch.split(sizes), strict=True
            ):
                self.rows[at] = part.view(shape)
                slots.append(slot.view(shape[1:]))
            self._slot_of.update(zip(members, slots, strict=True))
            self._packs.append(_Pack(members, data.unbind(), scratch, slots))

    def stored(self, at: int) -> Tensor:
        """One source's rows with memory of their own. Serializers mishandle a view of a pack."""
        rows = self.rows[at]
        return rows.clone(memory_format=torch.contiguous_format) if at in self._slot_of else rows

    def replace(self, changes: dict[int, Tensor]) -> None:
        """Overwrite some sources' rows, in place unless their number, dtype or device changes."""
        repack = False
        for at, new in changes.items():
            old = self.rows[at]
            if len(new) <= len(old) and (new.dtype, new.device) == (old.dtype, old.device):
                old.copy_(new)
            else:
                size = (max(len(new), len(old)), *new.shape[1:])
                self.rows[at] = new.expand(size).clone(memory_format=torch.contiguous_format)
                repack = True
        if repack:
            self._pack()

    def thawed(self, live: Live) -> list[bool]:
        """For each weight that is stored once as frozen, whether it has changed after all."""
        return [
            not torch.equal(self.rows[at][0], scaled(live, at).to(self.rows[at].device))
            for at in self._frozen
        ]

    def widen(self, thawed: Sequence[bool]) -> None:
        """Give each thawed weight a row per schedule."""
        moved = [at for at, is_thawed in zip(self._frozen, thawed, strict=True) if is_thawed]
        self.replace(
            {at: self.rows[at].expand(self.count, *self.rows[at].shape[1:]) for at in moved}
        )

    def stage(self, live: Live) -> list[Tensor]:
        """Gather the small tensors for `blend`, and return all that it would read."""
        for pack in self._packs:
            foreach_copy_(pack.slots, [live.tensors[at] for at in pack.members])
        scalars = []
        for at, factor in live.factors.items():
            if at in self._slot_of:
                slot = self._slot_of[at]
                slot.mul_(factor.to(slot.device))
            else:
                scalars.append(factor)
        rest = self._large + self._frozen + [at for at in self._copied if at not in self.unguarded]
        return [pack.scratch for pack in self._packs] + [live.tensors[at] for at in rest] + scalars

    def blend(self, live: Live, shares: Sequence[float], allowed: Tensor | None) -> None:
        """Move each row towards the staged live values by its share, if `allowed` holds."""
        for pack in self._packs:
            for row, share in zip(pack.rows, shares, strict=True):
                _blend(row, pack.scratch, share, allowed)
        for at in self._large:
            rows, value, factor = self.rows[at], live.tensors[at], live.factors.get(at)
            direct = factor is None and (value.dtype, value.device) == (rows.dtype, rows.device)
            if direct and allowed is None and self.count == 1:
                rows.lerp_(value, shares[0])
                continue
            # In pieces: each is widened and scaled once, and stays in cache for every row.
            for pieces, piece in _chunks(rows, value):
                if not direct:
                    piece = piece.to(rows.dtype)
                    piece = (piece if factor is None else piece * factor).to(rows)
                for row, share in zip(pieces.unbind(), shares, strict=True):
                    _blend(row, piece, share, allowed)
        for at in self._copied:
            rows, value = self.rows[at], scaled(live, at)
            if allowed is not None:
                value = torch.where(allowed.to(rows.device), value.to(rows.device), rows)
            rows.copy_(value)
