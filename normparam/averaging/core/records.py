"""One record for each tensor of the averaged model, and keeping those in step with the live one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from normparam._torch.layer_class import base_class
from normparam._torch.modules import bare_copy
from normparam._torch.wrappers import from_local, is_sharded, local
from normparam.averaging.core import guard
from normparam.averaging.core.initial_values import first_value
from normparam.averaging.core.selection import Treatment, treatment_of
from normparam.averaging.core.sources import Inventory, Source
from normparam.averaging.options import POLICIES, Options
from normparam.linalg.matrix import autocast_off
from normparam.weights.blending import is_blendable


class Kind(NamedTuple):
    """What a live tensor, or this rank's part of it, is like."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    strides: tuple[int, ...]
    """Of a dense tensor in its layout."""

    def resized(self, shape: torch.Size) -> Kind:
        strides = torch.empty(shape, device="meta").stride()
        return self if shape == self.shape else self._replace(shape=shape, strides=strides)


@dataclass(eq=False)
class Record:
    source: Source
    kind: Kind
    treatment: Treatment
    is_parameter: bool
    identity: Tensor
    """The raw tensor, by which the record is known when it has been renamed."""
    sharded: Tensor | None
    guarded: bool = True
    rows: Tensor | None = None
    """The averages, with a leading axis for the schedule; that is 1 where all would be equal."""

    @property
    def name(self) -> str:
        return self.source.name

    def placed(self, part: Tensor, stacked: bool = False) -> Tensor:
        """This rank's `part`, as a sharded tensor if the live one is."""
        if self.sharded is None:
            return part
        return from_local(part, self.sharded, len(part) if stacked else None)


def stack_layers(layers: Sequence[tuple[Source, dict[str, Tensor]]]) -> dict[str, Tensor]:
    """The tensors of like layers, by attribute, each with a leading axis for the layer.

    `stack_module_state` is given the layers themselves, made plain and holding just those tensors.
    One layer at a time, a model is never copied whole.
    """
    twins = []
    for source, tensors in layers:
        weights = {name: nn.Parameter(tensor, False) for name, tensor in tensors.items()}
        tables = (weights, {}) if source.is_parameter else ({}, tensors)
        twins.append(bare_copy(layers[0][0].layer, base_class(layers[0][0].layer), *tables))
    parameters, buffers = torch.func.stack_module_state(twins)
    return {name: tensor.detach() for name, tensor in {**parameters, **buffers}.items()}


def _describe(source: Source, treatment: Treatment) -> Record:
    like = source.shaped().detach()
    part = local(like)
    strides = torch.empty_like(part, device="meta").stride() if treatment in POLICIES else ()
    kind = Kind(part.shape, part.dtype, part.device, strides)
    sharded = like if is_sharded(like) else None
    return Record(source, kind, treatment, source.is_parameter, source.raw(), sharded)


def home_of(record: Record, options: Options) -> tuple[torch.device, torch.dtype]:
    """Where and in which dtype the record's rows belong."""
    _, dtype, device, _ = record.kind
    if is_blendable(torch.empty(0, dtype=dtype, device="meta")):
        chosen = options if record.treatment == "average" else options._replace(dtype=None)
        dtype = chosen.storage_dtype(dtype, record.is_parameter)
    if record.rows is not None and options.dtype is None:
        dtype = torch.promote_types(dtype, record.rows.dtype)
    home = torch.empty(0, device=options.device).device if options.device else device
    if options.capturable and home != device:
        raise ValueError(
            f"{record.name} is on {device}, and a CUDA graph cannot update its average on {home}. "
            "Leave out device= or capturable=."
        )
    return home, dtype


def _fill(records: Sequence[Record], options: Options, inventory: Inventory) -> None:
    """Give new records their rows, which start at the live values."""
    # A constant with infinities in it, such as an attention mask, cannot be blended.
    fixed = [record for record in records if not record.source.raw().requires_grad]
    flags = [float(guard.not_finite([local(r.source.value())], r.kind.device)) for r in fixed]
    for record, flag in zip(
        fixed, guard.on_any_rank(torch.tensor(flags), inventory).tolist(), strict=True
    ):
        if flag:
            record.guarded = False
            record.treatment = "keep" if record.treatment == "keep" else "copy"
    groups: dict[tuple[nn.Module, bool, int], list[Record]] = {}
    for record in records:
        source = record.source
        frozen = source.is_parameter and not source.raw().requires_grad and not options.capturable
        count = 1 if frozen or record.treatment != "average" else len(options.schedules)
        groups.setdefault((source.layer, source.is_parameter, count), []).append(record)
    for (*_, count), group in groups.items():
        values = {}
        for record in group:
            value = first_value(record.source).to(*home_of(record, options))
            if record.treatment == "average":
                value = value.nan_to_num(0.0, 0.0, 0.0)  # or it could never be blended away
            values[record.source.attribute] = value
        stacked = stack_layers([(group[0].source, values)] * count)
        for record in group:
            record.rows = stacked[record.source.attribute]


class Outcome(NamedTuple):
    records: list[Record]
    lost: str | None
    """Why the old records do not fit the model. They are then left as they were."""
    added: list[str]
    """New parameters, whose averages start now."""


@autocast_off()
def reconcile(
    old: Sequence[Record], model: nn.Module, inventory: Inventory, options: Options
) -> Outcome:
    """Records for the inventory's sources, which keep the `old` ones' averages."""
    names = {source.name for source in inventory.sources}
    known = {record.name: record for record in old}
    moved = {id(record.identity): record for record in old if record.name not in names}
    records, heirs = [], {}
    for source in inventory.sources:
        before = known.get(source.name) or moved.pop(id(source.raw()), None)
        record = _describe(
            source, before.treatment if before else treatment_of(options, model, source)
        )
        records.append(record)
        if before is not None and (before.kind.shape == record.kind.shape or before.rows is None):
            heirs[before], record.guarded, record.rows = record, before.guarded, before.rows
        elif before is not None and source.is_parameter:
            shapes = tuple(record.kind.shape), tuple(before.kind.shape)
            return Outcome(
                list(old), "its {} has shape {}, not {}".format(source.name, *shapes), []
            )
        elif before is not None:
            record.treatment = treatment_of(options, model, source)
    for before in old:
        if before not in heirs and before.rows is not None and before.is_parameter:
            return Outcome(list(old), f"it lacks {before.name}, or has tied it", [])
    for before, record in heirs.items():
        if record.rows is not None:
            record.rows = record.rows.to(*home_of(record, options))
            if before.source.attribute == f"{record.source.attribute}_orig":
                record.rows *= (local(record.source.raw()) != 0).to(record.rows.device)  # pruned
    new = [record for record in records if record.rows is None and record.treatment in POLICIES]
    _fill(new, options, inventory)
    return Outcome(records, None, [record.name for record in new if record.is_parameter])
