"""What a parametrized layer may ask of one of our parametrizations, here called links."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.chains import links_of, originals_of
from normparam._torch.modules import Hooked, in_mode
from normparam._torch.wrappers import sharded_like, whole
from normparam.functional.matrix import no_autocast
from normparam.functional.recipe import Recipe


class Link(Hooked):
    """One of our parametrizations. The defaults suit a link with no state."""

    def _action(self) -> Recipe | float:
        """What this link does, as the state dict records it."""
        raise NotImplementedError

    def _follow(self, originals: Sequence[Tensor]) -> None:
        """The chain's raw tensors may have been replaced by other objects."""

    def _refit(self, *, always: bool = False) -> None:
        """The weight may have been overwritten: if so, or `always`, converge on it."""

    def _restart(self) -> None:
        """The weight has been initialised anew: become as if just registered."""

    def _linear(self, input: Tensor, raw: Tensor, bias: Tensor | None) -> Tensor | None:
        """`linear(input, self(raw), bias)`, if this link has a quicker way to it."""
        return None

    def _operands(self, input: Tensor, raw: Tensor) -> tuple[Tensor, Tensor] | None:
        """An input and a kernel that convolve as `input` and `self(raw)` do, if that is quicker."""
        return None


def own_links(chain: ParametrizationList) -> list[Link]:
    return [link for link in links_of(chain) if isinstance(link, Link)]


def chain_value(chain: ParametrizationList, stop: int | None = None) -> Tensor:
    """What the chain's first `stop` links give in eval mode, detached. Nothing is written."""
    originals = originals_of(chain)
    if stop == 0:
        return originals[0].detach()
    links = links_of(chain)[:stop]
    # Another author's link may not know sharded tensors, so it is given whole ones.
    gather = not all(isinstance(link, Link) for link in links)
    modules = [module for link in links for module in link.modules()]
    with torch.no_grad(), no_autocast(originals[0].device), in_mode(modules, False):
        values = [whole(original) for original in originals] if gather else originals
        for link in links:
            values = [link(*values)]
        return (sharded_like(values[0], originals[-1]) if gather else values[0]).detach()
