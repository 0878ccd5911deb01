"""Checks of users' arguments. Each returns the value in its plain type, or raises."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn


def check_count(name: str, value: int, least: int = 1) -> int:
    """A whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise ValueError(f"{name}={value!r} is not allowed. Pass an integer of {least} or more.")
    return int(value)


def check_positive(name: str, value: object, also: str = "") -> float:
    """A positive, finite number. `also` names what else the argument takes."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        number = math.nan
    else:
        number = float(value)
    if not 0 < number < math.inf:
        raise ValueError(f"{name}={value!r} is not allowed. Pass a positive, finite number{also}.")
    return number


def check_flag(name: str, value: object) -> bool:
    """Anything that Python reads as true or false."""
    return bool(value)


def check_rules(name: str, given: Any, subject: str) -> list[Any] | None:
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
