"""A ModelAverage's settings, and what they make of each tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from normparam._checks import check_count, check_rules
from normparam.averaging.core.sources import Source, is_zero_or_one
from normparam.averaging.schedules import BUILT_IN, Constant, Schedule, check_beta
from normparam.checkpoints.mean import is_blendable
from normparam.linalg.matrix import working_dtype

Beta = float | Schedule | Sequence[float | Schedule]
Policy = Literal["average", "copy", "keep"]
Treatment = Literal["average", "copy", "keep", "live", "excluded"]
"""The last two are not stored, but read from the live model when they are wanted."""
Rule = type[nn.Module] | str | Callable[[str, Tensor], bool]
Rules = Rule | Iterable[Rule] | None
POLICIES = ("average", "copy", "keep")


def _schedules(beta: Beta, model: nn.Module, capturable: bool) -> list[Schedule]:
    given = list(beta) if isinstance(beta, list | tuple) else [beta]
    if not given:
        raise ValueError("beta is an empty list. Pass at least one number or schedule.")
    what = f"beta for the average of {type(model).__name__}"
    schedules = [each if callable(each) else Constant(check_beta(each, what)) for each in given]
    for schedule in schedules:
        check_beta(schedule(1), what)
        if capturable and type(schedule) not in BUILT_IN:
            raise ValueError(
                f"{what} is a Python function, which a CUDA graph cannot replay. With "
                "capturable=True, pass a number or one of normparam.schedules."
            )
    return schedules


class Options(NamedTuple):
    schedules: Any
    start_iteration: int
    folded: bool
    every: int
    buffers: Policy | Mapping[str, Policy]
    device: Any
    check_finite: bool
    dtype: torch.dtype | None = None
    include: Any = None
    exclude: Any = None
    capturable: bool = False

    def checked(self, model: nn.Module) -> Options:
        """The same in plain form, or an error that needs no look at the model's tensors."""
        if self.dtype not in (None, torch.float64, torch.float32, torch.bfloat16):
            raise ValueError(
                f"dtype={self.dtype!r} cannot hold an average. Pass torch.float64, torch.float32 "
                "or torch.bfloat16."
            )
        for policy in self._buffer_rules().values():
            if policy not in POLICIES:
                raise ValueError(
                    f'buffers has {policy!r}. Pass "average", "copy" or "keep", or a dict from '
                    "name patterns to those."
                )
        return self._replace(
            schedules=_schedules(self.schedules, model, self.capturable),
            start_iteration=check_count("start_iteration", self.start_iteration, 0),
            folded=bool(self.folded),
            every=check_count("every", self.every),
            device=None if self.device is None else torch.device(self.device),
            check_finite=bool(self.check_finite),
            include=check_rules("include", self.include, "tensor"),
            exclude=check_rules("exclude", self.exclude, "tensor"),
            capturable=bool(self.capturable),
        )

    def _buffer_rules(self) -> dict[str, Policy]:
        return dict(self.buffers) if isinstance(self.buffers, Mapping) else {"*": self.buffers}

    def check_names(self, sources: Sequence[Source]) -> None:
        """Raise if a pattern names nothing: among good ones, a mistyped one would go unnoticed."""
        buffers = [name for source in sources if not source.is_parameter for name in source.names]
        for pattern in self._buffer_rules():
            if pattern != "*" and not any(fnmatchcase(name, pattern) for name in buffers):
                names = ", ".join(buffers[:8]) or "none, as the model has no buffer"
                raise ValueError(
                    f"buffers has the pattern {pattern!r}, which matches no buffer. "
                    f"Use names from: {names}."
                )
        example = f"Use names such as {sources[0].name!r}." if sources else "It has none."
        for argument in ("include", "exclude"):
            for rule in getattr(self, argument) or ():
                if isinstance(rule, str) and not any(_matches(rule, s, {}) for s in sources):
                    raise ValueError(
                        f"{argument} has {rule!r}, which matches no tensor of the model. {example}"
                    )

    def treatment(self, source: Source, layers: Mapping[str, nn.Module]) -> Treatment:
        """How the tensor is treated. `layers` has the model's, by path."""
        wanted = self.include is None or any(_matches(r, source, layers) for r in self.include)
        if not wanted or any(_matches(rule, source, layers) for rule in self.exclude or ()):
            return "excluded"
        raw, policy, pattern = source.raw(), POLICIES[0], "*"
        if raw.layout is not torch.strided or raw.is_quantized:
            return "live"
        if raw.is_meta:
            raise ValueError(
                f"{source.name} has no values yet. Materialise the model before averaging it, or "
                "exclude what is offloaded."
            )
        if not source.is_parameter:
            for pattern, given in self._buffer_rules().items():
                if any(fnmatchcase(name, pattern) for name in source.names):
                    policy = given
                    break
            else:
                pattern = "*"
            if pattern == "*" and policy != "keep" and _is_structure(source):
                return "live"
        exact = source.attribute in getattr(source.layer, "never_average", ())
        return "copy" if policy == "average" and (exact or not is_blendable(raw)) else policy  # type: ignore[return-value]

    def storage_dtype(self, dtype: torch.dtype, is_parameter: bool) -> torch.dtype:
        """For the averages of a tensor of `dtype`. A buffer may be a table of exact constants."""
        if self.dtype is torch.float64:
            return torch.complex128 if dtype.is_complex else torch.float64
        if self.dtype is None or dtype.is_complex or not is_parameter:
            return working_dtype(dtype)
        return self.dtype


def _is_structure(source: Source) -> bool:
    """A mask or a quantizer's range. It says how the weights are used now, and has no mean."""
    if hasattr(source.layer, "calculate_qparams"):
        return True
    return "mask" in source.attribute and is_zero_or_one(source.raw())


def _matches(rule: Rule, source: Source, layers: Mapping[str, nn.Module]) -> bool:
    for name in source.names:
        steps = name.split(".")
        paths = [".".join(steps[:count]) for count in range(len(steps) + 1)]
        if isinstance(rule, str):
            found = any(fnmatchcase(path, rule) for path in paths)
        elif isinstance(rule, type):
            found = any(isinstance(layers.get(path), rule) for path in paths)
        else:
            found = bool(rule(name, source.raw()))
        if found:
            return True
    return False
