"""Making a model apply an average for good, by overwriting its raw tensors and its norms' state."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from normparam._torch.wrappers import local, whole
from normparam.averaging.tracked import Inventory, Tracked
from normparam.averaging.tracker import Tracker
from normparam.linalg.matrix import autocast_off, on_host
from normparam.weights.computed import Computed, refit_all, refresh_all


def _applies(computed: Computed, value: Tensor) -> bool:
    got, wanted = on_host(whole(computed.read())), on_host(whole(value))
    tolerance = max(1e-5, 2 * torch.finfo(value.dtype).eps)
    return bool((got - wanted).norm() <= tolerance * wanted.norm())


def _sources_of(tracker: Tracker, model: nn.Module) -> Mapping[str, Tracked]:
    own = tracker.inventory if model is tracker.model else Inventory(model, tracker.options.folded)
    return {each.name: each for each in own.tensors}


@autocast_off()
@torch.no_grad()
def write_average(
    tracker: Tracker, index: int, model: nn.Module, retarget: bool = False
) -> list[str]:
    """Overwrite the live `model`, or a copy of it. Returns the weights that it cannot reproduce.

    With `retarget`, a certified norm's target gives way to the average's bound.
    """
    tensors, chosen = _sources_of(tracker, model), tracker.stored if tracker.started else []
    computed = {each: own for each in chosen if (own := tensors[each.name].computed)}
    for tracked, own in computed.items():
        if reason := own.unwritable():
            raise TypeError(
                f"{tracked.name} {reason}, so the average cannot be assigned to it. Add one, or "
                "build the ModelAverage with remove_wn_wrapper=False."
            )
    values = {each: each.placed(tracker.value(each, index)) for each in computed}
    for tracked, own in computed.items():
        own.write(values[tracked])
    # Plain tensors go last: where one is also a computed weight's raw tensor, it wins.
    for tracked in chosen:
        if tracked not in computed:
            local(tensors[tracked.name].raw()).copy_(tracker.value(tracked, index, cast=False))
    if chosen:
        refit_all(model.modules())
    for own in computed.values():
        own.hold(retarget)
    refresh_all(model.modules())
    torch.clear_autocast_cache()  # which holds casts of the old weights
    return [each.name for each, own in computed.items() if not _applies(own, values[each])]
