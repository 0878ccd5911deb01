"""Members of a parametrization list: what ours promise, two stand-ins, and running a list."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.lists import members_of, originals_of
from normparam._torch.modules import Notified, in_mode
from normparam._torch.wrappers import sharded_like, whole
from normparam._undo import Undo
from normparam.linalg.matrix import no_autocast


class OwnMember(Notified):
    """What the tools for any model may ask of one of our parametrizations."""

    gain = 1.0
    """The constant that it multiplies by, apart from any norm."""

    def check_layer(self, layer: nn.Module) -> None:
        """Raise if the layer has changed so that the weight is no longer what it promises."""

    def lend_fresh_state(self, undo: Undo, always: bool) -> None:
        """Until `undo`, hold state that fits the weight: if that may have moved, or `always`."""

    def refit(self, *, always: bool = False) -> None:
        """Converge on the weight if it has been overwritten, or `always`."""

    def hold_input(self, retarget: bool) -> None:
        """Leave the input's norm as it is, until the weight next moves.

        A certified norm holds no estimate. It can only `retarget`: give up its target for that.
        """


class Passthrough(nn.Module):
    """A member that does nothing."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight.clone()


class Constant(nn.Module):
    """A member that ignores its input."""

    value: Tensor

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.register_buffer("value", value, persistent=False)

    def forward(self, *originals: Tensor) -> Tensor:
        return self.value.to(originals[-1].dtype)  # FSDP2 may compute in another dtype


def ours_in(plist: ParametrizationList) -> list[OwnMember]:
    return [member for member in members_of(plist) if isinstance(member, OwnMember)]


def up_to_date(plists: Iterable[ParametrizationList], always: bool = False) -> Undo:
    """A block inside which these lists give the weights that their next use would."""
    with Undo() as undo:
        for plist in plists:
            for member in ours_in(plist):
                member.lend_fresh_state(undo, always)
        return undo.handed_on()


def evaluate(plist: ParametrizationList, stop: int | None = None) -> Tensor:
    """What the list's first `stop` members give in eval mode, detached. Nothing is written."""
    originals = originals_of(plist)
    if stop == 0:
        return originals[0].detach()
    members = members_of(plist)[:stop]
    # Another author's parametrization may not know sharded tensors, so it is given whole ones.
    gather = not all(isinstance(member, OwnMember) for member in members)
    modules = [module for member in members for module in member.modules()]
    with torch.no_grad(), no_autocast(originals[0].device), in_mode(modules, False):
        values = [whole(original) for original in originals] if gather else originals
        for member in members:
            values = [member(*values)]
        return (sharded_like(values[0], originals[-1]) if gather else values[0]).detach()
