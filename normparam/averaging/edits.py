"""Keeping in the average what a user has done to an averaged model's tensors."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from normparam._torch.wrappers import local
from normparam.averaging.tracked import Tracked
from normparam.averaging.tracker import Tracker


def is_editable(tracked: Tracked) -> bool:
    """A quantizer's range is, like a cache, the live model's, though any forward pass moves it."""
    raw = local(tracked.identity).data
    is_range = tracked.policy == "live" and hasattr(tracked.layer, "calculate_qparams")
    return tracked.is_dense and type(raw) is Tensor and not raw.is_meta and not is_range


def merged_in(layers: Iterable[nn.Module]) -> list[nn.Module]:
    """Those that have added an adapter to their weight, which the average would then add again."""
    return [layer for layer in layers if getattr(layer, "merged", None) is True]


def keep(tracker: Tracker, index: int, edits: Mapping[Tracked, tuple[Tensor, Tensor]]) -> set[str]:
    """Keep the entries that differ between each tensor's old and new values, all or nothing.

    Returns the names of the tensors that have any.
    """
    changes = {}
    for tracked, (old, new) in edits.items():
        if new.shape != old.shape and tracked.policy != "live":  # a layer may regrow its mask
            raise ValueError(
                f"{tracked.name} was given the shape {tuple(new.shape)}, and the average has "
                f"{tuple(old.shape)}. Change values only."
            )
        old = old.to(new) if new.shape == old.shape else new
        changed = (new != old) & ~(new.isnan() & old.isnan())
        if tracker.inventory.on_any_rank(changed.any().float()):
            # An entry that was left alone keeps the precision that the model lacks.
            own = tracker.value(tracked, index, cast=False)
            changes[tracked] = torch.where(changed.to(own.device), new.to(own), own)
    tracker.edit(changes, index, "The edited model")
    return {tracked.name for tracked in changes}


def is_rounding(new: Tensor, old: Tensor) -> bool:
    """Whether it is only what a merge and an unmerge leave, as loralib's `eval` and `train` do."""
    if new.shape != old.shape or not new.is_floating_point():
        return False
    return bool((new - old).norm() <= 4 * torch.finfo(new.dtype).eps * old.norm())


def check_takes_edit(tracker: Tracker, index: int, weight: Tracked) -> None:
    clock = tracker.clock
    if not weight.raw().requires_grad:
        raise ValueError(
            f"{weight.name} is frozen. To change it, use `with average.editing() as model:`."
        )
    if clock.kept(tracker.options, clock.updates + 1)[index] == 0:
        raise ValueError(
            f"The next update would replace {weight.name} with the live weight. To go on from a "
            "saved average, call load_average(state_dict, num_updates=...)."
        )
