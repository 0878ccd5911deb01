"""Folders written by `torch.distributed.checkpoint`, through torch's own reader."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normparam._messages import Argument, Message
from normparam.checkpoints import limits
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
        limits.check_contents(root, self.size)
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
