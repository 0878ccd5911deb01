"""The averages of one live model. Only this class changes them, their clock or their settings."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normparam._checks import notify
from normparam._torch.runtime import is_capturing
from normparam._torch.wrappers import local
from normparam._undo import Undo
from normparam.averaging import reconciling
from normparam.averaging.clock import Clock, DeviceClock, HostClock
from normparam.averaging.options import Options
from normparam.averaging.reconciling import check_names, give_rows, match
from normparam.averaging.tracked import Inventory, Tracked, reshard
from normparam.averaging.update import Mirrors, Stack
from normparam.linalg.matrix import autocast_off, not_finite

Attributes = dict[tuple[str, str], Any]
"""Plain attributes in which an average differs from the live model, by layer path and name."""


@contextlib.contextmanager
def outside_autograd() -> Iterator[None]:
    """For our own writes, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad(), autocast_off():
        yield


def _is_finite(tracked: Tracked) -> bool:
    tensors = [*tracked.raws(), *tracked.parameters()]
    return not not_finite([local(tensor).detach() for tensor in tensors], torch.device("cpu"))


def _notify_skipped(updates: int, tensors: Sequence[Tracked]) -> None:
    bad = (each.name for each in tensors if each.is_there() and not _is_finite(each))
    notify(
        f"ModelAverage skipped the update after number {updates}, because "
        f"{next(bad, 'a live weight')} is not finite. The averages are unharmed. Restore "
        "the live model with copy_to_model() or from a checkpoint.",
    )


class Tracker:
    def __init__(self, model: nn.Module, options: Options) -> None:
        self.model, self.options = model, options
        self.tensors: list[Tracked] = []
        self.stored: list[Tracked] = []
        """Those that have rows."""
        self.attributes: list[Attributes] = [{} for _ in options.schedules]
        self.generation = 0
        """Goes up whenever the live model's tensors change in name, shape, dtype or device."""
        self.snapshot_steps: dict[Path | None, int] = {}
        """The last step written to each folder; and under None, the step of a resume."""
        self.lost: str | None = None
        """Why the averages do not fit the live model, if they do not."""
        self._block: str | None = None
        self._clock: HostClock | DeviceClock = HostClock()
        self._notified, self._captured = 0, False
        self._watch: reconciling.InitialValueWatcher | None = None
        self.on_reseed: Callable[[], Callable[[str], None] | None] = lambda: None
        """A weak reference to a method that hears of each load before the first update."""
        self.keep_edits: Callable[[], Callable[[bool], Mirrors] | None] = lambda: None
        """A weak reference to the method that brings in the edits of averaged models."""
        self._reconcile(anew=True)

    @property
    def count(self) -> int:
        return len(self.options.schedules)

    @property
    def started(self) -> bool:
        return self._clock.started

    @property
    def clock(self) -> Clock:
        clock = self._clock.read()
        if clock.skipped > self._notified:
            self._notified = clock.skipped
            _notify_skipped(clock.updates, [t for t in self.stored if t.guarded])
        return clock

    def _set_clock(self, clock: Clock) -> None:
        with outside_autograd():
            self._clock.write(clock, self.options)
        self._notified = clock.skipped
        self._rewatch()

    def _rewatch(self) -> None:
        if self._watch is not None:
            self._watch.close()
        self._watch = (
            None if self.started else reconciling.InitialValueWatcher(self.stored, self._reseed)
        )

    def _reseed(self, name: str, value: Tensor) -> None:
        rows = self.inventory.by_name[name].rows
        if rows.shape[1:] == value.shape:
            with outside_autograd():
                value = value.to(rows)
                rows.copy_(torch.where(value.isfinite(), value, rows))
            if (method := self.on_reseed()) is not None:
                method(name)

    def _require_uncaptured(self, change: str) -> None:
        if self._captured:
            raise RuntimeError(
                f"A CUDA graph has captured this update, and would not see {change}. Load this "
                "average's state_dict() into a new ModelAverage, and capture the step again."
            )

    def change(self, model: nn.Module | None = None, **settings: Any) -> None:
        """Follow another model object, or take new settings from the next update on."""
        self._require_uncaptured("a new setting")
        options = self.options._replace(**settings).checked()
        if len(options.schedules) != self.count:
            raise ValueError(f"There are {self.count} averages. Give beta one value for each.")
        clock, self.options = self.clock, options
        self._set_clock(clock._replace(underway=0) if "start_iteration" in settings else clock)
        if model is not None:
            self.model = model
            self._reconcile()

    def block(self, block: str, undo: Undo) -> None:
        """Until `undo`, refuse all that needs the live weights or changes the averages."""
        self.require_free()
        undo.add(setattr, self, "_block", None)
        self._block = block

    @property
    def is_free(self) -> bool:
        return self._block is None

    def require_free(self) -> None:
        if self._block is not None:
            raise RuntimeError(
                f"Inside {self._block} a model holds the average, not the live weights. Update, "
                "save or swap again after the block."
            )

    def require_current(self) -> None:
        """Raise unless the model holds its own weights, and the averages fit it as it now is."""
        self.require_free()
        self.follow()

    def follow(self, strict: bool = True, edits: bool = True) -> None:
        """Catch up with the live model's structure, and with any `edits` of an averaged model.

        All that reads or changes the rows calls this first. If `strict`, they must fit the model.
        """
        if self._block is None:
            self.inventory.reshard()
            if self.lost is not None or not self.inventory.is_current():
                self._reconcile()
        if edits and (keep := self.keep_edits()) is not None:
            keep(False)
        if strict and self.lost is not None:
            raise RuntimeError(
                f"The model is not the one that ModelAverage was built on: {self.lost}. "
                "averaged_state_dict() and state_dict() still give the averages. Call restart() "
                "to average the new model, or build the average after sharding and other changes."
            )

    def _reconcile(self, anew: bool = False) -> None:
        reshard(self.model.modules())
        with outside_autograd():
            inventory = Inventory(self.model, self.options.folded)
            if not self.generation:
                check_names(self.options, self.model, inventory.tensors)
            matches, lost = match([] if anew else self.tensors, inventory)
            if self._captured and not anew:
                lost = "its tensors have changed since a CUDA graph captured the update"
            if lost is not None and self.started:
                self.lost = lost
                return
            added = give_rows(matches, self.model, inventory, self.options)
        self.inventory, self.tensors, self.lost = inventory, inventory.tensors, None
        self.generation, self._captured = self.generation + 1, False
        self._restack()
        self._rewatch()
        if added and self.started and not anew:
            notify(
                f"The model has gained {added[0]} (one of {len(added)}), which is averaged as if "
                "it had had its present value all along. To forget the past, call restart().",
            )

    def _restack(self) -> None:
        self.stored = [each for each in self.tensors if each.rows is not None]
        self._views: dict[int, list[Tensor]] = {}
        self._masked = [at for at, t in enumerate(self.stored) if t.mask() is not None]
        with outside_autograd():
            self._stack = Stack(self.stored, self.count)
            self._device = next((t.device for t in self.stored), torch.device("cpu"))
            if self.options.capturable:
                clock, self._clock = self._clock.read(), DeviceClock(self.count, self._device)
                self._clock.write(clock, self.options)

    @autocast_off()
    def update(self, overflow: Tensor | None = None) -> bool:
        """Count one update, unless the flag `overflow` is set. Returns whether a row may move."""
        self.require_free()
        capturing, options = is_capturing(), self.options
        if capturing and not options.capturable:
            raise RuntimeError(
                "A CUDA graph would replay this update with today's beta and count. Build the "
                "ModelAverage with capturable=True, or call update_average() after each replay."
            )
        if not options.capturable:
            self.clock  # noqa: B018 - reads the last update's flags
        due, bad = self._clock.is_due(options), None
        with torch.no_grad():
            if due:
                self.follow(edits=False)
                mirrors = Mirrors() if (keep := self.keep_edits()) is None else keep(True)
                live = self.inventory.read(self.stored)
                if self._stack.frozen:
                    self._widen(self._stack.thawed(live))
                checked = self._stack.stage(live)
                if options.check_finite:
                    bad = self.inventory.on_any_rank(not_finite(checked, self._device))
            tick = self._clock.tick(options, overflow, bad)
            if due:
                self._stack.blend(live, tick, mirrors)
        self._captured |= capturing
        if self._watch is not None:
            self._rewatch()
        if self._clock.is_free_to_read():
            self.clock  # noqa: B018 - warns of a skipped update now
        return due

    def _widen(self, thawed: list[bool]) -> None:
        flags = self.inventory.on_any_rank(torch.tensor(thawed, dtype=torch.float32))
        chosen = [self.stored[at] for at in self._stack.frozen]
        moved = [each for each, flag in zip(chosen, flags.tolist(), strict=True) if flag]
        self.overwrite({t: t.rows.expand(self.count, *t.shape) for t in moved})

    def value(self, tracked: Tracked, index: int, cast: bool = True) -> Tensor:
        """This rank's part of one average of a tensor, perhaps a view. `cast` as the live one."""
        if tracked.rows is None:
            return local(tracked.value())
        value = (
            tracked.rows[index % len(tracked.rows)]
            if self.started
            else reconciling.first_value(tracked)
        )
        if self.lost is None and (mask := tracked.mask()) is not None:
            value = value * mask.to(value.device)
        return value.to(tracked.device, tracked.dtype) if cast else value

    def values(self, index: int) -> list[Tensor]:
        """`value` of each stored tensor, uncast. Where they are views, they are made only once."""
        if not self.started:
            return [self.value(each, index, cast=False) for each in self.stored]
        if index not in self._views:
            self._views[index] = [t.rows[index % len(t.rows)] for t in self.stored]
        found = self._views[index].copy()
        for at in self._masked:
            found[at] = self.value(self.stored[at], index, cast=False)
        return found

    def mirrorable(self) -> list[Tracked]:
        """The tensors for which an update can blend a mirror beside each row."""
        large = (self.stored[at] for at in self._stack.large if at not in self._masked)
        return [each for each in large if each.policy == "average"]

    def overwrite(self, changes: Mapping[Tracked, Tensor], index: int | None = None) -> None:
        """Set some tensors' rows, or just their row `index`."""
        resized = {}
        for tracked, new in changes.items():
            count, *shape = new.shape if index is None else (self.count, *new.shape)
            if (wanted := (max(count, len(tracked.rows)), *shape)) != tracked.rows.shape:
                self._require_uncaptured(f"new memory for {tracked.name}")
                resized[tracked] = wanted
        with outside_autograd():
            for tracked, wanted in resized.items():
                old, tracked.rows = tracked.rows, tracked.rows.new_empty(wanted)
                tracked.resize(tracked.rows.shape[1:])
                if index is not None:
                    tracked.rows.copy_(old)
            for tracked, new in changes.items():
                tracked.rows[... if index is None else index].copy_(new)
        if resized:
            self._restack()

    def edit(self, changes: Mapping[Tracked, Tensor], index: int | None, what: str) -> None:
        """`overwrite` with `what` a user has made, if it is sound. The averages have then begun."""
        if unstored := [each.name for each in changes if each.rows is None]:
            raise ValueError(
                f"{unstored[0]} is not stored, but read from the live model, so the average cannot "
                "keep a change of it. Change the live model, or include the tensor."
            )
        if not self._are_finite([new for each, new in changes.items() if each.guarded]):
            raise ValueError(f"{what} is not finite, and was not kept. Check where it came from.")
        if changes and not self.started:
            self.overwrite({each: self.value(each, 0, False)[None] for each in self.stored})
            self._set_clock(self.clock._replace(started=1))
        self.overwrite(changes, index)

    @autocast_off()
    def _are_finite(self, values: Sequence[Tensor]) -> bool:
        """On every rank. Waits for the device."""
        return not self.inventory.on_any_rank(not_finite(values, torch.device("cpu")))

    def own_step(self, folder: Path) -> int:
        """Up to which step the snapshots in `folder` are this run's."""
        return self.snapshot_steps.get(folder.resolve(), self.snapshot_steps.get(None, 0))

    def resume(self, changes: Mapping[Tracked, Tensor], clock: Clock) -> None:
        """Go on from stored averages."""
        self.overwrite(changes)
        self._set_clock(clock)
        step = clock.blended - clock.delay(self.options)
        self.snapshot_steps = {None: max(step, 0)} if clock.started else {}

    def restart(self) -> None:
        """Set every row to the live model, and start the schedules again."""
        self.require_free()
        self.follow(strict=False)
        if self.lost is not None:
            self._reconcile(anew=True)
        with outside_autograd():
            if not self._are_finite(self._stack.stage(self.inventory.read(self.stored))):
                raise ValueError(
                    "The live model is not finite, and would destroy the averages. Restore it "
                    "with copy_to_model() or from a checkpoint."
                )
            for tracked in self.stored:
                self.overwrite({tracked: reconciling.first_value(tracked)[None]})
        now, self.attributes = self.clock, [{} for _ in self.attributes]
        self._set_clock(now._replace(blended=now.updates, origin=now.updates))
        self.snapshot_steps = {}

    def adopt_policies(self, policies: Mapping[str, Any], unguarded: set[str]) -> None:
        """Take over a pickle's, which were chosen by the values that the tensors had at first."""
        for tracked in self.stored:
            tracked.policy = policies.get(tracked.name, tracked.policy)
            tracked.guarded = tracked.name not in unguarded
        self._restack()
