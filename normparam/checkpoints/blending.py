"""The mean of several models on disk: as plain weights, or under the first one's keys."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from normparam._checks import Argument, Message, listed
from normparam.checkpoints import files, inputs, vocabularies
from normparam.checkpoints.adapters import Adapters
from normparam.checkpoints.files import about
from normparam.checkpoints.finding import State, units
from normparam.checkpoints.inputs import Input
from normparam.checkpoints.report import Report, Watcher, leave_out
from normparam.weights.converting import Dims, dim_for, folded_items
from normparam.weights.layouts import NATIVE, detect, read, restated
from normparam.weights.mean import ModelMean, masks_in, role_of

_HASHES = ("sshs_model_hash", "sshs_legacy_hash", "modelspec.hash_sha256")


class Context(NamedTuple):
    """What all the models of one call share."""

    dims: Dims
    rank: int | None
    skip: inputs.Skip
    report: Report
    watcher: Watcher


def _units(source: Input, without: set[str]) -> dict[str, list[str]]:
    """`finding.units`, with a pruned weight and its mask as one."""
    found = units({key: value for key, value in source.like.items() if key not in without})
    for raw, mask in masks_in(source.like).items():
        if found.get(raw) == [raw] and mask in found:
            found[raw] += found.pop(mask)
    return found


class Blend:
    """The weighted mean of what `sources` apply. A count is the first one's.

    Args:
        newest: the index of the source whose skipped tensors are kept.
        writes_config: whether an adapter's config is written too, so that its rank may change.
        is_loose: whether it may be no model at all, such as a history. What it has that cannot be
            averaged is then kept.
    """

    def __init__(
        self,
        sources: Sequence[Input],
        shares: Sequence[float],
        newest: int,
        writes_config: bool,
        context: Context,
        is_loose: bool = False,
    ) -> None:
        self.sources, self.first, self._shares = sources, sources[0], shares
        self._newest, self._context, report = newest, context, context.report
        self.is_untied = vocabularies.restore_ties(sources)
        self.adapters = Adapters(sources, writes_config)
        self._units = [_units(source, self.adapters.keys) for source in sources]
        self._grown = vocabularies.grown(sources)
        shapes: list[inputs.Shapes] = [
            {
                n: self._grown.get(n, getattr(s.like[keys[0]], "shape", ()))
                for n, keys in own.items()
            }
            for s, own in zip(sources, self._units, strict=True)
        ]
        every = {name: keys for own in self._units for name, keys in own.items()}
        place = "" if self.first.name == "." else f"{self.first.name}/"
        skipped = [n for n, keys in every.items() if context.skip.matches(n, place + n, *keys)]
        odd = (inputs.unlike if is_loose else inputs.odd_indices)(sources, shapes)
        left = dict.fromkeys(odd, "not alike in all the inputs") | dict.fromkeys(skipped, "skipped")
        inputs.check_alike(sources, shapes, left)
        self._names = [name for name in self._units[0] if name not in left]
        self._kept = {name: None for name in self._units[newest] if name in left}
        for name in self._kept:
            left[name] += f", and taken from {sources[newest].path}"
        for why in dict.fromkeys(left.values()):
            leave_out(report, (place * is_loose + n for n in left if left[n] == why), why)
        vocabularies.check_rows_agree(sources, [*self._names])
        self.adapters.merge(shares, newest, context.rank, context.skip, report)
        self._counts: dict[str, None] = {}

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
    ) -> ModelMean:
        """The mean of what each source `applied`."""
        like = self.first.like
        masks = masks_in({k: like[k] for n in names if n in like for k in self._units[0][n][:2]})
        mean = ModelMean(
            lambda name, value: role_of(name, value, like), masks, self._grown, inputs.SKIP_IT
        )

        def items(at: int) -> Iterator[tuple[str, Any]]:
            with about(self.sources[at].path):
                yield from applied(self._read(at, names))

        for at, (source, share) in enumerate(zip(self.sources, self._shares, strict=True)):
            mean.add(items(at), share, str(source.path))
        self._counts |= mean.counts
        return mean

    def normalized(self) -> list[str]:
        """The weights that `folded` writes under other keys than the newest source has."""
        return [entry.name for entry in detect(self.sources[self._newest].like)]

    def folded(self) -> State:
        """The whole mean, as plain weights."""
        dims = self._context.dims
        mean = self._mean(self._names, lambda state: folded_items(state, None, dims)).result()
        with about(self.sources[self._newest].path):
            mean.update(folded_items(self._read(self._newest, list(self._kept)), None, dims))
        return mean | self.adapters.tensors

    def in_layout(self, names: Sequence[str], folds_ours: bool = False) -> State:
        """Part of the mean, without the adapters, under the first source's keys.

        Only our own norms can be folded: another may be part of an architecture, as in wav2vec2.
        """
        dims, own = self._context.dims, self._units[0]
        kept = self._read(0, [name for name in names if name in self._kept])
        names = [name for name in names if name not in self._kept]

        def applied(state: State) -> Iterator[tuple[str, Any]]:
            entries = detect(state)
            parts = {key for entry in entries for key in entry.keys.values()}
            for entry in entries:
                if entry.name in state.keys() - parts:
                    raise ValueError(f"It has {entry.name} both plain and normalized. Delete one.")
                yield entry.name, read(entry, state, dim_for(entry.name, None, dims)).applied()
            yield from ((key, value) for key, value in state.items() if key not in parts)

        entries = detect({key: self.first.like[key] for name in names for key in own[name]})
        mean = self._mean(names, applied).result(wide={entry.name for entry in entries})
        state = self.first.read(k for e in entries for k in e.keys.values()) if entries else {}
        for entry in entries:
            if folds_ours and entry.layout == NATIVE.name:
                mean[entry.name] = mean[entry.name].to(state[entry.keys["original"]])
                continue
            new = restated(entry, state, mean.pop(entry.name), dim_for(entry.name, None, dims))
            if new is None:
                cause = f"{entry.name} cannot hold the mean in its layout ({entry.layout}). "
                fix = "For a file of plain weights, pass ", Argument("keep_container", False), "."
                raise ValueError(Message(cause, *fix))
            mean |= new
        return mean | kept

    def whole(self) -> State:
        """The whole mean, under the first source's keys and in their order."""
        mean = self.in_layout(list(self.sizes())) | self.adapters.tensors
        return {key: mean[key] for key in self.first.like if key in mean} | mean

    def header(self) -> dict[str, str]:
        """What the first source's safetensors header says that is true of the mean too."""
        header = files.metadata_of(self.first.path)
        return self.adapters.in_header({k: v for k, v in header.items() if k not in _HASHES})

    def report_counts(self) -> None:
        """Once the mean is made, note the counts that were not alike."""
        if names := self._counts:
            report, path = self._context.report, self.first.path
            report.left_out |= dict.fromkeys(names, f"it has no mean, and was taken from {path}")
            report.notes.append(
                f"Took {len(names)} tensors that have no mean from {path}: {listed(names, 3)}"
            )
