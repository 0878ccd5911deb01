"""The mean of several models on disk, written as one file or as a folder of shards."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from torch import Tensor

from normparam.checkpoints import detect
from normparam.checkpoints.converting import Dims, dim_for, folded_items
from normparam.checkpoints.mean import RunningMean, first_difference
from normparam.checkpoints.reading import read
from normparam.checkpoints.restating import restated
from normparam.cli import adapter_configs, adapters, files
from normparam.cli.files import about
from normparam.cli.finding import State, units
from normparam.cli.folders import Weights
from normparam.cli.inputs import Input
from normparam.weights.blending import is_blendable, role_of

MAX_SHARD = 2 * 10**9
_BATCH = 2**27
_SPLITTABLE = ("model", "diffusion_pytorch_model")


def _split(sizes: dict[str, int], limit: int, pattern: str = "{suffix}") -> dict[str, list[str]]:
    split = huggingface_hub.split_state_dict_into_shards_factory(
        sizes, get_storage_size=int, filename_pattern=pattern, max_shard_size=limit
    )
    return dict(split.filename_to_tensors) if sizes else {}


class Blend:
    """The weighted mean of what `sources` apply. What cannot be blended is the first one's.

    Args:
        rescalable: whether an adapter's config is written too, so that its rank may change.
    """

    def __init__(
        self,
        sources: Sequence[Input],
        shares: Sequence[float],
        dims: Dims,
        rank: int | None,
        rescalable: bool,
    ) -> None:
        self.sources, self.shares, self.dims = sources, shares, dims
        self.advance: Callable[[int], object] = int
        """Is told how many more bytes of input have been read."""
        found = [adapter_configs.read(source) for source in sources]
        known = [configs for configs in found if configs is not None]
        scaled = rescalable and len(known) == len(found) and bool(adapters.pairs_in(sources[0]))
        if len(known) == len(found):
            adapter_configs.check_alike(sources, known, scaled)
        self.factors, self.rank, self.notes = adapters.merge(
            sources, shares, known if scaled else None, rank
        )
        self.configs = adapter_configs.of_mean(sources, known, self.rank) if scaled else {}
        self.units = [
            units({k: v for k, v in s.like.items() if k not in self.factors}) for s in sources
        ]
        self.differing: list[str] = []

    def work(self) -> int:
        """How many bytes `advance` will be told of."""
        return sum(_size(s.like, u.values()) for s, u in zip(self.sources, self.units, strict=True))

    def _is_exact(self, name: str, value: Tensor) -> tuple[bool, bool]:
        """Whether a tensor cannot be blended, and whether the inputs must then agree in it."""
        role = role_of(name, value, self.sources[0].like)
        scale = name.endswith(".alpha") and bool(self.factors)  # an adapter's alpha is its scale
        return role != "value" or scale, role == "codes" or scale

    def _mean(
        self, items: Callable[[int], Iterable[tuple[str, Any]]]
    ) -> tuple[State, dict[str, torch.dtype]]:
        """The mean, in at least float32, of the `items` of each source; and their widest dtypes."""
        exact: set[str] = set()
        mean, dtypes, extras = RunningMean(exact), dict[str, torch.dtype](), dict[str, Any]()

        def tensors(at: int) -> Iterator[tuple[str, Tensor]]:
            with about(self.sources[at].path):
                for name, value in items(at):
                    if not isinstance(value, Tensor):
                        extras.setdefault(name, value)
                        continue
                    fixed, vital = self._is_exact(name, value)
                    if fixed:
                        exact.add(name)
                        self._compare(name, mean.mean.get(name), value, vital)
                    widest = dtypes.get(name, value.dtype)
                    dtypes[name] = widest if fixed else torch.promote_types(widest, value.dtype)
                    yield name, value

        for at, (source, share) in enumerate(zip(self.sources, self.shares, strict=True)):
            mean.add(tensors(at), share, str(source.path))
        return mean.mean | extras, dtypes

    def _compare(self, name: str, first: Tensor | None, value: Tensor, vital: bool) -> None:
        if first is None or first.shape != value.shape:
            return
        if first.dtype == value.dtype and torch.equal(first, value):
            return
        if vital or first.dtype.is_floating_point != is_blendable(value):
            what, fix = "is quantized, and", "Average the models from before quantizing."
            if name.endswith(".alpha"):
                what, fix = "is a scale, and", "Convert the adapters to peft's folders."
            raise ValueError(f"{name} {what} differs from {self.sources[0].path}. {fix}")
        if name not in self.differing:
            self.differing.append(name)

    def _read(self, at: int, names: Iterable[str]) -> State:
        keys = [self.units[at][name] for name in names]
        self.advance(_size(self.sources[at].like, keys))
        return self.sources[at].read(key for unit in keys for key in unit)

    def folded(self) -> State:
        """The whole mean, as plain weights."""
        mean, dtypes = self._mean(
            lambda at: folded_items(self._read(at, self.units[at]), None, self.dims)
        )
        for name, dtype in dtypes.items():
            mean[name] = mean[name].to(dtype)
        return mean | self.factors

    def _in_layout(self, names: Sequence[str]) -> State:
        """Part of the mean, under the first source's keys."""

        def items(at: int) -> Iterator[tuple[str, Any]]:
            state = self._read(at, names)
            entries = {entry.name: entry for entry in detect(state)}
            for name in names:
                if name in entries:
                    yield name, read(entries[name], state, dim_for(name, None, self.dims)).applied()
                else:
                    yield name, state[name]

        mean, dtypes = self._mean(items)
        own = self.units[0]
        derived = [key for name in names if own[name] != [name] for key in own[name]]
        state = self.sources[0].read(derived) if derived else {}
        for entry in detect(state):
            value, dim = mean.pop(entry.name), dim_for(entry.name, None, self.dims)
            mean |= restated(entry, state, value, dim)
        return {key: v.to(dtypes[key]) if key in dtypes else v for key, v in mean.items()}

    def write(self, place: Weights, root: Path, done: Callable[[Path], object]) -> None:
        """Write the mean into the folder `root`, with one shard in memory at a time."""
        for source, own in zip(self.sources, self.units, strict=True):
            shapes = (dict.fromkeys(names, ()) for names in (self.units[0], own))
            if difference := first_difference(*shapes):
                raise ValueError(
                    f"{source.path} does not match {self.sources[0].path}: {difference}. Average "
                    "one architecture."
                )
        first, folder = self.sources[0], root / place.folder
        folder.mkdir(parents=True, exist_ok=True)
        sizes = {name: _size(first.like, [keys]) for name, keys in self.units[0].items()}
        # accelerate and peft read one file only. transformers and diffusers follow an index.
        splits = place.stem in _SPLITTABLE and (
            len(first.files) > 1 or (first.path.parent / "config.json").exists()
        )
        pattern = f"{place.stem}{place.variant}{{suffix}}.safetensors"
        limit = min(first.size, MAX_SHARD) if splits else sum(sizes.values()) + 1
        shards = _split(sizes, limit, pattern) or {pattern.format(suffix=""): []}
        weight_map, total, waiting = dict[str, str](), 0, self.factors
        header = self._header()
        for file, names in shards.items():
            state, waiting = dict(waiting), {}
            for batch in _split({name: sizes[name] for name in names}, _BATCH).values():
                state |= self._in_layout(batch)
            files.save(state, folder / file, header)
            weight_map |= dict.fromkeys(state, file)
            total += _size(state, [list(state)])
            done(place.folder / file)
        if len(shards) > 1:
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            _write_json(index, folder / f"{place.stem}.safetensors.index{place.variant}.json")
        if adapter_configs.PEFT in self.configs:
            _write_json(self.configs[adapter_configs.PEFT], folder / adapter_configs.CONFIG)

    def _header(self) -> dict[str, str]:
        header = files.metadata_of(self.sources[0].path)
        if adapter_configs.METADATA_KEY in header and self.configs:
            flat = {p + k: v for p, config in self.configs.items() for k, v in config.items()}
            header[adapter_configs.METADATA_KEY] = json.dumps(flat)
        return header

    def adapter_header(self) -> dict[str, str]:
        """For one file: the settings that an adapter keeps in its header, if it does."""
        return self._header() if self.factors else {}

    def report(self) -> list[str]:
        """What the user should know, once the mean is made."""
        names = ", ".join(self.differing[:3]) + (" and more" if self.differing[3:] else "")
        kept = f"Took {len(self.differing)} tensors that have no mean from {self.sources[0].path}"
        return self.notes + ([f"{kept}: {names}"] if names else []) + self.sources[0].note()


def _size(state: State, groups: Iterable[Iterable[str]]) -> int:
    return sum(getattr(state[key], "nbytes", 0) for keys in groups for key in keys)


def _write_json(value: object, path: Path) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def copy_others(source: Path, names: Iterable[Path], root: Path) -> None:
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, root / name)
