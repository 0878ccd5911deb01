"""Handing an average to a user's own routine, and keeping what that does to it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from normparam._torch.wrappers import local
from normparam._undo import Undo
from normparam.averaging.attributes import caches_of, override
from normparam.averaging.copies import fresh_copy
from normparam.averaging.edits import is_editable, keep, merged_in
from normparam.averaging.swapping import swapped
from normparam.averaging.tracked import Inventory
from normparam.averaging.tracker import Attributes, Tracker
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


@contextlib.contextmanager
def editing(tracker: Tracker, index: int) -> Iterator[nn.Module]:
    with editable(tracker, index) as model, Undo() as undo:
        is_live, training = model is tracker.model, model.training
        if not is_live:
            tracker.block("editing()", undo)
        before = {name: tensor.clone() for name, tensor in _tensors(tracker, model).items()}
        settings, layers = _settings(model), [*model.modules(), *merged_in(model.modules())]
        yield model
        model.train(training)  # a layer may merge weights in one mode
        if layers != [*model.modules(), *merged_in(model.modules())]:
            raise ValueError(
                "The edited model was not kept: its layers were replaced or merged. Do that to "
                "copy.deepcopy(average.averaged_model)."
            )
        after = {name: tensor.clone() for name, tensor in _tensors(tracker, model).items()}
        changed = {k: v for k, v in _settings(model).items() if settings.get(k, v) != v}
        if is_live:
            override({key: settings[key] for key in changed}, dict(layers_of(model)))
    if gone := [each.name for each in tracker.stored if each.name not in after]:
        raise ValueError(f"The edited model was not kept: it lacks {gone[0]}. Change values only.")
    tracker.follow()
    chosen = [each for each in tracker.tensors if each.name in before and each.name in after]
    pairs = {each: (before[each.name], after[each.name]) for each in filter(is_editable, chosen)}
    paths = {name.rpartition(".")[0] for name in keep(tracker, index, pairs)}
    tracker.attributes[index] |= {k: v for k, v in changed.items() if k[0] in paths}
