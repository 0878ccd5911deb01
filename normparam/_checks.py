"""Checks of users' arguments, and messages that name them, in Python's spelling or the shell's."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple


class NormparamWarning(UserWarning):
    """The category of all our warnings. Each is a notice: the result is right."""


def notify(text: str) -> None:
    """Issue a notice. docs/faq.md lists them all."""
    warnings.warn(text, NormparamWarning, stacklevel=2)


class Argument(NamedTuple):
    """An argument's name, with a value unless that is `...`."""

    name: str
    value: Any = ...

    def __str__(self) -> str:
        return f"`{self.name}`" if self.value is ... else f"{self.name}={self.value!r}"


class Message(str):
    """Text in Python's spelling that remembers which of its parts are arguments.

    >>> Message("Pass ", Argument("last", 3), ".")
    'Pass last=3.'
    """

    parts: tuple[str | Argument, ...]

    def __new__(cls, *parts: str | Argument) -> Message:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = parts
        return message


def respelled(text: str | Argument, spell: Callable[[Argument], str]) -> str:
    """`text`, with each argument in it as `spell` writes it."""
    if isinstance(text, Message):
        return "".join(respelled(part, spell) for part in text.parts)
    return spell(text) if isinstance(text, Argument) else text


def text_of(error: BaseException) -> str:
    """An error's `Message`, if it has one, else its text."""
    return error.args[0] if error.args and isinstance(error.args[0], Message) else str(error)


def listed(names: Any, most: int = 12) -> str:
    """Names with commas. Past the first few, only their number."""
    texts = list(map(str, names))
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if texts[most:] else "")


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
