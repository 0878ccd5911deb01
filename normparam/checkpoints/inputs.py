"""One model on disk, whose tensors are read when they are wanted."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam._messages import Argument, Message, listed
from normparam.checkpoints import distributed, files, finding
from normparam.checkpoints.files import about
from normparam.checkpoints.finding import State
from normparam.checkpoints.limits import children
from normparam.checkpoints.stand_ins import StandIns
from normparam.weights.averagers import COUNTER


class Choice(NamedTuple):
    """What the user said about reading."""

    key: str | None = None
    keep_prefixes: bool = False
    trust_dcp: bool = False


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
        beside: the keys at the top of the file that lead neither to the model nor into it.
        rivals: the names of its other models.
        size: the bytes of its largest file.
    """

    def __init__(self, path: Path, choice: Choice) -> None:
        self.path, self._choice, self._stand_ins = path, choice, StandIns()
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
            self.like = self._describe(contents)
            owners = {id(value): key for key, value in stored.items()}
            self._origins = {name: owners[id(value)] for name, value in self.like.items()}
        else:
            self.like = _hollow(self._describe(self._contents()))

    def _from_shards(self, keys: Iterable[str]) -> State:
        wanted, state = collections.defaultdict(list), {}
        for key in keys:
            wanted[self._shards[key]].append(key)
        for shard, names in wanted.items():
            tensors = files.load(shard, self._stand_ins)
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

    def _contents(self) -> Any:
        if self._keys:
            return self._nested(self._fetch(self._keys))
        return files.load(self.path, self._stand_ins)

    def _find(self, contents: Any) -> tuple[finding.Found, dict[str, str]]:
        """The model, and its own key for each name that we use."""
        with about(self.path):
            found = finding.find_model(contents, self._choice.key)
            names = list(found.state)
            if not self._choice.keep_prefixes:
                names = list(finding.plain_names(found.state).values())
            return found, dict(zip(names, found.state, strict=True))

    def _describe(self, contents: Any) -> State:
        found, keys = self._find(contents)
        self.name, self.left_out, self.rivals = found.name, found.left_out, found.rivals
        top = [] if found.holder is contents else [str(key) for key, _ in children(contents)]
        self.beside = [key for key in top if not f"{found.name}/".startswith(f"{key}/")]
        self.is_nested, self._is_row = bool(top), found.prefix is None
        return {name: found.state[key] for name, key in keys.items()}

    def read(self, keys: Iterable[str] | None = None) -> State:
        """These tensors, or all; memory-mapped where the format allows."""
        names = list(self.like if keys is None else keys)
        if not self._origins:
            found, own = self._find(self._contents())
            return {name: found.state[own[name]] for name in names}
        state = self._fetch(self._origins[name] for name in names)
        return {name: state[self._origins[name]] for name in names}

    def check_container(self, output: Path) -> None:
        """Raise unless `replaced` can be written to `output`."""
        keep = Argument("keep_container")
        if self._is_row:
            cause = f"{self.name} of {self.path} is a row of a stack, which "
            raise ValueError(Message(cause, keep, " cannot replace. Write the weights alone."))
        if self.is_nested and files.is_safetensors(output):
            cause = f"{self.path} is nested, so "
            raise ValueError(Message(cause, keep, " needs a torch file. Name it .pt or .ckpt."))

    def replaced(self, tensors: State) -> Any:
        """All that the file holds, with these tensors in place of the model's own."""
        contents = self._contents()
        found, own = self._find(contents)
        for name, value in tensors.items():
            found.holder[f"{found.prefix}{own.get(name, name)}"] = value
        return contents

    def note(self) -> list[str]:
        """A line on the tensors that are not the model's, if there are any."""
        places = listed(f"{place} ({count})" for place, count in self.left_out.most_common())
        return [f"Left out the tensors of {self.path} under: {places}"] if places else []
