"""The one door from the parametrizations into this folder. `base.Events` describes each event."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.frames import is_in_forward
from normparam._torch.lists import lists_of
from normparam._torch.modules import buffers_of, children_of
from normparam._torch.runtime import never_traced
from normparam._undo import Undo
from normparam.spectral.base import NOTHING, Parametrization
from normparam.spectral.norm import Norm
from normparam.spectral.sync import loaders, registration, triggers, untrained, writes
from normparam.spectral.sync.registry import registry
from normparam.weights.computed import up_to_date


class Follower:
    def created(self) -> None:
        registry.install(registration.hook_registrations)

    def mode_set(self, member: Parametrization) -> None:
        if registration.bind_if_registering(member):
            return
        record = registry.records.get(member)
        if record and isinstance(member, Norm) and (record.moved_in_eval or not member.training):
            loaders.check(member)

    def placed(self, member: Parametrization, originals: Sequence[Tensor]) -> None:
        record = registry.record_of(member)
        record.raw_ids, record.needs_check = set(map(id, originals)), True
        record.vectors_id = id(buffers_of(member).get("vectors"))
        record.follows = isinstance(member, Norm) and member.tracks and member.auto_advance
        registry.forget_matches()
        if record.follows:
            registry.install(triggers.hook_optimizers)
        triggers.watch(record, originals)

    def loaded(self, member: Parametrization) -> None:
        record = registry.record_of(member)
        record.needs_check = record.is_loaded = True
        triggers.expect_moves(record)
        loaders.note_load(member)

    def needs_state(self, member: Parametrization) -> None:
        loaders.give_state(member)

    def raw_written(self, plist: ParametrizationList) -> None:
        registration.refit_users(plist)

    @never_traced
    def used(self, plist: ParametrizationList) -> contextlib.AbstractContextManager[object]:
        undo = None
        for member in children_of(plist).values():
            if record := registry.records.get(member):
                if record.unwatched:
                    writes.check_unwatched(record, plist)
                if record.follows:
                    undo = untrained.before_use(record, member, plist)
        return undo or NOTHING

    def use_fresh_state(self, member: Parametrization, undo: Undo, always: bool) -> None:
        if isinstance(member, Norm):
            untrained.use_fresh_state(member, undo, always)

    def runs_unseen(self) -> None:
        untrained.on_trace()

    def handed_out(
        self, layer: nn.Module, name: str, read: Callable[[ParametrizationList], Tensor]
    ) -> Tensor:
        plist = lists_of(layer)[name]
        if (record := writes.record_of(plist)) is None:
            return read(plist)
        writes.check_unwatched(record, plist)
        with self.used(plist) if (in_forward := is_in_forward()) else up_to_date([plist]):
            value = read(plist)
        return writes.handed_out(record, layer, name, value, in_forward)

    def is_own_value(self, plist: ParametrizationList, value: Tensor) -> bool:
        return writes.is_own_value(plist, value)


def connect() -> None:
    """Have every parametrization report here. That installs no hook until one is built."""
    Parametrization.follower = Follower()
