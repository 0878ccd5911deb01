"""Handing an average to a user's own routine, and keeping what that does to it."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normparam._torch.wrappers import local
from normparam._undo import Undo
from normparam.averaging.attributes import caches_of, override
from normparam.averaging.copies import fresh_copy
from normparam.averaging.swapping import swapped
from normparam.averaging.tracked import Inventory, Tracked
from normparam.averaging.tracker import Attributes, Tracker
from normparam.averaging.update import are_finite, on_any_rank
from normparam.checkpoints.mean import first_difference, shapes_of
from normparam.weights.copying import attributes_of
from normparam.weights.naming import layers_of
from normparam.weights.walk import ATOMS


@contextlib.contextmanager
def editable(tracker: Tracker, index: int) -> Iterator[nn.Module]:
    """One average as a model that may be changed at will: a copy, or a sharded model itself."""
    tracker.require_free()
    if tracker.inventory.sharded:
        with swapped(tracker, index):
            yield tracker.model
    else:
        yield fresh_copy(tracker, index)[0]


def _tensors(tracker: Tracker, model: nn.Module) -> dict[str, Tensor]:
    tracker.inventory.reshard()
    tensors = Inventory(model, tracker.options.folded).tensors
    return {each.name: local(each.value()) for each in tensors}


def _settings(model: nn.Module) -> Attributes:
    """The plain values of layers without caches, where they cannot be a cache's bookkeeping."""
    return {
        (path, name): value
        for path, layer in layers_of(model, insides=True)
        if not caches_of(layer) and not any(map(torch.is_tensor, attributes_of(layer).values()))
        for name, value in attributes_of(layer).items()
        if isinstance(value, ATOMS)
    }


def _edited(
    tracker: Tracker, index: int, before: dict[str, Tensor], after: dict[str, Tensor]
) -> dict[Tracked, Tensor]:
    names = {each.name for each in tracker.stored}
    shapes = ({k: v for k, v in shapes_of(each).items() if k in names} for each in (before, after))
    if difference := first_difference(*shapes):
        raise ValueError(f"The edited model was not kept: {difference}. Change values only.")
    changes, ignored = {}, []
    for tracked in tracker.tensors:
        old, new = before.get(tracked.name), after.get(tracked.name)
        if old is None or new is None or tracked.policy == "live":
            continue
        changed = (new := new.to(old)) != old
        if on_any_rank(changed.any().float(), tracker.inventory):
            if tracked.rows is None:
                ignored.append(tracked.name)
            else:  # an entry that was left alone keeps the precision that the model lacks
                own = tracker.value(tracked, index, cast=False)
                changes[tracked] = torch.where(changed.to(own.device), new.to(own), own)
    if not are_finite([v for each, v in changes.items() if each.guarded], tracker.inventory):
        raise ValueError("The edited model is not finite, and was not kept. Check the routine.")
    if ignored:
        warnings.warn(
            f"{ignored[0]} is excluded from the average, so its edit was not kept. Include it, or "
            "edit the live model.",
            stacklevel=2,
        )
    return changes


@contextlib.contextmanager
def editing(tracker: Tracker, index: int) -> Iterator[nn.Module]:
    with editable(tracker, index) as model, Undo() as undo:
        is_live, training = model is tracker.model, model.training
        if not is_live:
            tracker.block("editing()", undo)
        before = {name: tensor.clone() for name, tensor in _tensors(tracker, model).items()}
        settings = _settings(model)
        yield model
        model.train(training)  # a layer may merge weights in one mode
        with torch.no_grad():
            changes = _edited(tracker, index, before, _tensors(tracker, model))
        paths = {each.name.rpartition(".")[0] for each in changes}
        attributes: dict[Any, Any] = {
            key: value
            for key, value in _settings(model).items()
            if key[0] in paths and key in settings and settings[key] != value
        }
        if is_live:
            override({key: settings[key] for key in attributes}, dict(layers_of(model)))
    if changes:
        tracker.start()
        tracker.overwrite(changes, index)
        tracker.keep_attributes(index, attributes)
