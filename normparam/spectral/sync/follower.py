"""The one door from the parametrizations into this folder. `base.Follower` describes each event."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.frames import is_in_forward, is_list_running
from normparam._torch.lists import lists_of
from normparam._torch.modules import children_of
from normparam.spectral.base import Parametrization
from normparam.spectral.norm import Norm
from normparam.spectral.sync import (
    gradients,
    loaders,
    on_eval,
    optimizers,
    registration,
    ties,
    untrained,
    writes,
)
from normparam.spectral.sync.registry import registry


class Follower:
    def created(self) -> None:
        registry.install(registration.hook_registrations)

    def mode_set(self, member: Parametrization) -> None:
        if registration.bind_if_registering(member):
            return
        record = registry.records.get(member)
        if record and isinstance(member, Norm) and (record.displaced or not member.training):
            on_eval.check(member)

    def placed(self, member: Parametrization, originals: Sequence[Tensor]) -> None:
        record = registry.record_of(member)
        record.raw_ids = set(map(id, originals))
        record.follows = isinstance(member, Norm) and member.tracks and member.auto_advance
        registry.forget_matches()
        if record.follows:
            registry.install(optimizers.hook_optimizers)
        gradients.watch(record, originals)

    def loaded(self, member: Parametrization) -> None:
        gradients.expect_moves(registry.record_of(member))
        loaders.note_load(member)

    def needs_state(self, member: Parametrization) -> None:
        loaders.give_state(member)

    def runs_unbound(self, member: Parametrization, consequence: str) -> None:
        if member not in registry.told_unbound and is_list_running():
            registry.told_unbound.add(member)
            warnings.warn(
                f"This {type(member).__name__} was nested inside another parametrization, or added "
                f"to the list directly, so {consequence}. Register it on its own, with "
                "register_parametrization; a subclass's train() must call super().train().",
                stacklevel=2,
            )

    def is_first_other_size(self, member: Parametrization) -> bool:
        is_first = member not in registry.told_of_size
        registry.told_of_size.add(member)
        return is_first

    def raw_written(self, plist: ParametrizationList) -> None:
        ties.refit_users(plist)

    def used(self, plist: ParametrizationList) -> None:
        for member in children_of(plist).values():
            if record := registry.records.get(member):
                untrained.note_use(record, plist)
                if record.unwatched:
                    writes.check_unwatched(record, plist)

    def handed_out(self, layer: nn.Module, name: str, value: Tensor) -> Tensor:
        plist = lists_of(layer)[name]
        if (record := writes.record_of(plist)) is None:
            return value
        writes.check_unwatched(record, plist)
        if in_forward := is_in_forward():
            self.used(plist)
        return writes.handed_out(record, layer, name, value, in_forward)

    def is_own_value(self, plist: ParametrizationList, value: Tensor) -> bool:
        return writes.is_own_value(plist, value)


def connect() -> None:
    """Have every parametrization report here. That installs no hook until one is built."""
    Parametrization.follower = Follower()
