"""One rule for names, and the filters that choose by them.

A layer's or a tensor's name is its dotted path without wrappers: DataParallel's and DDP's `module`,
and the compiler's `_orig_mod`. A pattern may spell those out too.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from normparam._checks import listed
from normparam._torch import rnn
from normparam._torch.layer_class import base_class
from normparam._torch.lists import lists_of
from normparam._torch.modules import CONVS, TRANSPOSED, children_of, parameters_of
from normparam._torch.wrappers import COMPILED_PREFIX, unwrap, wrapped_name
from normparam.weights.computed import computed_in


def join(path: str, name: str) -> str:
    """The dotted name of `name` in the module at `path`."""
    return f"{path}.{name}" if path and name else path or name


def layers_of(
    model: nn.Module, *, repeats: bool = False, insides: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules` without wrappers and, unless `insides` are wanted, parametrizations."""
    seen: set[nn.Module] = set()
    waiting = [("", model)]  # a recursive closure would keep the model until the collector ran
    while waiting:
        path, module = waiting.pop()
        module = unwrap(module)
        if repeats or module not in seen:
            seen.add(module)
            yield path, module
            for name, child in reversed(list(children_of(module).items())):
                hidden = not insides and name == "parametrizations" and lists_of(module)
                if child is not None and not hidden:
                    waiting.append((join(path, name), child))


class Resolved(NamedTuple):
    """Where a state-dict key belongs in a model."""

    key: str
    """As the model spells it, wrappers included."""
    plain: str
    """Without any wrapper."""
    layer: nn.Module
    name: str
    """What is left of the key below `layer`."""


def resolve(model: nn.Module, key: str) -> Resolved:
    """Follow `key` into `model`, whichever wrappers either was made under."""
    rest, spelt, plain = key.split("."), [], []
    while True:
        if (wrapper := wrapped_name(model)) is not None:
            spelt.append(wrapper)
            model = model.get_submodule(wrapper)
        elif (
            len(rest) > 1
            and rest[0] != "parametrizations"
            and children_of(model).get(rest[0]) is not None
        ):
            model = model.get_submodule(rest[0])
            spelt.append(rest[0])
            plain.append(rest.pop(0))
        elif len(rest) > 1 and rest[0] in ("module", COMPILED_PREFIX):
            del rest[0]
        else:
            return Resolved(".".join(spelt + rest), ".".join(plain + rest), model, ".".join(rest))


def as_rules(name: str, given: Any, subject: str) -> list[Any] | None:
    """One filter or several, as a list. A function among them is given a name and a `subject`."""
    if given is None:
        return None
    many = isinstance(given, Iterable) and not isinstance(given, str | type | nn.Module | Tensor)
    rules = list(given) if many else [given]
    for rule in rules:
        if isinstance(rule, nn.Module) or not (isinstance(rule, str) or callable(rule)):
            raise TypeError(
                f"{name} holds a {type(rule).__name__} object. Pass layer types, name patterns, "
                f"or functions of (name, {subject})."
            )
    return rules


def _prefixes(name: str) -> list[str]:
    steps = name.split(".") if name else []
    return [".".join(steps[:count]) for count in range(len(steps) + 1)]


def spellings(model: nn.Module, name: str) -> list[str]:
    """A plain name, and the one that the model's own `named_modules` would give."""
    return [name, resolve(model, name).key]


def covers(rule: type | str, model: nn.Module, name: str) -> bool:
    """Whether a type or a glob matches the layer or tensor `name`, or a layer that it is inside."""
    if isinstance(rule, str):
        paths = (path for each in spellings(model, name) for path in _prefixes(each))
        return any(fnmatchcase(path, rule) for path in paths)
    module: Any = model
    for step in resolve(model, name).key.split("."):
        if isinstance(module, rule):
            return True
        if (module := children_of(module).get(step)) is None:
            return False
    return isinstance(module, rule)


def plain_order(names: Iterable[str], folded: Collection[str]) -> list[str]:
    """A layer's tensors in the order that torch gives them. Parametrizing moves some to the end."""

    def rank(name: str) -> tuple[int, ...]:
        if rnn := re.fullmatch(r"(weight|bias)_(ih|hh|hr)(?:_l(\d+))?(_reverse)?", name):
            kinds = ["weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", "bias_hr"]
            return 0, int(rnn[3] or 0), bool(rnn[4]), kinds.index(f"{rnn[1]}_{rnn[2]}")
        if name.endswith("_proj_weight"):
            return 0, "qkv".find(name[0])
        return (1,) if name == "weight" or (name in folded and "bias" not in name) else (2,)

    return sorted(names, key=rank)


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
            raise ValueError(
                f"{caller} was given exclude={rule!r}, which matched no layer. Use names such as "
                f"{listed((matrix.path for matrix in found), 4)}."
            )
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
            raise ValueError(
                f"include has {rule.__name__}, whose layers have no matrix called weight, so "
                f"{caller} cannot take them. Leave it out, or name a matrix of theirs. To "
                "normalize a vector, call spectral_norm(layer, name)."
            )
    return chosen
