"""The one rule for which of several checkpoints is older, from their paths alone."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from normparam._messages import listed

_NUMBER = r"(\d+(?:\.\d+)?)([kmb](?![a-z\d]))?"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_STEP = r"steps?|(?<![a-z])(?:iter(?:ation)?s?|updates?)"
_EPOCH = r"epochs?|(?<![a-z])ep"
_SCORE = re.compile(
    rf"(?<![a-z])(?!(?:{_STEP}|{_EPOCH}|checkpoint|ckpt)=)[a-z]+\d*=-?{_NUMBER}(e-?\d+)?"
    r"|-v\d+(?=\.ckpt)"  # Lightning gives a freed version number to a later file
)
# kohya calls a run "last", unless it is given a name.
_ROLE = re.compile(
    r"(?<![a-z])(best|last(?!-(step)?\d{6})|latest|final|avg|averaged?|mean|soup)(?![a-z])"
)
Key = tuple[Fraction, ...]


class Order(NamedTuple):
    placed: list[int]
    """Indices, oldest first. They are as given where `doubt` is set, or no path has a number."""
    unplaced: list[int]
    doubt: str | None
    """Why the order of the placed ones is not known."""
    numbered: bool


def _names(paths: Sequence[Path]) -> list[str]:
    """Each path below the folders that all of them share, in lower case."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    shared = len(os.path.commonprefix([each[:-1] for each in parts]))  # noqa: RUF071
    return ["/".join(each[shared:]).lower() for each in parts]


def _whole(found: Iterable[tuple[str, str]]) -> Key:
    """1.5m is a whole number, and a score such as 0.25 is not."""
    return tuple(Fraction(n) * _UNITS[unit] for n, unit in found if unit or "." not in n)


def _numbers(name: str) -> Key:
    """The whole numbers, but for scores such as `acc=91`."""
    return _whole(re.findall(_NUMBER, _SCORE.sub("", name)))


def _labelled(label: str, name: str) -> Key:
    """The last number with this label. In `8epochs_91` that is the one that touches it."""
    patterns = (
        rf"(?<![a-z\d.=]){_NUMBER}(?:{label})(?![a-z\d=])",
        rf"(?:{label})[-_= ]?{_NUMBER}",
        rf"{_NUMBER}[-_]?(?:{label})(?![a-z])",
    )
    return next(filter(None, (_whole(re.findall(each, name))[-1:] for each in patterns)), ())


def _keys(names: Sequence[str]) -> list[Key]:
    """What to sort each by. It is empty for one that cannot be placed."""
    steps, epochs = ([_labelled(label, name) for name in names] for label in (_STEP, _EPOCH))
    if any(steps):
        return steps
    numbers = list(map(_numbers, names))
    if len(set(filter(None, epochs))) > 1:
        return [epoch and epoch + own for epoch, own in zip(epochs, numbers, strict=True)]
    differing = set(filter(None, numbers))
    shared = len(os.path.commonprefix(list(differing))) if len(differing) > 1 else 0  # noqa: RUF071
    return [own[shared:] for own in numbers]


def _doubt(names: Sequence[str], keys: Sequence[Key], placed: Sequence[int]) -> tuple[int, ...]:
    """Two neighbours whose order the numbers do not settle, or contradict."""
    for old, new in itertools.pairwise(placed):
        epochs = [_labelled(_EPOCH, names[at]) for at in (old, new)]
        is_tie = keys[new][: len(keys[old])] == keys[old] and names[old] != names[new]
        if is_tie or (all(epochs) and epochs[0] > epochs[1]):
            return old, new
    return ()


def order_of(paths: Sequence[Path]) -> Order:
    """Sort by the number labelled step, else epoch, else by the whole numbers that differ."""
    names, given = _names(paths), list(range(len(paths)))
    plain = [at for at in given if not _ROLE.search(names[at])]
    counted = plain if any(_numbers(names[at]) for at in plain) else given
    found = dict(zip(counted, _keys([names[at] for at in counted]), strict=True))
    keys = [found.get(at, ()) for at in given]
    if len({re.sub(r"\d", "", name) for name in names}) < len(set(names)) and not any(keys):
        return Order(given, [], f"{listed(paths, 2)} differ in no whole number", False)
    if not any(keys) or len(set(names)) == 1:
        return Order(given, [], None, any(keys))
    placed = [at for at in given if keys[at]]
    unplaced = [at for at in given if not keys[at]]
    in_time = sorted(placed, key=keys.__getitem__)
    if pair := _doubt(names, keys, in_time):
        first, second = (paths[at] for at in pair)
        return Order(placed, unplaced, f"the names do not put {first} and {second} in order", True)
    return Order(in_time, unplaced, None, True)


def scheme_of(path: Path) -> tuple[str, int]:
    """What the names that one loop writes have in common."""
    name = path.name.lower()
    return re.sub(rf"{_NUMBER}|[\W_]|(?<==)(nan|inf)", "", name), len(_numbers(name))
