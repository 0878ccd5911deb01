"""The one advance: a pure step on many weights at once, which never waits for the device.

Products with a weight are taken one weight at a time. All else is done once for a whole group,
on blocks that are padded with zeros to one width.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normparam._torch.runtime import constants
from normparam.linalg.matrix import Dense, Operator, Rescaled, no_autocast, probes, working_dtype
from normparam.linalg.power import identity, is_small, iterate, noise_levels, solve
from normparam.linalg.spec import NormSpec
from normparam.linalg.state import State, has_moved, in_units, summary

# A group ends before it holds more entries than these: in padded blocks, and in copies of weights.
_PADDED, _COPIED = 2**22, 2**26


class Job(NamedTuple):
    """One weight, detached, and the state that is to follow it."""

    spec: NormSpec
    weight: Tensor
    state: State
    iterations: int = 1
    moderate: bool = False
    operator: Operator | None = None
    """Stands in for the weight's products."""


@constants
def _zeros(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(rows, columns, dtype=dtype, device=device)


def _padded(blocks: Sequence[Tensor], width: int) -> Tensor:
    """Blocks of one height as a batch, with zeros on their right. One kernel."""
    height, pieces = blocks[0].shape[0], []
    for block in blocks:
        pieces.append(block)
        if block.shape[1] < width:
            pieces.append(_zeros(height, width - block.shape[1], block.dtype, block.device))
    return torch.cat(pieces, 1).view(height, len(blocks), width).transpose(0, 1)


def _cropped(batch: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """The inverse of `_padded`, as views."""
    width = batch.shape[-1]
    pairs = zip(batch.unbind(), sizes, strict=True)
    return [block if size == width else block[:, :size] for block, size in pairs]


@constants
def _fixed(
    count: int, sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """For blocks of these sizes: their noise, their fingerprints' probes, and their places."""
    width = max(sizes)
    rows = _padded([probes(count, size, dtype, device) for size in sizes], width).contiguous()
    places = torch.arange(rows.numel(), device=device).view(rows.shape)
    kept = torch.cat([block.flatten() for block in _cropped(places, sizes)])
    return rows * noise_levels(count, dtype, device), rows[:, :1], kept


def _fingerprints(images: Sequence[Tensor]) -> Tensor:
    lengths = tuple([image.shape[1] for image in images])
    return summary(_padded(images, max(lengths))[:, 0], lengths)


def _whole_gram(operator: Operator, probe: Tensor, width: int) -> Tensor:
    size = probe.shape[1]
    if isinstance(operator, Dense):
        gram = operator.back(operator.matrix)
    else:
        gram = operator.back(operator.forward(identity(size, size, probe.dtype, probe.device)))
    return gram if size == width else torch.nn.functional.pad(gram, (0, width - size) * 2)


def _step(jobs: Sequence[Job]) -> list[State]:
    """`next_states` for one group."""
    operators = [job.operator or job.spec.operator(job.weight) for job in jobs]
    if not jobs[0].moderate:
        operators = [Rescaled(operators[0])]
    olds = [job.state for job in jobs]
    count, sizes = olds[0].vectors.shape[0], tuple([old.vectors.shape[1] for old in olds])
    width = max(sizes)
    before = _padded([old.vectors for old in olds], width)
    noise, probe, kept = _fixed(count, sizes, before.dtype, before.device)

    def forward(batch: Tensor) -> list[Tensor]:
        return [op.forward(x) for op, x in zip(operators, _cropped(batch, sizes), strict=True)]

    def back(halves: Sequence[Tensor]) -> Tensor:
        return _padded([op.back(x) for op, x in zip(operators, halves, strict=True)], width)

    def times(batch: Tensor) -> Tensor:
        return back(forward(batch))

    vectors = before.nan_to_num(0.0, 0.0, 0.0)
    if is_small(count, width):
        marks = _fingerprints(forward(probe))
        pairs = zip(operators, _cropped(probe, sizes), strict=True)
        vectors = solve(torch.stack([_whole_gram(*pair, width) for pair in pairs]), vectors, noise)
    else:
        halves = forward(torch.cat([vectors, probe], 1))  # the fingerprint rides along
        marks = _fingerprints([half[count:] for half in halves])
        vectors = iterate(times, vectors, back([half[:count] for half in halves]), noise)
        for _ in range(jobs[0].iterations - 1):
            vectors = iterate(times, vectors, times(vectors), noise)

    marks, old_marks = in_units(marks, operators[0]), torch.stack([o.fingerprint for o in olds])
    moved = has_moved(old_marks, marks)
    vectors = torch.where(moved[..., None], vectors, before).contiguous()
    blocks: Sequence[Tensor] = vectors.unbind()
    if min(sizes) < width:  # gathered, because storing strided views takes a kernel for each
        pieces = vectors.flatten().index_select(0, kept).split([count * size for size in sizes])
        blocks = [piece.view(count, -1) for piece in pieces]
    corrections = torch.stack([old.correction for old in olds]).masked_fill(moved, 1.0)
    fields = blocks, torch.where(moved, marks, old_marks).unbind(), corrections.unbind()
    return [State(*state) for state in zip(*fields, strict=True)]


def _groups(jobs: Sequence[Job]) -> list[list[int]]:
    """The indices of jobs that can share a step. It depends on shapes and settings alone."""
    groups: list[list[int]] = []
    open_: dict[object, tuple[list[int], int, int]] = {}
    for index, job in enumerate(jobs):
        weight, (count, size) = job.weight, job.state.vectors.shape
        if not weight.numel():
            continue
        if job.operator or job.spec.conv or not job.moderate:
            groups.append([index])
            continue
        dtype = working_dtype(weight.dtype)
        kind = count, is_small(count, size), job.iterations, dtype, weight.device
        in_place = weight.dtype == dtype and job.spec.dim == 0 and weight.is_contiguous()
        width, copy = max(count * size, weight.numel() // size), 0 if in_place else weight.numel()
        group, widest, copied = open_.get(kind, ([], 0, 0))
        if not group or max(width, widest) * len(group) > _PADDED or copied + copy > _COPIED:
            group, widest, copied = [], 0, 0
            groups.append(group)
        group.append(index)
        open_[kind] = group, max(width, widest), copied + copy
    return groups


def _beside_weight(job: Job) -> Job:
    device, dtype = job.weight.device, working_dtype(job.weight.dtype)
    vectors, mark, correction = job.state
    if vectors.device == device and vectors.dtype == dtype:
        return job
    state = State(vectors.to(device, dtype), mark.to(device, dtype), correction.to(device))
    return job._replace(state=state)


def next_states(jobs: Sequence[Job]) -> list[State]:
    """Each job's state after its iterations, on its weight's device.

    Where the weight has not moved since the last step, or is not finite, the values are unchanged.
    """
    states = [job.state for job in jobs]
    for group in _groups(jobs):
        with no_autocast(jobs[group[0]].weight.device):
            stepped = _step([_beside_weight(jobs[index]) for index in group])
        for index, state in zip(group, stepped, strict=True):
            states[index] = state
    return states
