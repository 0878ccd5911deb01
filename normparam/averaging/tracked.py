"""Which tensors of a live model are averaged, and how to read them cheaply."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.lists import lone_member
from normparam._torch.modules import (
    EXTRA_STATE_KEY,
    buffers_of,
    children_of,
    is_saved,
    parameters_of,
    pre_hooks_of,
)
from normparam._torch.wrappers import from_local, is_fsdp, is_sharded, is_under_fsdp1, local
from normparam.averaging.options import Policy
from normparam.linalg.state import State
from normparam.spectral.monitor import factors_of
from normparam.spectral.norm import Norm
from normparam.weights.computed import Computed, Parametrized, computed_in, inputs_in
from normparam.weights.naming import join, layers_of


class Tracked:
    """One tensor of the averaged model: where a layer has it, what it is like, and its averages."""

    def __init__(
        self, name: str, layer: nn.Module, table: dict[str, Any] | None, computed: Computed | None
    ) -> None:
        self.name, self.layer, self.attribute = name, layer, name.rpartition(".")[2]
        self.names = [name]
        """A tied tensor has several."""
        self.table, self.computed = table, computed
        """Either the layer keeps it in this table, or it is computed."""
        self.identity = raw = self.raw()
        """By this it is known when it has been renamed."""
        _check_has_values(name, raw)
        self.is_parameter = isinstance(raw, nn.Parameter) or self.attribute in parameters_of(layer)
        like = self.shaped().detach()
        self.sharded, part = like if is_sharded(like) else None, local(like)
        self.shape, self.dtype, self.device = part.shape, part.dtype, part.device
        """Of this rank's part."""
        self.is_dense = part.layout is torch.strided and not part.is_quantized
        self.strides = torch.empty_like(part, device="meta").stride() if self.is_dense else ()
        self.policy: Policy | Literal["live", "excluded"] = "excluded"
        """The last two have no rows, and are read from the live model when they are wanted."""
        self.guarded = True
        """Whether it must be finite for an update to go ahead."""
        self.rows: Any = None
        """The averages, with a first axis for the schedule; that is 1 where all would be equal."""

    def resize(self, shape: torch.Size) -> None:
        if shape != self.shape:
            self.shape, self.strides = shape, torch.empty(shape, device="meta").stride()

    def placed(self, part: Tensor, stacked: bool = False) -> Tensor:
        """This rank's `part`, as a sharded tensor if the live one is."""
        if self.sharded is None:
            return part
        return from_local(part, self.sharded, len(part) if stacked else None)

    def is_there(self) -> bool:
        """Whether the layer still has the tensor, in the same way."""
        if self.table is None:
            return type(computed_in(self.layer).get(self.attribute)) is type(self.computed)
        return self.table.get(self.attribute) is not None

    def plist(self) -> ParametrizationList | None:
        """The parametrizations that compute it, if any do."""
        return self.computed.plist if isinstance(self.computed, Parametrized) else None

    def raws(self) -> list[Tensor]:
        """The live tensor, or those that it is computed from."""
        return self.computed.raws() if self.computed else [self.table[self.attribute]]  # type: ignore[index]

    def parameters(self) -> list[Tensor]:
        """The parameters that the tensor is, or is made of."""
        inner = self.computed.parameters() if self.computed else []
        return [*self.raws(), *inner] if self.is_parameter else inner

    def raw(self) -> Tensor:
        return self.raws()[0]

    def part(self) -> Tensor:
        """This rank's part of a tensor that is not computed."""
        tensor: Tensor = self.table[self.attribute]  # type: ignore[index]
        return tensor if self.sharded is None else local(tensor)

    def shaped(self) -> Tensor:
        """A tensor with the value's shape and placement, at no cost where there is one."""
        plist = self.plist()
        reshapes = plist is not None and plist.unsafe and not is_sharded(self.raw())
        return self.value() if reshapes or len(self.raws()) > 1 else self.raw()

    def value(self) -> Tensor:
        """What the layer applies, detached."""
        return self.computed.read() if self.computed else self.raw().detach()

    def norm(self) -> Norm | None:
        """The spectral norm, if the value is just the raw tensor times its `factor`."""
        plist = self.plist()
        member = None if plist is None else lone_member(plist)
        if not isinstance(member, Norm) or type(member).forward is not Norm.forward:
            return None
        return member if member.spec.chunks == 1 else None

    def mask(self) -> Tensor | None:
        """The mask of `torch.ao.pruning`'s parametrization, if that comes last."""
        return self.computed.mask() if isinstance(self.computed, Parametrized) else None


class Live(NamedTuple):
    """The live model at one moment: this rank's tensors, some still to be scaled by a factor."""

    tensors: list[Tensor]
    factors: dict[int, Tensor]


def _own_tensors(layer: nn.Module, folded: bool) -> Iterator[tuple[str, Any, Computed | None]]:
    hidden: list[str] = list(State._fields) if isinstance(layer, Norm) else []
    hidden.append(EXTRA_STATE_KEY)
    if folded:
        yield from ((name, None, each) for name, each in computed_in(layer).items())
        hidden += inputs_in(layer)
    for table in (parameters_of(layer), buffers_of(layer)):
        for name, tensor in table.items():
            if tensor is not None and name not in hidden and is_saved(layer, name):
                yield name, table, None


def _check_has_values(name: str, raw: Tensor) -> None:
    if hasattr(raw, "ds_id"):
        raise ValueError(
            f"{name} is partitioned by DeepSpeed ZeRO-3, which leaves no values in the "
            "model. Use ZeRO stage 2 or FSDP2, or average checkpoints with `normparam average`."
        )
    if is_lazy(raw):
        raise ValueError(f"{name} has no values yet. Run the model once before averaging.")


class Inventory:
    """One model's tracked tensors, with enough of its structure to notice when that changes."""

    def __init__(self, model: nn.Module, folded: bool) -> None:
        self.modules = modules = list(model.modules())
        if any(map(is_under_fsdp1, modules)):
            raise ValueError(
                "The model is sharded by FSDP1, which leaves no whole weight to average. Use FSDP2 "
                "(fully_shard, ModelParallelStrategy in Lightning, or fsdp_version=2 in "
                "accelerate), or average checkpoints with `normparam average`."
            )
        found: dict[object, Tracked] = {}
        self._ties: list[tuple[dict[str, Any], str, Tracked]] = []
        for path, layer in layers_of(model, repeats=True, insides=not folded):
            for attribute, table, computed in _own_tensors(layer, folded):
                tracked = Tracked(join(path, attribute), layer, table, computed)
                key = (id(layer), attribute) if table is None else id(tracked.raw())
                if (first := found.setdefault(key, tracked)) is not tracked:
                    first.names.append(tracked.name)
                    if table is not None:
                        self._ties.append((table, attribute, first))
        self.tensors = list(found.values())
        self.by_name = {name: each for each in self.tensors for name in each.names}
        self.fsdp: list[Any] = [module for module in modules if is_fsdp(module)]
        raws = (each.identity for each in self.tensors)
        self._meshes = dict.fromkeys(raw.device_mesh for raw in raws if is_sharded(raw))
        self.sharded = bool(self._meshes)
        self._families = [children_of(module) for module in modules if children_of(module)]
        self._children = [dict(family) for family in self._families]
        readers = (parameters_of, buffers_of, children_of, pre_hooks_of)
        self._tables: list[dict[Any, Any]] = [
            read(module) for module in modules for read in readers
        ]
        self._sizes = list(map(len, self._tables))
        self._weights = [parameters_of(module) for module in modules if parameters_of(module)]
        self._slots = [
            (buffers_of(module), name)
            for module in modules
            for name in buffers_of(module)
            if is_saved(module, name) and not isinstance(module, Norm)
        ]
        self._kinds = self._look()

    def _look(self) -> tuple[list[Any], ...]:
        weights = [parameter for table in self._weights for parameter in table.values()]
        tensors = weights + [table.get(name) for table, name in self._slots]
        kinds = [t if t is None else (t.shape, t.dtype, t.device) for t in tensors]
        layouts = [t.stride() for t in weights if t is not None and t.ndim > 3]
        return list(map(id, weights)), kinds, layouts

    def is_current(self) -> bool:
        """Whether the model still has the layers, ties, shapes, dtypes and devices that it had."""
        return (
            self._families == self._children
            and list(map(len, self._tables)) == self._sizes
            and self._look() == self._kinds
            and all(table.get(name) is first.raw() for table, name, first in self._ties)
        )

    def on_any_rank(self, flags: Tensor) -> Tensor:
        """Float `flags`, set where they are on any rank that holds the model's shards."""
        device = flags.device
        for mesh in self._meshes if flags.numel() else ():
            flags = flags.to(mesh.device_type)
            for group in mesh.get_all_groups():
                dist.all_reduce(flags, dist.ReduceOp.MAX, group=group)
        return flags.to(device)

    def reshard(self) -> None:
        reshard(self.fsdp)

    def read(self, chosen: Sequence[Tracked]) -> Live:
        """The live values of some of the tensors. Call it without gradients."""
        tensors: list[Any] = [None if s.table is None else s.table[s.attribute] for s in chosen]
        norms = {}
        for at in [at for at, tensor in enumerate(tensors) if tensor is None]:
            tracked = chosen[at]
            if (member := tracked.norm()) is not None:
                # The raw weight and a scalar, so that no normalized copy is kept.
                tensors[at], norms[at] = tracked.raw().detach(), member
            else:
                tensors[at] = tracked.value()
        factors = factors_of(norms, tensors)
        return Live([local(t) for t in tensors] if self.sharded else tensors, factors)


def reshard(modules: Iterable[Any]) -> None:
    """Reshard those that are FSDP2's: a forward with no backward leaves some gathered."""
    for module in filter(is_fsdp, modules):
        module.reshard()
