"""Keeping a stack in step with a live model: the clock, the schedules and the guard."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normparam._torch.wrappers import from_local, is_fsdp, local
from normparam.averaging import guard
from normparam.averaging.schedules import Schedule, check_beta
from normparam.averaging.sources import Inventory, Live, Policy, Source, policies_for, reshard
from normparam.averaging.stack import Stack, scaled, storage_dtype
from normparam.checkpoints.mean import first_difference, is_blendable


class Clock(NamedTuple):
    """Host integers, so that an update never waits for a device."""

    updates: int = 0
    blended: int = 0
    """The update at which the stack last changed."""
    origin: int = 0
    """The update at which the averages were last restarted."""
    skipped: int = 0
    started: int = 0
    """Until this is 1, reading an average gives the live model."""


class Options(NamedTuple):
    schedules: Sequence[Schedule]
    start_iteration: int
    folded: bool
    every: int
    buffers: Policy | Mapping[str, Policy]
    device: torch.device | None
    check_finite: bool


def _kinds(live: Live) -> list[Any]:
    return [None if t is None else (t.shape, t.dtype, t.device) for t in live.tensors]


class Tracker:
    """The averages of one live model."""

    lent = False
    """The live model is holding an average in place of its own weights."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.options = options
        self._clock = Clock()
        self._pending: tuple[guard.Verdict, Clock] | None = None
        self.retyped = 0
        """Goes up whenever the live model changes dtype or device."""
        reshard([module for module in model.modules() if is_fsdp(module)])
        self.inventory = Inventory(model, options.folded)
        sources = self.inventory.sources
        policies = policies_for(sources, options.buffers)
        frozen = [source.is_parameter and not source.raw().requires_grad for source in sources]
        with torch.inference_mode(False), torch.no_grad():
            live = self.inventory.read()
            # A constant with infinities in it, such as an attention mask, cannot be blended.
            finite = [
                source.raw().requires_grad or bool(guard.all_finite([tensor], tensor.device))
                for source, tensor in zip(sources, live.tensors, strict=True)
            ]
            finite = guard.on_every_rank(torch.tensor(finite), self.inventory).tolist()
            masks = {at for at, is_finite in enumerate(finite) if not is_finite}
            policies = [
                "copy" if at in masks and p != "keep" else p for at, p in enumerate(policies)
            ]
            self.stack = Stack.of(live, policies, frozen, len(options.schedules), options.device)
        self.stack.unguarded = masks
        self._kinds = _kinds(live)
        self._names = [[source.name, *source.aliases] for source in sources]

    @property
    def clock(self) -> Clock:
        if self._pending is not None:
            (verdict, before), self._pending = self._pending, None
            self._judge(verdict.read(), before)
        return self._clock

    @clock.setter
    def clock(self, clock: Clock) -> None:
        self._clock, self._pending = clock, None

    @property
    def delay(self) -> int:
        """The updates that come before the schedules' first."""
        return max(self.options.start_iteration, self.clock.origin)

    def require_live(self) -> None:
        if self.lent:
            raise RuntimeError(
                "Inside swapped() the model holds an average, not its own weights. Update, save "
                "or swap again after the block."
            )

    def read_live(self, model: nn.Module) -> Live:
        """The live values, after following any move or cast. A model that has changed raises."""
        self.require_live()
        reshard(self.inventory.fsdp)
        with torch.inference_mode(False), torch.no_grad():
            if self.inventory.is_current():
                live = self.inventory.read()
                if _kinds(live) == self._kinds:
                    return live
            return self._reconcile(model)

    def follow(self, model: nn.Module) -> None:
        """Follow any move or cast of the live model, without evaluating its weights."""
        if self.lent:
            return
        reshard(self.inventory.fsdp)
        current = self.inventory.is_current() and all(
            (raw.dtype, raw.device) == kind[1:]
            for raw, kind in zip(map(Source.raw, self.inventory.sources), self._kinds, strict=True)
        )
        if not current:
            self.read_live(model)

    def _reconcile(self, model: nn.Module) -> Live:
        inventory = Inventory(model, self.options.folded)
        places = {s.name: s for s in inventory.sources}
        known = {
            names[0]: rows.shape[1:]
            for names, rows in zip(self._names, self.stack.rows, strict=True)
        }
        tensors = dict(zip(places, inventory.read().tensors, strict=True))
        difference = first_difference(known, {name: t.shape for name, t in tensors.items()})
        for names in self._names:
            if difference is None and places[names[0]].aliases != names[1:]:
                difference = f"{names[0]} is tied differently"
        if difference is not None:
            raise RuntimeError(
                f"The model is not the one that ModelAverage was built on: {difference}. "
                "Build the average after the model is final, sharding included."
            )
        inventory.arrange([places[name] for name in known])
        self.inventory = inventory
        live = inventory.read()
        if _kinds(live) != self._kinds:
            self._kinds = _kinds(live)
            self.retyped += 1
        moves = {}
        for at, (rows, tensor) in enumerate(zip(self.stack.rows, live.tensors, strict=True)):
            dtype = torch.promote_types(rows.dtype, storage_dtype(tensor))
            if (moved := rows.to(self.options.device or tensor.device, dtype)) is not rows:
                moves[at] = moved
        self.stack.replace(moves)
        return live

    def _shares(self, before: Clock) -> list[float]:
        """How far each row moves. The betas since the last blend multiply: same half-life."""
        first, last = before.blended + 1 - self.delay, before.updates + 1 - self.delay
        if first < 1:
            return [1.0] * self.stack.count
        return [
            1 - math.prod(check_beta(f(n), "The schedule's beta") for n in range(first, last + 1))
            for f in self.options.schedules
        ]

    def update(self, model: nn.Module, stepped: Tensor | None = None) -> bool:
        """Count one update, and return whether the stack may have changed.

        `stepped` is a flag on the device; where it is false, there was no step to count.
        """
        self.require_live()
        before, options = self.clock, self.options
        count, delay = before.updates + 1, self.delay
        due = count <= delay or count == 1 or (count - delay) % options.every == 0
        if not due and stepped is None:
            self._clock = before._replace(updates=count)
            return False
        shares = self._shares(before)
        live = self.read_live(model) if due else Live([], {})
        with torch.no_grad():
            staged = self._stage(live) if due else []
            allowed = None
            if options.check_finite or stepped is not None:
                device = staged[0].device if staged else torch.device("cpu")
                device = device if stepped is None else stepped.device
                finite = guard.all_finite(staged if options.check_finite else [], device)
                flags = torch.stack(
                    [torch.ones_like(finite) if stepped is None else stepped, finite]
                )
                flags = guard.on_every_rank(flags, self.inventory)
                if not (guard.is_free_to_read(flags) or options.device == torch.device("cpu")):
                    self._pending, allowed = (guard.Verdict(flags), before), flags.all()
                elif not self._judge(flags.tolist(), before):
                    return False
            if due:
                self.stack.blend(live, shares, allowed)
        self._clock = before._replace(
            updates=count, blended=count if due else before.blended, started=1
        )
        return due

    def _stage(self, live: Live) -> list[Tensor]:
        if thawed := self.stack.thawed(live):
            still = guard.on_every_rank(~torch.tensor(thawed), self.inventory)
            with torch.inference_mode(False):
                self.stack.widen((~still).tolist())
        return self.stack.stage(live)

    def _judge(self, flags: list[bool], before: Clock) -> bool:
        """Whether the update after `before` stands. If not, put the clock back and say why."""
        stepped, finite = flags
        if stepped and finite:
            return True
        self._clock = before._replace(skipped=before.skipped + stepped)
        if stepped:
            bad = (
                source.name
                for at, source in enumerate(self.inventory.sources)
                if at not in self.stack.unguarded and not _is_finite(source.raw())
            )
            warnings.warn(
                f"ModelAverage skipped the update after number {before.updates}, because "
                f"{next(bad, 'a live weight')} is not finite. The averages are unharmed. Restore "
                "the live model with copy_t2s() or from a checkpoint.",
                RuntimeWarning,
                stacklevel=2,
            )
        return False

    def rows(self, model: nn.Module) -> list[Tensor]:
        """Each source's averages, with a leading axis for the schedule (or of 1, if all agree)."""
        # Once started, no verdict on its way can undo that, so there is none to wait for.
        started = self._pending[1].started if self._pending else 0
        if started or self.clock.started:
            self.follow(model)
            return self.stack.rows
        live = self.read_live(model)
        with torch.no_grad():
            return [scaled(live, at)[None] for at in range(len(live.tensors))]

    def row(self, model: nn.Module, index: int) -> list[Tensor]:
        """Each source's average under one schedule, in the live dtype and on the live device."""
        pairs = zip(self.rows(model), self._kinds, strict=True)
        return [rows[index % len(rows)].detach().to(kind[2], kind[1]) for rows, kind in pairs]

    def placed(self, at: int, part: Tensor, stacked: bool = False) -> Tensor:
        """This rank's `part` of source `at`, as a sharded tensor if the source is one."""
        if not self.inventory.sharded:
            return part
        source = self.inventory.sources[at]
        return from_local(part, source.shaped(), len(part) if stacked else None)

    def restart(self, model: nn.Module) -> None:
        """Set every row to the live model, and start the schedules again."""
        live = self.read_live(model)
        with torch.no_grad():
            finite = guard.all_finite(self.stack.stage(live), torch.device("cpu"))
            if not guard.on_every_rank(finite, self.inventory):
                raise ValueError(
                    "The live model is not finite, and would destroy the averages. Restore it "
                    "with copy_t2s() or from a checkpoint."
                )
            for at, rows in enumerate(self.stack.rows):
                rows.copy_(scaled(live, at))
        now = self.clock
        self.clock = now._replace(blended=now.updates, origin=now.updates)

    def saved(self) -> dict[str, Any]:
        """Plain data alone. Views and tables are rebuilt, since they do not survive copying."""
        stack = self.stack
        return {
            "options": self.options._asdict(),
            "clock": self.clock._asdict(),
            "names": self._names,
            "rows": [stack.stored(at) for at in range(len(stack.rows))],
            "policies": stack.policies,
            "unguarded": sorted(stack.unguarded),
        }

    @classmethod
    def restored(cls, state: dict[str, Any], model: nn.Module) -> Tracker:
        self = cls.__new__(cls)
        self.options, self.clock = Options(**state["options"]), Clock(**state["clock"])
        self.stack = Stack(list(state["rows"]), state["policies"], len(self.options.schedules))
        self.stack.unguarded = set(state["unguarded"])
        self._names, self._kinds, self.retyped = state["names"], [], 0
        with torch.no_grad():
            self._reconcile(model)
        return self


def _is_finite(tensor: Tensor) -> bool:
    return not is_blendable(tensor) or bool(local(tensor).isfinite().all())
