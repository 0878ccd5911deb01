"""Advancing many layers at once, with their small problems batched."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from normparam._torch.runtime import foreach_copy_, is_concrete
from normparam.functional.iteration import (
    Probes,
    State,
    advanced,
    fingerprint,
    gram_product,
    has_moved,
    is_small,
    iterate,
)
from normparam.functional.matrix import Dense, Operator, as_matrix, no_autocast, probes
from normparam.spectral.sharded import operator_for

if TYPE_CHECKING:
    from normparam.spectral.stateful import Stateful

_SMALL = 2**15  # up to this many entries, copying a weight costs less than a call of its own
_PADDED = 4096  # vectors up to this long are padded to one length, and share their small solves
_BATCH = 64
_cached_probes = functools.lru_cache(maxsize=512)(probes)


class _Part(NamedTuple):
    """Neighbours in a batch that share one operator, which has a batch axis if they are several."""

    links: list[Stateful]
    operator: Operator
    make: Probes

    @property
    def size(self) -> int:
        return self.links[0]._state().vectors.shape[1]


def _parts(members: Sequence[tuple[Stateful, Tensor]]) -> Iterator[_Part]:
    small: dict[object, list[tuple[Stateful, Tensor]]] = {}
    for link, weight in members:
        recipe = link._recipe
        simple = recipe.conv is None and is_concrete(weight)
        if simple and weight.numel() <= _SMALL:
            small.setdefault((recipe.dim, weight.shape, weight.dtype), []).append((link, weight))
        else:
            yield _Part([link], operator_for(recipe, weight), _cached_probes if simple else probes)
    for alike in small.values():
        matrices = torch.stack([as_matrix(weight, link._recipe.dim) for link, weight in alike])
        yield _Part([link for link, _ in alike], Dense(matrices), _cached_probes)


def _padded(blocks: Sequence[Tensor], size: int) -> Tensor:
    """Blocks, or batches of them, as one batch whose rows are filled with zeros up to `size`."""
    batches = [block if block.ndim == 3 else block[None] for block in blocks]
    pad = torch.nn.functional.pad
    batches = [b if b.shape[2] == size else pad(b, (0, size - b.shape[2])) for b in batches]
    return batches[0] if len(batches) == 1 else torch.cat(batches)


def _advance_together(members: Sequence[tuple[Stateful, Tensor]]) -> None:
    parts = list(_parts(members))
    states = [link._state() for part in parts for link in part.links]
    blocks, prints, corrections = zip(*states, strict=True)
    marks = [fingerprint(p.operator, p.links[0]._state().vectors, p.make) for p in parts]
    stored, current = torch.stack(prints), torch.vstack(marks)
    # On a CPU the answer is free to read. Elsewhere the step runs, and is masked.
    if current.is_cpu and is_concrete(current) and not has_moved(stored, current).any():
        return
    count, sizes = len(blocks[0]), [part.size for part in parts]
    counts, longest = [len(part.links) for part in parts], max(sizes)

    def times(batch: Tensor) -> Tensor:
        # Without a batch axis it is the identity, of which each operator takes its own corner.
        if batch.ndim == 2:
            corners = zip(parts, sizes, strict=True)
            return _padded([gram_product(p.operator, batch[:, :n]) for p, n in corners], longest)
        images = []
        for part, size, own in zip(parts, sizes, batch.split(counts), strict=True):
            stacked = isinstance(part.operator, Dense) and part.operator.matrix.ndim == 3
            images.append(gram_product(part.operator, (own if stacked else own[0])[..., :size]))
        return _padded(images, longest)

    noises = [
        part.make(count, size, current.dtype, current.device).expand(len(part.links), -1, -1)
        for part, size in zip(parts, sizes, strict=True)
    ]
    noise = _padded(noises, longest)
    before = State(_padded(blocks, longest), stored, torch.stack(corrections))
    vectors = before.vectors
    for _ in range(members[0][0].n_power_iterations):
        vectors = iterate(times, vectors, noise)
    after = advanced(before, vectors, current)
    trimmed = [
        block
        for own, size in zip(after.vectors.split(counts), sizes, strict=True)
        for block in own[..., :size].unbind()
    ]
    # Through `.data`: a graph that saved a buffer must not be invalidated by a masked no-op.
    foreach_copy_(
        [buffer.data for buffer in (*blocks, *prints, *corrections)],
        [*trimmed, *after.fingerprint.unbind(), *after.correction.unbind()],
    )


def advance_links(links: Iterable[Stateful]) -> None:
    """Step each link whose weight has moved. Sharded ranks must pass them in the same order."""
    groups: dict[object, list[tuple[Stateful, Tensor]]] = {}
    for link in links:
        weight = link._input() if link.tracks else None
        if weight is None or weight.is_meta or not weight.numel():
            continue
        vectors = link._state().vectors
        count, size = vectors.shape
        # A large weight that must be copied to be a float32 matrix goes alone, to bound memory.
        copied = weight.itemsize < 4 or link._recipe.dim != 0 or not weight.is_contiguous()
        alone = size > _PADDED or (copied and weight.numel() > _SMALL)
        key = (count, is_small(count, size), link.n_power_iterations, vectors.dtype, weight.device)
        groups.setdefault(link if alone else key, []).append((link, weight))
    for group in groups.values():
        with torch.no_grad(), no_autocast(group[0][1].device):
            for start in range(0, len(group), _BATCH):
                _advance_together(group[start : start + _BATCH])
