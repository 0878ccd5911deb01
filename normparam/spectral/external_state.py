"""Advancing state that is held outside its module, as `functional_call` and TorchRL hold it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.lists import members_of, originals_of
from normparam.linalg.batched import Job, caught_up, store
from normparam.linalg.state import State
from normparam.spectral.norm import Norm


def jobs_outside(model: nn.Module, given: Mapping[str, Tensor]) -> dict[str, Job]:
    """A job for each norm, by its path. A parameter that is not `given` is read from the model."""
    own: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own.update(model.named_buffers(remove_duplicate=False))
    for name in given:
        if name not in own:
            raise ValueError(
                f"The model has no tensor named {name!r}. "
                "Pass dicts made from this model's named_parameters() and named_buffers()."
            )
    # By identity, since a tied tensor is given under one name only.
    values = {id(own[name]): value for name, value in given.items()}

    def read(tensor: Tensor) -> Tensor:
        return values.get(id(tensor), tensor).detach()

    jobs = {}
    for path, plist in model.named_modules():
        members = members_of(plist) if isinstance(plist, ParametrizationList) else []
        for index, norm in enumerate(members):
            if not (isinstance(norm, Norm) and norm.tracks):
                continue
            inputs = tuple(map(read, originals_of(plist)))
            for member in members[:index]:
                tensors = [*member.named_parameters(), *member.named_buffers()]
                copies = {name: read(tensor).clone() for name, tensor in tensors}
                inputs = (torch.func.functional_call(member, copies, inputs),)
            names = [f"{path}.{index}.{field}" for field in State._fields]
            if any(name not in given for name in names):
                raise ValueError(
                    f"buffers lacks the state of {path}. Pass dict(model.named_buffers()), whole."
                )
            state = State(*[given[name] for name in names])
            jobs[f"{path}.{index}"] = Job(
                norm.spec, inputs[0], state, norm.n_power_iterations, norm.moderate
            )
    return jobs


def advance_outside(model: nn.Module, tensors: Any, converge: bool) -> None:
    """Advance the state among `tensors` in place, once for each index of their stacked axes."""
    flat = tensors.flatten_keys(".") if hasattr(tensors, "flatten_keys") else tensors
    given: dict[str, Tensor] = dict(flat.items())
    own = dict(model.named_buffers(remove_duplicate=False))
    stacks: tuple[int, ...] = ()
    for name in given.keys() & own.keys():
        if name.rpartition(".")[2] in State._fields:
            stacks = given[name].shape[: given[name].ndim - own[name].ndim]
            if 0 in given[name].stride():  # expanded from one model's, but each needs its own
                given[name].data = given[name].data.contiguous()
    jobs = [
        job
        for index in itertools.product(*map(range, stacks))
        for job in jobs_outside(model, {name: t[index] for name, t in given.items()}).values()
    ]
    if not converge:
        states = caught_up(dict(enumerate(jobs)))
        return store([jobs[at].state for at in states], states.values())
    for job in jobs:
        fresh = job.spec.converged(job.weight, job.state.vectors.shape[-2])
        for buffer, value in zip(job.state, fresh, strict=True):
            buffer.data.copy_(value)
    return None
