"""Putting things back, even if Ctrl-C comes while that is being done."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Undo:
    """Like `ExitStack`, but a step that is interrupted is run again, so each must bear repeating.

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
