"""Changing an average through a model: by a user's routine, or by measuring batch norm anew."""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normparam._checks import check_count
from normparam._torch.modules import buffers_of, in_mode, is_batch_norm
from normparam._torch.runtime import map_leaves
from normparam._torch.wrappers import local, unwrap
from normparam._undo import Undo
from normparam.averaging.attributes import caches_of, override
from normparam.averaging.copies import fresh_copy, is_editable, keep, merged_in
from normparam.averaging.tracked import Inventory
from normparam.averaging.tracker import Attributes, Tracker
from normparam.averaging.writing import swapped
from normparam.weights.copying import attributes_of
from normparam.weights.naming import join, layers_of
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


Forward = Callable[[nn.Module, Any], object]
STATISTICS = ("running_mean", "running_var")
_ARGUMENTS = ("input", *STATISTICS, "weight", "bias", "training", "momentum", "eps")
_SAMPLED_BATCHES = 30


def batches_from(source: Any, count: int | None) -> tuple[Iterable[Any], int | None]:
    """The batches that `source` stands for, and how many there are if that is known."""
    if count is not None:
        check_count("num_batches", count)
    if isinstance(source, Tensor | Mapping):
        return [source], 1
    if isinstance(source, Iterable):
        sizes = [] if count is None else [count]
        with contextlib.suppress(TypeError):  # a loader over a stream has `__len__`, and raises
            sizes += [len(source)] if isinstance(source, Sized) else []
        return itertools.islice(source, count), min(sizes, default=None)
    if not callable(source):
        raise TypeError(
            f"batches is a {type(source).__name__}. Pass an iterable of batches, or a function "
            "that returns one."
        )
    count = count or _SAMPLED_BATCHES
    return (source() for _ in range(count)), count


def _call(model: nn.Module, batch: Any) -> None:
    """Give the model the parts of `batch` that its `forward` asks for, and not the labels."""
    wanted = list(inspect.signature(unwrap(model).forward).parameters.values())
    kinds = {parameter.kind for parameter in wanted}
    required = [p for p in wanted if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    if isinstance(batch, Mapping):
        names = {parameter.name for parameter in wanted}
        takes_any = inspect.Parameter.VAR_KEYWORD in kinds
        named = {key: value for key, value in batch.items() if takes_any or key in names}
        if named and all(parameter.name in named for parameter in required):
            model(**named)
        else:
            model(batch)
    elif isinstance(batch, list | tuple):
        takes_any = inspect.Parameter.VAR_POSITIONAL in kinds
        model(*batch[: None if takes_any else max(1, len(required))])
    else:
        model(batch)


def _own_statistics(layer: nn.Module) -> list[Tensor]:
    """The buffers that may be a mean and a variance."""
    found = {name: b for name, b in buffers_of(layer).items() if b is not None}
    means, variances = ([b for k, b in found.items() if word in k] for word in ("mean", "var"))
    return means + variances if means and variances else []


def _may_normalize(layer: nn.Module) -> bool:
    floats = [b for b in buffers_of(layer).values() if b is not None and b.is_floating_point()]
    has_vectors = sum(buffer.ndim == 1 for buffer in floats) >= 2
    return not is_batch_norm(layer) and (has_vectors or bool(_own_statistics(layer)))


class _Calls(TorchFunctionMode):
    """Sees each `F.batch_norm` on the buffers of `layers`, and makes its mean an equal one."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.owners = {id(b): layer for layer in layers for b in buffers_of(layer).values()}
        self.seen: dict[nn.Module, None] = {}
        self.counts: collections.Counter[int] = collections.Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.batch_norm:
            args, kwargs = (), {**dict(zip(_ARGUMENTS, args, strict=False)), **kwargs}
            mean, variance = (kwargs[name] for name in STATISTICS)
            if mean is not None and id(mean) in self.owners:
                self.seen[self.owners[id(mean)]] = None
                if kwargs.get("training"):
                    self.counts.update([id(mean), id(variance)])
                    kwargs["momentum"] = 1 / self.counts[id(mean)]
        return func(*args, **kwargs)


def _probe(model: nn.Module, batch: Any, forward: Forward, calls: _Calls) -> None:
    """Let `calls` see which layers normalize. Raise if another's statistics move in train mode."""
    forward(model, batch)
    unseen = {
        path: (layer, [buffer.clone() for buffer in _own_statistics(layer)])
        for path, layer in layers_of(model)
        if _own_statistics(layer) and not is_batch_norm(layer) and layer not in calls.seen
    }
    if unseen:
        with in_mode([layer for layer, _ in unseen.values()], True):
            forward(model, batch)
        calls.counts.clear()
    for path, (layer, before) in unseen.items():
        if layer not in calls.seen and not all(map(torch.equal, before, _own_statistics(layer))):
            raise ValueError(
                f"{path or 'The model'} ({type(layer).__name__}) keeps statistics in a way of its "
                "own, which cannot be recalibrated. Run its own routine inside `with "
                "average.editing() as model:`, and there torch's update_bn for any batch norms."
            )


def _measure(
    models: Sequence[nn.Module], batches: Iterable[Any], forward: Forward | None
) -> list[dict[str, Tensor]]:
    """For each model, by name: the equal-weight mean of the statistics that the batches give."""
    everything = [module for model in models for module in model.modules()]
    norms: list[Any] = [module for module in everything if is_batch_norm(module)]
    others = [module for module in everything if _may_normalize(module)]
    calls, device = _Calls(others), next((norms + others)[0].buffers()).device
    with contextlib.ExitStack() as undo, torch.no_grad():
        # Dropout stays off, as it will be when the statistics are used.
        undo.enter_context(in_mode(everything, False))
        undo.enter_context(calls if others else contextlib.nullcontext())
        seen = 0
        for batch in batches:
            batch = map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, batch)
            if not seen:
                for model in models if others else ():
                    _probe(model, batch, forward or _call, calls)
                undo.enter_context(in_mode([*norms, *calls.seen], True))
                for norm in norms:
                    undo.callback(setattr, norm, "momentum", norm.momentum)
                    norm.momentum = None
                    norm.num_batches_tracked.zero_()
            for model in models:
                (forward or _call)(model, batch)
            seen += 1
    if not seen:
        raise ValueError("batches is empty. Pass at least one; a used-up iterator has none.")
    measured = {id(getattr(norm, name)) for norm in norms for name in STATISTICS} | {*calls.counts}
    return [
        {
            join(path, name): buffer.clone()
            for path, layer in layers_of(model)
            for name, buffer in buffers_of(layer).items()
            if id(buffer) in measured
        }
        for model in models
    ]


def recalibrate(
    tracker: Tracker, source: Any, count: int | None, forward: Forward | None, progress: bool
) -> None:
    """Measure each average's statistics, and only then write them into the stack."""
    if not any(is_batch_norm(m) or _may_normalize(m) for m in tracker.model.modules()):
        return
    from tqdm.auto import tqdm

    batches, total = batches_from(source, count)
    batches = tqdm(batches, "Recalibrating batch norm", total, disable=not progress)
    indices = list(range(tracker.count))
    rounds = [indices]
    if tracker.inventory.sharded:  # there is no copy to run, so the live model takes each in turn
        rounds, batches = [[index] for index in indices], list(batches)
    found = []
    for together in rounds:
        with contextlib.ExitStack() as opened:
            models = [opened.enter_context(editable(tracker, index)) for index in together]
            found += _measure(models, batches, forward)
    tracker.follow()
    measured = [each for each in tracker.tensors if each.name in found[0]]
    changes = {each: torch.stack([own[each.name] for own in found]) for each in measured}
    tracker.edit(changes, None, "A statistic of these batches")
