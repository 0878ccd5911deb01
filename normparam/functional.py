"""Spectral normalization as pure functions: nothing here keeps state or installs a hook."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._checks import check_count, check_positive
from normparam._torch.lists import members_of, originals_of
from normparam.linalg.batched import Job, next_states
from normparam.linalg.matrix import check_weight, sides
from normparam.linalg.spec import NormSpec
from normparam.linalg.state import State
from normparam.spectral.norm import Norm

__all__ = ["advance_buffers", "init_state", "normalize", "power_step"]


def _check_state(weight: Tensor, state: Tensor, dim: int) -> None:
    check_weight(weight, dim)
    size = min(sides(weight.shape, dim))
    if state.ndim != 2 or state.shape[1] != size or not min(size, 1) <= state.shape[0] <= size:
        raise ValueError(
            f"State of shape {tuple(state.shape)} does not fit a weight of shape "
            f"{tuple(weight.shape)} with dim={dim}. Make it with init_state(weight, dim={dim})."
        )


def init_state(weight: Tensor, *, dim: int = 0, block_size: int = 8) -> Tensor:
    """Converged state for `weight`: its leading singular vectors on the short side, as rows.

    The state is at least float32. No random number is drawn from the global generator.

    Args:
        weight: a floating-point or complex tensor.
        dim: the axis that forms the matrix's rows; the rest are flattened.
        block_size: how many vectors to track, at most the short side.

    >>> init_state(torch.ones(100, 30)).shape
    torch.Size([8, 30])
    """
    check_weight(weight, dim)
    return NormSpec(dim).converged(weight, check_count("block_size", block_size)).vectors


def power_step(weight: Tensor, state: Tensor, *, dim: int = 0) -> Tensor:
    """New state after one block iteration on `weight`. A non-finite weight leaves it as it was.

    On a fixed weight, the estimate of the norm never falls.
    """
    _check_state(weight, state, dim)
    blank = NormSpec(dim).blank_state(weight, 1)
    # No weight has a fingerprint of NaN, so every finite one counts as moved.
    start = State(state.detach().clone(), blank.fingerprint * torch.nan, blank.correction)
    return next_states([Job(NormSpec(dim), weight.detach(), start)])[0].vectors


def normalize(
    weight: Tensor, state: Tensor, target: Tensor | float = 1.0, *, dim: int = 0, clip: bool = False
) -> Tensor:
    """`weight * target / sigma`, differentiable to any order in the weight and the target.

    For any state, the result's norm lies between `target` and `target * sqrt(short side)`; for
    converged state it is `target`. With `clip`, a weight under the target is returned unchanged.

    >>> weight = torch.diag(torch.tensor([4.0, 1.0]))
    >>> normalize(weight, init_state(weight)).diagonal()
    tensor([1.0000, 0.2500])
    """
    _check_state(weight, state, dim)
    if not isinstance(target, Tensor):
        target = check_positive("target", target)
    return NormSpec(dim, clip).apply(weight, state, target)


def advance_buffers(
    model: nn.Module, params: Mapping[str, Tensor], buffers: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """A copy of `buffers` whose spectral-norm state has followed `params` by one advance.

    Nothing is written: `model` only says where the parametrizations are. As in
    `functional_call`, a parameter that is left out is read from the model. Works under `vmap`.

    Args:
        model: the module that `functional_call` is given.
        params: the parameters after the update, by name.
        buffers: the buffers before it, by name.
    """
    own: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    own.update(model.named_buffers(remove_duplicate=False))
    given = {**params, **buffers}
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

    jobs, keys = [], []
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
            if any(name not in buffers for name in names):
                raise ValueError(
                    f"buffers lacks the state of {path}. Pass dict(model.named_buffers()), whole."
                )
            state = State(*[buffers[name] for name in names])
            jobs.append(Job(norm.spec, inputs[0], state, norm.n_power_iterations, norm.moderate))
            keys += names
    # Cloned, because a group's results are views of one tensor.
    fresh = [tensor.clone() for state in next_states(jobs) for tensor in state]
    return {**buffers, **dict(zip(keys, fresh, strict=True))}
