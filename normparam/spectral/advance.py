"""Running the pure step on live norms: to store its result, or to see whether they are stale."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from normparam._torch.runtime import foreach_copy_, is_eager
from normparam._torch.wrappers import is_sharded
from normparam.linalg.batched import Job, next_states
from normparam.spectral.sharded import operator_for

if TYPE_CHECKING:
    from normparam.spectral.norm import Norm

STALE = 1.05
"""State is called stale when the layer's norm is this many times its target."""
_CHECKED = "normparam: checked"


def _jobs(norms: Iterable[Norm]) -> dict[Norm, Job]:
    jobs = {}
    for norm in norms:
        weight = norm.current_input() if norm.tracks else None
        if weight is not None and not weight.is_meta and weight.numel():
            operator = operator_for(norm.spec, weight) if is_sharded(weight) else None
            iterations = norm.n_power_iterations
            jobs[norm] = Job(norm.spec, weight, norm.state(), iterations, norm.moderate, operator)
    return jobs


def advance_norms(norms: Iterable[Norm]) -> None:
    """Step each norm whose weight has moved. Sharded ranks must pass them in the same order."""
    jobs = list(_jobs(norms).values())
    # One dtype and device to a call, or CUDA copies tensor by tensor.
    copies: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
    for job, state in zip(jobs, next_states(jobs), strict=True):
        vectors = job.state.vectors
        buffers, values = copies.setdefault((vectors.device, vectors.dtype), ([], []))
        # Through `.data`: a graph that saved a buffer must not be invalidated by a masked no-op.
        buffers += [buffer.data for buffer in job.state]
        values += state
    for buffers, values in copies.values():
        foreach_copy_(buffers, values)


def _unchecked_root(norm: nn.Module) -> nn.Module | None:
    """The module whose `train` the user called, unless this call has asked already."""
    frame, outermost = inspect.currentframe(), None
    while frame is not None:
        if frame.f_code.co_name == "train":
            arguments = frame.f_locals
            if isinstance(arguments.get("self"), nn.Module) and "mode" in arguments:
                outermost = arguments
        elif outermost is not None and frame.f_code.co_name != "eval":
            break
        frame = frame.f_back
    if outermost is None or _CHECKED in outermost:
        return None
    outermost[_CHECKED] = True  # a note among the call's locals ends exactly when the call does
    root: nn.Module = outermost["self"]
    return root


def _is_readable(norm: Norm) -> bool:
    # A sharded weight is not: one rank alone may call `eval`, and must not wait for the others.
    place = norm.place()
    return place is not None and all(map(is_eager, place[0].parameters()))


def warn_if_stale(norm: Norm, kind: type[Norm]) -> None:
    """Check every `kind` of the model that is going into eval mode, with one read of the device."""
    root = _unchecked_root(norm)
    norms = [m for m in root.modules() if isinstance(m, kind)] if root is not None else []
    jobs = _jobs(each for each in norms if not each.warned and _is_readable(each))
    states = next_states([job._replace(iterations=2) for job in jobs.values()])
    flags = []
    for (each, job), state in zip(jobs.items(), states, strict=True):
        target, spec, weight = each.target.detach(), job.spec, job.weight
        now, better = (
            spec.factor(weight, spec.sigma(weight, v.to(weight.device), job.moderate), target, None)
            for v in (job.state.vectors, state.vectors)
        )
        flags.append(now > STALE * better)
    found = torch.cat([flag.to(flags[0].device) for flag in flags]).tolist() if flags else []
    for each, stale in zip(jobs, found, strict=True):
        if stale:
            each.warned = True
            warnings.warn(
                f"{each.label} was changed by something other than an optimizer (an EMA, a copy, "
                "an edit), so its spectral-norm state no longer fits and its norm exceeds the "
                "target. Call normparam.advance(model, converge=True).",
                stacklevel=3,
            )
