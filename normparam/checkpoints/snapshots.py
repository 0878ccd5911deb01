"""The snapshot files of post-hoc averaging, and building an average of any width from them."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam._checks import Argument, Message
from normparam.checkpoints.files import atomically, safetensors_library
from normparam.linalg.profiles import best_mix, exponent
from normparam.weights import native
from normparam.weights.mean import RunningMean

METADATA = "normparam.snapshot"
_NAME = re.compile(r"snapshot-(\d+)-(\d+)\.safetensors")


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


def digest_of(tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


def read_header(path: Path) -> Snapshot:
    library = safetensors_library()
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


def files_in(folder: Path) -> dict[tuple[int, int], Path]:
    """By step and index."""
    matches = (_NAME.fullmatch(path.name) for path in folder.glob("snapshot-*"))
    return {(int(match[1]), int(match[2])): folder / match[0] for match in matches if match}


def is_repeat(path: Path, header: dict[str, Any]) -> bool:
    with contextlib.suppress(ValueError):  # there is no such file, or it is damaged
        found = read_header(path)
        return (found.digest, found.gammas) == (header["digest"], header["gammas"])
    return False


def write(path: Path, tensors: dict[str, Tensor], header: dict[str, Any]) -> None:
    """Write one snapshot, whole or not at all, and note in `header` which one it follows."""
    folder, index = path.parent, header["index"]
    earlier = [at for at, own in files_in(folder) if own == index and at < header["step"]]
    before = read_header(folder / file_name(max(earlier), index)) if earlier else None
    run = before.run if before else header.get("run", header["digest"])
    header.update(run=run, previous=before and [before.step, before.digest])
    folder.mkdir(parents=True, exist_ok=True)
    with atomically(path) as scratch:
        safetensors_library().torch.save_file(tensors, scratch, {METADATA: json.dumps(header)})


def read_shapes(snapshot: Snapshot) -> dict[str, list[int]]:
    with safetensors_library().safe_open(snapshot.path, "pt") as file:
        return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118


def read_tensors(snapshot: Snapshot) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = safetensors_library().torch.load_file(snapshot.path)
    if digest_of(tensors) != snapshot.digest:
        raise ValueError(f"{snapshot.path} fails its checksum. Restore it, or remove it.")
    return tensors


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
                    Message(
                        f"{folder / file_name(*place)} is missing. Restore it, or pass ",
                        Argument("allow_missing", True),
                        " at some cost in accuracy.",
                    )
                )
    if step is not None and not any(snapshot.step == step for snapshot in used):
        nearest = min((snapshot.step for snapshot in found), key=lambda other: abs(other - step))
        raise FileNotFoundError(
            f"{folder / file_name(step, found[0].index)} is missing. The nearest step is {nearest}."
        )
    return used


Mix = list[tuple[Snapshot, float]]


# Up to this, a small net's loss stayed within 2% of that of an average tracked at the width.
LARGEST_ERROR = 0.2


def fit(snapshots: Sequence[Snapshot], width: float) -> tuple[Mix, float]:
    """The snapshots with their shares, some perhaps negative; and the relative error of the fit."""
    end = max(snapshot.step for snapshot in snapshots)
    shares, error = best_mix([(s.step, s.gamma) for s in snapshots], (end, exponent(width)))
    return list(zip(snapshots, shares, strict=True)), error


def mix_for(folder: Path, width: float, step: int | None, allow_missing: bool) -> Mix:
    """The `fit` of a folder's snapshots, if it is close enough."""
    exponent(width)  # a bad width is told before the folder is read
    snapshots = read_folder(folder, step, allow_missing)
    mix, error = fit(snapshots, width)
    if error > LARGEST_ERROR:
        near = [w / 1000 for w in range(5, 290, 5) if fit(snapshots, w / 1000)[1] <= LARGEST_ERROR]
        raise ValueError(
            Message(
                Argument("width", width),
                f" cannot be built from these {len(snapshots)} snapshots: the best fit has an "
                f"error of {error:.0%}, and the limit is {LARGEST_ERROR:.0%}. ",
                f"They give widths from {near[0]} to {near[-1]}. " if near else "",
                "For others, save snapshots more often, or track a width nearer to it.",
            )
        )
    return mix


def mean_of(mix: Mix, into: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """It is summed in the memory of `into`, where that has the right dtype and is on the host."""
    last, _ = max(mix, key=lambda each: (each[0].step, each[1]))
    mean, variances = RunningMean(last.exact, into), {}
    # Largest first, so that the running total stays positive.
    for snapshot, share in sorted(mix, key=lambda each: each[1])[::-1]:
        tensors = read_tensors(snapshot)
        mean.add(tensors.items(), share, str(snapshot.path))
        if snapshot is last:
            mean.keep(tensors)
            variances = {k: v.clone() for k, v in tensors.items() if k.endswith("running_var")}
        del tensors
    # Negative shares can overshoot a variance that has fallen. The last snapshot's then serves.
    for name, tracked in variances.items():
        mean.mean[name] = torch.where(mean.mean[name] > 0, mean.mean[name], tracked)
    return {**mean.mean, **{alias: mean.mean[name] for alias, name in last.aliases.items()}}


def reconstruct(
    folder: str | os.PathLike[str],
    width: float,
    *,
    step: int | None = None,
    allow_missing: bool = False,
) -> dict[str, Tensor]:
    """The state dict that `schedules.power_function(width)` would have reached, for a plain model.

    It is the least-squares mix of the snapshots, which are read one at a time. A width whose
    profile they miss by more than 20% is refused.

    Args:
        folder: where `save_snapshot` wrote them.
        width: as for `power_function`.
        step: the step to end at, which must have a snapshot. The last by default.
        allow_missing: go on when snapshots have been deleted.

    Reference: Karras et al., arXiv 2312.02696, section 3.
    """
    return mean_of(mix_for(Path(folder), width, step, allow_missing))
