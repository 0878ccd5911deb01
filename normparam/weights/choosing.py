"""Choosing a model's matrix weights by `include` and `exclude`."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from torch.nn.parameter import is_lazy

from normparam._torch import rnn
from normparam._torch.layer_class import base_class
from normparam._torch.modules import CONVS, TRANSPOSED, parameters_of
from normparam.weights.computed import computed_in
from normparam.weights.naming import as_rules, covers, join, layers_of, spellings

Rule = type[nn.Module] | str | Callable[[str, nn.Module], bool]
Rules = Rule | Iterable[Rule] | None
_WEIGHTED = (nn.Linear, nn.Embedding, nn.EmbeddingBag, *CONVS, *TRANSPOSED)


class Matrix(NamedTuple):
    """A tensor that could be chosen."""

    layer_path: str
    layer: nn.Module
    name: str
    known: bool
    """It is a weight of one of torch's layers."""

    @property
    def path(self) -> str:
        return join(self.layer_path, self.name)


def _known_names(layer: nn.Module) -> list[str]:
    if isinstance(layer, nn.RNNBase):
        return [name for name in rnn.weight_names(layer) if name.startswith("weight")]
    if isinstance(layer, nn.RNNCellBase):
        return ["weight_ih", "weight_hh"]
    if isinstance(layer, nn.MultiheadAttention):
        return [f"{part}_proj_weight" for part in ("in", "q", "k", "v")]
    return ["weight"] if isinstance(layer, _WEIGHTED) else []


def _matrices(model: nn.Module) -> Iterator[Matrix]:
    for path, layer in layers_of(model):
        computed = computed_in(layer, pruned=True)
        inputs = {name for each in computed.values() for name in each.inputs()}
        tensors = {name: max(each.raws(), key=lambda t: t.ndim) for name, each in computed.items()}
        own = parameters_of(layer).items()
        tensors |= {name: p for name, p in own if p is not None and name not in inputs}
        known = [name for name in _known_names(layer) if name in tensors]
        for name in dict.fromkeys([*known, *tensors]):
            if name in known or (not is_lazy(tensors[name]) and tensors[name].ndim >= 2):
                yield Matrix(path, layer, name, name in known)


def _is_default(matrix: Matrix) -> bool:
    is_gain = isinstance(matrix.layer, nn.LayerNorm | nn.RMSNorm)  # one for each entry
    return matrix.known or (matrix.name == "weight" and not is_gain)


def _matches(rule: Rule, model: nn.Module, matrix: Matrix, including: bool) -> bool:
    # A layer of unknown kind is included only when it is itself named, and then by its `weight`.
    strict = including and not matrix.known
    if not isinstance(rule, str | type):
        return bool(rule(matrix.layer_path, matrix.layer)) and (
            not strict or matrix.name == "weight"
        )
    if not strict:
        return covers(rule, model, matrix.path)
    if isinstance(rule, type):
        return isinstance(matrix.layer, rule) and matrix.name == "weight"
    paths = spellings(model, matrix.path)
    # A trailing wildcard alone does not name an unknown layer's tensor.
    spelt = fnmatchcase(matrix.name, rule.rpartition(".")[2].rstrip("*"))
    layers = [path.rpartition(".")[0] for path in paths]
    return any(
        fnmatchcase(each, rule) for each in paths * spelt + layers * (matrix.name == "weight")
    )


def _no_match(caller: str, problem: str, found: Sequence[Matrix], model: nn.Module) -> ValueError:
    layers = {id(matrix.layer): matrix.layer for matrix in found}.values()
    kinds = collections.Counter(base_class(layer).__name__ for layer in layers or [model])
    seen = " and ".join(f"{kind} ({count})" for kind, count in kinds.most_common())
    if found:
        example = f"include={base_class(found[0].layer).__name__} or {found[0].path!r}"
        fix = f"Filter by those types or by their names, as in {example}."
    else:
        fix = "It holds no matrix weight: pass a model that does."
    return ValueError(f"{caller} matched no layer: {problem}, but the model has {seen}. {fix}")


def choose(model: nn.Module, include: Rules, exclude: Rules, caller: str) -> list[Matrix]:
    """The weights that the filters leave, or an error in the name of `caller`."""
    found = list(_matrices(model))
    wanted = as_rules("include", include, "layer") or []
    unwanted = as_rules("exclude", exclude, "layer") or []
    layers = dict(layers_of(model, insides=True))
    idle = [rule for rule in wanted if not any(_matches(rule, model, m, True) for m in found)]
    # A mistyped name among good ones would otherwise pass unnoticed.
    for rule in idle:
        if isinstance(rule, str):
            raise _no_match(caller, f"include has {rule!r}", found, model)
    for rule in unwanted:
        names = [*layers, *(matrix.path for matrix in found)]
        if isinstance(rule, str) and not any(covers(rule, model, name) for name in names):
            raise _no_match(caller, f"exclude has {rule!r}", found, model)
    chosen = [
        m
        for m in found
        if (_is_default(m) if include is None else any(_matches(r, model, m, True) for r in wanted))
        and not any(_matches(rule, model, m, False) for rule in unwanted)
    ]
    if not chosen:
        shown = [[getattr(rule, "__name__", rule) for rule in r] for r in (wanted, unwanted)]
        problem = f"include={None if include is None else shown[0]}, exclude={shown[1]}"
        raise _no_match(caller, problem, found, model)
    for rule in idle:
        if isinstance(rule, type) and any(isinstance(layer, rule) for layer in layers.values()):
            warnings.warn(
                f"include has {rule.__name__}, whose layers have no matrix called weight, so "
                f"{caller} skipped them. Leave it out, or name a matrix of theirs. To normalize a "
                "vector, call spectral_norm(layer, name).",
                stacklevel=3,
            )
    return chosen
