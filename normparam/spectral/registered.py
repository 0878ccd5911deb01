"""How a parametrization learns where it is registered, and keeps that through copies."""

from __future__ import annotations

import functools
import math
import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch import layer_class
from normparam._torch.chains import chains_of, links_of, originals_of, registration
from normparam._torch.modules import Load, buffers_of, parameters_of
from normparam._torch.wrappers import is_sharded
from normparam.checkpoints import native
from normparam.functional.matrix import check_weight
from normparam.spectral.layer import share
from normparam.spectral.link import Link, chain_value, own_links


class Registered(Link):
    """A link that knows its chain.

    It holds its chain weakly and never reads it in `forward`. A replica shares that reference but
    is not in the chain, which is how replicas are told apart and left alone.
    """

    def __init__(self) -> None:
        super().__init__()
        self._chain: weakref.ref[ParametrizationList] | None = None
        self._label = "the weight"
        _watch_registrations()

    def _check(self, layer: nn.Module, name: str, weight: Tensor, label: str) -> None:
        """Raise if this link cannot go on `weight`. Changes nothing."""

    def _bind(self, layer: nn.Module, name: str, weight: Tensor) -> None:
        """Take what is needed from the layer, just before torch registers this link on it."""

    def _validate(self, layer: nn.Module, name: str, label: str) -> Tensor:
        """The tensor that this link would be given, or an error that says why it cannot be."""
        if self._place() is not None:
            raise ValueError(
                f"This {type(self).__name__} is already registered on {self._label}, so it "
                f"cannot also go on {label}. Make a new one for each tensor."
            )
        weight = _tensor_to_parametrize(layer, name, label)
        self._check(layer, name, weight, label)
        return weight

    def train(self, mode: bool = True) -> Registered:
        # `register_parametrization` calls this first, before it has changed anything.
        site = None if torch.compiler.is_compiling() else registration(depth=3)
        if site is not None and site.link is self:
            label = f"{layer_class.base_class(site.layer).__name__}.{site.name}"
            weight = self._validate(site.layer, site.name, label)
            self._label = label
            self._bind(site.layer, site.name, weight)
        return super().train(mode)

    def _place(self) -> tuple[ParametrizationList, int] | None:
        """This link's chain and its index there, while it is in one."""
        chain = None if self._chain is None else self._chain()
        if chain is not None:
            for index, link in enumerate(links_of(chain)):
                if link is self:
                    return chain, index
        return None

    def _input(self) -> Tensor | None:
        """The tensor that `forward` is given, detached; None unless this link is in a chain."""
        place = self._place()
        return None if place is None else chain_value(*place)

    def _check_assignment(self, value: Tensor) -> None:
        """Raise unless `value` can replace the weight. torch would take any shape or device."""
        if (weight := self._input()) is None:
            return
        wanted, given = ((tuple(t.shape), t.dtype, t.device) for t in (weight, value))
        if wanted != given:
            raise ValueError(
                f"{self._label} has shape, dtype and device {wanted}, but was assigned {given}. "
                "Convert the value first."
            )

    def get_extra_state(self) -> Tensor:
        place = self._place()
        return native.encode(native.Settings(len(place[0]) if place else 1, self._action()))

    def set_extra_state(self, state: Any) -> None:
        """Settings are checked by `_settings_match`, never adopted."""

    def _settings_match(self, load: Load) -> bool:
        """Whether the checkpoint's link does what this one does. If not, report it."""
        key = load.prefix + native.SETTINGS_KEY
        if key not in load.state:
            return True
        try:
            saved, own = native.decode(load.state[key], key).action, self._action()
        except ValueError as error:
            load.errors.append(str(error))
            return False
        if isinstance(saved, float) and isinstance(own, float):
            if math.isclose(saved, own, rel_tol=2**-7):  # the dict may have been cast to 16 bits
                return True
        elif saved == own:
            return True
        load.errors.append(
            f"{load.prefix[:-1]} was saved as {saved} but is {own} here, so outputs would differ. "
            "Build the model as it was saved, or load "
            "normparam.checkpoints.fold_state_dict(state_dict) to take over the applied weights."
        )
        return False

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = nn.Module.__getstate__(self)
        place = self._place()
        # The chain is still empty when a copy of this link is restored, so its tensors come too.
        state["_chain"] = place and (place[0], originals_of(place[0]))
        state["_format"] = native.VERSION
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        native.check_version(state.pop("_format"), f"The pickled {type(self).__name__}")
        home = state["_chain"]
        nn.Module.__setstate__(self, {**state, "_chain": home and weakref.ref(home[0])})
        _watch_registrations()
        if home is not None:
            self._follow(home[1])


def _tensor_to_parametrize(layer: nn.Module, name: str, label: str) -> Tensor:
    chains = chains_of(layer)
    own = {**parameters_of(layer), **buffers_of(layer)}
    weight: Tensor | None = chain_value(chains[name]) if name in chains else own.get(name)
    if weight is None:
        if isinstance(vars(layer).get(name), Tensor):
            raise ValueError(
                f"{label} is computed by a hook (torch's spectral_norm, weight_norm or pruning), "
                "so it is already normalized or masked. Remove that first, for example with "
                "torch.nn.utils.remove_spectral_norm."
            )
        present = [*chains, *(key for key, value in own.items() if value is not None)]
        fix = f"Pass one of: {', '.join(present)}." if present else "Use apply_spectral_norm."
        raise ValueError(f"{label} does not exist: the layer has no such tensor. {fix}")
    if is_lazy(weight):
        raise ValueError(f"{label} is not initialised yet. Run one forward pass first.")
    if is_sharded(weight):
        raise ValueError(f"{label} is already sharded. Parametrize before calling fully_shard.")
    check_weight(weight, 0, label)
    return weight.detach()


def _on_module(parent: nn.Module, key: str, child: nn.Module | None) -> None:
    """Finish a registration: torch is now putting a link, or its new chain, into the layer."""
    appending = isinstance(parent, ParametrizationList)
    if not (appending or isinstance(child, ParametrizationList)):
        return
    site = registration(depth=6)
    if site is None:
        return
    chain: Any = parent if appending else child
    if appending and chains_of(site.layer).get(site.name) is not chain:
        return  # a new chain under construction: the layer is untouched so far
    if isinstance(site.link, Registered):
        site.link._chain = weakref.ref(chain)
        site.link._follow(originals_of(chain))
    elif any(isinstance(module, Link) for module in site.link.modules()):
        warnings.warn(
            f"A normparam parametrization is nested inside {type(site.link).__name__}, where it "
            "keeps no state and solves from scratch on each call. Register it on its own.",
            stacklevel=2,
        )
    if isinstance(site.link, Registered) or layer_class.is_shared(site.layer):
        share(site.layer, site.name)


def _on_parameter(parent: nn.Module, key: str, parameter: nn.Parameter | None) -> None:
    """Follow a raw tensor that is being replaced, by tying or by `load_state_dict(assign=True)`."""
    if isinstance(parent, ParametrizationList) and key in parameters_of(parent):
        replaced = {**parameters_of(parent), key: parameter}
        for link in own_links(parent):
            link._follow([value for value in replaced.values() if value is not None])


@functools.cache
def _watch_registrations() -> None:
    """Install the two global hooks, on first use and not at import."""
    register_module_module_registration_hook(_on_module)
    register_module_parameter_registration_hook(_on_parameter)
