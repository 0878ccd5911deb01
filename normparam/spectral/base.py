"""What all our parametrizations share, and what a layer may ask of one."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.lists import members_of, originals_of
from normparam._torch.modules import Hooked, Load, in_mode
from normparam._torch.wrappers import sharded_like, whole
from normparam.checkpoints import native
from normparam.linalg.matrix import no_autocast
from normparam.linalg.spec import NormSpec

Checks = dict[str, Callable[[str, Any], Any]]
"""For each setting, a function that returns its value in plain form, or raises."""


class Parametrization(Hooked):
    """One of our parametrizations. The defaults suit one with no state.

    It holds its list weakly and never reads it in `forward`. A replica shares that reference but
    is not in the list, which is how replicas are told apart and left alone.
    """

    _fixed: ClassVar[Checks] = {}
    """Settings that registration fixes."""
    _free: ClassVar[Checks] = {}

    def __init__(self) -> None:
        super().__init__()
        self._home: weakref.ref[ParametrizationList] | None = None
        self.bound = False
        self.label = "the weight"

    def __setattr__(self, name: str, value: Any) -> None:
        check = self._fixed.get(name) or self._free.get(name)
        if check is None:
            return super().__setattr__(name, value)
        value = check(name, value)
        if self.bound and name in self._fixed and value != getattr(self, name):
            raise AttributeError(
                f"{name} cannot change once {type(self).__name__} is on {self.label}. Remove the "
                f"parametrization, and register a new one with {name}={value!r}."
            )
        super().__setattr__(name, value)
        return self._take_effect(name)

    def _take_effect(self, name: str) -> None:
        """The setting `name` has just been given a value."""

    def stored_action(self) -> NormSpec | float:
        """What this parametrization does, as the state dict records it."""
        raise NotImplementedError

    def follow(self, originals: Sequence[Tensor]) -> None:
        """The list's raw tensors may have been replaced by other objects."""

    def refit(self, *, always: bool = False) -> None:
        """The weight may have been overwritten: if so, or `always`, converge on it."""

    def restart(self) -> None:
        """The weight has been initialised anew: become as if just registered."""

    def migrate(self) -> None:
        """The layer has been unpickled: finish what an older format needs."""

    def operands(self, input: Tensor, raw: Tensor) -> tuple[Tensor, Tensor] | None:
        """An input and a weight that multiply as `input` and `self(raw)` do, if that is quicker."""
        return None

    def settle_in(self, plist: ParametrizationList, originals: Sequence[Tensor]) -> None:
        """This parametrization is being put into `plist`, which may not be complete yet."""
        self._home = weakref.ref(plist)
        self.follow(originals)

    def place(self) -> tuple[ParametrizationList, int] | None:
        """This parametrization's list and its index there, while it is in one."""
        plist = None if self._home is None else self._home()
        if plist is not None:
            for index, member in enumerate(members_of(plist)):
                if member is self:
                    return plist, index
        return None

    def current_input(self) -> Tensor | None:
        """The tensor that `forward` is given, detached; None unless this is in a list."""
        place = self.place()
        return None if place is None else evaluate(*place)

    def _check_assignment(self, value: Tensor) -> None:
        """Raise unless `value` can replace the weight. torch would take any shape or device."""
        if (weight := self.current_input()) is None:
            return
        wanted, given = ((tuple(t.shape), t.dtype, t.device) for t in (weight, value))
        if wanted != given:
            raise ValueError(
                f"{self.label} has shape, dtype and device {wanted}, but was assigned {given}. "
                "Convert the value first."
            )

    def get_extra_state(self) -> Tensor:
        place = self.place()
        return native.encode(native.Settings(len(place[0]) if place else 1, self.stored_action()))

    def set_extra_state(self, state: Any) -> None:
        """Settings are checked by `saved_version`, never adopted."""

    def saved_version(self, load: Load) -> int | None:
        """The checkpoint's format version. If its settings are not ours, None, and an error."""
        key = load.prefix + native.SETTINGS_KEY
        if key not in load.state:
            return native.VERSION
        try:
            _, saved, version = native.decode(load.state[key], key)
        except ValueError as error:
            load.errors.append(str(error))
            return None
        own = self.stored_action()
        if isinstance(saved, float) and isinstance(own, float):
            if math.isclose(saved, own, rel_tol=2**-7):  # the dict may have been cast to 16 bits
                return version
        elif saved == own:
            return version
        load.errors.append(
            f"{load.prefix[:-1]} was saved as {saved} but is {own} here, so outputs would differ. "
            "Build the model as it was saved, or load "
            "normparam.checkpoints.fold_state_dict(state_dict) to take over the applied weights."
        )
        return None

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        place = self.place()
        # The list is still empty when a copy of this is restored, so its tensors come too.
        state["_home"] = place and (place[0], originals_of(place[0]))
        state["_format"] = native.VERSION
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        native.check_version(state.pop("_format"), f"The pickled {type(self).__name__}")
        home = state["_home"]
        nn.Module.__setstate__(self, {**state, "_home": None})
        if home is not None:
            self.settle_in(*home)


def ours_in(plist: ParametrizationList) -> list[Parametrization]:
    return [member for member in members_of(plist) if isinstance(member, Parametrization)]


def evaluate(plist: ParametrizationList, stop: int | None = None) -> Tensor:
    """What the list's first `stop` members give in eval mode, detached. Nothing is written."""
    originals = originals_of(plist)
    if stop == 0:
        return originals[0].detach()
    members = members_of(plist)[:stop]
    # Another author's parametrization may not know sharded tensors, so it is given whole ones.
    gather = not all(isinstance(member, Parametrization) for member in members)
    modules = [module for member in members for module in member.modules()]
    with torch.no_grad(), no_autocast(originals[0].device), in_mode(modules, False):
        values = [whole(original) for original in originals] if gather else originals
        for member in members:
            values = [member(*values)]
        return (sharded_like(values[0], originals[-1]) if gather else values[0]).detach()
