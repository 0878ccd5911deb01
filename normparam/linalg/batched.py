"""The one advance: a pure step on many weights at once, which never waits for the device.

All but the products with the weights is done once for a whole group. `caught_up` repeats it.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from normparam._torch.runtime import foreach_copy_
from normparam.linalg.constants import constants
from normparam.linalg.matrix import (
    Operator,
    Rescaled,
    as_matrix,
    no_autocast,
    probes,
    read_all,
    working_dtype,
)
from normparam.linalg.power import (
    Separate,
    Stacked,
    cropped,
    is_small,
    iterate,
    noise_levels,
    padded,
    solve,
)
from normparam.linalg.spec import NormSpec
from normparam.linalg.state import JUMP, STILL, Cause, State, next_fingerprint, relative_gap

T = TypeVar("T")
# A group ends before it holds more entries than these: in padded blocks, and in copies of weights.
_PADDED, _COPIED = 2**22, 2**26
# So many weights of one shape, of up to so many entries each, are stacked as a group of their own.
_MANY, _STACKED = 8, 2**15
# After a jump, rounds of so many iterations are taken until one gains under this share.
_ROUND, _SETTLED, _MOST_ROUNDS = 4, 5e-4, 12
_ROUNDING = 2e-3
_CAST = 1e-2  # a move up to this may be a cast to 16 bits, which must not end a held estimate


class Job(NamedTuple):
    """One weight, detached, and the state that is to follow it."""

    spec: NormSpec
    weight: Tensor
    state: State
    iterations: int = 1
    safe_to_square: bool = False
    operators: Sequence[Operator] = ()
    """Stand in for the products of each of the weight's blocks."""

    def split(self) -> list[Job]:
        """A job for each block."""
        if self.spec.chunks == 1:
            return [self]
        spec, operators = self.spec.single(), self.operators
        blocks = [self.weight] * len(operators) or self.spec.blocks(self.weight)
        return [
            Job(
                spec,
                blocks[at],
                state,
                self.iterations,
                self.safe_to_square,
                operators[at : at + 1],
            )
            for at, state in enumerate(self.state.split())
        ]


@constants
def _fixed(
    count: int, sizes: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """For blocks of these sizes: their noise, and their fingerprints' probes."""
    width = max(sizes)
    rows = padded([probes(count, size, dtype, device) for size in sizes], width).contiguous()
    return rows * noise_levels(count, dtype, device), rows[:, :1].clone()


@constants
def _unpadded(count: int, sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """The places, in a padded batch of blocks of these sizes, that are not padding."""
    places = torch.arange(len(sizes) * count * max(sizes), device=device).view(
        -1, count, max(sizes)
    )
    return torch.cat([block.flatten() for block in cropped(places, sizes)])


def _form(job: Job) -> tuple[int, ...]:
    return job.spec.dim, *job.weight.shape


def _products(jobs: Sequence[Job], sizes: Sequence[int]) -> Separate | Stacked:
    first = jobs[0]
    if len(jobs) >= _MANY and first.weight.numel() <= _STACKED and len(set(map(_form, jobs))) == 1:
        return Stacked([as_matrix(job.weight, job.spec.dim) for job in jobs])
    operators = [(j.operators or [j.spec.operator(j.weight)])[0] for j in jobs]
    return Separate(operators if first.safe_to_square else [Rescaled(operators[0])], sizes)


def _step(jobs: Sequence[Job], cause: Cause) -> list[State]:
    """`next_states` for one group."""
    olds = [job.state for job in jobs]
    count, sizes = olds[0].vectors.shape[0], tuple([old.vectors.shape[1] for old in olds])
    width, products = max(sizes), _products(jobs, sizes)
    before = padded([old.vectors for old in olds], width)
    noise, probe = _fixed(count, sizes, before.dtype, before.device)
    vectors = before.nan_to_num(0.0, 0.0, 0.0)
    if cause in ("other", "written"):  # another library's EMA may have averaged the vectors
        vectors = torch.nn.functional.normalize(vectors, dim=-1)
    if is_small(count, width):
        vectors, marks = solve(products.grams(probe), vectors, noise), products.marks(probe)
    else:
        if cause == "optimizer":  # it has moved anyway, so TF32 may round the fingerprint
            image, marks = products.times_and_marks(vectors, probe)
        else:
            image, marks = products.times(vectors), products.marks(probe)
        vectors = iterate(products.times, vectors, image, noise)
        for _ in range(jobs[0].iterations - 1):
            vectors = iterate(products.times, vectors, products.times(vectors), noise)

    moved, marks = next_fingerprint(torch.stack([old.fingerprint for old in olds]), marks, cause)
    vectors = torch.where(moved[..., None], vectors, before).contiguous()
    blocks: Sequence[Tensor] = vectors.unbind()
    if min(sizes) < width:  # gathered, because storing strided views takes a kernel for each
        kept = _unpadded(count, sizes, before.device)
        pieces = vectors.flatten().index_select(0, kept).split([count * size for size in sizes])
        blocks = [piece.view(count, -1) for piece in pieces]
    corrections = torch.stack([old.correction for old in olds]).masked_fill(moved, 1.0)
    fields = blocks, marks.unbind(), corrections.unbind()
    return [State(*state) for state in zip(*fields, strict=True)]


def _groups(jobs: Sequence[Job]) -> list[list[int]]:
    """The indices of jobs that can share a step. It depends on shapes and settings alone."""
    forms = [_form(job) if job.weight.numel() <= _STACKED else None for job in jobs]
    many = {form for form, count in collections.Counter(forms).items() if count >= _MANY}
    groups: list[list[int]] = []
    open_: dict[object, tuple[list[int], int, int]] = {}
    for index, job in enumerate(jobs):
        weight, (count, size) = job.weight, job.state.vectors.shape
        if not weight.numel():
            continue
        if job.operators or job.spec.conv or not job.safe_to_square:
            groups.append([index])
            continue
        dtype = working_dtype(weight.dtype)
        form = forms[index] if forms[index] in many else None
        kind = count, is_small(count, size), job.iterations, dtype, weight.device, form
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


def next_states(jobs: Sequence[Job], cause: Cause) -> list[State]:
    """Each job's state after its iterations, on its weight's device.

    Where the weight has not moved since the last step, or is not finite, the values are unchanged.
    """
    parts = [part for job in jobs for part in job.split()]
    states = [part.state for part in parts]
    for group in _groups(parts):
        with no_autocast(parts[group[0]].weight.device):
            stepped = _step([_beside_weight(parts[index]) for index in group], cause)
        for index, state in zip(group, stepped, strict=True):
            states[index] = state
    return states if len(parts) == len(jobs) else list(map(State.joined, _by_job(states, jobs)))


def _by_job(parts: list[T], jobs: Sequence[Job]) -> list[list[T]]:
    rest = iter(parts)
    return [[next(rest) for _ in range(job.spec.chunks)] for job in jobs]


def store(olds: Sequence[State], news: Iterable[State]) -> None:
    """Put each new state into the tensors of the old one."""
    # One dtype and device to a call, or CUDA copies tensor by tensor.
    copies: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for old, new in zip(olds, news, strict=True):
        buffers, values = copies.setdefault((old.vectors.device, old.vectors.dtype), ([], []))
        # Through `.data`: a graph that saved a buffer must not be invalidated by a masked no-op.
        buffers += old if torch.compiler.is_dynamo_compiling() else [each.data for each in old]
        values += new
    for buffers, values in copies.values():
        foreach_copy_(buffers, values)


def step_in_place(jobs: Sequence[Job], cause: Cause) -> None:
    """Put each job's next state into the tensors of its present one."""
    store([job.state for job in jobs], next_states(jobs, cause))


def gaps(jobs: Sequence[Job], with_pending: bool = True) -> list[Tensor]:
    """The `relative_gap` of each weight, which must not be empty: a tensor of shape (1,) each."""
    found: dict[int, Tensor] = {}
    parts = [part for job in jobs for part in job.split()]
    for group in _groups(parts):
        own = [_beside_weight(parts[index]) for index in group]
        vectors, sizes = own[0].state.vectors, tuple(job.state.vectors.shape[1] for job in own)
        with no_autocast(vectors.device):
            marks = _products(own, sizes).marks(
                _fixed(len(vectors), sizes, vectors.dtype, vectors.device)[1]
            )
        old_marks = torch.stack([job.state.fingerprint for job in own])
        found.update(zip(group, relative_gap(old_marks, marks, with_pending).unbind(), strict=True))
    each = _by_job([found[index] for index in range(len(parts))], jobs)
    return [own[0] if len(own) == 1 else torch.stack(own).nan_to_num().amax(0) for own in each]


def _estimate(job: Job) -> Tensor:
    sigma = job.spec.sigma(job.weight, _beside_weight(job).state.vectors, job.safe_to_square)
    return sigma.size * sigma.unit


def _settled(jobs: dict[T, Job]) -> dict[T, State]:
    done, before = dict[T, State](), {key: _estimate(job) for key, job in jobs.items()}
    for _ in range(_MOST_ROUNDS):
        if not jobs:
            break
        # No weight has a fingerprint of NaN, so every finite one counts as moved.
        starts = [
            job.state._replace(fingerprint=job.state.fingerprint * math.nan)
            for job in jobs.values()
        ]
        own = [
            j._replace(state=s, iterations=_ROUND)
            for j, s in zip(jobs.values(), starts, strict=True)
        ]
        done.update(zip(jobs, next_states(own, "written"), strict=True))
        jobs = {key: job._replace(state=done[key]) for key, job in jobs.items()}
        now = {key: _estimate(job) for key, job in jobs.items()}
        gains = read_all([(now[key] / before[key]).amax(0, True) for key in jobs])
        jobs = {
            key: jobs[key]
            for key, gain in zip(jobs, gains, strict=True)
            if abs(gain - 1) > _SETTLED
        }
        before = now
    return done


@torch.no_grad()
def caught_up(
    jobs: dict[T, Job], least: float = STILL, with_pending: bool = True
) -> dict[T, State]:
    """New state for each weight that has moved by over the share `least`. Waits for the device.

    A small move takes one step, and a jump as many as it needs.
    """
    corrections = [job.state.correction for job in jobs.values()]
    lengths = [torch.linalg.vector_norm(job.state.vectors)[None] for job in jobs.values()]
    numbers = iter(read_all([*gaps([*jobs.values()], with_pending), *lengths, *corrections]))
    moves = {key: next(numbers) for key in jobs}
    for key, job in jobs.items():
        # An EMA of the buffers gives the right fingerprint, which is linear, but shorter vectors.
        if (shrunk := 1 - next(numbers) ** 2 / job.state.vectors.shape[:-1].numel()) > _ROUNDING:
            moves[key] = max(moves[key], shrunk)
    near, far = dict[T, Job](), dict[T, Job]()
    for key, job in jobs.items():
        is_held = any([next(numbers) != 1 for _ in range(job.spec.chunks)])  # noqa: C419
        if moves[key] > max(least, _CAST * is_held):
            (far if moves[key] > JUMP["other"] else near)[key] = job
    return dict(zip(near, next_states([*near.values()], "written"), strict=True)) | _settled(far)
