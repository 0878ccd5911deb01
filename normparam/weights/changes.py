"""Telling which of a model's tensors have been changed."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from normparam._torch.fused import flat

_WORDS = 2039  # a prime, so that entries which trade places seldom share a sum
_LARGE = 2**16  # bytes


def checksum(tensor: Tensor) -> int:
    """A number that depends on every entry, and on neither the device nor the layout."""
    data = tensor.detach().flatten().contiguous().view(torch.uint8)
    words = torch.cat([data, data.new_zeros(-len(data) % (8 * _WORDS))]).view(torch.int64)
    return hash(tuple(words.view(-1, _WORDS).sum(0).tolist()))


def _places(tensors: Mapping[str, Tensor]) -> list[object]:
    return [*map(Tensor.data_ptr, tensors.values()), *map(Tensor.stride, tensors.values())]


def _is_cast(new: Tensor, old: Tensor) -> bool:
    """Whether `new` is `old` itself, or moved or cast, perhaps to 16 bits and back."""
    if new.is_meta or (new.data_ptr(), new.stride()) == (old.data_ptr(), old.stride()):
        return True
    ways = [old.dtype] + [torch.float16, torch.bfloat16] * old.is_floating_point()
    return any(torch.equal(new, old.to(way).to(new)) for way in ways)


class ChangeDetector:
    """Tells by all their entries which of a model's tensors have changed since `note`.

    Versions would not: they miss `.data`, fused optimizers and batch norm's own kernel. A small
    tensor's bytes are kept. A large one's are summed as integers, unless `twins` has
    another tensor that it is to equal.
    """

    def __init__(self, tensors: Mapping[str, Tensor], twins: Mapping[str, Tensor]) -> None:
        self._memories = {name: tensor.data for name, tensor in tensors.items()}
        self._places, self._twins = _places(tensors), twins
        read = {name: t for name, t in tensors.items() if name not in twins and not t.is_meta}
        device = next((tensor.device for tensor in read.values()), torch.device("cpu"))
        near, others = list[tuple[str, Tensor]](), list[tuple[str, Tensor]]()
        for name in read:
            data = flat(self._memories[name]).view(torch.uint8)
            parts = [data]
            if len(data) > _LARGE:
                start = -int(data.storage_offset()) % 8
                end = len(data) - (len(data) - start) % (8 * _WORDS)
                others.append((name, data[start:end].view(torch.int64).view(-1, _WORDS)))
                parts = [data[:start], data[end:]]
            (near if data.device == device else others).extend((name, p) for p in parts if len(p))
        self._names = [name for name, _ in (*near, *others)]
        self._near, self._others = [part for _, part in near], [part for _, part in others]
        self._seen = torch.empty(0, dtype=torch.uint8, device=device)
        # Whole words compare eight times as fast as bytes.
        self._padding = self._seen.new_zeros(
            -sum(len(p) for _, p in near + others if p.ndim == 1) % 8
        )
        self.note()

    def _look(self) -> list[Tensor]:
        sums = (part.sum(0).view(torch.uint8) if part.ndim == 2 else part for part in self._others)
        return [*self._near, *(part.to(self._seen.device) for part in sums), self._padding]

    def note(self) -> None:
        if self._names:
            torch.cat(self._look(), out=self._seen)  # in place, for a CUDA graph's replay

    def fits(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether the model's tensors are still in the memory that is being watched."""
        return _places(tensors) == self._places

    def written(self) -> set[str]:
        """Those whose memory has been written, but for those with twins. Waits for the device."""
        now = self._look()
        if not self._names or torch.equal(
            *(t.view(torch.int64) for t in (torch.cat(now), self._seen))
        ):
            return set()
        parts = zip(self._names, now, self._seen.split([*map(len, now)]), strict=False)
        return {name for name, new, old in parts if not torch.equal(new, old)}

    def changed(self, tensors: Mapping[str, Tensor]) -> set[str]:
        """All that have been written, replaced or removed."""
        found = self.written()
        for name, old in self._memories.items():
            new, twin = tensors.get(name), self._twins.get(name)
            is_written = twin is not None and not torch.equal(old, twin)
            if new is None or is_written or not _is_cast(new, old):
                found.add(name)
        return found
