"""Schedules: functions from the update's number n, counted from 1, to its beta.

An update is `average = beta * average + (1 - beta) * live`. These are objects so that they pickle.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from normparam._checks import check_positive
from normparam.linalg.profiles import exponent

__all__ = ["bias_corrected", "equal", "half_life", "power_function", "ramp", "warmup"]

Schedule = Callable[[int], float]


def check_beta(beta: object, what: str = "beta") -> float:
    """`beta` as a float, or an error unless it lies in [0, 1]."""
    number = math.nan
    if isinstance(beta, numbers.Real) or getattr(beta, "ndim", None) == 0:
        number = float(beta)  # type: ignore[arg-type]
    if not 0 <= number <= 1:
        raise ValueError(
            f"{what} is {beta!r}, outside [0, 1]. It is the share of the old average to keep: "
            "use a number such as 0.999."
        )
    return number


def _at_most(limit: float, beta: Any) -> Any:
    return beta.clamp_max(limit) if isinstance(beta, Tensor) else min(limit, beta)


# Each also takes n as a float64 tensor that the host does not read, for a CUDA graph.
@dataclass(frozen=True)
class Constant:
    beta: float

    def __call__(self, n: Any) -> Any:
        return self.beta + 0 * n


@dataclass(frozen=True)
class Ramp:
    limit: float

    def __call__(self, n: Any) -> Any:
        return _at_most(self.limit, (1 + n) / (10 + n))


@dataclass(frozen=True)
class Warmup:
    limit: float
    gamma: float
    power: float

    def __call__(self, n: Any) -> Any:
        return _at_most(self.limit, 1 - (1 + n / self.gamma) ** -self.power)


@dataclass(frozen=True)
class BiasCorrected:
    beta: float

    def __call__(self, n: Any) -> Any:
        return self.beta * (1 - self.beta ** (n - 1)) / (1 - self.beta**n)


@dataclass(frozen=True)
class PowerFunction:
    gamma: float

    def __call__(self, n: Any) -> Any:
        return (1 - 1 / n) ** (self.gamma + 1)


BUILT_IN = (Constant, Ramp, Warmup, BiasCorrected, PowerFunction)


def equal() -> Schedule:
    """Every update counts alike (SWA): beta is `(n - 1) / n`.

    >>> equal()(4)
    0.75
    """
    return PowerFunction(0.0)


def ramp(limit: float = 0.9999) -> Schedule:
    """`min(limit, (1 + n) / (10 + n))`, as in torch_ema and diffusers."""
    return Ramp(check_beta(limit, "limit"))


def warmup(limit: float = 0.9999, *, gamma: float = 1.0, power: float = 2 / 3) -> Schedule:
    """`min(limit, 1 - (1 + n / gamma) ** -power)`, as in ema-pytorch and timm."""
    return Warmup(
        check_beta(limit, "limit"), check_positive("gamma", gamma), check_positive("power", power)
    )


def half_life(updates: float) -> Schedule:
    """A constant beta under which a weight's share halves in `updates` updates."""
    return Constant(math.pow(0.5, 1 / check_positive("updates", updates)))


def bias_corrected(beta: float) -> Schedule:
    """An exponential average that gives the initial weights no share, as in optax."""
    beta = check_beta(beta)
    return equal() if beta == 1 else BiasCorrected(beta)


def power_function(width: float) -> Schedule:
    """An average whose window grows with training: beta is `(1 - 1 / n) ** (gamma + 1)`.

    Args:
        width: the window's standard deviation as a share of the run so far. Two or more widths
            let `posthoc` build any other afterwards.

    >>> round(power_function(0.05).gamma, 2)
    16.97

    Reference: Karras et al., arXiv 2312.02696.
    """
    return PowerFunction(exponent(width))
