"""A checkpoint's models, read when they are wanted, and which of their tensors go into a mean."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam._checks import Argument, Message, listed
from normparam.checkpoints import files, finding, folders
from normparam.checkpoints.files import about
from normparam.checkpoints.finding import State, plain_names
from normparam.checkpoints.unpickling import StandIns, children
from normparam.weights.converting import COUNTER
from normparam.weights.mean import first_difference, is_blendable, is_codes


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


class Source:
    """A file, a shard index or a distributed checkpoint. It keeps no tensor in memory.

    Attributes:
        stored: a tensor without memory for each key, where tensors can be read one by one.
        size: the bytes of its largest file.
    """

    def __init__(self, path: Path, trust_dcp: bool) -> None:
        self.path, self._stand_ins = path, StandIns()
        self._nested: Callable[[State], Any] = dict
        self.fetch: Callable[[Iterable[str]], State]
        self.stored: State = {}
        if path.is_dir():
            folder = folders.Folder(path, trust_dcp)
            self.stored, self._nested, self.fetch = folder.stored, folder.nested, folder.read
            self.files, self.size = list(path.iterdir()), folder.size
        else:
            shards = files.shard_paths(path)
            self._shards = {key: shard for shard, keys in shards.items() for key in keys}
            self.fetch = self._from_shards
            for keys in shards.values():
                self.stored |= _hollow(self.fetch(keys))
            self.files = [path, *shards]
            self.size = max(file.stat().st_size for file in self.files)
        # A ModelAverage's rows are not stored tensors of their own, so its file is read whole.
        self.is_piecewise = bool(self.stored) and not any(k.endswith(COUNTER) for k in self.stored)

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

    def contents(self, hollow: bool = False) -> finding.Contents:
        """All that it holds. If `hollow`, its tensors need have no memory."""
        if not self.stored:
            root = files.load(self.path, self._stand_ins)
        else:
            flat = self.stored if hollow and self.is_piecewise else self.fetch(self.stored)
            with about(self.path):
                root = self._nested(flat)
        with about(self.path):
            return finding.Contents(root, sum(file.stat().st_size for file in self.files))


class Input:
    """One model of a source, whose tensors are read when they are wanted.

    Attributes:
        name: where in the file the model is.
        like: the model's state dict, with tensors that have no memory.
        keys: the model's own key for each name in that.
        left_out: how many other tensors the file has, by where they are.
        beside: the keys at the top of the file that lead neither to the model nor into it.
    """

    def __init__(self, source: Source, choice: Choice) -> None:
        self.source, self.path, self.files = source, source.path, source.files
        contents = source.contents(hollow=True)
        with about(self.path):
            self.name = contents.name_for(choice.key)
            state = contents.state_of(self.name)
            plain = {key: key for key in state} if choice.keep_prefixes else plain_names(state)
        self.keys = {name: key for key, name in plain.items()}
        self.like = _hollow({name: state[key] for name, key in self.keys.items()})
        self.is_row, self.left_out = (
            contents.models[self.name].is_row,
            contents.others(self.name, state),
        )
        self.labels = contents.models[self.name].labels
        top = children(contents.root) if contents.models[self.name].place else []
        self.beside = [str(key) for key, _ in top if not f"{self.name}/".startswith(f"{key}/")]
        self._twins: dict[str, str] = {}
        owners = {id(value): key for key, value in source.stored.items()}
        self._origins = {key: owners[id(v)] for key, v in state.items() if source.is_piecewise}

    def tie(self, name: str, twin: str) -> None:
        """Have the model read as if it stored `twin` under this name too."""
        self.like[name], self._twins[name] = self.like[twin], twin

    def read(self, keys: Iterable[str] | None = None) -> State:
        """These tensors, or all; memory-mapped where the format allows."""
        names = self.like if keys is None else keys
        wanted = {name: self.keys[self._twins.get(name, name)] for name in names}
        if not self._origins:
            state = self.source.contents().state_of(self.name)
            return {name: state[key] for name, key in wanted.items()}
        state = self.source.fetch({self._origins[key] for key in wanted.values()})
        return {name: state[self._origins[key]] for name, key in wanted.items()}

    def note(self) -> list[str]:
        """A line on the tensors that are not the model's, if there are any."""
        places = listed(f"{place} ({count})" for place, count in self.left_out.most_common())
        return [f"Left out the tensors of {self.path} under: {places}"] if places else []


Shapes = dict[str, Sequence[int]]
SKIP_IT = Message(
    "If it is no weight, but a cache or a statistic, pass it to ", Argument("skip"), "."
)


class Skip:
    """The user's globs. It remembers which of them have matched."""

    def __init__(self, globs: Sequence[str]) -> None:
        self.globs, self.unused = globs, dict.fromkeys(globs)

    def matches(self, *names: str) -> bool:
        found = [g for g in self.globs if any(g == n or fnmatchcase(n, g) for n in names)]
        for each in found:
            self.unused.pop(each, None)
        return bool(found)

    def check_all_used(self, example: str) -> None:
        for each in self.unused:
            cause = f" matches no tensor. Give a whole name, such as {example}, or use *."
            raise ValueError(Message(Argument("skip", [each]), cause))


def _is_index(name: str, source: Input) -> bool:
    value = source.like.get(name)
    if not isinstance(value, Tensor) or is_blendable(value):
        return False
    # GPT-2's causal mask was once stored as bytes, under the name `bias`.
    return name.endswith(".bias") or not is_codes(name.rpartition(".")[2], value)


def odd_indices(sources: Sequence[Input], shapes: Sequence[Shapes]) -> list[str]:
    """The integer tensors that only some of the models have."""
    everywhere = set(shapes[0]).intersection(*shapes)
    found = (
        name
        for source, own in zip(sources, shapes, strict=True)
        for name in own
        if name not in everywhere and _is_index(name, source)
    )
    return list(dict.fromkeys(found))


def unlike(sources: Sequence[Input], shapes: Sequence[Shapes]) -> list[str]:
    """All but the floating-point tensors that every model has in one shape."""
    return [
        name
        for source, own in zip(sources, shapes, strict=True)
        for name, shape in own.items()
        if any(other.get(name) != shape for other in shapes) or _is_index(name, source)
    ]


def check_alike(sources: Sequence[Input], shapes: Sequence[Shapes], free: Collection[str]) -> None:
    """Raise unless the models have the same tensors, the `free` ones apart."""
    first, *_ = shapes = [{k: v for k, v in own.items() if k not in free} for own in shapes]
    for source, own in zip(sources, shapes, strict=True):
        if difference := first_difference(first, own):
            where = "" if source.name == "." else f" under {source.name}"
            cause = f"{source.path} does not match {sources[0].path}{where}: {difference}. "
            raise ValueError(f"{cause}Average one architecture.")
