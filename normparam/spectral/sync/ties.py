"""Tied weights: which other norms, and which other modules, hold a raw parameter.

A parameter does not know its holders. Reference counts settle the usual cases at once, and the
garbage collector's search of the whole heap settles the rest.
"""

from __future__ import annotations

import gc
import sys
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.frames import registration
from normparam._torch.lists import lists_of, originals_of
from normparam._torch.modules import PARAMETERS_FIELD, parameters_of
from normparam.spectral.base import ours_in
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
