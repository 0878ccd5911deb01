"""What every trainer's callback does with its average, whichever trainer calls it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from normparam._torch.modules import Load
from normparam._torch.wrappers import is_sharded, sharded_like, whole
from normparam.averaging.io import saving
from normparam.averaging.model_average import ModelAverage, refresh, tracker_of
from normparam.averaging.use import swapping


class CallbackCore:
    """Builds the average late, swaps it in for evaluation, and saves it apart from the model."""

    def __init__(self, **arguments: Any) -> None:
        self.arguments = arguments
        named = dict.fromkeys(("include", "exclude"))  # these need the model
        ModelAverage(nn.Identity(), **{**arguments, **named, "buffers": "copy"})  # fail early
        self.average: ModelAverage | None = None
        self.loaded: Mapping[str, Tensor] = {}
        """State that waits for the average to be built."""
        self._handle: RemovableHandle | None = None
        self._swap: contextlib.ExitStack | None = None

    def ready(self, model: nn.Module) -> ModelAverage:
        """The average, built only now that the model is on its devices and has its weights."""
        if self.average is None or self.average.module is not model:
            self.average = ModelAverage(model, **self.arguments)
        if self.loaded:
            tracker = tracker_of(self.average)
            state = _placed(self.loaded, saving.own_state(tracker))
            load = Load(state, "", [], [], [], lambda: None)
            saving.load_own(tracker, load)
            self.loaded = {}
            faults = [f"It lacks {key}." for key in load.missing]
            faults += [f"It has an extra {key}." for key in load.unexpected]
            if faults := load.errors or faults:
                self.average = None
                raise RuntimeError(
                    f"The checkpoint's average does not fit. {faults[0]} Give the callback the "
                    "arguments that it was saved with."
                )
            refresh(self.average)
        return self.average

    def attach(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.detach()
        self._handle = self.ready(model).attach(optimizer)

    def detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._handle = None

    def swap_in(self, model: nn.Module) -> None:
        """Have the model apply the first average, if there is one yet, until `swap_out`."""
        if self._swap is None and (self.average is not None or self.loaded):
            swap = contextlib.ExitStack()
            swap.enter_context(self.ready(model).swapped())
            self._swap = swap

    def swap_out(self) -> None:
        swap, self._swap = self._swap, None
        if swap is not None:
            swap.close()

    @contextlib.contextmanager
    def evaluating(self, model: nn.Module) -> Iterator[None]:
        inside = self._swap is not None
        self.swap_in(model)
        try:
            yield
        finally:
            if not inside:
                self.swap_out()

    @contextlib.contextmanager
    def saving(self, average: bool) -> Iterator[None]:
        """The model holds its own weights, or the `average`, in a form that can be saved."""
        inside = self._swap is not None
        self.swap_out()
        try:
            if average and self.average is not None:
                with swapping.as_live(tracker_of(self.average), 0, in_place=True):
                    yield
            else:
                yield
        finally:
            if inside and self.average is not None:
                self.swap_in(self.average.module)

    def state(self, wanted: bool = True) -> dict[str, Tensor]:
        """The averages and their clock. Every rank must ask, even if it has not `wanted` them."""
        if self.loaded or self.average is None:
            return dict(self.loaded)
        return _gathered(saving.own_state(tracker_of(self.average)), wanted)

    def live_state(self, wanted: bool) -> dict[str, Tensor]:
        """Likewise, all of the live model that `saving` an average overwrites."""
        assert self.average is not None
        tracker = tracker_of(self.average)
        tracker.inventory.reshard()
        behind = {id(p) for r in tracker.stored for p in r.source.parameters()}
        state = {
            key: value.detach()
            for key, value in tracker.model.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor)
            and (id(value) in behind or not isinstance(value, nn.Parameter))
        }
        return _gathered(state, wanted)


def _gathered(state: Mapping[str, Tensor], wanted: bool) -> dict[str, Tensor]:
    """Whole tensors. Gathered ones leave the device one by one, as they would not all fit."""
    found = ((k, whole(v), is_sharded(v)) for k, v in state.items())
    return {key: value.cpu() if sharded else value for key, value, sharded in found if wanted}


def _placed(state: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        key: sharded_like(value.to(like[key].device), like[key]) if key in like else value
        for key, value in state.items()
    }


def load_live(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Put back what `CallbackCore.live_state` gave."""
    if not state:
        return
    own = model.state_dict()
    if extra := [key for key in state if key not in own]:
        raise RuntimeError(
            f"The checkpoint has {extra[0]}, which the model lacks. Build it as it was saved."
        )
    model.load_state_dict(_placed(state, own), strict=False)
