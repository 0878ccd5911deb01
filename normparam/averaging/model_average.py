"""`ModelAverage`: the public face of the stack."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from normparam._checks import check_count
from normparam._torch.modules import EXTRA_STATE_KEY, Hooked, Load, is_batch_norm, join
from normparam._torch.runtime import uncompiled
from normparam._torch.wrappers import resolve
from normparam.averaging import attaching, batch_norm, ensemble, saving, swapping
from normparam.averaging.mirrors import Mirrors
from normparam.averaging.schedules import Constant, Schedule, check_beta
from normparam.averaging.sources import Policy
from normparam.averaging.tracker import Options, Tracker
from normparam.checkpoints import native
from normparam.spectral.fold import layers_of

Beta = float | Schedule | Sequence[float | Schedule]


def _schedules(beta: Beta, model: nn.Module) -> list[Schedule]:
    given = list(beta) if isinstance(beta, list | tuple) else [beta]
    if not given:
        raise ValueError("beta is an empty list. Pass at least one number or schedule.")
    what = f"beta for the average of {type(model).__name__}"
    schedules = [each if callable(each) else Constant(check_beta(each, what)) for each in given]
    for schedule in schedules:
        check_beta(schedule(1), what)
    return schedules


class ModelAverage(Hooked):
    """Running averages of the weights that a model applies. Calling it runs the live model.

    An update is `average = beta * average + (1 - beta) * live`, in at least float32.

    Args:
        module: the live model, kept as `.module`. It may be compiled, or wrapped by DDP or FSDP2.
        beta: a number, a function of the update's number (see `schedules`), or a list of them for
            several averages at once.
        start_iteration: for this many updates the averages only copy the live model. A schedule
            counts from the update after.
        remove_wn_wrapper: average what each layer applies, and give plain layers. If False,
            average raw weights, keep the parametrizations, and solve their state afresh.
        every: do the arithmetic only on every k-th update, with the same half-life.
        buffers: "average", "copy" or "keep", or a dict from name globs to those, where the first
            match wins. Integer and boolean buffers are never blended.
        device: where to keep the averages; by default, with the model.
        check_finite: skip, with a warning, an update on weights that are not all finite.

    >>> average = ModelAverage(nn.Linear(1, 1, bias=False), beta=0.5, start_iteration=1)
    >>> for value in (2.0, 4.0):
    ...     _ = nn.init.constant_(average.module.weight, value)
    ...     average.update_average()
    >>> average.averaged_model.weight.item()
    3.0
    """

    averages = saving.KeyPath()

    def __init__(
        self,
        module: nn.Module,
        beta: Beta = 0.9999,
        start_iteration: int = 1000,
        remove_wn_wrapper: bool = True,
        *,
        every: int = 1,
        buffers: Policy | Mapping[str, Policy] = "average",
        device: torch.device | str | None = None,
        check_finite: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"module is a {type(module).__name__}. Pass the model itself.")
        options = Options(
            _schedules(beta, module),
            check_count("start_iteration", start_iteration, 0),
            bool(remove_wn_wrapper),
            check_count("every", every),
            buffers,
            None if device is None else torch.device(device),
            bool(check_finite),
        )
        self.module = module
        self.training = module.training
        self._start(Tracker(module, options))

    def _start(self, tracker: Tracker) -> None:
        self._tracker, self._mirrors = tracker, Mirrors()
        self._attached: weakref.WeakKeyDictionary[Optimizer, RemovableHandle]
        self._attached = weakref.WeakKeyDictionary()

    def _index(self, index: int) -> int:
        count = self._tracker.stack.count
        if not -count <= index < count:
            raise IndexError(f"There are {count} averages. Pass an index below that, not {index}.")
        return index % count

    def _refresh(self) -> None:
        self._mirrors.refresh(self._tracker, self.module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @property
    def num_updates_tracked(self) -> int:
        """How many updates have counted."""
        return self._tracker.clock.updates

    @property
    def num_updates_skipped(self) -> int:
        """How many more were refused because a weight was not finite."""
        return self._tracker.clock.skipped

    @property
    def averaged_model(self) -> nn.Module:
        """The first average as a frozen model in eval mode. It stays current while you hold it."""
        return self._model(0)

    @property
    def averaged_models(self) -> list[nn.Module]:
        """The same for every average."""
        return [self._model(index) for index in range(self._tracker.stack.count)]

    @uncompiled
    def _model(self, index: int) -> nn.Module:
        return self._mirrors.get(self._tracker, self.module, index)

    def update_average(self) -> None:
        """Blend the live model into every average. Call it after each optimizer step."""
        self._update(None)

    @uncompiled
    def _update(self, stepped: Tensor | None) -> None:
        if self._tracker.update(self.module, stepped):
            self._mirrors.release_idle()
            self._refresh()

    def attach(self, optimizer: Optimizer) -> RemovableHandle:
        """Update after each real step of `optimizer`, and return a handle with `.remove()`."""
        optimizer = attaching.innermost(optimizer)
        earlier = self._attached.get(optimizer)
        if earlier is not None and earlier.id in (earlier.hooks_dict_ref() or ()):
            raise ValueError(
                "This average is already attached to this optimizer, and would update twice a "
                "step. Attach once."
            )
        self._attached[optimizer] = attaching.after_each_step(optimizer, self._update)
        return self._attached[optimizer]

    def ensemble(self, *args: Any, **kwargs: Any) -> Any:
        """Every average's output, stacked along a new first axis."""
        tracker, template = self._tracker, self._model(0)
        if tracker.options.folded:
            pairs = zip(tracker.inventory.sources, tracker.rows(self.module), strict=True)
            tensors = {
                source.name: rows.detach()
                .to(source.raw())
                .expand(tracker.stack.count, *rows.shape[1:])
                for source, rows in pairs
            }
        else:
            parameters, buffers = torch.func.stack_module_state(self.averaged_models)
            tensors = {**parameters, **buffers}
        return ensemble.run_all(template, tensors, lambda: self.averaged_models, args, kwargs)

    @contextlib.contextmanager
    def swapped(self, index: int = 0) -> Iterator[nn.Module]:
        """Inside the block the live model applies an average; after it, all is exactly as it was.

        The model's train or eval mode is left alone.
        """
        with swapping.swapped(self._tracker, self.module, self._index(index)):
            yield self.module

    def averaged_state_dict(self, index: int = 0) -> dict[str, Any]:
        """A copy of one average's state dict, with no wrapper in its keys. Shards stay sharded."""
        tracker, index = self._tracker, self._index(index)
        if not tracker.options.folded:
            with self.swapped(index):
                return {
                    resolve(self.module, key).plain: v.clone() if isinstance(v, Tensor) else v
                    for key, v in self.module.state_dict().items()
                }
        values = tracker.row(self.module, index)
        state: dict[str, Any] = {
            name: tracker.placed(at, values[at].clone(memory_format=torch.contiguous_format))
            for at, source in enumerate(tracker.inventory.sources)
            for name in (source.name, *source.aliases)
        }
        for path, layer in layers_of(self.module, repeats=True):
            if type(layer).get_extra_state is not nn.Module.get_extra_state:
                state[join(path, EXTRA_STATE_KEY)] = layer.get_extra_state()
        return state

    def recalibrate_batch_norm(
        self,
        batches: Iterable[Any] | Callable[[], Any],
        *,
        num_batches: int | None = None,
        forward: batch_norm.Forward | None = None,
        progress: bool = True,
    ) -> None:
        """Measure every average's batch-norm statistics anew. The next update blends on from them.

        Args:
            batches: tensors, tuples or dicts, of which the model is given the parts that its
                `forward` requires; or a function that returns a batch, such as fresh noise.
            num_batches: at most this many. For a function it is 30 by default.
            forward: `forward(model, batch)` runs one batch, where the rule above does not fit.
            progress: show progress on standard error.
        """
        if not any(map(is_batch_norm, self.module.modules())):
            return
        try:
            source = batch_norm.batches_from(batches, num_batches)
            batch_norm.recalibrate(
                self._tracker, self.module, self._model, *source, forward, progress
            )
        finally:
            self._refresh()

    def copy_s2t(self) -> None:
        """Restart the averages, and their schedules, from the live model."""
        self._tracker.restart(self.module)
        self._refresh()

    def copy_t2s(self, index: int = 0) -> None:
        """Make an average the live model. The parameters stay the same objects."""
        swapping.make_live(self._tracker, self.module, self._index(index))

    def get_extra_state(self) -> Tensor:
        return saving.encode_clock(self._tracker.clock, self._tracker.stack.count)

    def set_extra_state(self, state: Any) -> None:
        """The clock is loaded along with the stack."""

    def _on_save(self, state: dict[str, Any], prefix: str) -> None:
        self._tracker.follow(self.module)
        saving.save(self._tracker, state, prefix)

    def _on_load(self, load: Load) -> None:
        saving.load_into(self._tracker, self.module, load)
        self._refresh()

    def _on_cast(self, before: dict[str, Tensor]) -> None:
        self._tracker.follow(self.module)
        self._refresh()

    def __getstate__(self) -> dict[str, Any]:
        self._tracker.require_live()
        state: dict[str, Any] = nn.Module.__getstate__(self)
        del state["_mirrors"], state["_attached"]
        return {**state, "_tracker": self._tracker.saved(), "_format": native.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        native.check_version(state.pop("_format"), "The pickled ModelAverage")
        nn.Module.__setstate__(self, state)
        self._start(Tracker.restored(state["_tracker"], self.module))


def tracker_of(average: ModelAverage) -> Tracker:
    """For the rest of this package. An attribute would have to stay for good."""
    return average._tracker  # noqa: SLF001
