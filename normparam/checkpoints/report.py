"""What averaging tells: to a watcher while it runs, and in a report afterwards."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from pathlib import Path

from normparam._checks import listed


@dataclasses.dataclass
class Report:
    """What `average` did.

    Attributes:
        output: the file or folder that it wrote.
        inputs: the checkpoints that it took.
        shares: each one's share of the mean. They sum to 1.
        scores: each one's score, if they were chosen by it.
        left_out: each checkpoint, file or tensor that is not in the mean, with the reason.
        notes: the lines that the command prints.
        warnings: those that it prints as warnings. `average` issues them as `NormparamWarning`.
    """

    output: Path
    inputs: list[Path] = dataclasses.field(default_factory=list)
    shares: list[float] = dataclasses.field(default_factory=list)
    left_out: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    scores: list[float] | None = None


def leave_out(report: Report, names: Iterable[object], why: str) -> None:
    if reasons := dict.fromkeys(map(str, names), why):
        report.left_out |= reasons
        report.notes.append(f"Left out: {listed(reasons)} ({why})")


class Watcher:
    """Hears of progress. This one does nothing with it."""

    def start(self, report: Report, size: int) -> None:
        """The inputs are settled, and `size` bytes of them are to be read."""

    def read(self, size: int) -> None:
        """So many more bytes have been read."""

    def wrote(self, shard: Path) -> None:
        """One file of weights is complete."""
