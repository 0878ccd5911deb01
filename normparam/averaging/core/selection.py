"""What a ModelAverage's settings make of each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Literal

import torch
from torch import nn

from normparam.averaging.core.sources import Source
from normparam.averaging.options import Options, Policy, Rule
from normparam.weights.blending import role_of
from normparam.weights.naming import covers, spellings

Treatment = Literal["average", "copy", "keep", "live", "excluded"]
"""The last two are not stored, but read from the live model when they are wanted."""


def _matches(rule: Rule, model: nn.Module, source: Source) -> bool:
    if isinstance(rule, str | type):
        return any(covers(rule, model, name) for name in source.names)
    return any(rule(name, source.raw()) for name in source.names)


def _names(pattern: str, model: nn.Module, source: Source) -> bool:
    return any(
        fnmatchcase(each, pattern) for name in source.names for each in spellings(model, name)
    )


def check_names(options: Options, model: nn.Module, sources: Sequence[Source]) -> None:
    """Raise if a pattern names nothing: among good ones, a mistyped one would go unnoticed."""
    buffers = [source for source in sources if not source.is_parameter]
    for pattern in options.buffer_rules():
        if pattern != "*" and not any(_names(pattern, model, source) for source in buffers):
            names = ", ".join(s.name for s in buffers[:8]) or "none, as the model has no buffer"
            raise ValueError(
                f"buffers has the pattern {pattern!r}, which matches no buffer. "
                f"Use names from: {names}."
            )
    example = f"Use names such as {sources[0].name!r}." if sources else "It has none."
    for argument in ("include", "exclude"):
        for rule in getattr(options, argument) or ():
            if isinstance(rule, str) and not any(_matches(rule, model, s) for s in sources):
                raise ValueError(
                    f"{argument} has {rule!r}, which matches no tensor of the model. {example}"
                )


def treatment_of(options: Options, model: nn.Module, source: Source) -> Treatment:
    wanted = options.include is None or any(_matches(r, model, source) for r in options.include)
    if not wanted or any(_matches(rule, model, source) for rule in options.exclude or ()):
        return "excluded"
    raw = source.raw()
    if raw.layout is not torch.strided or raw.is_quantized:
        return "live"
    if raw.is_meta:
        raise ValueError(
            f"{source.name} has no values yet. Materialise the model before averaging it, or "
            "exclude what is offloaded."
        )
    rules = {} if source.is_parameter else options.buffer_rules()
    pattern = next((each for each in rules if each == "*" or _names(each, model, source)), "*")
    policy: Policy = rules.get(pattern, "average")
    role = role_of(source.attribute, raw, source.layer)
    if role == "structure" and not source.is_parameter and pattern == "*" and policy != "keep":
        return "live"
    has_mean = role == "value" or (role == "structure" and raw.is_floating_point())
    return "copy" if policy == "average" and not has_mean else policy
