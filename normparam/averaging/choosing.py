"""Scoring the live model and its averages, and keeping the best."""

from __future__ import annotations

import functools
import gc
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normparam._undo import same_random_numbers
from normparam.averaging.copies import fresh_copy
from normparam.averaging.tracker import Tracker, outside_autograd
from normparam.averaging.writing import write
from normparam.checkpoints import posthoc
from normparam.checkpoints.snapshots import files_in, read_folder, read_shapes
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


def _average(tracker: Tracker, index: int, mix: posthoc.Mix | None = None) -> nn.Module:
    """As a plain model; with the `mix` of snapshots in place of what it stores."""
    model = fresh_copy(tracker, index)[0]
    if mix is not None:
        own = model.train().state_dict()  # a layer may merge weights in eval mode
        mean = posthoc.mean_of(mix, into=own)
        write([own[name] for name in mean], [*mean.values()], [*model.modules()])
    return model if tracker.options.folded else fold(model)


def _mixes(tracker: Tracker, folder: Path) -> dict[str, posthoc.Mix]:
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
    fits = {f"width {width}": posthoc.fit(snapshots, width) for width in WIDTHS}
    return {name: mix for name, (mix, error) in fits.items() if error <= posthoc.LARGEST_ERROR}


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
