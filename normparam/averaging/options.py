"""A ModelAverage's settings."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from normparam import schedules
from normparam._checks import check_count
from normparam.linalg.matrix import working_dtype
from normparam.schedules import BUILT_IN, Constant, Schedule, check_beta
from normparam.weights.naming import as_rules

Beta = float | Sequence[float | Schedule] | Schedule  # LightningCLI saves by the first that fits
Policy = Literal["average", "copy", "keep"]
Rule = type[nn.Module] | str | Callable[[str, Tensor], bool]
Rules = Rule | Iterable[Rule] | None
POLICIES = ("average", "copy", "keep")
_DEFAULT = schedules.power_function(0.05)
_WAIT = 1000  # a fixed beta is slow to forget a random start


def _schedules(beta: Beta | None, capturable: bool) -> list[Schedule]:
    given = list(beta) if isinstance(beta, list | tuple) else [_DEFAULT if beta is None else beta]
    if not given:
        raise ValueError("beta is an empty list. Pass at least one number or schedule.")
    found = [each if callable(each) else Constant(check_beta(each)) for each in given]
    for schedule in found:
        if inspect.getmodule(schedule) is schedules and inspect.isfunction(schedule):
            needs = inspect.signature(schedule).parameters.values()
            call = ", ".join(each.name for each in needs if each.default is each.empty)
            raise ValueError(
                f"beta is the function schedules.{schedule.__name__}, which makes a schedule. "
                f"Call it: beta=schedules.{schedule.__name__}({call})."
            )
        check_beta(schedule(1))
        if capturable and type(schedule) not in BUILT_IN:
            raise ValueError(
                "beta is a Python function, which a CUDA graph cannot replay. With "
                "capturable=True, pass a number or one of normparam.schedules."
            )
    return found


class Options(NamedTuple):
    schedules: Any
    start_iteration: int | None
    """None if it was left out, and `beta` was given."""
    folded: bool
    every: int
    buffers: Policy | Mapping[str, Policy]
    device: Any
    check_finite: bool
    dtype: torch.dtype | None = None
    include: Any = None
    exclude: Any = None
    capturable: bool = False

    @property
    def wait(self) -> int:
        """For how many updates a new average only copies the live model."""
        return _WAIT if self.start_iteration is None else self.start_iteration

    def checked(self) -> Options:
        """The same in plain form, or an error that needs no look at the model's tensors."""
        start = self.start_iteration
        if start is not None:
            start = check_count("start_iteration", start, 0)
        elif self.schedules is None:
            start = 0
        if self.dtype not in (None, torch.float64, torch.float32, torch.bfloat16):
            raise ValueError(
                f"dtype={self.dtype!r} cannot hold an average. Pass torch.float64, torch.float32 "
                "or torch.bfloat16."
            )
        for policy in self.buffer_rules().values():
            if policy not in POLICIES:
                raise ValueError(
                    f'buffers has {policy!r}. Pass "average", "copy" or "keep", or a dict from '
                    "name patterns to those."
                )
        return self._replace(
            schedules=_schedules(self.schedules, self.capturable),
            start_iteration=start,
            folded=bool(self.folded),
            every=check_count("every", self.every),
            device=None if self.device is None else torch.device(self.device),
            check_finite=bool(self.check_finite),
            include=as_rules("include", self.include, "tensor"),
            exclude=as_rules("exclude", self.exclude, "tensor"),
            capturable=bool(self.capturable),
        )

    def buffer_rules(self) -> dict[str, Policy]:
        return dict(self.buffers) if isinstance(self.buffers, Mapping) else {"*": self.buffers}

    def storage_dtype(self, dtype: torch.dtype, is_parameter: bool) -> torch.dtype:
        """For the averages of a tensor of `dtype`. A buffer may be a table of exact constants."""
        if self.dtype is torch.float64:
            return torch.complex128 if dtype.is_complex else torch.float64
        if self.dtype is None or dtype.is_complex or not is_parameter:
            return working_dtype(dtype)
        return self.dtype
