"""Counting updates, and working out how far each one moves the averages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normparam.averaging.options import Options
from normparam.schedules import check_beta


class Clock(NamedTuple):
    updates: int = 0
    blended: int = 0
    """The update at which the stack last changed."""
    origin: int = 0
    """The update at which the averages were last restarted."""
    skipped: int = 0
    started: int = 0
    """Until this is 1, reading an average gives the live model."""
    underway: int = 0
    """1 for an average that was loaded after it had begun: `start_iteration` is behind it."""

    def imported(self, count: int, options: Options) -> Clock:
        """For another averager's `count`, which includes a `start_iteration` only if it can."""
        underway = options.start_iteration is None or count <= options.wait
        return Clock(count, count, 0, self.skipped, 1, int(underway))

    def delay(self, options: Options) -> int:
        """The updates that come before the schedules' first."""
        return self.origin if self.underway else max(options.wait, self.origin)

    def kept(self, options: Options, until: int) -> list[float]:
        """Each schedule's product of betas since the last blend: any `every`, one half-life."""
        first, last = self.blended + 1 - self.delay(options), until - self.delay(options)
        if first < 1:
            return [float(last < first)] * len(options.schedules)
        return [
            math.prod(check_beta(f(n), "The schedule's beta") for n in range(first, last + 1))
            for f in options.schedules
        ]


class UpdateStep(NamedTuple):
    """One update, as the stack needs it."""

    number: int | Tensor
    shares: Sequence[float] | Sequence[Tensor]
    blocked: Tensor | None
    """A float32 flag: 1 if nothing may change."""


class PendingFlags:
    """Flags on their way from the device, to be read once they are there."""

    def __init__(self, flags: Tensor) -> None:
        self._arrived = None
        if flags.is_cuda:
            flags, device = flags.to("cpu", non_blocking=True), flags.device
            self._arrived = torch.cuda.current_stream(device).record_event()
        self._flags = flags

    def is_in(self) -> bool:
        """Whether `read` would not wait."""
        return self._flags.is_cpu and (self._arrived is None or self._arrived.query())

    def read(self) -> list[bool]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return [bool(flag) for flag in self._flags.reshape(-1).tolist()]


class HostClock:
    """Integers on the host. An update counts at once, and is taken back if its flags say so."""

    def __init__(self) -> None:
        self._clock = Clock()
        self._pending: tuple[PendingFlags, list[str], Clock] | None = None

    @property
    def started(self) -> bool:
        return bool(self._clock.started)

    def is_free_to_read(self) -> bool:
        return self._pending is None or self._pending[0].is_in()

    def read(self) -> Clock:
        if self._pending is not None:
            (pending, names, before), self._pending = self._pending, None
            raised = {name for name, flag in zip(names, pending.read(), strict=True) if flag}
            if raised:
                skipped = before.skipped + ("overflow" not in raised)
                self._clock = before._replace(skipped=skipped, started=1)
        return self._clock

    def write(self, clock: Clock, options: Options) -> None:
        self._clock, self._pending = clock, None

    def is_due(self, options: Options) -> bool:
        """Whether the next update needs the live weights."""
        clock = self.read()
        n = clock.updates + 1 - clock.delay(options)
        return n < 1 or clock.updates == 0 or n % options.every == 0

    def tick(self, options: Options, overflow: Tensor | None, bad: Tensor | None) -> UpdateStep:
        """Count an update, unless the step was skipped for `overflow` or a weight is `bad`."""
        before, due = self.read(), self.is_due(options)
        count = before.updates + 1
        shares = [1.0 - kept for kept in before.kept(options, count)] if due else []
        blended = count if due else before.blended
        self._clock = before._replace(updates=count, blended=blended, started=1)
        flags = {k: flag for k, flag in (("overflow", overflow), ("bad", bad)) if flag is not None}
        if not flags:
            return UpdateStep(count, shares, None)
        both = list(flags.values())
        raised = both[0] if len(both) == 1 else torch.stack([both[0].to(both[1]), both[1]])
        self._pending = PendingFlags(raised), list(flags), before
        return UpdateStep(count, shares, raised.amax() if raised.ndim else raised)


class DeviceClock:
    """The same in tensors that are changed in place, so that a CUDA graph counts on replay."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.started, self._underway = False, 0
        self._counts = torch.zeros(5, dtype=torch.float64, device=device)
        self._kept = torch.ones(count, dtype=torch.float64, device=device)

    def is_free_to_read(self) -> bool:
        return False

    def read(self) -> Clock:
        return Clock._make(
            [*map(int, self._counts.tolist()[:4]), int(self.started), self._underway]
        )

    def write(self, clock: Clock, options: Options) -> None:
        self.started, self._underway = bool(clock.started), clock.underway
        self._counts.copy_(self._counts.new_tensor([*clock[:4], clock.delay(options)]))
        self._kept.copy_(self._kept.new_tensor(clock.kept(options, clock.updates)))

    def is_due(self, options: Options) -> bool:
        return True

    def tick(self, options: Options, overflow: Tensor | None, bad: Tensor | None) -> UpdateStep:
        self.started = True
        updates, blended, _, skipped, delay = self._counts.unbind()
        count = updates + 1
        n = count - delay
        copying = n < 1
        betas = torch.stack([each(n.clamp_min(1)) for each in options.schedules])
        kept = (self._kept * betas).masked_fill_(copying, 0)
        due = copying | (updates == 0) | (n % options.every == 0)
        counts = torch.ones_like(due) if overflow is None else overflow.to(due.device) == 0
        if bad is not None:
            refused = counts & due & (bad.to(due.device) != 0)
            skipped += refused
            counts = counts & ~refused
        blends = counts & due
        torch.where(counts, kept.masked_fill(due, 1), self._kept, out=self._kept)
        torch.where(blends, count, blended, out=blended)
        updates += counts
        return UpdateStep(count.long(), (1 - kept).float().unbind(), (~blends).float())
