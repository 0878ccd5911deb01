"""How a parametrization learns where `register_parametrization` is putting it."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch import layer_class
from normparam._torch.frames import registration
from normparam._torch.lists import lists_of, originals_of
from normparam._torch.modules import parameters_of
from normparam._torch.runtime import never_traced
from normparam.spectral.base import Parametrization, ours_in
from normparam.spectral.layer import share
from normparam.spectral.sync import ties


def bind_if_registering(member: Parametrization) -> bool:
    """Bind `member` if its `train` was called by `register_parametrization`, as its first act."""
    site = registration()
    if site is None or site.member is not member:
        return False
    ties.note_owner(site.layer, site.name)
    member.bind(site.layer, site.name, f"{layer_class.base_class(site.layer).__name__}.{site.name}")
    return True


@never_traced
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


@never_traced
def _on_parameter(parent: nn.Module, key: str, parameter: nn.Parameter | None) -> None:
    """Follow a raw tensor that is being replaced, by tying or by `load_state_dict(assign=True)`."""
    ties.note_registration(parent, parameter)
    if isinstance(parent, ParametrizationList) and key in parameters_of(parent):
        replaced = {**parameters_of(parent), key: parameter}
        for member in ours_in(parent):
            member.follow([value for value in replaced.values() if value is not None])


def hook_registrations() -> None:
    register_module_module_registration_hook(_on_module)
    register_module_parameter_registration_hook(_on_parameter)
