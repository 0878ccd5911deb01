"""Reading checkpoint files, whatever they are called, and writing them safely."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import pickle
import re
import shutil
import tempfile
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normparam._checks import Argument, Message, listed, text_of
from normparam.checkpoints import unpickling
from normparam.checkpoints.unpickling import PICKLE, StandIns
from normparam.weights.layouts import AmbiguousAxisError


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch path beside `path`, which takes its place and its mode if the block succeeds."""
    with tempfile.TemporaryDirectory(".partial", ".", path.parent) as folder:
        (scratch := Path(folder, "new")).touch()
        # Without an old file, what the umask gives: some writers make a private one.
        mode = (path if path.exists() else scratch).stat().st_mode
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.chmod(mode)
        scratch.replace(path)


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """The same for a folder."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(".partial", ".", path.parent) as folder:
        scratch, old = Path(folder, "new"), Path(folder, "old")
        scratch.mkdir()
        yield scratch
        for file in (scratch, *scratch.rglob("*")):
            if (before := path / file.relative_to(scratch)).exists():
                shutil.copymode(before, file)
        try:
            if path.exists():
                path.rename(old)
            scratch.rename(path)
        finally:
            if old.exists() and not path.exists():
                old.rename(path)


EXPORT = (
    "Where you trust the file and have its code, export the weights: "
    'torch.save(model.state_dict(), "weights.pt").'
)
PASS_FORCE = Message(" exists. Pass ", Argument("force", True), " to replace it.")


class UnreadableError(ValueError):
    """A checkpoint is cut off, damaged or not all there, as when its run was killed."""


def safetensors_library() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError("This needs safetensors. Install normparam[files].") from error
    return safetensors


@contextlib.contextmanager
def about(path: Path) -> Iterator[None]:
    """Have an error of the block name the file, unless it already names one."""
    try:
        yield
    except AmbiguousAxisError as error:
        dims = Argument("dims", {error.name: 0})
        fix = " Pass ", dims, ", or 1 for a transposed one. The name may be a glob."
        raise ValueError(Message(f"{path}: {error.cause}", *fix)) from error
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        if vars(error).setdefault("about", path) is path and not str(error).startswith(str(path)):
            error.args = (Message(f"{path}: ", text_of(error)),)
        raise


def _kind(path: Path) -> str:
    if not path.is_file():
        problem = "is not a file" if path.exists() else "does not exist"
        raise UnreadableError(f"{path} {problem}. Pass a checkpoint file.")
    with path.open("rb") as file:
        head = file.read(4096)
    if not head:
        raise UnreadableError(f"{path} is empty. Save or download it again.")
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
    raise UnreadableError(f"{path} is not a torch or safetensors file. Pass a checkpoint.")


def _unpacked_size(path: Path) -> int:
    """0 unless it has been zipped anew with compression, which torch cannot map."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    return sum(m.file_size for m in members) if any(m.compress_type for m in members) else 0


def _has_old_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)


def _why_unread(path: Path, error: Exception, stand_ins: StandIns) -> str | None:
    text = str(error) if isinstance(error, pickle.UnpicklingError) else ""
    if "TorchScript" in str(error):
        return f"{path} holds pickled code (TorchScript), which is not loaded here. {EXPORT}"
    if "zipfile format" in text and _has_old_mark(path):
        return (
            f"{path} is in the format from before torch 1.6, which torch {torch.__version__} "
            "cannot load safely. Where you trust the file, load it with weights_only=False and "
            "torch.save it again. Or read it under torch 2.13."
        )
    if refused := re.search(r"GLOBAL (\S+)", text):
        return f"{path} holds pickled code ({refused[1]}), which is not loaded here. {EXPORT}"
    if re.search(r"Unsupported operand (149|140|66|67)\b", text):  # FRAME and its like
        return (
            f"{path} has pickle protocol 3 or later, which torch cannot load safely. Where you "
            "trust the file, load it and torch.save it with the default protocol."
        )
    if stand_ins.classes and ("but got" in text or isinstance(error, TypeError | AttributeError)):
        names = listed(stand_ins.classes, 3)
        return f"{path} holds an object that cannot be read without its code ({names}). {EXPORT}"
    return None


def _unread(path: Path, error: Exception, stand_ins: StandIns) -> ValueError:
    if cause := _why_unread(path, error, stand_ins):
        return ValueError(cause)
    return UnreadableError(
        f"{path} is cut off, damaged or not a torch file. Save or download it again."
    )


def _load_torch(path: Path, zipped: bool, stand_ins: StandIns) -> Any:
    try:
        unpacked = _unpacked_size(path) if zipped else 0
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise _unread(path, error, stand_ins) from error
    with about(path):
        unpickling.check_size(unpacked, path.stat().st_size)
    # Mapping needs the name, but torch trusts a name that ends in .safetensors.
    mapped = zipped and not unpacked and path.suffix != ".safetensors"
    while len(stand_ins.classes) <= unpickling.MAX_CLASSES:
        is_first = not stand_ins.classes
        try:
            with warnings.catch_warnings(), stand_ins.allowed(), path.open("rb") as file:
                warnings.simplefilter("ignore")
                return torch.load(path if mapped else file, "cpu", weights_only=True, mmap=mapped)
        except Exception as error:  # a damaged pickle can raise anything
            if not stand_ins.learn(error):
                raise _unread(path, error, stand_ins) from error
        if zipped and is_first:  # else each name would cost a load; a load will tell any damage
            with contextlib.suppress(Exception):
                stand_ins.add_all(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    raise ValueError(
        f"{path} holds objects of more than {unpickling.MAX_CLASSES} classes, the limit. {EXPORT}"
    )


def parse_json(data: bytes, path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(data)}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a valid JSON object. Use the file as it was saved."
        ) from error


def _json_bytes(path: Path) -> bytes:
    if (size := path.stat().st_size) > unpickling.MAX_JSON:
        raise ValueError(
            f"{path} is too large: {size} bytes, and the limit for an index or a config is "
            f"{unpickling.MAX_JSON // 2**20} MiB. Save it without indentation, or with fewer keys."
        )
    return path.read_bytes()


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(_json_bytes(path), path)


def write_json(value: object, path: Path) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def shard_paths(path: Path) -> dict[Path, list[str]]:
    """The files that an index lists, each with its keys; nothing if `path` is not an index."""
    if _kind(path) != "index":
        return {}
    shards, data = collections.defaultdict(list), _json_bytes(path)
    try:
        for key, name in parse_json(data, path)["weight_map"].items():
            shards[Path(name)].append(key)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UnreadableError(
            f'{path} is not valid JSON with a "weight_map". Pass a checkpoint or its shard index.'
        ) from error
    if not shards or any(name.is_absolute() or ".." in name.parts for name in shards):
        raise ValueError(f"{path} lists no shard, or one outside its folder. Check the index.")
    return {path.parent / name: keys for name, keys in shards.items()}


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    safetensors = safetensors_library()
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise UnreadableError(
            f"{path} is cut off or damaged. Save or download it again."
        ) from error


def metadata_of(path: Path) -> dict[str, str]:
    """What the header of a safetensors file says beside its tensors."""
    if not path.is_file() or _kind(path) != "safetensors":
        return {}
    with _opened(path) as file:
        return file.metadata() or {}


def load(path: Path, stand_ins: StandIns | None = None) -> Any:
    """One file's contents on the CPU, memory-mapped where its format allows.

    With the `stand_ins` of an earlier load, it is read in one pass.
    """
    if (kind := _kind(path)) == "safetensors":
        with _opened(path) as file:
            contents = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    else:
        contents = _load_torch(path, kind == "zip", stand_ins or StandIns())
    with about(path):
        unpickling.check_contents(contents, path.stat().st_size)
    return contents


def check_output(output: Path, inputs: Iterable[Path], force: bool) -> None:
    """Raise, before any work is done, unless `output` may be written."""
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise ValueError(f"{output} cannot be written. Name a file in a folder that exists.")
    if output.exists():
        if any(output.samefile(path) for path in inputs if path.exists()):
            raise ValueError(f"{output} is one of the inputs. Choose another name.")
        if not force:
            raise ValueError(Message(str(output), PASS_FORCE))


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


def is_safetensors(output: Path) -> bool:
    return output.suffix.lower() == ".safetensors"


def save(state: Any, output: Path, header: Mapping[str, str] | None = None) -> None:
    """Write safetensors if the name ends that way, else a torch file."""
    library = safetensors_library() if is_safetensors(output) else None
    failures = (OSError, RuntimeError, *([library.SafetensorError] if library else []))
    try:
        with atomically(output) as scratch:
            if library:
                metadata = {**(header or {}), "format": "pt"}
                library.torch.save_file(_unshared(state), scratch, metadata)
            else:
                with scratch.open("wb") as file:
                    torch.save(state, file, pickle_module=PICKLE)
    except failures as error:
        # torch's writer hides the system's error behind an assertion of its own.
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise OSError(
            f"{output.name} could not be written ({getattr(cause, 'strerror', None) or cause}). "
            "Free some space, or write it elsewhere."
        ) from error
