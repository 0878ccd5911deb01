"""What the command prints. Names come from files, so they are never markup or escapes."""

from __future__ import annotations

import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor
from tqdm import tqdm

from normparam._checks import Argument, respelled
from normparam.checkpoints.report import Report, Watcher
from normparam.linalg.tight import true_norm
from normparam.weights import layouts
from normparam.weights.converting import Dims, dim_for
from normparam.weights.layouts import Reading, UnknownParametrizationError, detect, read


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

    def start(self, report: Report, size: int) -> None:
        say(f"Averaging {len(report.inputs)} checkpoints:")
        for at, (path, share) in enumerate(zip(report.inputs, report.shares, strict=True)):
            score = f"  (scored {report.scores[at]:.6g})" if report.scores else ""
            say(f"  {share:<8.4g} {path}{score}")
        self._bar = tqdm(total=size, unit="B", unit_scale=True, leave=False, disable=None)

    def read(self, size: int) -> None:
        self._bar.update(size)

    def wrote(self, shard: Path) -> None:
        with tqdm.external_write_mode():
            say(f"Averaged {shard}")


def _numbers(reading: Reading, stored: Tensor | None) -> dict[str, Any]:
    norm = true_norm(reading.raw, reading.dim, reading.conv)
    numbers = {
        "stored_estimate": reading.estimate or reading.sigma,
        "true_norm": norm if stored is None else true_norm(stored, reading.dim),
        "applied_norm": norm / abs(reading.sigma or 1.0),
    }
    finite = {k: v if v is not None and math.isfinite(v) else None for k, v in numbers.items()}
    return {"shape": list(reading.raw.shape)} | finite


def _rows(entry: layouts.Entry, state: Mapping[str, Any], dims: Dims) -> list[dict[str, Any]]:
    """One for the weight, or one for each of its chunks."""
    row: dict[str, Any] = {"name": entry.name, "layout": entry.layout}
    try:
        reading = read(entry, state, dim_for(entry.name, None, dims))
    except UnknownParametrizationError:
        return [row | dict.fromkeys(("shape", "stored_estimate", "true_norm", "applied_norm"))]
    # Weight norm and scaled weights are read as they are applied.
    key = entry.keys.get("raw") or entry.keys["original"]
    return [
        row | {"name": f"{entry.name}[{at}]"} | _numbers(block, None)
        for at, block in enumerate(reading.blocks)
    ] or [row | _numbers(reading, state[key] if reading.sigma is None else None)]


def describe(state: Mapping[str, Any], key: str, dims: Dims) -> dict[str, Any]:
    """The facts that `inspect` shows, as plain data."""
    entries = detect(state)
    return {
        "key": key,
        "tensors": sum(isinstance(value, Tensor) for value in state.values()),
        "layouts": sorted({entry.layout for entry in entries}) or ["plain"],
        "layers": [row for entry in entries for row in _rows(entry, state, dims)],
    }


def show(facts: Mapping[str, Any]) -> None:
    console = Console(highlight=False)
    where = "" if facts["key"] == "." else f" under {facts['key']}"
    summary = f"{facts['tensors']} tensors{where}; layout: {', '.join(facts['layouts'])}"
    console.print(Text(printable(summary)), soft_wrap=True)
    if not facts["layers"]:
        return
    mixed = len(facts["layouts"]) > 1
    table = Table(box=None, pad_edge=False)
    for heading in ("layer", "layout") if mixed else ("layer",):
        table.add_column(heading, overflow="fold")
    numbers = ("stored_estimate", "true_norm", "applied_norm")
    for heading in numbers:
        table.add_column(heading.replace("_", " "), justify="right", no_wrap=True)
    for row in facts["layers"]:
        cells = [printable(row["name"]), *([row["layout"]] if mixed else [])]
        cells += ["-" if row[name] is None else f"{row[name]:.5g}" for name in numbers]
        table.add_row(*map(Text, cells))
    if not console.is_terminal:
        console.width = 1000  # a pipe has no edge to wrap at
    console.print(table)
