"""Which tensors of a live model are averaged, and how to read them cheaply."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from normparam._torch import stock_norms
from normparam._torch.lists import lists_of, lone_member
from normparam._torch.modules import (
    EXTRA_STATE_KEY,
    buffers_of,
    children_of,
    is_saved,
    join,
    parameters_of,
    pre_hooks_of,
)
from normparam._torch.wrappers import is_fsdp, is_sharded, local
from normparam.checkpoints.mean import is_blendable
from normparam.linalg.state import State
from normparam.spectral.fold import applied, derived_names, layers_of, raw_tensors
from normparam.spectral.norm import Norm

Policy = Literal["average", "copy", "keep"]
POLICIES = ("average", "copy", "keep")


@dataclass
class Source:
    """One tensor of the averaged model."""

    name: str
    layer: nn.Module
    attribute: str
    table: dict[str, Any] | None
    """Where the layer keeps it; None if it is derived."""
    is_parameter: bool
    exact: bool
    """A blend of two values would be meaningless."""
    aliases: list[str] = field(default_factory=list)

    def raw(self) -> Tensor:
        """The live tensor, or the first that it is derived from."""
        if self.table is None:
            return raw_tensors(self.layer, self.attribute)[0]
        tensor: Tensor = self.table[self.attribute]
        return tensor

    def shaped(self) -> Tensor:
        """A tensor with the value's shape and placement, at no cost where there is one."""
        if self.table is None and len(raw_tensors(self.layer, self.attribute)) > 1:
            return self.value()
        return self.raw()

    def value(self) -> Tensor:
        """What the layer applies, detached."""
        return applied(self.layer, self.attribute) if self.table is None else self.raw().detach()


class Live(NamedTuple):
    """The live model at one moment: this rank's tensors, some still to be scaled by a factor."""

    tensors: list[Tensor]
    factors: dict[int, Tensor]


def _own_tensors(layer: nn.Module, folded: bool) -> Iterator[tuple[str, dict[str, Any] | None]]:
    hidden: list[str] = list(State._fields) if isinstance(layer, Norm) else []
    hidden.append(EXTRA_STATE_KEY)
    if folded:
        yield from ((name, None) for name in derived_names(layer))
        hooks = stock_norms.hooks_of(layer).values()
        hidden += [raw for hook in hooks for raw in stock_norms.hook_tensors(hook)]
    for table in (parameters_of(layer), buffers_of(layer)):
        for name, tensor in table.items():
            if tensor is not None and name not in hidden and is_saved(layer, name):
                yield name, table


class Inventory:
    """The sources of one model, with enough of its structure to notice when that changes."""

    def __init__(self, model: nn.Module, folded: bool) -> None:
        found: dict[object, Source] = {}
        self._ties: list[tuple[dict[str, Any], str, Source]] = []
        for path, layer in layers_of(model, repeats=True, insides=not folded):
            for attribute, table in _own_tensors(layer, folded):
                source = Source(join(path, attribute), layer, attribute, table, False, False)
                raw = source.raw()
                if is_lazy(raw) or raw.is_meta:
                    raise ValueError(
                        f"{source.name} has no values yet. Initialise the model (run a lazy one "
                        "once; materialise a meta one) before averaging it."
                    )
                source.is_parameter = isinstance(raw, nn.Parameter) or attribute in parameters_of(
                    layer
                )
                marked = attribute in getattr(layer, "never_average", ())
                source.exact = marked or not is_blendable(raw)
                first = found.setdefault(
                    (id(layer), attribute) if table is None else id(raw), source
                )
                if first is not source:
                    first.aliases.append(source.name)
                    if table is not None:
                        self._ties.append((table, attribute, first))
        self.arrange(list(found.values()))
        modules = list(model.modules())
        self.fsdp: list[Any] = [module for module in modules if is_fsdp(module)]
        self.sharded = any(is_sharded(source.raw()) for source in self.sources)
        self._families = [children_of(module) for module in modules if children_of(module)]
        self._children = [dict(family) for family in self._families]
        readers = (parameters_of, buffers_of, children_of, pre_hooks_of)
        self._tables: list[dict[Any, Any]] = [
            read(module) for module in modules for read in readers
        ]
        self._sizes = list(map(len, self._tables))
        self._weights = [parameters_of(module) for module in modules if parameters_of(module)]
        self._identities = self._parameter_ids()

    def _parameter_ids(self) -> list[int]:
        return [id(parameter) for table in self._weights for parameter in table.values()]

    def arrange(self, sources: list[Source]) -> None:
        """Set the order in which the sources are read."""
        self.sources = sources
        self._derived = [(at, source) for at, source in enumerate(sources) if source.table is None]
        self._slots = [(source.table or {}, source.attribute) for source in sources]

    def is_current(self) -> bool:
        """Whether the model still has the layers, tensors and ties that it had."""
        return (
            self._families == self._children
            and list(map(len, self._tables)) == self._sizes
            and self._parameter_ids() == self._identities
            and all(table.get(name) is first.raw() for table, name, first in self._ties)
        )

    def read(self) -> Live:
        """The live values. Call it without gradients."""
        tensors: list[Any] = [table.get(name) for table, name in self._slots]
        factors = {}
        for at, source in self._derived:
            plist = lists_of(source.layer).get(source.attribute)
            member = None if plist is None else lone_member(plist)
            if isinstance(member, Norm) and type(member).forward is Norm.forward:
                # The raw weight and a scalar, so that no normalized copy is made.
                tensors[at] = source.raw().detach()
                factors[at] = member.factor(tensors[at])
            else:
                tensors[at] = source.value()
        return Live([local(t) for t in tensors] if self.sharded else tensors, factors)


def reshard(modules: list[Any]) -> None:
    """Put FSDP2 modules back to their shards: a forward with no backward leaves some gathered."""
    for module in modules:
        module.reshard()


def policies_for(sources: list[Source], buffers: Policy | Mapping[str, Policy]) -> list[Policy]:
    """Each source's policy, or an error if `buffers` is not understood or names nothing."""
    rules = dict(buffers) if isinstance(buffers, Mapping) else {"*": buffers}
    named = [[s.name, *s.aliases] if not s.is_parameter else [] for s in sources]
    for pattern, policy in rules.items():
        if policy not in POLICIES:
            raise ValueError(
                f'buffers has {policy!r}. Pass "average", "copy" or "keep", or a dict from name '
                "patterns to those."
            )
        every = [name for names in named for name in names]
        if pattern != "*" and not any(fnmatchcase(name, pattern) for name in every):
            raise ValueError(
                f"buffers has the pattern {pattern!r}, which matches no buffer. "
                f"Use names from: {', '.join(every[:8]) or 'none, as the model has no buffer'}."
            )
    chosen: list[Policy] = []
    for source, names in zip(sources, named, strict=True):
        hits = (p for pattern, p in rules.items() if any(fnmatchcase(n, pattern) for n in names))
        policy = next(hits, "average")
        chosen.append("copy" if source.exact and policy == "average" else policy)
    return chosen
