"""Snapshot files for post-hoc averaging: writing them, and checking a folder of them."""

from __future__ import annotations

import collections
import hashlib
import json
import os
import re
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from normparam._torch.wrappers import whole
from normparam.averaging.core.tracker import Tracker
from normparam.averaging.schedules import PowerFunction
from normparam.checkpoints import native
from normparam.checkpoints.atomic import atomically

METADATA = "normparam.snapshot"
_NAME = re.compile(r"snapshot-(\d+)-(\d+)\.safetensors")
_runs: weakref.WeakKeyDictionary[Tracker, dict[object, str]] = weakref.WeakKeyDictionary()


class Snapshot(NamedTuple):
    """A snapshot file's header."""

    path: Path
    step: int
    index: int  # type: ignore[assignment]
    gammas: dict[str, float]
    """The profile of each file written at this step, by index."""
    digest: str
    run: str
    """The digest of the run's first snapshot."""
    previous: list[Any] | None
    """The step and digest of the snapshot before it with the same index."""
    aliases: dict[str, str]
    exact: list[str]

    @property
    def gamma(self) -> float:
        return self.gammas[str(self.index)]


def file_name(step: int, index: int | str) -> str:
    return f"snapshot-{step:09d}-{index}.safetensors"


def _safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError("Snapshots need safetensors. Install normparam[posthoc].") from error
    return safetensors


def _digest(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def read_header(path: Path) -> Snapshot:
    library = _safetensors()
    try:
        with library.safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get(METADATA)
    except (library.SafetensorError, OSError) as error:
        raise ValueError(f"{path} is cut off or damaged. Restore it, or remove it.") from error
    if text is None:
        raise ValueError(f"{path} is not a normparam snapshot. Move it out of the folder.")
    try:
        fields = json.loads(text)
        version = float(fields.pop("version"))
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} has a damaged header. Restore it, or remove it.") from error
    native.check_version(version, str(path))
    if set(fields) != set(Snapshot._fields[1:]):
        raise ValueError(f"{path} has a damaged header. Restore it, or remove it.")
    return Snapshot(path, **fields)


def read_tensors(snapshot: Snapshot) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = _safetensors().torch.load_file(snapshot.path)
    if _digest(tensors) != snapshot.digest:
        raise ValueError(f"{snapshot.path} fails its checksum. Restore it, or remove it.")
    return tensors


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
    folder, library = Path(folder), _safetensors()
    tracker.follow(strict=False)
    records = [record for record in tracker.records if record.treatment != "excluded"]
    header: dict[str, Any] = {
        "version": native.VERSION,
        "step": step,
        "gammas": gammas,
        "aliases": {alias: record.name for record in records for alias in record.source.aliases},
        "exact": [record.name for record in records if record.treatment != "average"],
    }
    paths = [folder / file_name(step, index) for index in gammas]
    for index, path in zip(map(int, gammas), paths, strict=True):
        parts = {r.name: r.placed(tracker.value(r, index, cast=False)) for r in records}
        tensors = {
            name: whole(part).to("cpu", copy=True).contiguous() for name, part in parts.items()
        }
        if tracker.inventory.sharded and dist.get_rank() != 0:
            continue
        folder.mkdir(parents=True, exist_ok=True)
        digest, before = _digest(tensors), _latest_before(folder, step, index)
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


def read_folder(folder: Path, step: int | None, allow_missing: bool) -> list[Snapshot]:
    """The headers of one run's snapshots up to `step`, or an error that names the faulty file."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Pass the one given to save_snapshot.")
    paths = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    found = [read_header(path) for path in paths]
    if not found:
        raise FileNotFoundError(f"{folder} has no snapshot. Write some with save_snapshot.")
    run = collections.Counter(snapshot.run for snapshot in found).most_common(1)[0][0]
    places: dict[tuple[int, int], Snapshot] = {}
    for snapshot in found:
        if snapshot.run != run:
            raise ValueError(f"{snapshot.path} is from another run. Move it out of the folder.")
        if (twin := places.setdefault((snapshot.step, snapshot.index), snapshot)) is not snapshot:
            raise ValueError(f"{snapshot.path} repeats {twin.path.name}. Remove one of them.")
    used = [snapshot for snapshot in found if step is None or snapshot.step <= step]
    for snapshot in used:
        needed = [(snapshot.step, int(index)) for index in snapshot.gammas]
        if snapshot.previous is not None:
            needed.append((snapshot.previous[0], snapshot.index))
            if needed[-1] in places and places[needed[-1]].digest != snapshot.previous[1]:
                raise ValueError(
                    f"{snapshot.path} does not follow from the snapshot before it: it is left "
                    "from another run, or from before a resume. Remove it and the later ones."
                )
        for place in needed:
            if place not in places and not allow_missing:
                raise FileNotFoundError(
                    f"{folder / file_name(*place)} is missing. Restore it, or allow missing "
                    "snapshots (allow_missing=True, --allow-missing) at some cost in accuracy."
                )
    if step is not None and not any(snapshot.step == step for snapshot in used):
        nearest = min((snapshot.step for snapshot in found), key=lambda other: abs(other - step))
        raise FileNotFoundError(
            f"{folder / file_name(step, found[0].index)} is missing. The nearest step is {nearest}."
        )
    return used
