"""What the command prints. Names come from files, so they are never markup or escapes."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path

import rich.console
import rich.progress

from normparam._messages import Argument, respelled
from normparam.checkpoints.report import Report, Watcher


def printable(text: object) -> str:
    """`text` on one line, with each control character spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def _as_flag(argument: Argument) -> str:
    name, value = argument
    flag = "--dim" if name == "dims" else f"--{name.replace('_', '-')}"
    if value is ... or value is True:
        return flag
    if value is False:
        return f"--no-{flag[2:]}"
    if isinstance(value, dict):
        value = [f"{key}={axis}" for key, axis in value.items()]
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {shlex.quote(str(each))}" for each in values)


def line(text: str) -> str:
    """A message for the shell: on one line, and with flags in place of Python's arguments."""
    return printable(respelled(text, _as_flag))


def say(*lines: str) -> None:
    for text in lines:
        print(line(text), flush=True)


class Progress(Watcher):
    """Prints each input's share and each shard, and on a terminal, draws a bar."""

    _bar: rich.progress.Progress | None = None

    def start(self, report: Report, size: int) -> None:
        say(f"Averaging {len(report.inputs)} checkpoints:")
        for at, (path, share) in enumerate(zip(report.inputs, report.shares, strict=True)):
            score = f"  (scored {report.scores[at]:.6g})" if report.scores else ""
            say(f"  {share:<8.4g} {path}{score}")
        if sys.stderr.isatty():
            console = rich.console.Console(stderr=True)
            self._bar = rich.progress.Progress(console=console, transient=True)
            self._task = self._bar.add_task("Averaging", total=size)
            self._bar.start()

    def read(self, size: int) -> None:
        if self._bar:
            self._bar.advance(self._task, size)

    def wrote(self, shard: Path) -> None:
        say(f"Averaged {shard}")

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
