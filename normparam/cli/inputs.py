"""One model on disk, whose tensors are read when they are wanted."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam.checkpoints.containers import COUNTER
from normparam.cli import distributed, files, finding
from normparam.cli.files import about
from normparam.cli.finding import State


class Choice(NamedTuple):
    """What the user said about reading."""

    key: str | None
    keep_prefixes: bool
    trust_dcp: bool


def _hollow(state: State) -> State:
    return {
        key: torch.empty(v.shape, dtype=torch.int8 if v.is_quantized else v.dtype, device="meta")
        if isinstance(v, Tensor)
        else v
        for key, v in state.items()
    }


class Input:
    """A file, a shard index or a distributed checkpoint. It keeps no tensor in memory.

    Attributes:
        name: where in the file the model is.
        like: the model's state dict, with tensors that have no memory.
        left_out: how many other tensors the file has, by where they are.
        size: the bytes of its largest file.
    """

    def __init__(self, path: Path, choice: Choice) -> None:
        self.path, self._choice = path, choice
        self._origins: dict[str, str] = {}
        self._nested: Callable[[State], Any] = dict
        self._fetch: Callable[[Iterable[str]], State]
        stored: State = {}
        if path.is_dir():
            folder = distributed.Folder(path, choice.trust_dcp)
            stored, self._nested, self._fetch = folder.stored, folder.nested, folder.read
            self.files, self.size = list(path.iterdir()), folder.size
        else:
            shards = files.shard_paths(path)
            self._shards = {key: shard for shard, keys in shards.items() for key in keys}
            self._fetch = self._from_shards
            for keys in shards.values():
                stored |= _hollow(self._fetch(keys))
            self.files = [path, *shards]
            self.size = max(file.stat().st_size for file in self.files)
        self._keys = list(stored)
        with about(path):
            contents = self._nested(stored)
        # A ModelAverage's rows are not stored tensors of their own, so its file is read whole.
        if stored and not any(key.endswith(COUNTER) for key in stored):
            self.like = self._find(contents)
            owners = {id(value): key for key, value in stored.items()}
            self._origins = {name: owners[id(value)] for name, value in self.like.items()}
        else:
            self.like = _hollow(self._whole())

    def _from_shards(self, keys: Iterable[str]) -> State:
        wanted, state = collections.defaultdict(list), {}
        for key in keys:
            wanted[self._shards[key]].append(key)
        for shard, names in wanted.items():
            tensors = files.load(shard)
            for key in names:
                if not isinstance(tensors, dict) or key not in tensors:
                    raise ValueError(
                        f"{shard} lacks {key}, which {self.path} lists. Download both again."
                    )
                state[key] = tensors[key]
            if extra := next((key for key in tensors if key not in self._shards), None):
                raise ValueError(
                    f"{shard} has {extra}, which {self.path} does not list. Download both again."
                )
        return state

    def _find(self, contents: Any) -> State:
        with about(self.path):
            self.name, state, self.left_out = finding.find_model(contents, self._choice.key)
            if self._choice.keep_prefixes:
                return state
            return {name: state[key] for key, name in finding.plain_names(state).items()}

    def _whole(self) -> State:
        if self._keys:
            return self._find(self._nested(self._fetch(self._keys)))
        return self._find(files.load(self.path))

    def read(self, keys: Iterable[str] | None = None) -> State:
        """These tensors, or all; memory-mapped where the format allows."""
        names = list(self.like if keys is None else keys)
        if not self._origins:
            state = self._whole()
            return {name: state[name] for name in names}
        state = self._fetch(self._origins[name] for name in names)
        return {name: state[self._origins[name]] for name in names}

    def note(self) -> list[str]:
        """A line on the tensors that are not the model's, if there are any."""
        places = [f"{place} ({count})" for place, count in self.left_out.most_common()]
        listed = ", ".join(places[:12]) + (" and more" if len(places) > 12 else "")
        return [f"Left out the tensors of {self.path} under: {listed}"] if places else []
