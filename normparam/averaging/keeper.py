"""What every trainer's callback does with its average, whichever trainer calls it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from normparam._torch.modules import Load
from normparam._torch.wrappers import sharded_like, whole
from normparam.averaging import saving, swapping
from normparam.averaging.model_average import ModelAverage, refresh, tracker_of


class Keeper:
    """Builds the average late, lends it for evaluation, and saves it apart from the model."""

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
            tracker, load = tracker_of(self.average), Load({}, "", [], [], [], lambda: None)
            own = saving.own_state(tracker)
            for key, value in self.loaded.items():
                like = own.get(key, value)
                load.state[key] = sharded_like(value.to(like.device), like)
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
                with swapping.as_live(tracker_of(self.average), 0):
                    yield
            else:
                yield
        finally:
            if inside and self.average is not None:
                self.swap_in(self.average.module)

    def state(self) -> dict[str, Tensor]:
        """The averages and their clock, whole. With a sharded model every rank must ask."""
        if self.loaded or self.average is None:
            return dict(self.loaded)
        return {
            key: whole(value) for key, value in saving.own_state(tracker_of(self.average)).items()
        }
