"""What is in a run's folder and in a checkpoint's, as transformers and diffusers lay them out."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from normparam.checkpoints.containers import TRAINER_FILE
from normparam.cli import distributed, files

_NUMBERED = re.compile(r"(?:checkpoint|ckpt|step|global_step|iter|epoch)?[-_=]?(\d+)", re.I)
_WEIGHTS = re.compile(
    r"(?P<stem>[^.].*?)(?P<variant>\.[^.]+)?\.(?P<format>safetensors|bin)"
    r"(?P<index>\.index(?P<late_variant>\.[^.]+)?\.json)?"
)
_PICKLED_WEIGHTS = re.compile(
    r"(diffusion_)?pytorch_model(_\d+)?|adapter_model|pytorch_lora_weights|learned_embeds.*"
)
_SHARD = re.compile(r"-\d+-of-\d+\.")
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
    if not found and (shard := next((m[0] for m in matches if _SHARD.search(m[0])), None)):
        raise ValueError(f"{folder} has {shard} but no index. Wait for it, or copy it again.")
    return found


def survey(root: Path) -> Checkpoint:
    """Sort out the files of one checkpoint."""
    found = Checkpoint({}, [], [])
    for at, below, names in os.walk(root, followlinks=True):
        folder, relative = Path(at), Path(at).relative_to(root)
        own = _weight_files(root, folder, sorted(names))
        if not own and distributed.is_checkpoint(folder):
            own[Weights(relative, "model")] = folder
        elif not own and distributed.is_checkpoint(folder / _FSDP):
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
                or (name in below and (_NUMBERED.fullmatch(name) or _loops(path, folder)))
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


def weights_of(root: Path) -> Checkpoint:
    """`survey`, or an error if there are no weights."""
    found = survey(root)
    if not found.weights:
        raise ValueError(
            f"{root} holds no weights, such as model.safetensors. Pass a checkpoint's folder, or "
            "leave out one that is still being written."
        )
    return found


def one_model(path: Path) -> Path:
    """`path` itself, or for a folder, where its only model is."""
    if not path.is_dir():
        return path
    first, *others = weights_of(path).weights.values()
    if others:
        raise ValueError(f"{path} holds several models. Pass one, such as {first} or {others[0]}.")
    return first


def step_of(path: Path) -> int | None:
    """The step in a name such as checkpoint-500, model_500.pt or epoch=3-step=500.ckpt."""
    name = Path(os.path.abspath(path)).name if path.is_dir() else path.stem
    numbers = re.findall(r"step[-_=]?(\d+)", name, re.I) or re.findall(r"\d+", name)
    return int(numbers[0]) if len(numbers) == 1 else None


def checkpoints_in(run: Path) -> list[Path]:
    """A run's numbered folders, oldest first; none if `run` is itself a checkpoint."""
    found = [path for path in run.iterdir() if path.is_dir() and _NUMBERED.fullmatch(path.name)]
    found.sort(key=lambda path: step_of(path) or 0)
    if not any(survey(path).weights for path in found):
        return []
    if len({re.sub(r"\d+", "", path.name) for path in found}) > 1:
        raise ValueError(
            f"{run} numbers its folders in more than one way. List the ones to average."
        )
    return found


def in_step_order(paths: Sequence[Path]) -> list[int]:
    """Indices that sort `paths` by step. Without a step in every name, they stay as given."""
    steps = [step_of(path) for path in paths]
    order = range(len(paths))
    return list(order) if None in steps else sorted(order, key=lambda at: steps[at] or 0)


def check_output(output: Path, inputs: Sequence[Path], kept: Sequence[Path], force: bool) -> None:
    """Raise unless the folder `output` may be written. `kept` are the files that it will gain."""
    place = output.resolve()
    if not place.parent.is_dir() or (place.exists() and not place.is_dir()):
        raise ValueError(f"{output} cannot be written. Name a folder inside one that exists.")
    for path in (each.resolve() for each in inputs):
        if place.is_relative_to(path) or path.is_relative_to(place):
            raise ValueError(f"{output} overlaps one of the inputs. Choose another folder.")
    if not place.exists() or not any(place.iterdir()):
        return
    if not force:
        raise ValueError(f"{output} exists. Pass --force to replace it.")
    for path in place.rglob("*"):
        name = path.relative_to(place)
        is_weights = (match := _WEIGHTS.fullmatch(name.name)) and match["format"] != "bin"
        if _NUMBERED.fullmatch(name.parts[0]) or not (path.is_dir() or name in kept or is_weights):
            raise ValueError(
                f"{output} holds {name}, which replacing it would delete. Move that away, or "
                "choose another folder."
            )
