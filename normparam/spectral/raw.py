"""Reaching the raw weights behind our parametrizations, to initialise them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.lists import lists_of, members_of, with_members
from normparam.spectral.base import Parametrization, ours_in
from normparam.weights.members import Constant, Passthrough, evaluate


@contextlib.contextmanager
def _exposed(plist: ParametrizationList) -> Iterator[None]:
    if plist.is_tensor:
        with with_members(plist, [Passthrough()]):
            yield
        return
    # There is no one raw tensor (weight norm has two), so lend what they make up.
    members = members_of(plist)
    first = next(
        index for index, member in enumerate(members) if isinstance(member, Parametrization)
    )
    before = evaluate(plist, first)
    lent = Constant(before.clone())
    with with_members(plist, [lent]):
        yield
    if not torch.equal(lent.value, before):
        with with_members(plist, members[:first]):
            plist.right_inverse(lent.value)


@contextlib.contextmanager
def _all_exposed(layers: Iterable[nn.Module]) -> Iterator[list[ParametrizationList]]:
    plists = [plist for layer in layers for plist in lists_of(layer).values() if ours_in(plist)]
    with contextlib.ExitStack() as stack:
        for plist in plists:
            stack.enter_context(_exposed(plist))
        yield plists


@contextlib.contextmanager
def raw_weights(model: nn.Module) -> Iterator[None]:
    """Inside the block, `.weight` is the raw parameter, so `nn.init` and `apply(init)` reach it.

    On leaving, the state of every weight that changed is converged afresh. Writes outside the block
    reach the layer too, but converge once each, and not on a sharded weight.

    >>> from normparam import spectral_norm
    >>> layer = spectral_norm(nn.Linear(2, 2))
    >>> with raw_weights(layer):
    ...     _ = nn.init.constant_(layer.weight, 3.0)
    >>> layer.weight.detach()
    tensor([[0.5000, 0.5000],
            [0.5000, 0.5000]])
    """
    plists: list[ParametrizationList] = []
    try:
        with _all_exposed(model.modules()) as plists:
            yield
    finally:
        for plist in plists:
            Parametrization.follower.raw_written(plist)


@contextlib.contextmanager
def unwrapped(plist: ParametrizationList) -> Iterator[Tensor]:
    """The weight as it was before our parametrizations, to read or write. `ScaledLR` is undone."""
    first = members_of(plist)[0]
    gain = first.gain if isinstance(first, Parametrization) else 1.0
    with contextlib.nullcontext() if plist.is_tensor else _exposed(plist):
        raw = (plist.original if plist.is_tensor else plist()).detach()
        value = raw if gain == 1 else raw * gain
        yield value
        if gain != 1 and not torch.equal(value, raw * gain):
            raw.copy_(value / gain)


@contextlib.contextmanager
def reinitialising(layer: nn.Module) -> Iterator[None]:
    """Run the layer's own initialiser. It means the weight after any `ScaledLR`, not before."""
    plists = list(lists_of(layer).values())
    members = [member for plist in plists for member in ours_in(plist)]
    scaled = [
        (plist.original, first.gain)
        for plist in plists
        if isinstance(first := members_of(plist)[0], Parametrization) and first.gain != 1
    ]
    for original, gain in scaled:
        original.detach().mul_(gain)
    try:
        with _all_exposed([layer]):
            yield
    finally:
        for original, gain in scaled:
            original.detach().div_(gain)
        for member in members:
            member.restart()
        for plist in plists:
            Parametrization.follower.raw_written(plist)
