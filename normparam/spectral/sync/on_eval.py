"""The check in `eval()`: one look at a model's norms, whose weights may have been replaced."""

from __future__ import annotations

import warnings

from torch import Tensor, nn

from normparam._torch.frames import mode_root_once
from normparam._torch.runtime import has_values, is_eager
from normparam._torch.wrappers import is_flattened
from normparam.linalg.batched import Job, gaps, next_states
from normparam.linalg.matrix import read_all
from normparam.linalg.state import JUMP, STILL
from normparam.spectral.base import Parametrization
from normparam.spectral.estimates import STALE
from normparam.spectral.norm import Norm
from normparam.spectral.sync import loaders, untrained
from normparam.spectral.sync.registry import registry
from normparam.weights.naming import layers_of


def _is_readable(norm: Norm) -> bool:
    # A sharded weight is not: one rank alone may call `eval`, and must not wait for the others.
    place = norm.place()
    if place is None or is_flattened(place[0]):
        return False
    return all(is_eager(p) and has_values(p) for p in place[0].parameters())


def _excesses(jobs: dict[Norm, Job]) -> list[Tensor]:
    """How many times its target each layer's norm is, at least."""
    found = []
    states = next_states([job._replace(iterations=2) for job in jobs.values()], "other")
    for (norm, job), state in zip(jobs.items(), states, strict=True):
        target, spec, weight = norm.target.detach(), job.spec, job.weight
        now, better = (
            spec.factor(weight, spec.sigma(weight, v.to(weight.device), job.moderate), target, None)
            for v in (job.state.vectors, state.vectors)
        )
        found.append((now / better).amax(0, True))
    return found


def check(module: nn.Module) -> None:
    """Bring every norm of the model whose `train` is reaching `module` up to date, or warn."""
    if (root := mode_root_once(module)) is None:
        return
    ours = {m: p for p, m in layers_of(root, insides=True) if isinstance(m, Parametrization)}
    loaders.finish_loading(root, ours)
    norms = [member for member in ours if isinstance(member, Norm) and member.place()]
    for norm in norms:
        untrained.tell_if_shard_moved(registry.record_of(norm))
    jobs = Norm.jobs(filter(_is_readable, norms))
    followed = {norm: job for norm, job in jobs.items() if norm.follows}
    others = {norm: job for norm, job in jobs.items() if not norm.follows}
    numbers = read_all([*gaps(list(followed.values())), *_excesses(others)])
    found = dict(zip([*followed, *others], numbers, strict=True))
    for norm, job in followed.items():
        # An EMA may have been lent to the model, and be taken back before `train()`.
        registry.record_of(norm).displaced = found[norm] > STILL
        if found[norm] > JUMP["other"]:
            norm.converge(job.weight)
    nearby = [norm for norm in followed if STILL < found[norm] <= JUMP["other"]]
    Norm.advance_all(nearby, "other", untrained.CATCH_UP)
    for norm in others:
        record = registry.record_of(norm)
        if found[norm] > STALE and not record.stale:
            path = ours[norm].rpartition(".")[0].replace("parametrizations.", "")
            record.stale = True
            warnings.warn(
                f"{path} has changed, and does not advance by itself, so its spectral-norm state "
                "no longer fits and its norm exceeds the target. Call "
                "normparam.advance(model, converge=True).",
                stacklevel=2,
            )
