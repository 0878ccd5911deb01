"""What every trainer's callback does with its average, whichever trainer calls it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from normparam import migrate
from normparam._checks import not_allowed
from normparam._torch.wrappers import gathered, local, placed
from normparam.averaging import saving, swapping
from normparam.averaging.average import ModelAverage, open_swap_of, tracker_of
from normparam.averaging.tracked import reshard
from normparam.checkpoints.native import SETTINGS_KEY
from normparam.weights.computed import computed_in

Save = Literal["average", "live"] | None
Evaluate = bool | Literal["both"]
_SAMPLE = 64


def check_choices(save: object, evaluate: object) -> Evaluate:
    """Raise unless both are known. Returns the second in plain form."""
    if save not in ("average", "live", None):
        raise not_allowed("save", save, '"average" or "live"')
    if isinstance(evaluate, str) and evaluate != "both":
        raise not_allowed("evaluate_average", evaluate, 'True, False or "both"')
    return "both" if evaluate == "both" else bool(evaluate)


@contextlib.contextmanager
def shadowed(owner: Any, name: str, value: object) -> Iterator[None]:
    """Inside the block, this object has another value for an attribute or a method."""
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        own.pop(name, None)
        own.update(before)


def to_eval_point(optimizers: Iterable[Any]) -> list[Any]:
    """Call `eval` on schedule-free optimizers, and return those.

    That moves the live weights, so it must not wait until the model holds an average.
    """
    found = [each for each in optimizers if callable(getattr(each, "eval", None))]
    for optimizer in found:
        optimizer.eval()
    return found


def _sample(model: nn.Module) -> list[Tensor]:
    reshard(model.modules())
    flats = (local(parameter).detach().flatten() for parameter in model.parameters())
    return [flat[:: len(flat) // _SAMPLE + 1].to("cpu", copy=True) for flat in flats]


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
        self._left: list[Tensor] | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate.callback_core(state))

    def ready(self, model: nn.Module) -> ModelAverage:
        """The average, built only now that the model is on its devices and has its weights."""
        if self.average is None or self.average.module is not model:
            self.average = ModelAverage(model, **self.arguments)
        if self.loaded:
            loaded, average = self.loaded, self.average
            self.loaded, self.average = {}, None  # if it does not fit
            average.without_model().load_state_dict(loaded)
            self.average = average
        tracker_of(self.average).inventory.reshard()  # an evaluation leaves FSDP2's root gathered
        return self.average

    def attach(self, model: nn.Module, optimizer: Optimizer) -> None:
        self.detach()
        self._handle = self.ready(model).attach(optimizer)

    def detach(self) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._handle = None

    def note_weights(self) -> None:
        """The trainer hands the model back to its user, who may load other weights into it."""
        self._left = None if self.average is None else _sample(self.average.module)

    def forget_weights(self) -> None:
        self._left = None

    def is_of(self, model: nn.Module) -> bool:
        """Whether the average is of this model, with the weights that were noted if any were."""
        if self.average is None or self.average.module is not model:
            return False
        if self._left is None or open_swap_of(self.average).is_open:
            return True
        now = _sample(model)
        return len(now) == len(self._left) and all(
            new.shape == old.shape and torch.allclose(new, old.to(new), 0, 0, equal_nan=True)
            for new, old in zip(now, self._left, strict=True)
        )

    def swap(self, is_in: bool) -> None:
        """Have the model apply the first average, or its own weights again."""
        if self.average is not None:
            open_swap_of(self.average).set(is_in)

    def evaluating(self) -> contextlib.AbstractContextManager[None]:
        assert self.average is not None
        return open_swap_of(self.average).kept(True)

    @contextlib.contextmanager
    def saving(self, index: int | None) -> Iterator[None]:
        """The model holds that average, or its own weights, in a form that can be saved."""
        with contextlib.ExitStack() as undo:
            if self.average is not None:
                undo.enter_context(open_swap_of(self.average).kept(False))
                if index is not None:
                    undo.enter_context(swapping.as_live(tracker_of(self.average), index, True))
            yield

    def state(self, wanted: bool = True) -> dict[str, Tensor]:
        """The averages and their clock. Every rank must ask, even if it has not `wanted` them."""
        if self.loaded or self.average is None:
            return dict(self.loaded)
        return gathered(saving.own_state(tracker_of(self.average)), wanted)

    def live_state(self, wanted: bool) -> dict[str, Tensor]:
        """Likewise, all of the live model that `saving` an average overwrites."""
        assert self.average is not None
        tracker = tracker_of(self.average)
        tracker.inventory.reshard()
        behind = {id(t) for each in tracker.stored for t in (*each.raws(), *each.parameters())}
        normalized = (layer for layer in tracker.inventory.modules if computed_in(layer))
        behind.update(id(buffer) for layer in normalized for buffer in layer.buffers())
        state = {
            key: value.detach()
            for key, value in tracker.model.state_dict(keep_vars=True).items()
            # Our norms' settings go with their state.
            if id(value) in behind or ("parametrizations." in key and key.endswith(SETTINGS_KEY))
        }
        return gathered(state, wanted)


def load_live(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Put back what `CallbackCore.live_state` gave."""
    if not state:
        return
    own = model.state_dict()
    if extra := [key for key in state if key not in own]:
        raise RuntimeError(
            f"The checkpoint has {extra[0]}, which the model lacks. Build it as it was saved."
        )
    model.load_state_dict(placed(state, own), strict=False)
