"""What `eval()` does: one look at all of a model's norms, whose weights may have been replaced."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

from torch import nn

from normparam._torch.runtime import frames, is_eager
from normparam._torch.wrappers import is_flattened
from normparam.spectral.advance import STALE, settle
from normparam.spectral.base import Parametrization
from normparam.spectral.sync import loaders as arrival

if TYPE_CHECKING:
    from normparam.spectral.norm import Norm

_CHECKED = "normparam: checked"


def _unchecked_root() -> nn.Module | None:
    """The module whose `train` the user called, unless this call has asked already."""
    outermost = None
    for frame in frames():
        if frame.f_code.co_name == "train":
            arguments = frame.f_locals
            if isinstance(arguments.get("self"), nn.Module) and "mode" in arguments:
                outermost = arguments
        elif outermost is not None and frame.f_code.co_name != "eval":
            break
    if outermost is None or _CHECKED in outermost:
        return None
    outermost[_CHECKED] = True  # a note among the call's locals ends exactly when the call does
    root: nn.Module = outermost["self"]
    return root


def _is_readable(norm: Norm) -> bool:
    # A sharded weight is not: one rank alone may call `eval`, and must not wait for the others.
    place = norm.place()
    if place is None or is_flattened(place[0]):
        return False
    return all(is_eager(p) and not p.is_meta for p in place[0].parameters())


def on_mode_change(kind: type[Norm]) -> None:
    """Bring every `kind` of the model that is changing mode up to date, or warn."""
    root = _unchecked_root()
    if root is None:
        return
    ours = {m: path for path, m in root.named_modules() if isinstance(m, Parametrization)}
    arrival.finish_loading(root, ours)
    norms = [m for m in ours if isinstance(m, kind) and _is_readable(m)]
    for norm, excess in settle(norms).items():
        if norm.follows:
            norm.displaced = excess > 1  # an EMA may have been lent to it, and be taken back
        elif excess > STALE and not norm.warned:
            norm.warned = True
            path = ours[norm].rpartition(".")[0].replace("parametrizations.", "")
            warnings.warn(
                f"{path} has changed, and does not advance by itself, so its spectral-norm state "
                "no longer fits and its norm exceeds the target. Call "
                "normparam.advance(model, converge=True).",
                stacklevel=3,
            )
