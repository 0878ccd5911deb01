"""How a parametrization learns where `register_parametrization` is putting it."""

from __future__ import annotations

import functools
import warnings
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
from normparam._torch.lists import is_list_running, lists_of, originals_of, registration
from normparam._torch.modules import buffers_of, parameters_of
from normparam._torch.stock_norms import hooks_of, is_spectral
from normparam._torch.wrappers import is_sharded
from normparam.checkpoints import native
from normparam.linalg.matrix import check_weight
from normparam.spectral.base import Parametrization, evaluate, ours_in
from normparam.spectral.layer import share
from normparam.spectral.sync import ties


class Registered(Parametrization):
    """A parametrization that checks and reads its layer before torch changes anything."""

    def __init__(self) -> None:
        super().__init__()
        self.warned = False
        _watch_registrations()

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
        self._check(layer, name, weight, label)
        return weight

    def train(self, mode: bool = True) -> Registered:
        # `register_parametrization` calls this first.
        site = None if torch.compiler.is_compiling() else registration()
        if site is not None and site.member is self:
            ties.note_owner(site.layer, site.name)
            label = f"{layer_class.base_class(site.layer).__name__}.{site.name}"
            weight = self.validate(site.layer, site.name, label)
            self.label, self.bound = label, True
            self._bind(site.layer, site.name, weight)
            self._make_inbox(weight.device)
            self.unloaded = weight.is_meta
        return super().train(mode)

    def _warn_unbound(self, consequence: str) -> None:
        if not (torch.compiler.is_compiling() or self.warned) and is_list_running():
            self.warned = True
            warnings.warn(
                f"This {type(self).__name__} was nested inside another parametrization, or added "
                f"to the list directly, so {consequence}. Register it on its own, with "
                "register_parametrization; a subclass's train() must call super().train().",
                stacklevel=2,
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["_format"] == 1:
            state = {native.VERSION_1_NAMES.get(key, key): value for key, value in state.items()}
        _watch_registrations()
        super().__setstate__(
            {"bound": state.get("_home") is not None, "warned": False, "unloaded": False, **state}
        )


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
        raise ValueError(f"{label} is already sharded. Parametrize before calling fully_shard.")
    check_weight(weight, 0, label)
    return weight.detach()


def _on_module(parent: nn.Module, key: str, child: nn.Module | None) -> None:
    """Finish a registration: torch is now putting a member, or its new list, into the layer."""
    appending = isinstance(parent, ParametrizationList)
    site = registration() if appending or isinstance(child, ParametrizationList) else None
    if site is None:
        return
    plist: Any = parent if appending else child
    if appending and lists_of(site.layer).get(site.name) is not plist:
        return  # a new list under construction: the layer is untouched so far
    if not appending and (key != site.name or plist[0] is not site.member):
        return
    if isinstance(site.member, Parametrization):
        site.member.settle_in(plist, originals_of(plist))
    if isinstance(site.member, Parametrization) or layer_class.is_shared(site.layer):
        share(site.layer, site.name)


def _on_parameter(parent: nn.Module, key: str, parameter: nn.Parameter | None) -> None:
    """Follow a raw tensor that is being replaced, by tying or by `load_state_dict(assign=True)`."""
    ties.note_registration(parent, parameter)
    if isinstance(parent, ParametrizationList) and key in parameters_of(parent):
        replaced = {**parameters_of(parent), key: parameter}
        for member in ours_in(parent):
            member.follow([value for value in replaced.values() if value is not None])


@functools.cache
def _watch_registrations() -> None:
    """Install the two global hooks, on first use and not at import."""
    register_module_module_registration_hook(_on_module)
    register_module_parameter_registration_hook(_on_parameter)
