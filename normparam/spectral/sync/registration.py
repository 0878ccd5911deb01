"""Where a parametrization is being registered, and which other layers hold its raw parameter."""

from __future__ import annotations

import gc
import sys
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch import layer_class
from normparam._torch.frames import registration
from normparam._torch.lists import lists_of, originals_of
from normparam._torch.modules import PARAMETERS_FIELD, parameters_of
from normparam._torch.runtime import never_traced
from normparam.spectral.base import Parametrization, ours_in
from normparam.spectral.layer import share
from normparam.spectral.sync.registry import norms_of, registry


def refit_users(plist: ParametrizationList) -> None:
    """The list's raw tensors may have been overwritten: refit every layer that is tied to them."""
    own = set(map(id, originals_of(plist)))
    peers = norms_of([record for record in registry.all_records() if own & record.raw_ids])
    for member in dict.fromkeys([*ours_in(plist), *peers]):
        member.refit()


def _is_only_in(table: dict[str, Any], key: str) -> bool:
    private = {key: object()}
    return sys.getrefcount(table[key]) == sys.getrefcount(private[key])


def note_owner(layer: nn.Module, name: str) -> None:
    """The layer's tensor `name` is about to be parametrized."""
    table = parameters_of(layer)
    if name in table and _is_only_in(table, name):
        registry.owners[id(table[name])] = layer


def note_registration(module: nn.Module, parameter: Tensor | None) -> None:
    """`module` is taking `parameter`: as a second holder, unless it is the owner's new list."""
    owner = registry.owners.pop(id(parameter), None)
    site = None if owner is None else registration()
    if site and site.layer is owner and site.name not in lists_of(site.layer):
        registry.owners[id(parameter)] = module


def _is_held(parameter: Tensor, own: dict[str, Any]) -> bool:
    tables = [
        table
        for table in gc.get_referrers(parameter)
        if isinstance(table, dict) and table is not own
        if any(value is parameter for value in table.values())
    ]
    for holder in gc.get_referrers(*tables) if tables else ():
        fields = vars(holder) if issubclass(type(holder), nn.Module) else holder
        if isinstance(fields, dict) and any(fields.get(PARAMETERS_FIELD) is t for t in tables):
            return True
    return False


def is_tied(plist: ParametrizationList) -> bool:
    """Whether another module holds the list's one raw parameter."""
    own = parameters_of(plist)
    if _is_only_in(own, "original") or registry.owners.get(id(own["original"])) is plist:
        return False
    # `gc.freeze()` hides what was made before it, as torch's own namespace was.
    frozen = not any(holder is vars(nn) for holder in gc.get_referrers(nn.Module))
    if frozen:
        gc.unfreeze()
    try:
        if not _is_held(own["original"], own):
            return False
        gc.collect()  # the holder may be dead already
        return _is_held(own["original"], own)
    finally:
        if frozen:
            gc.freeze()


def bind_if_registering(member: Parametrization) -> bool:
    """Bind `member` if its `train` was called by `register_parametrization`, as its first act."""
    site = registration()
    if site is None or site.member is not member:
        return False
    note_owner(site.layer, site.name)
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
        site.member.attach_to(plist, originals_of(plist))
    if isinstance(site.member, Parametrization) or layer_class.is_shared(site.layer):
        share(site.layer, site.name)


@never_traced
def _on_parameter(parent: nn.Module, key: str, parameter: nn.Parameter | None) -> None:
    """Follow a raw tensor that is being replaced, by tying or by `load_state_dict(assign=True)`."""
    note_registration(parent, parameter)
    if isinstance(parent, ParametrizationList) and key in parameters_of(parent):
        replaced = {**parameters_of(parent), key: parameter}
        for member in ours_in(parent):
            member.follow([value for value in replaced.values() if value is not None])


def hook_registrations() -> None:
    register_module_module_registration_hook(_on_module)
    register_module_parameter_registration_hook(_on_parameter)
