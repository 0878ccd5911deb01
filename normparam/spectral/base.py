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
from normparam._torch.modules import Hooked, Load, buffers_of, in_mode
from normparam._torch.runtime import frames
from normparam._torch.wrappers import is_flattened, sharded_like, whole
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
        self.unloaded = False  # built on the meta device, and given no state since
        self.label = "the weight"

    def __setattr__(self, name: str, value: Any) -> None:
        check = self._fixed.get(name) or self._free.get(name)
        if name == native.SETTINGS_KEY and self.place():
            value = torch.zeros_like(value)  # transformers assigns empty memory to what is missing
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

    def keeps_norm(self) -> bool:
        """Whether the target was taken from the weight, and the two have not parted since."""
        return False

    def peers(self) -> list[Parametrization]:
        """Those that have one of this parametrization's raw tensors too."""
        return []

    def migrate(self) -> None:
        """The layer has been unpickled: finish what an older format needs."""
        if native.SETTINGS_KEY not in buffers_of(self) and (place := self.place()):
            self._make_inbox(originals_of(place[0])[0].device)

    def _make_inbox(self, device: torch.device) -> None:
        """A buffer for the settings, since loaders that go key by key need somewhere to put them.

        It is zero until one does. The state dict gets `get_extra_state` in its place.
        """
        self.register_buffer(
            native.SETTINGS_KEY, torch.zeros_like(self.get_extra_state(), device=device)
        )

    def arrive(self, trust: bool = True) -> bool | None:
        """Take in what a loader has left in the buffers. Returns whether it left the settings.

        If not, the state is rebuilt, unless one may `trust` its look. None without a weight.
        """
        place = self.place()
        if place is None or is_flattened(place[0]) or originals_of(place[0])[0].is_meta:
            return None
        self.unloaded = False
        inbox = buffers_of(self)[native.SETTINGS_KEY]
        version = None if inbox.is_meta or not inbox.any() else self._version_of(inbox, self.label)
        self._make_inbox(originals_of(place[0])[0].device)
        if version is not None:
            self._deliver(self.get_extra_state())
        self._adopt(version, trust)
        return version is not None

    def _adopt(self, version: int | None, trust: bool) -> None:
        """The buffers hold state of this format version; or, if None, perhaps nothing."""

    def _before_cast(self) -> None:
        if self.unloaded and any(buffer.is_meta for buffer in buffers_of(self).values()):
            self.arrive()  # `.to()` cannot move what a loader has left on the meta device

    def _on_cast(self, before: dict[str, Tensor]) -> None:
        if (old := before.pop(native.SETTINGS_KEY, None)) is not None:
            own = buffers_of(self)
            device = own[native.SETTINGS_KEY].device
            own[native.SETTINGS_KEY] = (
                torch.zeros_like(old, device=device) if old.is_meta else old.to(device)
            )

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
        """The tensor that `forward` is given, detached; None unless it can be had now."""
        place = self.place()
        return None if place is None or is_flattened(place[0]) else evaluate(*place)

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
        """Settings are checked, by `load_own` or `arrive`, and never adopted."""
        if self.bound and pretrained_call():
            self._deliver(state)

    def _deliver(self, settings: Tensor) -> None:
        own = buffers_of(self)
        inbox = own[native.SETTINGS_KEY]
        device = settings.device if inbox.is_meta else inbox.device
        own[native.SETTINGS_KEY] = settings.to(device, torch.float32, copy=True)

    def _version_of(self, settings: Tensor, name: str) -> int:
        """The format version of stored `settings`, or an error if they are not ours."""
        _, saved, version = native.decode(settings, name)
        own = self.stored_action()
        # The dict may have been cast to 16 bits.
        gains = (
            isinstance(saved, float)
            and isinstance(own, float)
            and math.isclose(saved, own, rel_tol=2**-7)
        )
        if not gains and saved != own:
            raise ValueError(
                f"{name.removesuffix('.' + native.SETTINGS_KEY)} was saved as {saved} but is {own} "
                "here, so outputs would differ. Build the model as it was saved, or load "
                "normparam.checkpoints.fold_state_dict(state_dict) for the applied weights."
            )
        return version

    def load_own(self, load: Load) -> int | None:
        """Load the module's tensors and return their format version, or report why not."""
        key = load.prefix + native.SETTINGS_KEY
        try:
            version = (
                self._version_of(load.state[key], key) if key in load.state else native.VERSION
            )
        except ValueError as error:
            load.errors.append(str(error))
            return None
        load.proceed()
        if load.missing.count(key) > 1:  # as a buffer, and as extra state
            load.missing.remove(key)
        if key in load.state and self.bound:
            self._deliver(self.get_extra_state())
        return version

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


def pretrained_call() -> dict[str, Any] | None:
    """The locals of the `from_pretrained` that is running, which ends by calling `eval`."""
    return next((f.f_locals for f in frames() if f.f_code.co_name == "from_pretrained"), None)
