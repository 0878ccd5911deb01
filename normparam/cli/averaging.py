"""The `average` command: which checkpoints to take, in what shares, and where to write."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from normparam.averaging.io import snapshots
from normparam.checkpoints.atomic import atomic_folder
from normparam.checkpoints.converting import Dims
from normparam.checkpoints.mean import shares
from normparam.cli import files, folders
from normparam.cli.blending import Blend, copy_others
from normparam.cli.display import say
from normparam.cli.inputs import Choice, Input

Mix = list[tuple[Path, float]]
_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt")


def choose(
    paths: Sequence[Path], last: int | None, weights: list[float] | None, ema: float | None
) -> Mix:
    """The checkpoints, in order, each with its share."""
    if weights is not None and ema is not None:
        raise ValueError("--weights and --ema both choose the mix. Pass one of them.")
    if ema is not None and not 0 <= ema < 1:
        raise ValueError(f"--ema {ema} is not allowed. Pass a number from 0 to under 1, as in 0.8.")
    for path in paths:
        if not path.exists():
            raise ValueError(f"{path} does not exist. Pass a checkpoint.")
    if len(paths) == 1 and paths[0].is_dir():
        run, paths = paths[0], folders.checkpoints_in(paths[0]) or paths
        if any(snapshots.METADATA in files.metadata_of(p) for p in run.glob("*.safetensors")):
            raise ValueError(f"{run} holds snapshots, which need --width, such as 0.08.")
    in_time = last is not None or ema is not None or all(path.is_dir() for path in paths)
    order = folders.in_step_order(paths) if in_time else list(range(len(paths)))
    if last is not None and last > len(order):
        raise ValueError(f"There are {len(order)} checkpoints, not {last}. Pass a smaller --last.")
    order = order[-(last or 0) :]
    if ema is not None:  # it starts as the oldest
        given = [ema ** (len(order) - 1 - n) * (1 - ema if n else 1) for n in range(len(order))]
        parts = dict(zip(order, shares(given, len(order)), strict=True))
    else:  # each weight stays with the path that it was typed for
        parts = dict(zip(sorted(order), shares(weights, len(order)), strict=True))
    return [(paths[at], parts[at]) for at in order if parts[at]]


@contextlib.contextmanager
def _running(mix: Mix, blends: Sequence[Blend], rank: int | None) -> Iterator[None]:
    if rank is not None and not any(blend.factors for blend in blends):
        raise ValueError("--rank is for LoRA adapters, and these hold none. Leave it out.")
    say(f"Averaging {len(mix)} checkpoints:", *(f"  {part:<8.4g} {path}" for path, part in mix))
    console = Console(stderr=True)
    with Progress(console=console, disable=not console.is_terminal, transient=True) as progress:
        task = progress.add_task("Averaging", total=sum(blend.work() for blend in blends))
        for blend in blends:
            blend.advance = lambda size: progress.advance(task, size)
        yield
    say(*(line for blend in blends for line in blend.report()))


def write(
    mix: Mix,
    given: Sequence[Path],
    output: Path,
    choice: Choice,
    dims: Dims,
    rank: int | None,
    force: bool,
) -> None:
    """Folders give a folder, unless `output` is named as a file is. `given` is what was typed."""
    if all(path.is_dir() for path, _ in mix) and output.suffix.lower() not in _FILE_SUFFIXES:
        return _to_folder(mix, output, choice, dims, rank, force)
    sources = [Input(folders.one_model(path), choice) for path, _ in mix]
    files.check_output(
        output, [*given, *(file for source in sources for file in source.files)], force
    )
    blend = Blend(sources, [part for _, part in mix], dims, rank, rescalable=False)
    with _running(mix, [blend], rank):
        state = blend.folded()
        files.save(state, output, blend.adapter_header())
    return say(f"Wrote {len(state)} tensors to {output}")


def _to_folder(
    mix: Mix, output: Path, choice: Choice, dims: Dims, rank: int | None, force: bool
) -> None:
    paths, parts = zip(*reversed(mix), strict=True)  # the newest gives what is not averaged
    found = [folders.weights_of(path) for path in paths]
    newest = found[0]
    folders.check_output(output, paths, newest.others, force)
    for path, own in zip(paths, found, strict=True):
        if odd := own.weights.keys() ^ newest.weights.keys():
            raise ValueError(f"Only one of {path} and {paths[0]} has {min(odd)}. Average one kind.")
    blends = {
        place: Blend([Input(own.weights[place], choice) for own in found], parts, dims, rank, True)
        for place in newest.weights
    }
    with _running(mix, list(blends.values()), rank), atomic_folder(output) as scratch:
        copy_others(paths[0], newest.others, scratch)
        for place, blend in blends.items():
            blend.write(place, scratch, lambda name: say(f"Averaged {name}"))
    if newest.others:
        say(f"Copied {len(newest.others)} other files from {paths[0]}")
    if newest.left_out:
        say(f"Left out: {', '.join(map(str, newest.left_out))}")
    say(f"Wrote {output}")
