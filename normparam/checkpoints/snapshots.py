"""The snapshot files of post-hoc averaging: writing one, and checking a folder of them."""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam._messages import Argument, Message
from normparam.checkpoints.atomic import atomically
from normparam.checkpoints.files import safetensors_library
from normparam.weights import native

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
