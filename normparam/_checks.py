"""Checks of users' arguments. Each returns the value in its plain type, or raises."""

from __future__ import annotations

import math
import numbers

from normparam._messages import Argument, Message


def not_allowed(name: str, value: object, instead: str) -> ValueError:
    return ValueError(Message(Argument(name, value), f" is not allowed. Pass {instead}."))


def check_count(name: str, value: int, least: int = 1) -> int:
    """A whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
        raise not_allowed(name, value, f"an integer of {least} or more")
    return int(value)


def check_positive(name: str, value: object, also: str = "") -> float:
    """A positive, finite number. `also` names what else the argument takes."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        number = math.nan
    else:
        number = float(value)
    if not 0 < number < math.inf:
        raise not_allowed(name, value, f"a positive, finite number{also}")
    return number


def check_flag(name: str, value: object) -> bool:
    """Anything that Python reads as true or false."""
    return bool(value)
