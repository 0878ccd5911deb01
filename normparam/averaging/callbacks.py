"""What every trainer's callback does with its average, whichever trainer calls it."""

from __future__ import annotations

import contextlib
import functools
import re
import types
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from normparam import migrate
from normparam._checks import not_allowed
from normparam._torch.wrappers import gathered, local, placed
from normparam._undo import Undo, same_random_numbers, set_aside
from normparam.averaging import saving, writing
from normparam.averaging.average import ModelAverage, open_swap_of, tracker_of
from normparam.averaging.choosing import name_of
from normparam.spectral.sync import loaders, triggers
from normparam.weights.changes import checksum
from normparam.weights.computed import computed_in
from normparam.weights.copying import attributes_of
from normparam.weights.native import SETTINGS_KEY

Save = Literal["average", "live"] | None
Evaluate = bool | Literal["both"] | None
TWIN = re.compile(r"(?<![^_/])average(?:-(\d+))?_")
"""What an average's metric has in its name, and its live twin lacks."""


def modes(save: Save, evaluate: Evaluate, usual: Save) -> tuple[Save, Evaluate]:
    """Both choices, checked and filled in. `usual` is what is saved if both are left out."""
    if save not in ("average", "live", None):
        raise not_allowed("save", save, '"average" or "live"')
    if isinstance(evaluate, str) and evaluate != "both":
        raise not_allowed("evaluate_average", evaluate, 'True, False or "both"')
    if evaluate is None:
        evaluate = (save or usual) == "average" or "both"
    evaluate = "both" if evaluate == "both" else bool(evaluate)
    return save or ("average" if evaluate is True else "live"), evaluate


def other_model_saved(metric: str, scored: str, saved: str) -> ValueError:
    return ValueError(
        f"The best checkpoint would be chosen by {metric}, which seems to score the {scored} "
        f'model, but would hold the {saved} one. Pass save="average" or save="live" to '
        "ModelAverageCallback to say which you want."
    )


def twin_of(start: str, rest: str, index: int, metrics: Container[str]) -> str:
    """An average's name for the metric `start + rest`, which none of the live `metrics` has."""
    name = f"{start}{name_of(index)}_{rest}"
    return f"{start}average-{index}_{rest}" if name in metrics else name


def wrap_method(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """From now on, send this object's method through `around(owner, method, ...)`. Only once."""
    done = vars(owner).setdefault("_normparam_wrapped", set())
    if name not in done:
        method = getattr(owner, name)
        setattr(owner, name, functools.wraps(method)(functools.partial(around, owner, method)))
        done.add(name)


@contextlib.contextmanager
def isolated(model: nn.Module, device: torch.device) -> Iterator[Undo]:
    """For an extra evaluation: it leaves no trace in the layers' attributes or in a generator."""
    with same_random_numbers([device]), Undo() as undo:
        helpers: dict[int, Any] = {}  # such as meters and schedulers
        for layer in model.modules():
            set_aside(undo, layer, own := attributes_of(layer))
            helpers |= {id(each): each for each in own.values() if not callable(each)}
        for each in helpers.values():
            if not isinstance(each, Tensor | types.ModuleType):
                set_aside(undo, each)
        yield undo


def to_eval_point(optimizers: Iterable[Any], model: nn.Module) -> list[Any]:
    """Call `eval` on schedule-free optimizers, and return those.

    That moves the live weights, so it must not wait until the model holds an average.
    """
    found = [each for each in optimizers if callable(getattr(each, "eval", None))]
    for optimizer in found:
        optimizer.eval()
    if found:  # as scoring the live weights would have done
        loaders.check(model)
    return found


def _widened(weight: Tensor, way: torch.dtype) -> Tensor:
    return weight.to(way).float() if weight.is_floating_point() else weight


class CallbackCore:
    """Builds the average late, swaps it in for evaluation, and saves it apart from the model."""

    def __init__(self, **arguments: Any) -> None:
        self.arguments = arguments
        named = dict.fromkeys(("include", "exclude"))  # these need the model
        ModelAverage(nn.Identity(), **{**arguments, **named, "buffers": "copy"})  # fail early
        self.average: ModelAverage | None = None
        self.loaded: Mapping[str, Tensor] = {}
        """State that waits for the average to be built."""
        self.optimizer: Optimizer | None = None
        self.has_stepped = False
        """Set by each step of that optimizer."""
        self.noted: list[set[int]] | None = None
        """Outside training: the checksums of the weights that the average belongs to."""
        self._handles: list[RemovableHandle] = []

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
        self._handles = [
            self.ready(model).attach(optimizer),
            triggers.after_each_step(triggers.innermost(optimizer), self._on_step),
        ]
        self.optimizer, self.has_stepped, self.noted = optimizer, False, None

    def _on_step(self, overflow: Tensor | None) -> None:
        self.has_stepped = True

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self.optimizer = None

    @property
    def count(self) -> int:
        return 0 if self.average is None else tracker_of(self.average).count

    def _weights(self) -> list[Tensor]:
        assert self.average is not None
        tracker = tracker_of(self.average)
        tracker.inventory.reshard()
        unstored = {id(each.identity) for each in tracker.tensors if each.rows is None}
        found = (each for each in tracker.model.parameters() if id(each) not in unstored)
        return [local(each).detach() for each in found]

    def note_weights(self) -> None:
        """The trainer hands the model back to its user, who may cast it or load other weights."""
        self.noted = [
            {checksum(_widened(weight, way)) for way in {weight.dtype, torch.half, torch.bfloat16}}
            for weight in self._weights()
        ]

    def is_of(self, model: nn.Module) -> bool:
        """Whether the average is of this model, with the weights that were noted if any were."""
        if self.average is None or self.average.module is not model:
            return False
        if self.noted is None or open_swap_of(self.average).index is not None:
            return True
        now = [checksum(_widened(weight, weight.dtype)) for weight in self._weights()]
        is_same = len(now) == len(self.noted) and all(map(set.__contains__, self.noted, now))
        return not tracker_of(self.average).inventory.on_any_rank(torch.tensor(1.0 - is_same))

    def swap(self, index: int | None) -> None:
        """Have the model apply that average, or its own weights again."""
        if self.average is not None:
            open_swap_of(self.average).set(index)

    def evaluating(self, index: int = 0) -> contextlib.AbstractContextManager[None]:
        assert self.average is not None
        return open_swap_of(self.average).kept(index)

    @contextlib.contextmanager
    def saving(self, index: int | None, new_memory: bool = False) -> Iterator[None]:
        """The model holds that average, or its own weights, in a form that can be saved."""
        with contextlib.ExitStack() as undo:
            if self.average is not None:
                undo.enter_context(open_swap_of(self.average).kept(None))
                if index is not None:
                    tracker = tracker_of(self.average)
                    undo.enter_context(writing.for_saving(tracker, index, new_memory))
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
