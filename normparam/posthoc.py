"""Post-hoc EMA: choose the averaging width after training."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from normparam._torch.wrappers import whole
from normparam.averaging.average import ModelAverage, tracker_of
from normparam.averaging.tracker import Tracker
from normparam.checkpoints import snapshots
from normparam.checkpoints.snapshots import reconstruct
from normparam.schedules import PowerFunction
from normparam.weights import native


def _make_room(tracker: Tracker, path: Path, header: dict[str, Any], writes: bool) -> None:
    """Deal with the snapshots that are not this run's, and lose none of them.

    Those of a resumed run's lost steps are moved aside. Any others are refused, on every rank.
    """
    folder, resumed = path.parent, tracker.snapshot_steps.get(None)
    own = tracker.own_step(folder)
    others = [
        other for (step, _), other in sorted(snapshots.files_in(folder).items()) if step > own
    ]
    others = others if writes and not snapshots.is_repeat(path, header) else []
    if tracker.inventory.on_any_rank(torch.tensor(float(bool(others) and resumed is None))):
        raise FileExistsError(
            f"{folder} holds snapshots that this run did not write. Give each run, and each "
            "restart(), its own folder; or load the average's state first to resume one. Under "
            "DDP, save on one rank."
        )
    if others:
        aside = Path(tempfile.mkdtemp(prefix=f"abandoned-after-{own}-", dir=folder))
        for other in others:
            other.rename(aside / other.name)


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
    folder = Path(folder)
    tracker.follow(strict=False)
    chosen = [each for each in tracker.tensors if each.policy != "excluded"]
    header: dict[str, Any] = {
        "version": native.VERSION,
        "step": step,
        "gammas": gammas,
        "aliases": {alias: each.name for each in chosen for alias in each.names[1:]},
        "exact": [each.name for each in chosen if each.policy != "average"],
    }
    writes = not tracker.inventory.sharded or dist.get_rank() == 0
    paths = [folder / snapshots.file_name(step, index) for index in gammas]
    for index, path in zip(map(int, gammas), paths, strict=True):
        parts = {t.name: t.placed(tracker.value(t, index, cast=False)) for t in chosen}
        tensors = {
            name: whole(part).to("cpu", copy=True).contiguous() for name, part in parts.items()
        }
        header.update(index=index, digest=snapshots.digest_of(tensors))
        if path is paths[0]:
            _make_room(tracker, path, header, writes)
        if writes:
            snapshots.write(path, tensors, header)
        tracker.snapshot_steps[folder.resolve()] = step
    return paths


__all__ = ["reconstruct", "save_snapshot"]


def save_snapshot(average: ModelAverage, folder: str | os.PathLike[str]) -> list[Path]:
    """Write each `power_function` average as it is now into `folder`, and return the files.

    Each file appears whole or not at all. Before `start_iteration` has passed there is no
    average, and nothing is written. With a sharded model, call it on all ranks: rank 0 writes.
    """
    return write_snapshots(tracker_of(average), folder)
