"""What a checkpoint scored, as its trainer recorded it or its name says."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import Tensor

from normparam.checkpoints import files, folders
from normparam.checkpoints.limits import children

_WORD = r"[a-z][a-z\d@]*"
_NAMED = re.compile(
    rf"((?:{_WORD}(?:-\d+)?_)*{_WORD}(?:_\d+)?)=(-?(?:\d*\.?\d+(?:e[-+]?\d+)?|inf)|nan)", re.I
)


def _from_transformers(path: Path) -> Iterator[tuple[Any, Any]]:
    """Its history holds all the run so far, so only the rows of its own step count."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        state = files.read_json(path / "trainer_state.json")
        for row in state["log_history"]:
            yield from row.items() if row.get("step") == state["global_step"] else ()


def _from_lightning(path: Path) -> Iterator[tuple[Any, Any]]:
    """A `current_score` may be an earlier file's, so only a score under this file's name counts."""
    if path.is_file() and not files.is_safetensors(path) and not files.shard_paths(path):
        for _, state in children(dict(children(files.load(path))).get("callbacks")):
            own = dict(children(state))
            for name, score in children(own.get("best_k_models")):
                if PureWindowsPath(str(name)).name == path.resolve().name:  # either separator
                    yield own.get("monitor"), score


def scores_of(path: Path) -> dict[str, float]:
    """By metric. A recorded score wins over a name's, which is rounded."""
    found = {name: float(value) for name, value in _NAMED.findall(path.name)}
    for name, value in (*_from_transformers(path), *_from_lightning(folders.located(path))):
        is_number = isinstance(value, int | float) or (
            isinstance(value, Tensor) and value.numel() == 1
        )
        if isinstance(name, str) and is_number:
            found[name] = float(value)
    return found
