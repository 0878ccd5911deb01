"""`average`: from checkpoints on disk to their mean on disk."""

from __future__ import annotations

import numbers
import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from normparam._checks import Argument, Message, check_count, listed, not_allowed, notify
from normparam.checkpoints import (
    files,
    folders,
    runs,
    snapshots,
    trainer_file,
    vocabularies,
    writing,
)
from normparam.checkpoints.blending import Blend, Context
from normparam.checkpoints.files import atomic_folder
from normparam.checkpoints.finding import has_layers
from normparam.checkpoints.inputs import Choice, Input, Skip, Source
from normparam.checkpoints.report import Report, Watcher, leave_out
from normparam.linalg.matrix import autocast_off
from normparam.weights.converting import Dims

PathLike = str | os.PathLike[str]
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


class Arguments(NamedTuple):
    """The keyword arguments of `average`."""

    last: int | None = None
    best: int | None = None
    lowest: str | None = None
    highest: str | None = None
    weights: Sequence[float] | None = None
    ema: float | None = None
    rank: int | None = None
    key: str | None = None
    skip: Sequence[str] = ()
    keep_container: bool | None = None
    keep_prefixes: bool = False
    dims: Dims | None = None
    trust_dcp: bool = False
    width: float | None = None
    step: int | None = None
    allow_missing: bool = False
    force: bool = False

    def given(self) -> list[str]:
        """The names of those that were set."""
        return [
            name
            for name, value in self._asdict().items()
            if (isinstance(value, int | float) and value is not False) or value
        ]


def average(
    inputs: PathLike | Iterable[PathLike],
    output: PathLike,
    *,
    last: int | None = None,
    best: int | None = None,
    lowest: str | None = None,
    highest: str | None = None,
    weights: Iterable[float] | None = None,
    ema: float | None = None,
    rank: int | None = None,
    key: str | None = None,
    skip: str | Iterable[str] = (),
    keep_container: bool | None = None,
    keep_prefixes: bool = False,
    dims: Mapping[str, int] | None = None,
    trust_dcp: bool = False,
    width: float | None = None,
    step: int | None = None,
    allow_missing: bool = False,
    force: bool = False,
) -> Report:
    """Write the mean of checkpoints, as `normparam average` does, without the model's code.

    Args:
        inputs: a run's folder, or files or checkpoint folders.
        output: a folder if the inputs are folders, unless it is named as a file is. Else a file.
        last: take only so many of the newest.
        best: take only so many: those with the `lowest` or the `highest` score for that metric.
        weights: one for each that is taken: in the order given, or for a run, oldest first.
        ema: a moving average's beta for each checkpoint, in place of `weights`.
        rank: for LoRA, the nearest adapter of this rank in place of the exact mean.
        key: take one model out of a file or a folder that holds several.
        skip: globs of tensors to leave out of the mean. The newest input's are kept.
        keep_container: by default the output is the newest input, with each model's mean in its
            place and layout, and no optimizer state. False writes one model's plain weights.
        keep_prefixes: keep `module.` and `_orig_mod.` in the keys of a model that is taken out.
        dims: the axis that a weight was normalized along, by name or glob.
        trust_dcp: read distributed checkpoints, whose metadata is a pickle that can run code.
        width: a post-hoc EMA from one folder of snapshots. `step` and `allow_missing` go with it,
            as in `normparam.posthoc.reconstruct`.
        force: replace an output that exists.

    Returns:
        A report, with the `inputs` that were taken, their `shares`, and what was `left_out`.
    """
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else list(inputs)
    for path in (*paths, output):
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"average takes paths, not a {type(path).__name__}. For models in memory, use "
                "normparam.soup."
            )
    weights = None if weights is None else list(weights)
    skip = [skip] if isinstance(skip, str) else list(skip)
    options = Arguments(*map(locals().__getitem__, Arguments._fields))
    report = run(list(map(Path, paths)), Path(output), options, Watcher())
    for warning in report.warnings:
        notify(str(warning))
    return report


def _check(inputs: Sequence[Path], options: Arguments) -> None:
    if not inputs:
        raise ValueError("There are no inputs. Pass a run's folder, or a list of checkpoints.")
    for name in ("last", "best", "rank"):
        if (count := getattr(options, name)) is not None:
            check_count(name, count)
    if (ema := options.ema) is not None and not (isinstance(ema, numbers.Real) and 0 <= ema < 1):
        raise not_allowed("ema", ema, "a number from 0 to under 1, as in 0.8")
    if not all(isinstance(each, str) for each in options.skip):
        raise not_allowed("skip", options.skip, "globs of tensors' names, as in 'head.*'")
    if options.weights is not None and ema is not None:
        both = Argument("weights"), " and ", Argument("ema")
        raise ValueError(Message(*both, " both choose the mix. Pass one of them."))
    metrics = [each for each in (options.lowest, options.highest) if each is not None]
    if len(metrics) != (options.best is not None) or not all(isinstance(m, str) for m in metrics):
        one = Argument("lowest", "eval_loss"), " or ", Argument("highest", "eval_accuracy")
        raise ValueError(Message(Argument("best"), " goes with one metric, as in ", *one, "."))
    width = Argument("width")
    for name in options.given():
        of_width = name in ("width", "step", "allow_missing")
        if of_width and options.width is None:
            raise ValueError(Message(Argument(name), " needs ", width, ", such as 0.08."))
        if not of_width and name != "force" and options.width is not None:
            raise ValueError(Message(width, " does not go with ", Argument(name), ". Pass one."))
    if options.width is not None and inputs[1:]:
        raise ValueError(Message(width, " takes one snapshot folder. Leave out the other inputs."))


@autocast_off()
def run(inputs: Sequence[Path], output: Path, options: Arguments, watcher: Watcher) -> Report:
    """All that `average` does, but for issuing the report's warnings."""
    _check(inputs, options)
    report = Report(output)
    with torch.device("cpu"):
        if options.width is not None:
            _from_snapshots(inputs[0], options.width, options, report)
            return report
        wanted = runs.Wanted(*(getattr(options, name) for name in runs.Wanted._fields))
        mix = runs.choose(inputs, wanted, report)
        paths = list(map(folders.located, mix.paths))
        if parts := folders.part_of(paths, options.key):
            paths, options = parts, options._replace(key=None)
        mix = mix._replace(paths=paths)
        context = Context(options.dims or {}, options.rank, Skip(options.skip), report, watcher)
        if all(p.is_dir() for p in mix.paths) and output.suffix.lower() not in _FILE_SUFFIXES:
            _to_folder(mix, options, context)
        else:
            _to_file(mix, options, context)
    return report


def _from_snapshots(folder: Path, width: float, options: Arguments, report: Report) -> None:
    output = report.output
    files.check_output(output, folder.glob("*.safetensors"), options.force)
    if files.is_safetensors(output) and folder.is_dir() and output.parent.samefile(folder):
        raise ValueError(f"{output} would be mistaken for a snapshot. Write it to another folder.")
    mix = snapshots.mix_for(folder, width, options.step, options.allow_missing)
    report.inputs, report.shares = [s.path for s, _ in mix], [share for _, share in mix]
    files.save(state := snapshots.mean_of(mix), output)
    report.notes.append(f"Wrote {len(state)} tensors to {output}")


def _opened(paths: Sequence[Path], options: Arguments, report: Report) -> list[Input]:
    choice = Choice(options.key, options.keep_prefixes, options.trust_dcp)
    found = [trainer_file.opened(path, choice) for path in paths]
    averaged = [source.path.parent for source, is_average in found if is_average]
    if averaged and len(paths) > 1:
        report.warnings.append(
            Message(
                f"The weights of {listed(averaged, 3)} are already averages, which "
                "ModelAverageCallback saved, and their mean lags the run. For the live ones, pass ",
                Argument("key", trainer_file.LIVE),
                ".",
            )
        )
    return [source for source, _ in found]


def _start(blends: Sequence[Blend], context: Context) -> None:
    """Refuse the options that turn out to have nothing to act on, and tell the watcher."""
    if context.rank is not None and not any(blend.adapters.tensors for blend in blends):
        cause = " is for LoRA adapters, and these hold none. Leave it out."
        raise ValueError(Message(Argument("rank"), cause))
    context.skip.check_all_used(next(iter(blends[0].first.like)))
    context.watcher.start(context.report, sum(blend.work() for blend in blends))


def _every_model(
    paths: Sequence[Path], shares: Sequence[float], options: Arguments, context: Context
) -> list[Blend]:
    """A blend for each model of the first file."""
    sources = [Source(path, options.trust_dcp) for path in paths]
    first, *others = (
        {name: has_layers(model.stored) for name, model in source.contents(True).models.items()}
        for source in sources
    )
    if len(first) == 1 and all(len(each) == 1 for each in others):  # wherever each has its one
        return [
            Blend(
                _opened(paths, options, context.report),
                shares,
                0,
                False,
                context,
            )
        ]
    blends, choice = [], Choice(None, options.keep_prefixes, options.trust_dcp)
    for name, is_model in first.items():
        lacking = [path for path, own in zip(paths[1:], others, strict=True) if name not in own]
        if lacking and is_model:
            cause = (
                f"{paths[0]} has the model {name}, and {lacking[0]} does not. Leave that out, or "
            )
            raise ValueError(Message(cause, "take one model with ", Argument("key"), "."))
        if lacking:
            leave_out(context.report, [name], f"not in all the inputs, and taken from {paths[0]}")
        else:
            inputs = [Input(source, choice._replace(key=name)) for source in sources]
            blends.append(
                Blend(inputs, shares, 0, False, context, not is_model and any(first.values()))
            )
    if not blends:
        raise ValueError(f"{paths[0]} and {paths[1]} have no model in common. Average one kind.")
    return blends


def _keeps_container(newest: Path, output: Path, options: Arguments) -> bool:
    if options.keep_container is False or (options.key and not options.keep_container):
        return False
    contents = Source(newest, options.trust_dcp).contents(hollow=True)
    if options.key and options.key != trainer_file.LIVE:
        with files.about(newest):
            contents.name_for(options.key)
    is_flat = not any(model.place for model in contents.models.values())
    if not files.is_safetensors(output) or (is_flat and isinstance(contents.root, dict)):
        return True
    if options.keep_container:
        keep = Argument("keep_container"), " needs a torch file. Name it .pt or .ckpt."
        raise ValueError(Message(f"{newest} is nested, so ", *keep))
    return False


def _to_file(mix: runs.Mix, options: Arguments, context: Context) -> None:
    report, order, newest = context.report, list(range(len(mix.paths))), mix.newest
    if not (folds := options.keep_container is False):
        order, newest = [order.pop(newest), *order], 0
    paths, shares = (
        [folders.one_model(mix.paths[at]) for at in order],
        [mix.shares[at] for at in order],
    )
    inside = [f for path in mix.protected if path.is_dir() for f in folders.checkpoint_files(path)]
    files.check_output(report.output, [*mix.protected, *inside, *paths], options.force)
    if keeps := _keeps_container(paths[0], report.output, options):
        blends = _every_model(paths, shares, options, context)
    else:
        blends = [Blend(_opened(paths, options, report), shares, newest, False, context)]
    files.check_output(report.output, (f for s in blends[0].sources for f in s.files), True)
    _start(blends, context)
    if keeps:
        writing.write_container(blends, report)
    else:
        writing.write_weights(blends[0], report, folds)
    for blend in blends:
        blend.report_counts()


def _to_folder(mix: runs.Mix, options: Arguments, context: Context) -> None:
    report, output = context.report, context.report.output
    paths, shares = mix.paths[::-1], mix.shares[::-1]  # the newest gives what is not averaged
    averages = folders.shared_averages(paths)
    found = [folders.weights_of(path, averages) for path in paths]
    newest = found[0]
    folders.check_output(output, mix.protected, options.force)
    for path, own in zip(paths, found, strict=True):
        if odd := own.weights.keys() ^ newest.weights.keys():
            raise ValueError(f"Only one of {path} and {paths[0]} has {min(odd)}. Average one kind.")
    blends = {
        place: Blend(
            _opened([own.weights[place] for own in found], options, report),
            shares,
            0,
            True,
            context,
        )
        for place in newest.weights
    }
    parts = [
        writing.Shards(blend, place, options.keep_container is not False)
        for place, blend in blends.items()
    ]
    # Configs and tokenizers must cover every token.
    sizes = [
        sum(vocabularies.size_of(b.sources[at]) for b in blends.values())
        for at in range(len(paths))
    ]
    template, others = paths[sizes.index(max(sizes))], found[sizes.index(max(sizes))].others
    planned = {*others, *(file for part in parts for file in part.files)}
    folders.check_nothing_is_lost(output, planned)
    _start(list(blends.values()), context)
    with atomic_folder(output) as scratch:
        for name in planned:
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
        for name in others:
            shutil.copyfile(template / name, scratch / name)
        for part in parts:
            part.write(scratch, report, context.watcher)
        folders.check_nothing_is_lost(output, planned)  # that may have taken minutes
    for blend in blends.values():
        blend.report_counts()
    if others:
        report.notes.append(f"Copied {len(others)} other files from {template}")
    leave_out(report, newest.left_out, "training state, or other weights")
    report.notes.append(f"Wrote {output}")
