"""Measuring batch-norm statistics anew for averaged weights."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch import Tensor, nn

from normparam._checks import check_count
from normparam._torch.modules import in_mode, is_batch_norm
from normparam._torch.runtime import map_leaves
from normparam._torch.wrappers import resolve, unwrap
from normparam.averaging.swapping import swapped
from normparam.averaging.tracker import Tracker

Forward = Callable[[nn.Module, Any], object]
STATISTICS = ("running_mean", "running_var")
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


def _with_progress(batches: Iterable[Any], total: int | None) -> Iterator[Any]:
    label = "Recalibrating batch norm"
    try:
        from tqdm.auto import tqdm
    except ImportError:
        for done, batch in enumerate(batches, 1):
            yield batch
            print(f"\r{label}: {done}/{total or '?'}", end="", file=sys.stderr)
        print(file=sys.stderr)
    else:
        yield from tqdm(batches, label, total)


def _measure(
    models: Sequence[nn.Module],
    batches: Iterable[Any],
    total: int | None,
    forward: Forward | None,
    progress: bool,
) -> None:
    """Set each batch norm that the batches reach to the equal-weight mean of their statistics."""
    everything = [module for model in models for module in model.modules()]
    norms: list[Any] = [module for module in everything if is_batch_norm(module)]
    device = norms[0].running_mean.device
    with contextlib.ExitStack() as undo, torch.no_grad():
        # Dropout stays off, as it will be when the statistics are used.
        undo.enter_context(in_mode(everything, False))
        undo.enter_context(in_mode(norms, True))
        for norm in norms:
            undo.callback(setattr, norm, "momentum", norm.momentum)
            undo.callback(norm.num_batches_tracked.copy_, norm.num_batches_tracked.clone())
            norm.momentum = None
            norm.num_batches_tracked.zero_()
        seen = 0
        for batch in _with_progress(batches, total) if progress else batches:
            batch = map_leaves(lambda x: x.to(device) if isinstance(x, Tensor) else x, batch)
            for model in models:
                (forward or _call)(model, batch)
            seen += 1
    if not seen:
        raise ValueError("batches is empty. Pass at least one; a used-up iterator has none.")


def recalibrate(
    tracker: Tracker,
    live: nn.Module,
    averaged: Callable[[int], nn.Module],
    batches: Iterable[Any],
    total: int | None,
    forward: Forward | None,
    progress: bool,
) -> None:
    """Measure each average's statistics, and only then write them into the stack."""
    tracker.require_live()
    names = {
        at: source.name
        for at, source in enumerate(tracker.inventory.sources)
        if is_batch_norm(source.layer) and source.attribute in STATISTICS
    }

    def statistics(model: nn.Module) -> list[Tensor]:
        return [model.get_buffer(resolve(model, name).key).clone() for name in names.values()]

    indices = range(tracker.stack.count)
    if tracker.inventory.sharded:  # there is no copy to run, so the live model takes each in turn
        found, batches = [], list(batches)
        for index in indices:
            with swapped(tracker, live, index):
                _measure([live], batches, total, forward, progress)
                found.append(statistics(live))
    else:
        models = [averaged(index) for index in indices]
        _measure(models, batches, total, forward, progress)
        found = [statistics(model) for model in models]
    changes = {}
    for (at, name), *rows in zip(names.items(), *found, strict=True):
        changes[at] = torch.stack(rows).to(tracker.stack.rows[at])
        if not changes[at].isfinite().all():
            raise ValueError(f"The batches gave {name} values that are not finite. Check them.")
    if not tracker.clock.started:
        tracker.restart(live)
        tracker.clock = tracker.clock._replace(started=1)
    with torch.inference_mode(False):
        tracker.stack.replace(changes)
