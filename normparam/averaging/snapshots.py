"""Writing the snapshot files of post-hoc averaging."""

from __future__ import annotations

import json
import os
import re
import warnings
import weakref
from pathlib import Path
from typing import Any

import torch.distributed as dist

from normparam._torch.wrappers import whole
from normparam.averaging.schedules import PowerFunction
from normparam.averaging.tracker import Tracker
from normparam.checkpoints import native
from normparam.checkpoints.atomic import atomically
from normparam.checkpoints.disk.files import safetensors_library
from normparam.checkpoints.disk.snapshots import (
    METADATA,
    Snapshot,
    digest_of,
    file_name,
    read_header,
)

_NAME = re.compile(r"snapshot-(\d+)-(\d+)\.safetensors")
_runs: weakref.WeakKeyDictionary[Tracker, dict[object, str]] = weakref.WeakKeyDictionary()


def _latest_before(folder: Path, step: int, index: int) -> Snapshot | None:
    matches = (_NAME.fullmatch(name) for name in os.listdir(folder))
    steps = [int(m[1]) for m in matches if m and int(m[2]) == index and int(m[1]) < step]
    return read_header(folder / file_name(max(steps), index)) if steps else None


def write_snapshots(tracker: Tracker, folder: str | os.PathLike[str]) -> list[Path]:
    schedules = enumerate(tracker.options.schedules)
    gammas = {str(at): each.gamma for at, each in schedules if isinstance(each, PowerFunction)}
    if not gammas or not tracker.options.folded:
        raise ValueError(
            "Snapshots need power-function averages of applied weights. Build the ModelAverage "
            "with beta=[schedules.power_function(0.05), schedules.power_function(0.10)] and "
            "remove_wn_wrapper=True."
        )
    step = tracker.clock.blended - tracker.clock.delay(tracker.options)
    if step < 1:
        return []
    folder, library = Path(folder), safetensors_library()
    tracker.follow(strict=False)
    chosen = [each for each in tracker.tensors if each.policy != "excluded"]
    header: dict[str, Any] = {
        "version": native.VERSION,
        "step": step,
        "gammas": gammas,
        "aliases": {alias: each.name for each in chosen for alias in each.names[1:]},
        "exact": [each.name for each in chosen if each.policy != "average"],
    }
    paths = [folder / file_name(step, index) for index in gammas]
    for index, path in zip(map(int, gammas), paths, strict=True):
        parts = {t.name: t.placed(tracker.value(t, index, cast=False)) for t in chosen}
        tensors = {
            name: whole(part).to("cpu", copy=True).contiguous() for name, part in parts.items()
        }
        if tracker.inventory.sharded and dist.get_rank() != 0:
            continue
        folder.mkdir(parents=True, exist_ok=True)
        digest, before = digest_of(tensors), _latest_before(folder, step, index)
        run = _run_of(tracker, folder, before, digest)
        header.update(index=index, digest=digest, run=run)
        header["previous"] = [before.step, before.digest] if before and before.run == run else None
        _warn_if_replacing(path, digest)
        with atomically(path) as scratch:
            library.torch.save_file(tensors, scratch, {METADATA: json.dumps(header)})
    return paths


def _run_of(tracker: Tracker, folder: Path, before: Snapshot | None, digest: str) -> str:
    """The tracker's run in this folder. Only a resumed one goes on with the folder's."""
    runs, key = _runs.setdefault(tracker, {}), (folder.resolve(), tracker.clock.origin)
    if tracker.is_resumed and before is not None:
        runs[key] = before.run
    if key not in runs:
        runs[key] = digest
        others = [name for name in sorted(os.listdir(folder)) if _NAME.fullmatch(name)]
        if others and not tracker.is_resumed and read_header(folder / others[0]).run != digest:
            warnings.warn(
                f"{folder} holds snapshots of another run, such as {others[0]}. The two cannot be "
                "mixed: give each run its own folder.",
                stacklevel=4,
            )
    return runs[key]


def _warn_if_replacing(path: Path, digest: str) -> None:
    try:
        differs = path.exists() and read_header(path).digest != digest
    except ValueError:
        return  # a damaged file is no loss
    if differs:
        warnings.warn(
            f"{path} is being replaced by different weights. That is expected after resuming from "
            "an earlier checkpoint; otherwise give each run its own folder.",
            stacklevel=3,
        )
