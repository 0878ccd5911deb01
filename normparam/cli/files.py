"""Reading checkpoint files, whatever they are called, and writing them safely."""

from __future__ import annotations

import argparse
import collections
import json
import pickle
import re
import types
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch
from torch import Tensor

from normparam.checkpoints.atomic import atomically

_INDEX_LIMIT = 2**26


def _inert_types() -> list[Any]:
    """Plain data that training scripts save beside their weights. None of it runs code."""
    scalar: Any = numpy.float64(0).__reduce__()[0]
    array: Any = numpy.zeros(0).__reduce__()[0]
    numeric = [type(numpy.dtype(code)) for code in "?bBhHiIlLefd"]
    old_names = [
        (scalar, "numpy.core.multiarray.scalar"),
        (array, "numpy.core.multiarray._reconstruct"),
    ]
    return [
        argparse.Namespace,
        types.SimpleNamespace,
        scalar,
        array,
        numpy.ndarray,
        numpy.dtype,
        *numeric,
        *old_names,
    ]


def _kind(path: Path) -> str:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise ValueError(f"{path} {problem}. Pass a checkpoint file.")
    with path.open("rb") as file:
        head = file.read(4096)
    if not head:
        raise ValueError(f"{path} is empty. Save or download it again.")
    if head[8:9] == b"{" and head[5:8] == bytes(3):
        return "safetensors"
    if head.startswith(b"PK"):
        return "zip"
    if head.startswith(b"\x80"):
        return "pickle"
    if head.decode(json.detect_encoding(head), "ignore").lstrip().startswith("{"):
        return "index"
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself. Run git lfs pull.")
    raise ValueError(f"{path} is not a torch or safetensors file. Pass a checkpoint.")


def _load_torch(path: Path, zipped: bool) -> Any:
    try:
        with (
            warnings.catch_warnings(),
            torch.serialization.safe_globals(_inert_types()),
            path.open("rb") as file,
        ):
            warnings.simplefilter("ignore")
            # Mapping needs the name, but torch trusts a name that ends in .safetensors.
            mapped = zipped and path.suffix != ".safetensors"
            return torch.load(path if mapped else file, "cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # a damaged pickle can raise anything
        refused = (
            re.search(r"GLOBAL (\S+)", str(error))
            if isinstance(error, pickle.UnpicklingError)
            else None
        )
        if refused or "TorchScript" in str(error):
            raise ValueError(
                f"{path} holds pickled code ({refused[1] if refused else 'TorchScript'}), which is "
                "not loaded here. Where you trust the file and have its code, export the weights: "
                'torch.save(model.state_dict(), "weights.pt").'
            ) from error
        raise ValueError(
            f"{path} is cut off, damaged or not a torch file. Save or download it again."
        ) from error


def shard_paths(path: Path) -> dict[Path, list[str]]:
    """The files that an index lists, each with its keys; nothing if `path` is not an index."""
    if _kind(path) != "index":
        return {}
    shards = collections.defaultdict(list)
    try:
        with path.open("rb") as file:
            listed = json.loads(file.read(_INDEX_LIMIT))["weight_map"].items()
        for key, name in listed:
            shards[Path(name)].append(key)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f'{path} is not valid JSON with a "weight_map". Pass a checkpoint or its shard index.'
        ) from error
    if not shards or any(name.is_absolute() or ".." in name.parts for name in shards):
        raise ValueError(f"{path} lists no shard, or one outside its folder. Check the index.")
    return {path.parent / name: keys for name, keys in shards.items()}


def _load_one(path: Path) -> Any:
    kind = _kind(path)
    if kind != "safetensors":
        return _load_torch(path, kind == "zip")
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged. Save or download it again.") from error


def load(path: Path) -> Any:
    """The file's contents on the CPU, memory-mapped where its format allows."""
    shards = shard_paths(path)
    if not shards:
        return _load_one(path)
    state = {}
    for shard, keys in shards.items():
        tensors = _load_one(shard)
        for key in keys:
            if not isinstance(tensors, Mapping) or key not in tensors:
                raise ValueError(f"{shard} lacks {key}, which {path} lists. Download both again.")
            state[key] = tensors[key]
    return state


def check_output(output: Path, inputs: Iterable[Path], force: bool) -> None:
    """Raise, before any work is done, unless `output` may be written."""
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise ValueError(f"{output} cannot be written. Name a file in a folder that exists.")
    if output.exists():
        if any(output.samefile(path) for path in inputs if path.exists()):
            raise ValueError(f"{output} is one of the inputs. Choose another name.")
        if not force:
            raise ValueError(f"{output} exists. Pass --force to replace it.")


def _unshared(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """safetensors takes only tensors, each contiguous and with memory of its own."""
    tensors, seen = {}, set()
    for key, value in state.items():
        if not isinstance(value, Tensor) or value.layout is not torch.strided:
            raise ValueError(
                f"{key} is not a dense tensor, as safetensors needs. Write a .pt file."
            )
        address = value.untyped_storage().data_ptr()
        tensors[key] = (value.clone() if address in seen else value).detach().contiguous()
        seen.add(address)
    return tensors


def save(state: Mapping[str, Any], output: Path) -> None:
    """Write safetensors if the name ends that way, else a torch file."""
    with atomically(output) as scratch:
        if output.suffix.lower() == ".safetensors":
            safetensors.torch.save_file(_unshared(state), scratch, {"format": "pt"})
        else:
            with scratch.open("wb") as file:
                torch.save(dict(state), file)
