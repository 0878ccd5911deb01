"""One rule for names, and the filters that choose by them.

A layer's or a tensor's name is its dotted path without wrappers: DataParallel's and DDP's `module`,
and the compiler's `_orig_mod`. A pattern may spell those out too.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from normparam._torch.lists import lists_of
from normparam._torch.modules import children_of
from normparam._torch.wrappers import COMPILED_PREFIX, unwrap, wrapped_name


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
