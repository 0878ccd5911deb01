"""Putting things back as they were."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch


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
