"""The mean of several models on disk: as plain weights, or under the first one's keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normparam._messages import listed
from normparam.checkpoints import files, matching
from normparam.checkpoints.adapters import Adapters
from normparam.checkpoints.files import about
from normparam.checkpoints.finding import State, units
from normparam.checkpoints.inputs import Input
from normparam.checkpoints.report import Report, Watcher, leave_out
from normparam.weights.blending import is_blendable, pruned_mean, role_of
from normparam.weights.converting import Dims, dim_for, folded_items
from normparam.weights.layouts import detect
from normparam.weights.mean import RunningMean
from normparam.weights.reading import read
from normparam.weights.restating import restated

_HASHES = ("sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256")
_APPLIED, _KEPT = " (applied)", " (kept)"


class Context(NamedTuple):
    """What all the models of one call share."""

    dims: Dims
    rank: int | None
    skip: matching.Skip
    report: Report
    watcher: Watcher


def _mask_of(name: str) -> str:
    return name.removesuffix("_orig") + "_mask" if name.endswith("_orig") else ""


def _units(source: Input, without: set[str]) -> matching.Units:
    """`finding.units`, with a pruned weight and its mask as one."""
    found = units({key: value for key, value in source.like.items() if key not in without})
    for name in [name for name in found if found[name] == [name] and _mask_of(name) in found]:
        found[name] += found.pop(_mask_of(name))
    return found


class Blend:
    """The weighted mean of what `sources` apply. What cannot be blended is the first one's.

    Args:
        newest: the index of the source whose skipped tensors are kept.
        writes_config: whether an adapter's config is written too, so that its rank may change.
    """

    def __init__(
        self,
        sources: Sequence[Input],
        shares: Sequence[float],
        newest: int,
        writes_config: bool,
        context: Context,
    ) -> None:
        self.sources, self.first, self._shares = sources, sources[0], shares
        self._newest, self._context, report = newest, context, context.report
        self.adapters = Adapters(sources, writes_config)
        self._units = [_units(source, self.adapters.keys) for source in sources]
        every = {name: keys for own in self._units for name, keys in own.items()}
        skipped = {n: None for n, keys in every.items() if context.skip.matches(n, *keys)}
        self._names = matching.shared_names(sources, self._units, skipped, report)
        self._kept = {name: None for name in self._units[newest] if name in skipped}
        leave_out(report, self._kept, f"skipped, and taken from {sources[newest].path}")
        leave_out(report, (name for name in skipped if name not in self._kept), "skipped")
        matching.check_meanings(sources, self._names, report)
        self.adapters.merge(shares, newest, context.rank, context.skip, report)
        self._differing: dict[str, None] = {}

    def _size(self, at: int, names: Iterable[str]) -> int:
        like, own = self.sources[at].like, self._units[at]
        return sum(getattr(like[key], "nbytes", 0) for name in names for key in own[name])

    def work(self) -> int:
        """How many bytes the watcher will be told of."""
        every = sum(self._size(at, self._names) for at in range(len(self.sources)))
        return every + self._size(self._newest, self._kept)

    def sizes(self) -> dict[str, int]:
        """The bytes of each name that `in_layout` takes. The first source must be the newest."""
        wanted = {*self._names, *self._kept}
        return {name: self._size(0, [name]) for name in self._units[0] if name in wanted}

    def _read(self, at: int, names: Sequence[str]) -> State:
        self._context.watcher.read(self._size(at, names))
        keys = [key for name in names for key in self._units[at][name]]
        return self.sources[at].read(keys) if keys else {}

    def _mean(
        self, names: Sequence[str], applied: Callable[[State], Iterable[tuple[str, Any]]]
    ) -> tuple[State, dict[str, torch.dtype]]:
        """The mean, in at least float32, of what each source `applied`; and the widest dtypes."""
        exact: set[str] = set()
        mean, dtypes, extras = RunningMean(exact), dict[str, torch.dtype](), dict[str, Any]()
        pruned = {n: _mask_of(n) for n in names if self._units[0][n] == [n, _mask_of(n)]}
        masks = set(pruned.values())

        def tensors(at: int) -> Iterator[tuple[str, Tensor]]:
            with about(self.sources[at].path):
                state = self._read(at, names)
                for name, value in applied(state):
                    if not isinstance(value, Tensor):
                        extras.setdefault(name, value)
                        continue
                    role = role_of(name, value, self.first.like)
                    fixed = role != "value" or name in masks
                    if fixed:
                        exact.add(name)
                    if fixed and name not in masks:
                        self._compare(name, mean.mean.get(name), value, role == "codes")
                    widest = dtypes.get(name, value.dtype)
                    dtypes[name] = widest if fixed else torch.promote_types(widest, value.dtype)
                    yield name, value
                for name, mask in pruned.items():
                    yield name + _APPLIED, state[name] * state[mask]
                    yield name + _KEPT, state[mask].ne(0).float()

        for at, (source, share) in enumerate(zip(self.sources, self._shares, strict=True)):
            mean.add(tensors(at), share, str(source.path))
        state = mean.mean
        for name, mask in pruned.items():
            parts = state.pop(name + _APPLIED), state[name], state.pop(name + _KEPT)
            state[name], state[mask] = pruned_mean(*parts)
        return state | extras, dtypes

    def _compare(self, name: str, first: Tensor | None, value: Tensor, vital: bool) -> None:
        if first is None or first.shape != value.shape:
            return
        if first.dtype == value.dtype and torch.equal(first, value):
            return
        if vital or first.dtype.is_floating_point != is_blendable(value):
            raise ValueError(
                f"{name} is quantized, and differs from {self.first.path}. Average the models "
                "from before quantizing."
            )
        self._differing[name] = None

    def normalized(self) -> list[str]:
        """The weights that `folded` writes under other keys than the newest source has."""
        own = self._units[self._newest]
        return [name for name, keys in own.items() if keys not in ([name], [name, _mask_of(name)])]

    def folded(self) -> State:
        """The whole mean, as plain weights."""
        dims = self._context.dims
        mean, dtypes = self._mean(self._names, lambda state: folded_items(state, None, dims))
        for name, dtype in dtypes.items():
            mean[name] = mean[name].to(dtype)
        with about(self.sources[self._newest].path):
            mean.update(folded_items(self._read(self._newest, list(self._kept)), None, dims))
        return mean | self.adapters.tensors

    def in_layout(self, names: Sequence[str]) -> State:
        """Part of the mean, without the adapters, under the first source's keys."""
        dims, own = self._context.dims, self._units[0]
        kept = self._read(0, [name for name in names if name in self._kept])
        names = [name for name in names if name not in self._kept]

        def applied(state: State) -> Iterator[tuple[str, Any]]:
            entries = detect(state)
            parts = {key for entry in entries for key in entry.keys.values()}
            for entry in entries:
                yield entry.name, read(entry, state, dim_for(entry.name, None, dims)).applied()
            yield from ((key, value) for key, value in state.items() if key not in parts)

        mean, dtypes = self._mean(names, applied)
        derived = [key for name in names if own[name] != [name] for key in own[name]]
        state = self.first.read(derived) if derived else {}
        for entry in detect(state):
            value, dim = mean.pop(entry.name), dim_for(entry.name, None, dims)
            mean |= restated(entry, state, value, dim)
        return {key: v.to(dtypes[key]) if key in dtypes else v for key, v in mean.items()} | kept

    def header(self) -> dict[str, str]:
        """What the first source's safetensors header says that is true of the mean too."""
        header = files.metadata_of(self.first.path)
        return self.adapters.in_header({k: v for k, v in header.items() if k not in _HASHES})

    def tell_of_differences(self) -> None:
        """Once the mean is made, note the tensors that have none and were not alike."""
        if names := self._differing:
            report, path = self._context.report, self.first.path
            report.left_out |= dict.fromkeys(names, f"it has no mean, and was taken from {path}")
            report.notes.append(
                f"Took {len(names)} tensors that have no mean from {path}: {listed(names, 3)}"
            )
