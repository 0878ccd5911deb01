"""What all our parametrizations share, and `ScaledLR`, which needs no more than that."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from normparam import migrate
from normparam._checks import check_flag, check_positive
from normparam._torch.frames import is_saving_pretrained
from normparam._torch.layer_class import is_generated
from normparam._torch.lists import lists_of, members_of, originals_of
from normparam._torch.modules import TRANSPOSED, Load, buffers_of, parameters_of
from normparam._torch.stock_norms import hooks_of, is_spectral
from normparam._torch.wrappers import is_flattened, is_sharded, is_unloaded_extra_state
from normparam._undo import Undo
from normparam.linalg.matrix import check_weight, sides
from normparam.linalg.spec import NormSpec
from normparam.weights import native
from normparam.weights.computed import OwnMember, evaluate

Checks = dict[str, Callable[[str, Any], Any]]
"""For each setting, a function that returns its value in plain form, or raises."""
Stage = Literal["unbound", "empty", "ready", "due"]
NOTHING = contextlib.nullcontext()
NO_TENSOR_PARALLELISM = (
    "Spectral norm does not work under tensor parallelism: leave this layer out."
)


STORED_SIGMA_KEY = "stored_sigma"


class StoredSigma(NamedTuple):
    """Passed to a norm in place of its own keys: its weight has come from another layout."""

    sigma: float | None
    """What that layout divided the norm's input by; None if it was not normalized."""


class Events(Protocol):
    """What parametrizations and their layers report to. `sync.follower` has the only one."""

    def created(self) -> None:
        """A parametrization has been built or unpickled."""

    def mode_set(self, member: Parametrization) -> None:
        """Its `train` or `eval` has run. `register_parametrization` starts with that too."""

    def placed(self, member: Parametrization, originals: Sequence[Tensor]) -> None:
        """These are now its list's raw tensors."""

    def loaded(self, member: Parametrization) -> None:
        """`load_state_dict` has reached it."""

    def needs_state(self, member: Parametrization) -> None:
        """It is about to run, and is still empty."""

    def raw_written(self, plist: ParametrizationList) -> None:
        """The list's raw tensors may have been overwritten."""

    def used(self, plist: ParametrizationList) -> contextlib.AbstractContextManager[object]:
        """Inside the block, the layer's forward computes the list's weight."""

    def use_fresh_state(self, member: Parametrization, undo: Undo, always: bool) -> None:
        """As `OwnMember.use_fresh_state`."""

    def runs_unseen(self) -> None:
        """Some norm is being compiled, exported or replicated, and will not report its uses."""

    def handed_out(
        self, layer: nn.Module, name: str, read: Callable[[ParametrizationList], Tensor]
    ) -> Tensor:
        """Someone asks for `layer.<name>`, which `read` computes. Returns what they get."""

    def is_own_value(self, plist: ParametrizationList, value: Tensor) -> bool:
        """Whether `value` was handed out for this list, and assigning it would change nothing."""


class Parametrization(OwnMember):
    """One of our parametrizations. The defaults suit one with no state. `Norm` gives the stages.

    It holds its list weakly and never reads it in `forward`. A replica shares that reference but
    is not in the list, which is how replicas are told apart and left alone.
    """

    follower: ClassVar[Events]
    _fixed: ClassVar[Checks] = {}
    """Settings that registration fixes."""
    _free: ClassVar[Checks] = {}

    def __init__(self) -> None:
        super().__init__()
        self._home: weakref.ref[ParametrizationList] | None = None
        self.stage: Stage = "unbound"
        self.label = "the weight"
        self.follower.created()

    @property
    def bound(self) -> bool:
        return self.stage != "unbound"

    # Settings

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
        return self._on_setting(name)

    def _on_setting(self, name: str) -> None:
        """The setting `name` has just been given a value."""

    def stored_action(self) -> NormSpec | float:
        """What this parametrization does, as the state dict records it."""
        raise NotImplementedError

    # Registration

    def _check(self, layer: nn.Module, name: str, weight: Tensor, label: str) -> None:
        """Raise if this cannot go on `weight`. Changes nothing."""

    def _bind(self, layer: nn.Module, name: str, weight: Tensor) -> None:
        """Take what is needed from the layer."""

    def validate(self, layer: nn.Module, name: str, label: str) -> Tensor:
        """The tensor that this would be given, or an error that says why it cannot be."""
        if self.place() is not None:
            raise ValueError(
                f"This {type(self).__name__} is already registered on {self.label}, so it "
                f"cannot also go on another {label}, as transfer_parametrizations_and_params "
                "would have it. Make a new one for each tensor, and copy weights and state with "
                "load_state_dict."
            )
        weight = _tensor_to_parametrize(layer, name, label)
        if lists_of(layer) and not is_generated(type(layer)):
            raise TypeError(
                f"{label} is in a layer that was parametrized and then subclassed, by "
                f"{type(layer).__name__}. Register all its parametrizations before that."
            )
        self._check(layer, name, weight, label)
        return weight

    def bind(self, layer: nn.Module, name: str, label: str) -> None:
        """Check and read the layer, which torch is about to register this on."""
        weight = self.validate(layer, name, label)
        self.label, self.stage = label, "empty" if weight.is_meta else "ready"
        self._bind(layer, name, weight)
        self._register_settings_buffer(weight.device)

    def train(self, mode: bool = True) -> Parametrization:
        super().train(mode)
        if not torch.compiler.is_compiling():
            self.follower.mode_set(self)
        return self

    def attach_to(self, plist: ParametrizationList, originals: Sequence[Tensor]) -> None:
        """This parametrization is being put into `plist`, which may not be complete yet."""
        self._home = weakref.ref(plist)
        self.follow(originals)

    def follow(self, originals: Sequence[Tensor]) -> None:
        """The list's raw tensors may have been moved, or replaced by other objects."""
        self.follower.placed(self, originals)

    def place(self) -> tuple[ParametrizationList, int] | None:
        """This parametrization's list and its index there, while it is in one."""
        plist = None if self._home is None else self._home()
        members = [] if plist is None else members_of(plist)
        return (plist, members.index(self)) if plist is not None and self in members else None

    # The weight

    def current_input(self) -> Tensor | None:
        """The tensor that `forward` is given, detached; None unless it can be had now."""
        place = self.place()
        return None if place is None or is_flattened(place[0]) else evaluate(*place)

    def use_fresh_state(self, undo: Undo, always: bool) -> None:
        self.follower.use_fresh_state(self, undo, always)

    def _on_replicate(self) -> None:
        self.follower.runs_unseen()

    def restart(self) -> None:
        """The weight has been initialised anew: become as if just registered."""

    def keeps_norm(self) -> bool:
        """Whether the target was taken from the weight, and the two have not parted since."""
        return False

    def takes_any_edit(self) -> bool:
        """Whether it can apply any weight exactly, after `right_inverse` and `restart`."""
        return True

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

    # Loaders that go key by key

    def _register_settings_buffer(self, device: torch.device) -> None:
        """Make a buffer for the settings, since such loaders need somewhere to put them.

        It is zero until one does. The state dict gets `get_extra_state` in its place.
        """
        self.register_buffer(
            native.SETTINGS_KEY, torch.zeros_like(self.get_extra_state(), device=device)
        )

    def _store_loaded_settings(self, settings: Tensor) -> None:
        own = buffers_of(self)
        stored = own[native.SETTINGS_KEY]
        device = settings.device if stored.is_meta or settings.is_meta else stored.device
        own[native.SETTINGS_KEY] = settings.to(device, torch.float32, copy=True)

    def finish_load(self, trust: bool = True) -> bool | None:
        """Finish a load that bypassed `load_state_dict`, and return whether it gave the settings.

        If it did not, the state is rebuilt; unless it looks written and one may `trust` that.
        Returns None, and does nothing, while there is no weight.
        """
        place = self.place()
        if place is None or is_flattened(place[0]) or originals_of(place[0])[0].is_meta:
            return None
        stored = buffers_of(self)[native.SETTINGS_KEY]
        version = (
            None if stored.is_meta or not stored.any() else self._version_of(stored, self.label)
        )
        self._register_settings_buffer(originals_of(place[0])[0].device)
        if version is not None:
            self._store_loaded_settings(self.get_extra_state())
        self._adopt(version, trust)
        return version is not None

    def _adopt(self, version: int | None, trust: bool) -> None:
        """The buffers hold state of this format version; or, if None, perhaps nothing."""
        self.stage = "ready"

    def _before_cast(self) -> None:
        if self.stage == "empty" and any(buffer.is_meta for buffer in buffers_of(self).values()):
            self.finish_load()  # `.to()` cannot move what a loader has left on the meta device

    def _on_cast(self, before: dict[str, Tensor]) -> None:
        if (old := before.pop(native.SETTINGS_KEY, None)) is not None:
            own = buffers_of(self)
            device = own[native.SETTINGS_KEY].device
            own[native.SETTINGS_KEY] = (
                torch.zeros_like(old, device=device) if old.is_meta else old.to(device)
            )

    # State dicts and pickles

    def get_extra_state(self) -> Tensor:
        place = self.place()
        return native.encode(native.Settings(len(place[0]) if place else 1, self.stored_action()))

    def _on_save(self, state: dict[str, Any], prefix: str) -> None:
        """transformers refuses a tie under a name that it does not know, so it is given a copy."""
        key = prefix[:-1].rpartition(".")[0] + ".original"
        if key in state and not is_sharded(state[key]) and is_saving_pretrained():
            others = (t for k, t in state.items() if k != key and type(t) is Tensor)
            if state[key].data_ptr() in map(Tensor.data_ptr, others):
                state[key] = state[key].clone()

    def set_extra_state(self, state: Any) -> None:
        """Keep the settings for `finish_load` to check. They are never adopted."""
        if self.bound:
            self._store_loaded_settings(state)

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
        is_rounded = self.get_extra_state().to(settings)[2:].equal(settings[2:])
        if not (gains or is_rounded) and saved != own:
            raise ValueError(
                f"{name.removesuffix('.' + native.SETTINGS_KEY)} was saved as {saved} but is {own} "
                "here, so outputs would differ. Build the model as it was saved, or load "
                "normparam.checkpoints.fold_state_dict(state_dict) for the applied weights."
            )
        return version

    def _load_own(self, load: Load) -> int | None:
        """Load the module's tensors and return their format version, or report why not."""
        key = load.prefix + native.SETTINGS_KEY
        if is_unloaded_extra_state(load.state.get(key)):
            load.state[key] = self.get_extra_state()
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
            self._store_loaded_settings(self.get_extra_state())
        return version

    def refusal(self, name: str, weight: Tensor, stored_sigma: StoredSigma) -> str | None:
        """Why it could not keep the outputs of another layout's `weight`, if it could not."""
        return None

    def _on_load(self, load: Load) -> None:
        self._load_own(load)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        place = self.place()
        # The list is still empty when a copy of this is restored, so its tensors come too.
        home = place and (place[0], originals_of(place[0]))
        return {**state, "_home": home, "_format": native.VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        native.check_version(state["_format"], f"The pickled {type(self).__name__}")
        state = migrate.parametrization(state)
        nn.Module.__setstate__(self, {**state, "_home": None})
        self.follower.created()
        if state["_home"] is not None:
            self.attach_to(*state["_home"])

    def finish_unpickling(self) -> int:
        """The whole layer has been unpickled. Returns the format version that it was stored in."""
        if native.SETTINGS_KEY not in buffers_of(self) and (place := self.place()):
            self._register_settings_buffer(originals_of(place[0])[0].device)
        return int(vars(self).pop("_format", native.VERSION))


def ours_in(plist: ParametrizationList) -> list[Parametrization]:
    return [member for member in members_of(plist) if isinstance(member, Parametrization)]


def _tensor_to_parametrize(layer: nn.Module, name: str, label: str) -> Tensor:
    plists = lists_of(layer)
    own = {**parameters_of(layer), **buffers_of(layer)}
    weight: Tensor | None = evaluate(plists[name]) if name in plists else own.get(name)
    if weight is None:
        if isinstance(vars(layer).get(name), Tensor):
            hook = hooks_of(layer).get(name)
            remover = "remove_spectral_norm" if is_spectral(hook) else "remove_weight_norm"
            remover = remover if hook else "prune.remove"
            raise ValueError(
                f"{label} is computed by a hook, so it is already normalized or masked. Remove "
                f"that first, with torch.nn.utils.{remover}(layer, {name!r})."
            )
        present = [*plists, *(key for key, value in own.items() if value is not None)]
        fix = f"Pass one of: {', '.join(present)}." if present else "Use apply_spectral_norm."
        raise ValueError(f"{label} does not exist: the layer has no such tensor. {fix}")
    if is_lazy(weight):
        raise ValueError(f"{label} is not initialised yet. Run one forward pass first.")
    if is_sharded(weight):
        raise ValueError(
            f"{label} is already sharded. Parametrize it before calling fully_shard. "
            f"{NO_TENSOR_PARALLELISM}"
        )
    check_weight(weight, 0, label)
    return weight.detach()


class ScaledLR(Parametrization):
    """The layer applies `gain * raw`, so an Adam step moves its weight `gain` times as far.

    Registered first, it divides the raw tensor by the gain, so no output changes; a layer that is
    tied to the same tensor sees that division. Registered after another parametrization, it
    multiplies that one's result.

    Args:
        multiplier: the gain.
        equalized: also multiply by `sqrt(2 / fan_in)` (Karras et al., 2018). A bias has no
            fan-in, and gets `multiplier` alone.

    >>> from torch.nn.utils.parametrize import register_parametrization
    >>> layer = register_parametrization(nn.Linear(8, 4), "weight", ScaledLR(equalized=True))
    >>> layer.parametrizations.weight[0]
    ScaledLR(gain=0.5)
    """

    _fixed = {"multiplier": check_positive, "equalized": check_flag}  # noqa: RUF012

    def __init__(self, multiplier: float = 1.0, *, equalized: bool = False) -> None:
        super().__init__()
        self.multiplier, self.equalized = multiplier, equalized

    def _on_setting(self, name: str) -> None:
        if name == "multiplier" and not self.bound:
            self.gain = self.multiplier

    def _bind(self, layer: nn.Module, name: str, weight: Tensor) -> None:
        self.gain = self.multiplier
        if self.equalized and weight.ndim > 1 and weight.numel():
            fan_in = sides(weight.shape, 0)[1]
            if isinstance(layer, TRANSPOSED):
                fan_in = sides(weight.shape, 1)[1] // layer.groups
            self.gain *= math.sqrt(2 / fan_in)

    def stored_action(self) -> float:
        return self.gain

    def forward(self, weight: Tensor) -> Tensor:
        if self.equalized and not self.bound:
            raise ValueError(
                "An equalized ScaledLR reads its fan-in from the layer. Pass it to "
                "register_parametrization directly."
            )
        return weight * self.gain

    def right_inverse(self, weight: Tensor) -> Tensor:
        self._check_assignment(weight)
        return weight / self.gain

    def extra_repr(self) -> str:
        return f"gain={self.gain:g}"
