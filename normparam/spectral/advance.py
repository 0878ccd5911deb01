"""Running the pure step on live norms: to store its result, or to see whether they are stale."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from normparam._torch.runtime import foreach_copy_
from normparam._torch.wrappers import is_sharded
from normparam.linalg.batched import Job, moves, next_states
from normparam.linalg.state import State
from normparam.spectral.sharded import operators_for

if TYPE_CHECKING:
    from normparam.spectral.norm import Norm

STALE = 1.05
"""State is called stale when the layer's norm is this many times its target."""
_CLOSE, _FAR = 1.0001, 1.01


def _jobs(norms: Iterable[Norm]) -> dict[Norm, Job]:
    jobs = {}
    for norm in norms:
        if norm.unloaded:
            norm.arrive()
        weight = norm.current_input() if norm.tracks else None
        if weight is None:
            if norm.tracks and norm.place():
                norm.due = True
        elif not weight.is_meta and weight.numel():
            operators = operators_for(norm.spec, weight) if is_sharded(weight) else ()
            iterations = norm.n_power_iterations
            jobs[norm] = Job(norm.spec, weight, norm.state(), iterations, norm.moderate, operators)
    return jobs


def _store(pairs: Iterable[tuple[Job, State]]) -> None:
    # One dtype and device to a call, or CUDA copies tensor by tensor.
    copies: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for job, state in pairs:
        vectors = job.state.vectors
        buffers, values = copies.setdefault((vectors.device, vectors.dtype), ([], []))
        # Through `.data`: a graph that saved a buffer must not be invalidated by a masked no-op.
        buffers += [buffer.data for buffer in job.state]
        values += state
    for buffers, values in copies.values():
        foreach_copy_(buffers, values)


def advance_jobs(jobs: list[Job], trained: bool = False) -> None:
    """Step each job's state, in place."""
    _store(zip(jobs, next_states(jobs, trained), strict=True))


def advance_norms(norms: Iterable[Norm], trained: bool = False) -> None:
    """Step each norm whose weight has moved. Sharded ranks must pass them in the same order."""
    advance_jobs(list(_jobs(norms).values()), trained)


def advance_on(norm: Norm, weight: Tensor) -> None:
    """Step a norm that was `due`, now that its weight is at hand."""
    norm.due = False
    advance_jobs([Job(norm.spec, weight, norm.state(), norm.n_power_iterations, norm.moderate)])


def _read(values: Sequence[Tensor]) -> list[Any]:
    """Tensors of one number each, with a single wait for the device."""
    return torch.cat([value.to(values[0]) for value in values]).tolist() if values else []


def moved_among(norms: Iterable[Norm]) -> list[Norm]:
    """Those whose weight is not the one that their state was fitted to. One pass over each."""
    jobs = _jobs(norms)
    flags = moves(list(jobs.values()))
    return [norm for norm, moved in zip(jobs, _read(flags), strict=True) if moved]


def settle(norms: Iterable[Norm]) -> dict[Norm, float]:
    """Catch up with weights that may have jumped, where a norm `follows`. One read, if none has.

    Returns how many times its target each norm was found to be, at least; 1 for next to nothing.
    """
    jobs = _jobs(norms)
    states = next_states([job._replace(iterations=2) for job in jobs.values()])
    ratios = []
    for (norm, job), state in zip(jobs.items(), states, strict=True):
        target, spec, weight = norm.target.detach(), job.spec, job.weight
        now, better = (
            spec.factor(weight, spec.sigma(weight, v.to(weight.device), job.moderate), target, None)
            for v in (job.state.vectors, state.vectors)
        )
        ratios.append(now / better if spec.chunks == 1 else (now / better).amax(0, True))
    found = {
        norm: ratio if ratio > _CLOSE else 1.0
        for norm, ratio in zip(jobs, _read(ratios), strict=True)
    }
    for (norm, job), state in zip(jobs.items(), states, strict=True):
        if norm.follows and found[norm] > _FAR:
            norm.converge(job.weight)
        elif norm.follows and found[norm] > 1:
            _store([(job, state)])
    return found
