"""`ModelAverage`: the public face of the stack."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from normparam import migrate
from normparam._torch.modules import HookedModule, Load, after_load
from normparam._torch.runtime import is_capturing, uncompiled
from normparam.averaging import choosing, editing, saving, writing
from normparam.averaging.copies import Copies
from normparam.averaging.editing import Forward, recalibrate
from normparam.averaging.options import Beta, Options, Policy, Rules
from normparam.averaging.teachers import Teacher, Teachers
from normparam.averaging.tracker import Tracker
from normparam.schedules import Constant
from normparam.spectral.sync import triggers
from normparam.weights import native

_FREE = {"beta": "schedules", **{n: n for n in ("start_iteration", "every", "check_finite")}}
_PARTS = ("_tracker", "_copies", "_teachers", "_swap", "_attached")
_FIXED = ("remove_wn_wrapper", "buffers", "device", "dtype", "include", "exclude", "capturable")


class ModelAverage(HookedModule):
    """Running averages of the weights that a model applies. Calling it runs the live model.

    An update is `average = beta * average + (1 - beta) * live`, in at least float32.

    Args:
        module: the live model, kept as `.module`. It may be compiled, or wrapped by DDP or FSDP2.
        beta: a number, a function of the update's number (see `schedules`), or a list of them for
            several averages at once. By default `schedules.power_function(0.05)`, whose window
            grows with the run.
        start_iteration: for this many updates the averages only copy the live model. A schedule
            counts from the update after. By default 0, or 1000 if `beta` is given.
        remove_wn_wrapper: average what each layer applies, and give plain layers. If False,
            average raw weights, keep the parametrizations, and solve their state afresh.
        every: do the arithmetic only on every k-th update, with the same half-life.
        buffers: "average", "copy" or "keep", or a dict from name globs to those, where the first
            match wins. Integer and boolean buffers are never blended.
        device: where to keep the averages; by default, with the model.
        check_finite: skip, with a warning, an update on weights that are not all finite.
        dtype: of the averages. float64 never stalls; bfloat16 is rounded stochastically.
        include: what to average: a layer type, a glob on a layer's or a tensor's name, a function
            `(name, tensor) -> bool`, or several. The rest is the live model's, and is not stored.
        exclude: what to leave out of that, in the same terms.
        capturable: keep the count on the device, so that a CUDA graph can replay an update.

    `beta`, `start_iteration`, `every` and `check_finite` may be assigned later.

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
        beta: Beta | None = None,
        start_iteration: int | None = None,
        remove_wn_wrapper: bool = True,
        *,
        every: int = 1,
        buffers: Policy | Mapping[str, Policy] = "average",
        device: torch.device | str | None = None,
        check_finite: bool = True,
        dtype: torch.dtype | None = None,
        include: Rules = None,
        exclude: Rules = None,
        capturable: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise TypeError(f"module is a {type(module).__name__}. Pass the model itself.")
        options = Options(
            *(beta, start_iteration, remove_wn_wrapper, every, buffers, device, check_finite),
            *(dtype, include, exclude, capturable),
        )
        self.module = module
        self.training = module.training
        self._start(Tracker(module, options.checked()))

    def _start(self, tracker: Tracker) -> None:
        self._tracker, self._copies = tracker, Copies(tracker)
        self._teachers, self._swap = Teachers(tracker), writing.OpenSwap(tracker)
        self._attached: weakref.WeakKeyDictionary[Optimizer, RemovableHandle]
        self._attached = weakref.WeakKeyDictionary()
        after_load(self, refresh)

    def __getattr__(self, name: str) -> Any:
        if name in _PARTS and "_pickled" in vars(self):
            self._finish_unpickling(late=True)
            return vars(self)[name]
        if name not in _FREE:
            return super().__getattr__(name)
        if name == "start_iteration":
            return self._tracker.options.wait
        value = getattr(self._tracker.options, _FREE[name])
        if name != "beta":
            return value
        betas = [each.beta if isinstance(each, Constant) else each for each in value]
        return betas[0] if len(betas) == 1 else betas

    def __setattr__(self, name: str, value: Any) -> None:
        is_built = "_tracker" in vars(self) or "_pickled" in vars(self)
        if is_built and name in _FIXED and type(self) is ModelAverage:
            raise AttributeError(f"{name} cannot change. Build a new ModelAverage with it.")
        if is_built and name in _FREE:
            return self._tracker.change(**{_FREE[name]: value})
        if is_built and name == "module":
            self._tracker.change(value)
        return super().__setattr__(name, value)

    def _index(self, index: int) -> int:
        count = self._tracker.count
        if not -count <= index < count:
            raise IndexError(f"There are {count} averages. Pass an index below that, not {index}.")
        return index % count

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
        """The first average as a frozen model in eval mode. It stays current while you hold it.

        What you do to its tensors, as with torch's `update_bn`, is kept in the average. Where it
        cannot be, the average's next use raises.
        """
        return self._model(0)

    @property
    def averaged_models(self) -> list[nn.Module]:
        """The same for every average."""
        return [self._model(index) for index in range(self._tracker.count)]

    @uncompiled
    def _model(self, index: int) -> nn.Module:
        return self._copies.get(index)

    def update_average(self) -> None:
        """Blend the live model into every average. Call it after each optimizer step."""
        self._update(None)

    @uncompiled
    def _update(self, overflow: Tensor | None) -> None:
        if self._tracker.update(overflow):
            self._teachers.refresh()
            if not is_capturing():
                # A teacher is written from the stack, which lacks a mirror's edit.
                self._copies.after_update(mirror=not self._teachers.all)

    def add_teacher(
        self, model: nn.Module, index: int = 0, *, buffers: bool = False
    ) -> RemovableHandle:
        """Write an average into your own `model`, now and after each update, until `.remove()`.

        Tensors are matched by name. The teacher keeps its modes and hooks, and a tensor that it
        shares with the live model is left alone.

        Args:
            model: a copy of the live model or a fold of it. It may lack layers, have another dtype
                or be compiled. If the live model is sharded, it must be sharded alike.
            index: which average.
            buffers: write buffers too, such as batch-norm statistics. By default they are its own.
        """
        return self._teachers.add(model, self._index(index), bool(buffers))

    def attach(self, optimizer: Optimizer) -> RemovableHandle:
        """Update after each real step of `optimizer`, and return a handle with `.remove()`."""
        optimizer = triggers.innermost(optimizer)
        earlier = self._attached.get(optimizer)
        if earlier is not None and earlier.id in (earlier.hooks_dict_ref() or ()):
            raise ValueError(
                "This average is already attached to this optimizer, and would update twice a "
                "step. Attach once."
            )
        self._attached[optimizer] = triggers.after_each_step(optimizer, self._update)
        return self._attached[optimizer]

    def choose(
        self,
        score: choosing.Score,
        *,
        lower_is_better: bool = True,
        snapshots: str | os.PathLike[str] | None = None,
    ) -> choosing.Comparison:
        """Score the live model and every average. Returns the `.scores`, `.best` and that `.model`.

        Each is a plain copy in eval mode, scored without gradients and from the same random state.
        A NaN never wins, and the first of equal scores does. The run is left as it was.

        Args:
            score: a function from a model to one number, such as its held-out loss.
            lower_is_better: False for an accuracy.
            snapshots: a folder of `posthoc.save_snapshot`, to score the widths that it can give.
        """
        with self._swap.kept(None):
            return choosing.choose(self._tracker, score, lower_is_better, snapshots)

    def ensemble(self, *args: Any, **kwargs: Any) -> Any:
        """Every average's output, stacked along a new first axis."""
        return choosing.run_all(self._tracker, self._model, args, kwargs)

    @contextlib.contextmanager
    def swapped(self, index: int = 0) -> Iterator[nn.Module]:
        """Inside the block the live model applies an average; after it, all is exactly as it was.

        The model's train or eval mode is left alone.
        """
        with self._swap.kept(None), writing.swapped(self._tracker, self._index(index)):
            yield self.module

    @contextlib.contextmanager
    def editing(self, index: int = 0) -> Iterator[nn.Module]:
        """One average as a model. What the block does to its weights and buffers is kept."""
        with editing.editing(self._tracker, self._index(index)) as model:
            yield model
        refresh(self)

    def averaged_state_dict(
        self, index: int = 0, layout: Literal["plain", "live"] = "plain"
    ) -> dict[str, Any]:
        """A copy of one average's state dict. Shards stay sharded.

        Args:
            index: which average.
            layout: "plain" loads into `averaged_model`'s class, and "live" into the training class.
        """
        return saving.averaged_state(self._tracker, self._index(index), layout)

    def without_model(self) -> saving.WithoutModel:
        """An object whose `state_dict` and `load_state_dict` leave the live model out.

        Of a frozen weight that equals its average, only a checksum is saved: load the model first.
        """
        return saving.WithoutModel(self._tracker, functools.partial(refresh, self))

    def load_average(
        self,
        state_dict: Mapping[str, Any],
        *,
        index: int | None = None,
        num_updates: int | None = None,
    ) -> None:
        """Go on from an average that was saved alone. The live model is left as it is.

        Args:
            state_dict: a model's in any layout, a dict with `params_ema`, or another averager's.
            index: which average it becomes. All of them by default.
            num_updates: how many updates it has had, where the state does not say.
        """
        chosen = None if index is None else self._index(index)
        saving.load_average(self._tracker, state_dict, chosen, num_updates)
        refresh(self)

    def recalibrate_batch_norm(
        self,
        batches: Iterable[Any] | Callable[[], Any],
        *,
        num_batches: int | None = None,
        forward: Forward | None = None,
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
        recalibrate(self._tracker, batches, num_batches, forward, progress)
        refresh(self)

    def restart(self) -> None:
        """Restart the averages, and their schedules, from the live model."""
        self._tracker.restart()
        refresh(self)

    def copy_to_model(self, index: int = 0) -> None:
        """Make an average the live model exactly, or raise. Parameters stay the same objects."""
        writing.copy_to_model(self._tracker, self._index(index))

    copy_s2t, copy_t2s = restart, copy_to_model

    def get_extra_state(self) -> Tensor:
        return saving.encode_clock(self._tracker.clock, self._tracker.options)

    def set_extra_state(self, state: Any) -> None:
        """The clock is loaded along with the stack."""

    def _on_save(self, state: dict[str, Any], prefix: str) -> None:
        state.update({prefix + key: v for key, v in saving.own_state(self._tracker).items()})

    def _on_load(self, load: Load) -> None:
        saving.load_into(self._tracker, load)

    def _on_cast(self, before: dict[str, Tensor]) -> None:
        refresh(self)

    def __getstate__(self) -> dict[str, Any]:
        teachers = [(t.model, t.index, t.buffers) for t in self._teachers.all.values()]
        own = {"_tracker": saving.pickled(self._tracker), "_teachers": teachers}
        state = {k: v for k, v in nn.Module.__getstate__(self).items() if k not in _PARTS}
        return {**state, **own, "_format": native.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        native.check_version(state.pop("_format"), "The pickled ModelAverage")
        state = migrate.average(state)
        state["_pickled"] = state.pop("_tracker"), state.pop("_teachers")
        nn.Module.__setstate__(self, state)
        # A model that holds its own average, as through a callback, is still empty here.
        if all(vars(layer) for layer in self.module.modules()):
            self._finish_unpickling(late=False)

    def _finish_unpickling(self, late: bool) -> None:
        stored, teachers = vars(self)["_pickled"]
        tracker = saving.unpickled(stored, self.module, late)
        del vars(self)["_pickled"]
        self._start(tracker)
        for arguments in teachers:
            self._teachers.keep(Teacher(*arguments))


# For the rest of this package. A public attribute would have to stay for good.
def tracker_of(average: ModelAverage) -> Tracker:
    return average._tracker  # noqa: SLF001


def open_swap_of(average: ModelAverage) -> writing.OpenSwap:
    return average._swap  # noqa: SLF001


def refresh(average: ModelAverage) -> None:
    average._copies.refresh()  # noqa: SLF001
    average._teachers.refresh()  # noqa: SLF001
