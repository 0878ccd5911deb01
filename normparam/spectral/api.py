"""Adding, advancing and removing the norm of one layer or model."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm as SpectralHook

from normparam._torch import stock_norms
from normparam._torch.layer_class import base_class
from normparam._torch.lists import lists_of, members_of
from normparam._torch.modules import in_mode, parameters_of
from normparam._torch.runtime import uncompiled
from normparam.linalg.batched import step_in_place
from normparam.linalg.matrix import autocast_off
from normparam.spectral.estimates import traceable_weights
from normparam.spectral.external_state import advance_outside
from normparam.spectral.matrix_norm import SpectralNorm
from normparam.spectral.norm import Norm
from normparam.spectral.sync.registry import registry
from normparam.spectral.sync.ties import is_tied
from normparam.spectral.sync.untrained import catch_up, jobs_of
from normparam.weights.copying import restore_order

M = TypeVar("M", bound=nn.Module)


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
    **options: Any,
) -> M:
    """Register `SpectralNorm(dim=dim, **options)` on `module.<name>`, and return the module.

    It takes the arguments of torch's function. `eps` has no effect, because nothing here divides
    by a small number: see `SpectralNorm` for the rest.

    >>> layer = spectral_norm(nn.Linear(4, 4), target=0.9, clip=True)
    """
    try:
        member = SpectralNorm(dim=dim, n_power_iterations=n_power_iterations, **options)
    except ValueError as error:
        raise ValueError(f"{base_class(module).__name__}.{name}: {error}") from None
    parametrize.register_parametrization(module, name, member)
    return module


@autocast_off()
def remove_spectral_norm(module: M, name: str = "weight") -> M:
    """Replace `module.<name>` by the plain parameter that it applies now, and return the module.

    Every parametrization of that tensor is folded in. The parameter stays the same object, so
    optimizers remain valid, unless another layer is tied to it: then this layer gets a new one,
    and the other is unchanged. torch's own spectral norms are removed too.
    """
    plist = lists_of(module).get(name)
    if isinstance(stock_norms.hooks_of(module).get(name), SpectralHook):
        restore_order(nn.utils.remove_spectral_norm(module, name), [name])
        return module
    members = [] if plist is None else members_of(plist)
    if plist is None or not any(isinstance(n, Norm) or stock_norms.is_spectral(n) for n in members):
        raise ValueError(
            f"{base_class(module).__name__}.{name} has no spectral norm to remove. "
            "Pass the layer and the name that it was registered with."
        )
    if "original" in parameters_of(plist) and is_tied(plist):
        plist.original = nn.Parameter(plist.original.detach().clone(), plist.original.requires_grad)
    catch_up(jobs_of(each for each in members if isinstance(each, Norm)), owed=False)
    with in_mode(list(plist.modules()), False):
        parametrize.remove_parametrizations(module, name, leave_parametrized=True)
    restore_order(module, [name])
    return module


def advance(model: nn.Module, *, converge: bool = False, tensors: Any = None) -> None:
    """Bring the state of every norm in `model` up to date with its weight.

    Training needs no call, and nor do copies that are moved beside it. Use it after a hand-written
    update in a step that is compiled whole, and where weights move with no optimizer and no
    backward pass at all. With sharded weights, call it on all ranks.

    Args:
        model: any module.
        converge: solve fully, rather than take one step on each weight that has moved. Use it
            after a large change. It also drops an estimate held from a checkpoint.
        tensors: the parameters and buffers that `model` is run on, if they are held outside it: a
            dict by dotted name, or a TensorDict. They may be stacked. Their state is advanced
            in place.
    """
    if converge or tensors is not None or (weights := traceable_weights(model)) is None:
        return _advance(model, converge, tensors)
    with torch.no_grad():
        return step_in_place([norm.job(w) for _, norm, w in weights if norm.tracks], "other")


@uncompiled
def _advance(model: nn.Module, converge: bool, tensors: Any) -> None:
    norms = [module for module in model.modules() if isinstance(module, Norm)]
    for record in filter(None, map(registry.records.get, norms)):
        record.checked_at = None  # one step may not be enough
    if tensors is not None:
        return advance_outside(model, tensors, converge)
    if not converge:
        return Norm.advance_all(norms, "other")
    for norm in norms:
        norm.refit(always=True)
    return None
