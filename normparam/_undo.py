"""Putting things back as they were."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_MAPPINGS = (dict, collections.defaultdict, collections.OrderedDict, collections.Counter)


class Undo:
    """Like `ExitStack`, but a step that Ctrl-C interrupts is run again, so each must bear that.

    Add a step before making the change that it undoes.
    """

    def __init__(self) -> None:
        self._steps: list[Callable[[], object]] = []

    def add(self, step: Callable[..., object], *args: Any) -> None:
        self._steps.append(functools.partial(step, *args))

    def cancel(self) -> None:
        """Keep the changes."""
        self._steps.clear()

    def transferred(self) -> Undo:
        """Another that has taken over the steps."""
        other = Undo()
        other._steps, self._steps = self._steps, []
        return other

    def __enter__(self) -> Undo:
        return self

    def __exit__(self, *_: object) -> None:
        error: BaseException | None = None
        while self._steps:
            try:
                while self._steps:
                    self._steps[-1]()
                    self._steps.pop()
            except (KeyboardInterrupt, SystemExit) as interruption:
                error = interruption
            except Exception as fault:
                error = error or fault
                self._steps.pop()
        if error is not None:
            raise error


@contextlib.contextmanager
def same_random_numbers(devices: Iterable[torch.device]) -> Iterator[None]:
    """The block leaves every global generator as it was. A DataLoader alone draws from torch's."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        undo.enter_context(torch.random.fork_rng([]))
        for device in {each for each in devices if each.type not in ("cpu", "meta")}:
            undo.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


def _put_back(table: dict[str, Any], before: dict[str, Any], names: Iterable[str]) -> None:
    for name in list(names):
        if name in before:
            table[name] = before[name]
        else:
            table.pop(name, None)


def shadow(undo: Undo, owner: object, **values: object) -> None:
    """Until `undo`, this object has other values for these attributes or methods."""
    undo.add(_put_back, vars(owner), dict(vars(owner)), values)
    vars(owner).update(values)


def _copied(value: Any, depth: int) -> Any:
    if depth and type(value) in _MAPPINGS:
        value = copy.copy(value)
        for key, item in value.items():
            value[key] = _copied(item, depth - 1)
    elif depth and type(value) is list:
        value = [_copied(item, depth - 1) for item in value]
    elif type(value) in (set, collections.deque):
        value = copy.copy(value)
    return value


def _rewind(undo: Undo, value: Any) -> None:
    """If `value` is a random generator. It is rewound in place, as others may hold it too."""
    numpy = sys.modules.get("numpy")
    if isinstance(value, random.Random):
        undo.add(value.setstate, value.getstate())
    elif isinstance(value, numpy.random.Generator if numpy else ()):
        undo.add(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, (torch.Generator, numpy.random.RandomState if numpy else ())):
        undo.add(value.set_state, value.get_state())


def set_aside(undo: Undo, owner: object, names: Iterable[str] | None = None) -> None:
    """Have `undo` give this object back its attributes, and rewind the generators among them.

    Until then its plain tensors and containers are copies, or only those that `names` lists.
    """
    table = getattr(owner, "__dict__", None)
    if type(table) is not dict:
        return
    before = dict(table)
    undo.add(lambda: _put_back(table, before, {*table, *before}))
    for value in before.values():
        _rewind(undo, value)
    for name in before if names is None else names:
        value = before[name]
        is_plain = type(value) is torch.Tensor and not value.requires_grad
        table[name] = value.clone() if is_plain else _copied(value, depth=3)
