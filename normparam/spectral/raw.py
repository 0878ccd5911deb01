"""Reaching the raw weights behind our parametrizations, to initialise them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.chains import chains_of, links_of, relinked
from normparam.checkpoints.reading import gains
from normparam.spectral.link import Link, chain_value, own_links


class Passthrough(nn.Module):
    """A link that does nothing."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight.clone()


class Constant(nn.Module):
    """A link that ignores its input."""

    value: Tensor

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.register_buffer("value", value, persistent=False)

    def forward(self, *originals: Tensor) -> Tensor:
        return self.value.to(originals[-1].dtype)  # FSDP2 may compute in another dtype


@contextlib.contextmanager
def _exposed(chain: ParametrizationList) -> Iterator[None]:
    if chain.is_tensor:
        with relinked(chain, [Passthrough()]):
            yield
        return
    # There is no one raw tensor (weight norm has two), so lend what they make up.
    links = links_of(chain)
    first = next(index for index, link in enumerate(links) if isinstance(link, Link))
    before = chain_value(chain, first)
    lent = Constant(before.clone())
    with relinked(chain, [lent]):
        yield
    if not torch.equal(lent.value, before):
        with relinked(chain, links[:first]):
            chain.right_inverse(lent.value)


@contextlib.contextmanager
def _all_exposed(layers: Iterable[nn.Module]) -> Iterator[list[ParametrizationList]]:
    chains = [chain for layer in layers for chain in chains_of(layer).values() if own_links(chain)]
    with contextlib.ExitStack() as stack:
        for chain in chains:
            stack.enter_context(_exposed(chain))
        yield chains


@contextlib.contextmanager
def raw_weights(model: nn.Module) -> Iterator[None]:
    """Inside the block, `.weight` is the raw parameter, so `nn.init` and `apply(init)` reach it.

    Outside, `.weight` is computed on each read, and writing into it changes nothing. On leaving,
    the state of every weight that changed is converged afresh.

    >>> from normparam import spectral_norm
    >>> layer = spectral_norm(nn.Linear(2, 2))
    >>> with raw_weights(layer):
    ...     _ = nn.init.constant_(layer.weight, 3.0)
    >>> layer.weight.detach()
    tensor([[0.5000, 0.5000],
            [0.5000, 0.5000]])
    """
    links = [module for module in model.modules() if isinstance(module, Link)]
    try:
        with _all_exposed(model.modules()):
            yield
    finally:
        for link in links:
            link._refit()


@contextlib.contextmanager
def reinitialising(layer: nn.Module) -> Iterator[None]:
    """Run the layer's own initialiser. It means the weight after any `ScaledLR`, not before."""
    chains = list(chains_of(layer).values())
    links = [link for chain in chains for link in own_links(chain)]
    scaled = [
        (chain.original, gain)
        for chain in chains
        if isinstance(first := links_of(chain)[0], Link) and (gain := gains([first._action()])) != 1
    ]
    for original, gain in scaled:
        original.detach().mul_(gain)
    try:
        with _all_exposed([layer]):
            yield
    finally:
        for original, gain in scaled:
            original.detach().div_(gain)
        for link in links:
            link._restart()
