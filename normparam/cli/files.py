"""Reading checkpoint files, whatever they are called, and writing them safely."""

from __future__ import annotations

import argparse
import collections
import contextlib
import datetime
import json
import pathlib
import pickle
import re
import types
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy
import safetensors.torch
import torch
from torch import Tensor

from normparam.checkpoints.atomic import atomically
from normparam.cli import limits


@contextlib.contextmanager
def about(path: Path) -> Iterator[None]:
    """Have an error of the block name the file."""
    try:
        yield
    except Exception as error:
        vars(error).setdefault("about", path)
        raise


def _inert_types() -> list[Any]:
    """Plain data that training scripts save beside their weights. None of it runs code."""
    scalar: Any = numpy.float64(0).__reduce__()[0]
    array: Any = numpy.zeros(0).__reduce__()[0]
    dtypes = [type(numpy.dtype(code)) for code in "?bBhHiIlLqQefdFDSUOMm"]
    renamed = [
        (scalar, "numpy.core.multiarray.scalar"),
        (array, "numpy.core.multiarray._reconstruct"),
        *(
            (getattr(pathlib, f"Pure{system}Path"), f"{module}.{pure}{system}Path")
            for module in ("pathlib", "pathlib._local")
            for pure in ("", "Pure")
            for system in ("Posix", "Windows")
        ),
    ]
    plain = [argparse.Namespace, types.SimpleNamespace, range, slice, frozenset]
    times = [datetime.datetime, datetime.date, datetime.timedelta, datetime.timezone]
    return [*plain, *times, scalar, array, numpy.ndarray, numpy.dtype, *dtypes, *renamed]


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


def _unpacked_size(path: Path) -> int:
    """0 unless it has been zipped anew with compression, which torch cannot map."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    return sum(m.file_size for m in members) if any(m.compress_type for m in members) else 0


def _has_old_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)


def _why_unread(path: Path, error: Exception) -> str:
    export = (
        "Where you trust the file and have its code, export the weights: "
        'torch.save(model.state_dict(), "weights.pt").'
    )
    text = str(error) if isinstance(error, pickle.UnpicklingError) else ""
    if "TorchScript" in str(error):
        return f"{path} holds pickled code (TorchScript), which is not loaded here. {export}"
    if "zipfile format" in text and _has_old_mark(path):
        return (
            f"{path} is in the format from before torch 1.6, which torch {torch.__version__} "
            "cannot load safely. Where you trust the file, load it with weights_only=False and "
            "torch.save it again. Or read it under torch 2.13."
        )
    if refused := re.search(r"GLOBAL (\S+)|but got <class '(\S+)'>", text):
        name = refused[1] or refused[2]
        return f"{path} holds pickled code ({name}), which is not loaded here. {export}"
    if re.search(r"Unsupported operand (149|140|66|67)\b", text):  # FRAME and its like
        return (
            f"{path} has pickle protocol 3 or later, which torch cannot load safely. Where you "
            "trust the file, load it and torch.save it with the default protocol."
        )
    return f"{path} is cut off, damaged or not a torch file. Save or download it again."


def _load_torch(path: Path, zipped: bool) -> Any:
    try:
        unpacked = _unpacked_size(path) if zipped else 0
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(_why_unread(path, error)) from error
    with about(path):
        limits.check_size(unpacked, path.stat().st_size)
    try:
        with (
            warnings.catch_warnings(),
            torch.serialization.safe_globals(_inert_types()),
            path.open("rb") as file,
        ):
            warnings.simplefilter("ignore")
            # Mapping needs the name, but torch trusts a name that ends in .safetensors.
            mapped = zipped and not unpacked and path.suffix != ".safetensors"
            return torch.load(path if mapped else file, "cpu", weights_only=True, mmap=mapped)
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(_why_unread(path, error)) from error


def parse_json(data: bytes, path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(data)}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a valid JSON object of under {limits.MAX_JSON // 2**20} MiB. Use the "
            "file as it was saved."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        return parse_json(file.read(limits.MAX_JSON), path)


def shard_paths(path: Path) -> dict[Path, list[str]]:
    """The files that an index lists, each with its keys; nothing if `path` is not an index."""
    if _kind(path) != "index":
        return {}
    shards = collections.defaultdict(list)
    try:
        for key, name in read_json(path)["weight_map"].items():
            shards[Path(name)].append(key)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f'{path} is not valid JSON with a "weight_map". Pass a checkpoint or its shard index.'
        ) from error
    if not shards or any(name.is_absolute() or ".." in name.parts for name in shards):
        raise ValueError(f"{path} lists no shard, or one outside its folder. Check the index.")
    return {path.parent / name: keys for name, keys in shards.items()}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged. Save or download it again.") from error


def metadata_of(path: Path) -> dict[str, str]:
    """What the header of a safetensors file says beside its tensors."""
    if not path.is_file() or _kind(path) != "safetensors":
        return {}
    with _opened(path) as file:
        return file.metadata() or {}


def load(path: Path) -> Any:
    """One file's contents on the CPU, memory-mapped where its format allows."""
    if (kind := _kind(path)) == "safetensors":
        with _opened(path) as file:
            contents = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    else:
        contents = _load_torch(path, kind == "zip")
    with about(path):
        limits.check_contents(contents, path.stat().st_size)
    return contents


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


def save(state: Mapping[str, Any], output: Path, header: Mapping[str, str] | None = None) -> None:
    """Write safetensors if the name ends that way, else a torch file."""
    try:
        with atomically(output) as scratch:
            if output.suffix.lower() == ".safetensors":
                metadata = {**(header or {}), "format": "pt"}
                safetensors.torch.save_file(_unshared(state), scratch, metadata)
            else:
                with scratch.open("wb") as file:
                    torch.save(dict(state), file)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        # torch's writer hides the system's error behind an assertion of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            f"{output.name} could not be written ({getattr(cause, 'strerror', None) or cause}). "
            "Free some space, or write it elsewhere."
        ) from error
