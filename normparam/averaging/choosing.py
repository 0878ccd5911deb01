"""Running all the averages: to score them and keep the best, or as an ensemble."""

from __future__ import annotations

import functools
import gc
import math
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normparam._torch.runtime import map_leaves
from normparam._undo import same_random_numbers
from normparam.averaging.attributes import has_own_modes
from normparam.averaging.copies import fresh_copy
from normparam.averaging.tracker import Tracker, outside_autograd
from normparam.averaging.writing import write
from normparam.checkpoints.snapshots import (
    LARGEST_ERROR,
    Mix,
    files_in,
    fit,
    mean_of,
    read_folder,
    read_shapes,
)
from normparam.linalg.matrix import autocast_off
from normparam.weights.computed import refresh_all
from normparam.weights.copying import fold
from normparam.weights.mean import first_difference

WIDTHS = (0.025, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25)
Score = Callable[[nn.Module], Any]


@dataclass(frozen=True, repr=False)
class Comparison:
    """The `scores` by name, the name of the `best`, and that `model`."""

    scores: dict[str, float]
    best: str
    model: nn.Module

    def __repr__(self) -> str:
        width = max(map(len, self.scores))
        rows = [
            f"{name:{width}}  {score:#11.6g}" + "  best" * (name == self.best)
            for name, score in self.scores.items()
        ]
        return "\n".join([f"{'model':{width}}  {'score':>11}", *rows])


def _average(tracker: Tracker, index: int, mix: Mix | None = None) -> nn.Module:
    """As a plain model; with the `mix` of snapshots in place of what it stores."""
    model = fresh_copy(tracker, index)[0]
    if mix is not None:
        own = model.train().state_dict()  # a layer may merge weights in eval mode
        mean = mean_of(mix, into=own)
        write([own[name] for name in mean], [*mean.values()], [*model.modules()])
    return model if tracker.options.folded else fold(model)


def _mixes(tracker: Tracker, folder: Path) -> dict[str, Mix]:
    last = tracker.own_step(folder)
    own = max((step for step, _ in files_in(folder) if step <= last), default=None)
    snapshots = read_folder(folder, own, False)
    if own is None:
        raise ValueError(
            f"{folder} has no snapshot of this run. Pass its own folder, or load the average's "
            "state first."
        )
    shapes = {each.name: each.shape for each in tracker.tensors if each.policy != "excluded"}
    if difference := first_difference(shapes, read_shapes(snapshots[-1])):
        raise ValueError(f"{snapshots[-1].path} is not of this model: {difference}. Pass its own.")
    fits = {f"width {width}": fit(snapshots, width) for width in WIDTHS}
    return {name: mix for name, (mix, error) in fits.items() if error <= LARGEST_ERROR}


def _number(value: Any) -> float:
    if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
        raise TypeError(f"score returned {value!r:.60}. Return one number, such as a mean loss.")
    return float(value)


def name_of(index: int) -> str:
    return f"average-{index}" if index else "average"


def choose(
    tracker: Tracker, score: Score, lower_is_better: bool, snapshots: str | os.PathLike[str] | None
) -> Comparison:
    if not callable(score) or isinstance(score, nn.Module):
        raise TypeError(f"score is a {type(score).__name__}. Pass a function of a model.")
    tracker.require_current()
    makers: dict[str, Callable[[], nn.Module]] = {"live": functools.partial(fold, tracker.model)}
    for index in range(tracker.count):
        makers[name_of(index)] = functools.partial(_average, tracker, index)
    for name, mix in _mixes(tracker, Path(snapshots)).items() if snapshots is not None else ():
        makers[name] = functools.partial(_average, tracker, 0, mix)
    scores: dict[str, float] = {}
    best, kept, sign = None, None, 1 if lower_is_better else -1
    for number, (name, make) in enumerate(makers.items(), 1):
        print(f"Scoring {name} ({number} of {len(makers)})", file=sys.stderr)
        with same_random_numbers(each.device for each in tracker.tensors):
            with outside_autograd():
                model = make().eval()
            with torch.no_grad():
                scores[name] = found = _number(score(model))
        if not math.isnan(found) and (best is None or sign * found < sign * scores[best]):
            best, kept = name, model
        del model
        gc.collect()  # a model that refers to itself is not freed otherwise
    if best is None or kept is None:
        raise ValueError("Every score is NaN. Check the score function and its data.")
    return Comparison(scores, best, kept.eval())


_NO_MEMORY = re.compile("out of memory|allocate memory|not enough memory|ALLOC_FAILED")


def _stack_leaves(*leaves: Any) -> Any:
    return torch.stack(leaves) if isinstance(leaves[0], Tensor) else leaves[0]


def _maps(layer: nn.Module) -> bool:
    """Not a recurrent layer, nor one that may cache or merge its weights on entering eval mode."""
    return not (has_own_modes(layer) or isinstance(layer, nn.RNNBase | nn.RNNCellBase))


@autocast_off()
def _stacked(tracker: Tracker, model: Callable[[int], nn.Module]) -> dict[str, Tensor]:
    if not tracker.options.folded:  # each average has spectral-norm state of its own
        parameters, buffers = torch.func.stack_module_state([*map(model, range(tracker.count))])
        return {**parameters, **buffers}
    tensors = {}
    for tracked in tracker.stored:
        rows = tracked.rows
        if not tracker.started or tracked.mask() is not None:
            rows = torch.stack([tracker.value(tracked, index) for index in range(tracker.count)])
        rows = rows.to(tracked.device, tracked.dtype)
        tensors[tracked.name] = rows.expand(tracker.count, *tracked.shape)
    return tensors


def run_all(
    tracker: Tracker,
    model: Callable[[int], nn.Module],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """`vmap` of the first model over the stack, or a loop over the models where that cannot be."""
    template = model(0)

    def call(row: dict[str, Tensor]) -> Any:
        return torch.func.functional_call(template, row, args, kwargs)

    tracker.follow()
    # A capturable average's model has a hook that writes to its tensors.
    plain = not (tracker.options.capturable or any(tracker.attributes))
    if tracker.stored and plain and all(map(_maps, template.modules())):
        try:
            return torch.vmap(call, randomness="different")(_stacked(tracker, model))
        except (RuntimeError, ValueError) as error:
            # No batching rule, or a branch on a value. A fault of the model's recurs in the loop.
            if isinstance(error, torch.OutOfMemoryError) or _NO_MEMORY.search(str(error)):
                raise
        finally:
            refresh_all(template.modules())
    return map_leaves(_stack_leaves, *[model(at)(*args, **kwargs) for at in range(tracker.count)])
