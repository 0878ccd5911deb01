"""The `inspect` command's facts, and their table."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor

from normparam.cli.display import printable
from normparam.linalg.exact import true_norm
from normparam.weights import layouts
from normparam.weights.converting import Dims, dim_for
from normparam.weights.layouts import detect, read
from normparam.weights.reading import Reading, UnknownParametrizationError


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
