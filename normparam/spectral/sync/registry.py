"""All that is remembered about norms and optimizers. It holds both weakly."""

from __future__ import annotations

import collections
import math
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from normparam.spectral.base import Parametrization
from normparam.spectral.norm import Norm


@dataclass(eq=False)
class NormRecord:
    """What has been seen to happen to one parametrization's weight."""

    member: weakref.ref[Parametrization]
    raw_ids: set[int] = field(default_factory=set)
    follows: bool = False
    """It is a norm that advances by itself."""
    is_called: bool = False
    """The user advances it with `advance_buffers`."""
    # gradients.py
    hooks: list[RemovableHandle] = field(default_factory=list)
    versions: dict[int, int] = field(default_factory=dict)
    passes: int = 0
    """Backward passes since an optimizer last stepped the weight."""
    recent: collections.deque[int] = field(default_factory=lambda: collections.deque([0], 8))
    """How many came before each of its last steps."""
    # optimizers.py
    began_at: int = 0
    """How many steps optimizers had taken when it was built or loaded."""
    is_listed: bool = False
    """Whether one that lists it has stepped since."""
    steps_due: int = 0
    stepped: dict[int, int] = field(default_factory=dict)
    """Each raw tensor's version after the optimizer's last step, by its id."""
    # untrained.py
    built_at: int = 0
    """The tick at which it was built."""
    trained_at: float = -math.inf
    """The tick at which it last had a gradient or an optimizer's step."""
    checked_at: tuple[int, int, object] | None = None
    """The tick, the raw tensor's version and the call, when its state was last compared with it."""
    needs_check: bool = True
    """Its next use must compare them, though it may be trained."""
    is_loaded: bool = True
    """It has been neither used nor trained since it was built or loaded."""
    vectors_id: int = 0
    moved_in_eval: bool = False
    """In eval mode it has had another weight than the one that was being trained."""
    # loaders.py
    loaded_versions: list[int] | None = None
    # writes.py
    unwatched: tuple[Tensor, Tensor] | None = None
    """Memory that was handed out with no way to see writes, and a copy of it."""

    def unhook(self) -> None:
        for hook in self.hooks:
            hook.remove()


@dataclass
class OptimizerRecord:
    parameter_ids: list[int] | None = None
    """Those for which `matches` was worked out."""
    matches: list[NormRecord] = field(default_factory=list)
    served: object = None
    """The keyword arguments of the step whose advance has been taken, which all its hooks share."""
    state_id: int = 0
    """Of the table of state that was last checked. Loading replaces that table."""


class StepWatcher(Protocol):
    def before_step(self, optimizer: Optimizer) -> None:
        """Some optimizer is about to step."""


class Registry:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.records = weakref.WeakKeyDictionary[nn.Module, NormRecord]()
        self.steps, self.ticks = 0, 0
        """How many steps all optimizers have taken; and with those of hand-written loops."""
        self.has_unseen_uses = False
        """Whether some norm runs compiled or in replicas, where its uses cannot be seen."""
        self.optimizers = weakref.WeakKeyDictionary[Optimizer, OptimizerRecord]()
        self.pending_advances: list[NormRecord] = []
        """To be advanced when the backward pass ends."""
        self.owners = weakref.WeakValueDictionary[int, nn.Module]()
        """By a parameter's id: the one module that has held it. torch cannot swap a weak tensor."""
        self.step_watchers = weakref.WeakSet[StepWatcher]()
        self._installed: set[object] = set()

    def install(self, hooks: Callable[[], None]) -> None:
        """Install some global hooks, on first use and not at import."""
        with self.lock:
            if hooks not in self._installed:
                self._installed.add(hooks)
                hooks()

    def record_of(self, member: Parametrization) -> NormRecord:
        """The member's record, which is new if it has just been placed."""
        with self.lock:
            if (record := self.records.get(member)) is None:
                # The raw tensor may outlive the member, as it does when the norm is removed.
                record = NormRecord(weakref.ref(member, lambda _: record.unhook()))  # type: ignore[union-attr]
                self.records[member], record.began_at = record, self.steps
                record.built_at = self.ticks
            return record

    def optimizer_record(self, optimizer: Optimizer) -> OptimizerRecord:
        return self.optimizers.get(optimizer) or self.optimizers.setdefault(
            optimizer, OptimizerRecord()
        )

    def all_records(self) -> list[NormRecord]:
        with self.lock:
            return list(self.records.values())

    def forget_matches(self) -> None:
        with self.lock:
            for record in self.optimizers.values():
                record.parameter_ids = None


registry = Registry()


def norms_of(records: list[NormRecord]) -> list[Norm]:
    """The norms of these records that are still alive."""
    return [norm for record in records if isinstance(norm := record.member(), Norm)]
