"""What our transformers callback adds to a checkpoint: a file to resume from, and average folders.

The Trainer does not know of the file, so a later run into the same folder leaves it there. It
therefore records the checksums of the weights that it was saved beside.
"""

from __future__ import annotations

import re
import shutil
import zlib
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from normparam import migrate
from normparam.checkpoints import files
from normparam.checkpoints.finding import State
from normparam.checkpoints.folders import TRAINER_FILE
from normparam.checkpoints.inputs import Choice, Input, Source
from normparam.weights.converting import STACK, under

LIVE = "live"
_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)")
_ADAPTER_NAME = re.compile(r"(\.modules_to_save)?\.default(?=\.|$)")


class Stored(NamedTuple):
    average: dict[str, Tensor]
    live: dict[str, Tensor]
    """Empty if the folder's own weights are the live ones."""


class StaleError(ValueError):
    """The file is from other weights than those beside it."""


def _weights_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _WEIGHTS.fullmatch(path.name))


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while piece := file.read(2**24):
            total = zlib.crc32(piece, total)
    return total


def write(folder: Path, stored: Stored) -> None:
    """Call it once the folder has its weights."""
    contents: State = {"average": stored.average, **({LIVE: stored.live} if stored.live else {})}
    contents["beside"] = {path.name: _checksum(path) for path in _weights_in(folder)}
    files.save(contents, folder / TRAINER_FILE)


def remove_averages(folder: Path, kept: Collection[str] = ()) -> None:
    """Remove the `average/` folders that a Trainer wrote here, as its arguments in them prove."""
    for place in folder.glob("average*"):
        if re.fullmatch(r"average(-\d+)?", place.name) and place.name not in kept:
            marks = (each / "training_args.bin" for each in (place, place / "adapter"))
            if any(map(Path.exists, marks)) and not place.is_symlink():
                shutil.rmtree(place)


def _as_saved(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """peft leaves the adapter's name out of the keys that it saves."""
    return {_ADAPTER_NAME.sub("", key): value for key, value in state.items()}


def _load(path: Path) -> tuple[Stored, Mapping[str, int] | None]:
    """What the file holds, and its checksums if it has them."""
    contents = files.load(path)
    if not (isinstance(contents, dict) and isinstance(contents.get("average"), dict)):
        raise ValueError(f"{path} was not written by ModelAverageCallback. Remove it.")
    return Stored(contents["average"], contents.get(LIVE, {})), contents.get("beside")


def _is_stale(folder: Path, stored: Stored, checksums: Mapping[str, int] | None) -> bool:
    if checksums is None:
        rows, live = _as_saved(under(stored.average, f"{STACK}.")), _as_saved(stored.live)
        return migrate.is_stale(map(files.load, _weights_in(folder)), rows, live)
    found = {path.name: _checksum(path) for path in _weights_in(folder)}
    return any(found.get(name) != value for name, value in checksums.items())


def read(folder: Path) -> Stored | None:
    """None if there is no such file. Raises if it is damaged or stale."""
    if not (path := folder / TRAINER_FILE).exists():
        return None
    stored, checksums = _load(path)
    if _is_stale(folder, stored, checksums):
        raise StaleError(
            f"{path} was saved with other weights than those beside it, as when a later run "
            "without the callback writes to the same folder."
        )
    return stored


class LiveInput(Input):
    """A checkpoint's model, with the `live` tensors in place of their averages."""

    def __init__(self, path: Path, choice: Choice, live: Mapping[str, Tensor]) -> None:
        super().__init__(Source(path, choice.trust_dcp), choice._replace(key=None))
        self._file = path.parent / TRAINER_FILE
        is_adapter = path.name.startswith("adapter_model")
        saved = {key: _ADAPTER_NAME.sub("", key) if is_adapter else key for key in live}
        self._live_keys = {name: key for key, name in saved.items() if name in self.like}
        placed = {live[key].data_ptr() for key in self._live_keys.values()}  # a tie is saved once
        for key, value in live.items():
            is_needed = value.is_floating_point() and not (is_adapter and saved[key] == key)
            if is_needed and value.numel() and value.data_ptr() not in placed:
                raise ValueError(
                    f"{self._file} has the live {key}, which {path} holds under another name. "
                    'Train with ModelAverageCallback(save="live"), whose checkpoints are the live '
                    "weights."
                )

    def read(self, keys: Iterable[str] | None = None) -> State:
        state, live = super().read(keys), files.load(self._file)[LIVE]
        own = self._live_keys
        return state | {
            name: live[own[name]].to(state[name].dtype) for name in state if name in own
        }


def opened(path: Path, choice: Choice) -> tuple[Input, bool]:
    """The model at `path`, and whether it is an average that the callback saved in its place."""
    is_trainers = path.name.startswith(("model.", "pytorch_model.", "adapter_model."))
    live: Mapping[str, Tensor] = {}
    if is_trainers and (path.parent / TRAINER_FILE).exists():
        stored, checksums = _load(path.parent / TRAINER_FILE)
        # Beside a stale file, the weights are those of a run without the callback.
        live = stored.live if stored.live and not _is_stale(path.parent, stored, checksums) else {}
        if choice.key == LIVE:
            choice = choice._replace(key=None)
            if live:
                return LiveInput(path, choice, live), False
    return Input(Source(path, choice.trust_dcp), choice), bool(live)
