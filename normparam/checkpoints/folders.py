"""What is in one checkpoint's folder, as torch, transformers, diffusers and peft lay it out."""

from __future__ import annotations

import contextlib
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam._checks import Argument, Message, listed
from normparam.checkpoints import files, unpickling
from normparam.checkpoints.files import UnreadableError

METADATA = ".metadata"


def is_checkpoint(folder: Path) -> bool:
    return (folder / METADATA).is_file()


class Folder:
    """`stored` has a tensor without memory for each flat key; `nested` rebuilds what was saved."""

    def __init__(self, path: Path, trusted: bool) -> None:
        if not trusted:
            raise ValueError(
                Message(
                    f"{path} is a distributed checkpoint. Its {METADATA} is an unrestricted "
                    "pickle, so reading it can run any code. If you trust it, pass ",
                    Argument("trust_dcp", True),
                    ".",
                )
            )
        from torch.distributed import checkpoint  # slow to import

        self.path = path
        self.library: Any = checkpoint
        with self._reading():
            metadata = self.library.FileSystemReader(path).read_metadata()
            self.stored: dict[str, Any] = {
                key: torch.empty(item.size, dtype=item.properties.dtype, device="meta")
                if isinstance(item, self.library.TensorStorageMetadata)
                else object()
                for key, item in metadata.state_dict_metadata.items()
            }
        self.places = metadata.planner_data or {}
        self.size = sum(file.stat().st_size for file in path.iterdir())

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that there is no process group
                yield
        except (Exception, self.library.CheckpointException) as error:
            raise UnreadableError(
                f"{self.path} is cut off, damaged or lacks a .distcp file. Copy it again, whole."
            ) from error

    def nested(self, flat: dict[str, Any]) -> dict[Any, Any]:
        root: dict[Any, Any] = {}
        for key, value in flat.items():
            *steps, last = self.places.get(key, (key,))
            node = root
            for step in steps:
                node = node.setdefault(step, {})
            node[last] = value
        unpickling.check_contents(root, self.size)
        return root

    def read(self, keys: Iterable[str]) -> dict[str, Any]:
        state = {
            key: torch.empty_like(like, device="cpu") if isinstance(like, Tensor) else None
            for key in keys
            for like in [self.stored[key]]
        }
        with self._reading():
            self.library.load(state, checkpoint_id=self.path, no_dist=True)
        return state


TRAINER_FILE = "model_average.pt"
NUMBERED = re.compile(r"(?:checkpoint|ckpt|step|global_step|iter|epoch)?[-_=]?(\d+)", re.I)
_WEIGHTS = re.compile(
    r"(?P<stem>[^.].*?)(?P<variant>\.[^.]+)?\.(?P<format>safetensors|bin)"
    r"(?P<index>\.index(?P<late_variant>\.[^.]+)?\.json)?"
)
_PICKLED_WEIGHTS = re.compile(
    r"(diffusion_)?pytorch_model(_\d+)?|adapter_model|pytorch_lora_weights|learned_embeds.*"
)
_SHARD = re.compile(r"-\d+-of-\d+\.")
_PART = re.compile(r"-\d+-of-\d+\.|^consolidated[._]\d")
_RANK = re.compile(r"(?:rank|shard)[-_]?(\d+)")
_FILE = re.compile(r"[^.].*\.(safetensors|bin|pt|pth|ckpt|(pth|pt)\.tar)", re.I | re.S)
_COMPANION = re.compile(r"(optim|scheduler|lr_scheduler|scaler|sampler|rng)([._-].*)?")
_AVERAGE = re.compile(r"average(-\d+)?")
_TRAINING = re.compile(
    r"(optimizer|rng_state|random_states|training_args|trainer_state|pytorch_model_fsdp)([._-].*)?"
    rf"|latest|zero_to_fp32\.py|{re.escape(TRAINER_FILE)}"
)
# A copy of one of these could be one checkpoint's weights, passing for the average.
_OTHER_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|pt|pth|pkl|ckpt|h5|msgpack|onnx|onnx_data|gguf|ot|tflite|npz|mlmodel)"
    r"(\.index.*json)?"
)
_FSDP = "pytorch_model_fsdp_0"


class Weights(NamedTuple):
    """One model's place in a folder. A pipeline has several."""

    folder: Path
    """Relative to the checkpoint."""
    stem: str
    variant: str = ""

    def __str__(self) -> str:
        return str(self.folder / f"{self.stem}{self.variant}")


class Checkpoint(NamedTuple):
    weights: dict[Weights, Path]
    """The file, index or distributed checkpoint to read each from."""
    others: list[Path]
    """Configs, tokenizers and the like. These and the next are relative."""
    left_out: list[Path]


def _weight_files(root: Path, folder: Path, names: list[str]) -> dict[Weights, Path]:
    matches = [m for name in names if (m := _WEIGHTS.fullmatch(name))]
    found: dict[Weights, Path] = {}
    listed = {s.name for m in matches if m["index"] for s in files.shard_paths(folder / m[0])}
    # In the order that from_pretrained prefers.
    for match in sorted(matches, key=lambda m: (m["format"] == "bin", bool(m["index"]))):
        name, stem = match[0], match["stem"]
        if name in listed or _SHARD.search(name) or _TRAINING.fullmatch(name):
            continue
        if match["format"] == "safetensors" or _PICKLED_WEIGHTS.fullmatch(stem):
            stem = re.sub("^pytorch_model", "model", stem)
            variant = match["variant"] or match["late_variant"] or ""
            found.setdefault(Weights(folder.relative_to(root), stem, variant), folder / name)
    if any(place.stem == "pytorch_lora_weights" for place in found):
        # accelerate's own files hold the base model, and the same factors again.
        found = {k: v for k, v in found.items() if not re.fullmatch(r"model(_\d+)?", k.stem)}
    if not found and (shard := next((m[0] for m in matches if _SHARD.search(m[0])), None)):
        raise files.UnreadableError(
            f"{folder} has {shard} but no index. Wait for it, or copy it again."
        )
    return found


def survey(root: Path, averages: Collection[str] = ()) -> Checkpoint:
    """Sort out one checkpoint's files. Of our callback's folders, only these `averages` count."""
    found = Checkpoint({}, [], [])
    for at, below, names in os.walk(root, followlinks=True):
        folder, relative = Path(at), Path(at).relative_to(root)
        own = _weight_files(root, folder, sorted(names))
        if not own and is_checkpoint(folder):
            own[Weights(relative, "model")] = folder
        elif not own and is_checkpoint(folder / _FSDP):
            stem = "adapter_model" if "adapter_config.json" in names else "model"
            own[Weights(relative, stem)] = folder / _FSDP
        found.weights.update(own)
        read = {s.name for p in own.values() if p.is_file() for s in (p, *files.shard_paths(p))}
        read |= {path.name for path in own.values() if path != folder}
        for name in sorted([*below, *names]):
            path = folder / name
            if name.startswith(".") or name.endswith(".distcp") or name in read:
                pass
            elif (
                _TRAINING.fullmatch(name)
                or _OTHER_WEIGHTS.fullmatch(name)
                or (name in below and (NUMBERED.fullmatch(name) or _loops(path, folder)))
                or (name in below and name not in averages and _AVERAGE.fullmatch(name))
            ):
                found.left_out.append(relative / name)
            elif name in below:
                continue
            else:
                found.others.append(relative / name)
            if name in below:
                below.remove(name)
    return found


def _loops(link: Path, folder: Path) -> bool:
    return folder.resolve().is_relative_to(link.resolve())


def checkpoint_files(folder: Path) -> list[Path]:
    """The files in `folder` that could each hold a whole model."""
    found = [
        path
        for path in sorted(folder.iterdir())
        if _FILE.fullmatch(name := path.name) and not path.is_dir()
        if not (_TRAINING.fullmatch(name) or _COMPANION.fullmatch(name) or _PART.search(name))
    ]
    ranks = {path: int(match[1]) for path in found if (match := _RANK.search(path.name))}
    # Processes count from 0, and a LoRA's rank does not.
    return [path for path in found if path not in ranks] if 0 in ranks.values() else found


def located(path: Path) -> Path:
    """`path` itself, unless it is a folder whose weights are one torch file of any name."""
    if not path.is_dir() or survey(path).weights:
        return path
    found = checkpoint_files(path)
    return found[0] if len(found) == 1 else path


def shared_averages(roots: Sequence[Path]) -> set[str]:
    """The names of our callback's folders that all these checkpoints have."""
    names = [{path.name for path in root.iterdir() if path.is_dir()} for root in roots]
    return set(filter(_AVERAGE.fullmatch, set.intersection(*names)))


def weights_of(root: Path, averages: Collection[str] = ()) -> Checkpoint:
    """`survey`, or an error if there are no weights."""
    found = survey(root, averages)
    if not found.weights:
        fix = "Pass a checkpoint's folder, or leave out one that is still being written."
        names = [name for name in found.others if not name.suffix]
        if names := names + [name for name in found.left_out if _FILE.fullmatch(name.name)]:
            fix += f" If {root / names[-1]} is a checkpoint, pass the files themselves."
        raise files.UnreadableError(f"{root} holds no weights, such as model.safetensors. {fix}")
    return found


def part_of(paths: Sequence[Path], key: str | None) -> list[Path] | None:
    """The subfolders that `key` names, if it names no model inside a file."""
    if key is None or not all(path.is_dir() for path in paths):
        return None
    found = weights_of(paths[-1], shared_averages(paths)).weights
    parts = {str(each) for place in found for each in (place.folder, *place.folder.parents)} - {"."}
    if str(Path(key)) in parts:
        return [path / key for path in paths]
    if not any(place.folder == Path() for place in found) and len(found) > 1:
        choose = Message(" Choose one with ", Argument("key"), f": {listed(sorted(parts))}.")
        raise ValueError(Message(f"{paths[-1]} has no model called {key}.", choose))
    return None


def one_model(path: Path) -> Path:
    """`path` itself, or for a folder, where its only model is."""
    if not (path := located(path)).is_dir():
        return path
    first, *others = weights_of(path).weights.values()
    if others:
        raise ValueError(f"{path} holds several models. Pass one, such as {first} or {others[0]}.")
    return first


def check_output(output: Path, inputs: Sequence[Path], force: bool) -> None:
    """Raise unless `output` is a place for a folder."""
    place = output.resolve()
    if not place.parent.is_dir() or (place.exists() and not place.is_dir()):
        raise ValueError(f"{output} cannot be written. Name a folder inside one that exists.")
    for path in (each.resolve() for each in inputs):
        if place.is_relative_to(path) or path.is_relative_to(place):
            raise ValueError(f"{output} overlaps one of the inputs. Choose another folder.")
    if Path.cwd().is_relative_to(place):
        raise ValueError(
            f"{output} is the working folder, and a new one would take its place. Run this from "
            "the folder above it."
        )
    if place.exists() and any(place.iterdir()) and not force:
        raise ValueError(Message(str(output), files.PASS_FORCE))


def check_nothing_is_lost(output: Path, planned: Collection[Path]) -> None:
    """Raise if the folder `output` holds anything but the files that we will write there."""
    parents = {parent for name in planned for parent in name.parents}
    for path in output.rglob("*"):
        name, is_folder = path.relative_to(output), path.is_dir() and not path.is_symlink()
        if name not in (parents if is_folder else planned):
            raise ValueError(
                f"{output} holds {name}, which replacing it would delete. Move that away, or "
                "choose another folder."
            )
