"""The three commands: inspect, fold and average."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

import normparam
from normparam.checkpoints.atomic import atomically
from normparam.checkpoints.converting import Dims, folded_items
from normparam.checkpoints.mean import RunningMean, is_blendable, shares
from normparam.checkpoints.reading import AmbiguousAxisError
from normparam.cli import display, files, finding
from normparam.diagnostics import plots

_PATH = click.Path(path_type=Path, readable=False)


@contextlib.contextmanager
def _one_line(about: Path | None = None) -> Iterator[None]:
    """Turn what a bad file or option raises into a one-line error."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OSError, ImportError, RuntimeError) as error:
        message = str(error)
        if isinstance(error, AmbiguousAxisError):
            message = f"{error.cause} Pass --dim '{error.name}=0' or =1; the name may be a glob."
        raise click.ClickException(
            display.printable(f"{about}: {message}" if about else message)
        ) from error


def _parse_dims(_: click.Context, __: click.Parameter, given: Sequence[str]) -> Dims:
    dims = {}
    for text in given:
        name, equals, axis = text.rpartition("=")
        if not axis.strip().isdecimal():
            raise click.BadParameter(f"{text!r} is not NAME=AXIS, as in 'up.*=1'.")
        dims[name.strip() if equals else "*"] = int(axis)
    return dims


def _parse_weights(_: click.Context, __: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is not numbers with commas, as in 0.7,0.3.") from None


def _file_options(function: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--force", is_flag=True, help="Replace an output file that exists."),
        click.option("--keep-prefixes", is_flag=True, help="Keep module. and _orig_mod. in keys."),
        click.option(
            "--dim",
            "dims",
            multiple=True,
            callback=_parse_dims,
            metavar="NAME=AXIS",
            help="The axis that a weight was normalized along: 1 for a transposed convolution. "
            "NAME may be a glob. Repeat it for more; the first match wins.",
        ),
        click.option("--key", help="Which model, in a file that holds several."),
    ):
        function = option(function)
    return function


def _read(path: Path, key: str | None, keep_prefixes: bool) -> tuple[str, dict[str, Any]]:
    contents = files.load(path)
    with _one_line(path):
        name, state = finding.find_model(contents, key)
        return name, state if keep_prefixes else finding.without_wrappers(state)


def _check_output(output: Path, inputs: Sequence[Path], force: bool) -> None:
    shards = [shard for path in inputs for shard in files.shard_paths(path)]
    files.check_output(output, [*inputs, *shards], force)


def _write(state: dict[str, Any], output: Path) -> None:
    files.save(state, output)
    click.echo(display.printable(f"Wrote {len(state)} tensors to {output}"))


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(normparam.__version__)
def command() -> None:
    """Inspect, fold and average torch and safetensors checkpoints, without the model's code."""


@command.command()
@click.argument("file", type=_PATH)
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
@click.option("--plot", type=_PATH, metavar="IMAGE", help="Also draw norm over estimate, by layer.")
@_file_options
@_one_line()
def inspect(
    file: Path,
    as_json: bool,
    plot: Path | None,
    key: str | None,
    dims: Dims,
    keep_prefixes: bool,
    force: bool,
) -> None:
    """Show the layout, and each layer's stored estimate beside its true norm."""
    if plot is not None:
        _check_output(plot, [file], force)
    name, state = _read(file, key, keep_prefixes)
    with _one_line(file):
        facts = display.describe(state, name, dims)
    if plot is not None:
        ratios = {
            display.printable(row["name"]): row["true_norm"] / row["stored_estimate"]
            for row in facts["layers"]
            if row["stored_estimate"] and row["true_norm"] is not None
        }
        if not ratios:
            raise ValueError(f"{file} stores no norm estimate to plot. Leave out --plot.")
        with atomically(plot) as scratch:
            plots.estimates_against_norms(ratios).savefig(scratch, format=plot.suffix[1:] or "png")
    if as_json:
        click.echo(json.dumps(facts, indent=2))
    else:
        display.show(facts)


@command.command()
@click.argument("source", metavar="IN", type=_PATH)
@click.argument("output", metavar="OUT", type=_PATH)
@_file_options
@_one_line()
def fold(
    source: Path, output: Path, key: str | None, dims: Dims, keep_prefixes: bool, force: bool
) -> None:
    """Write plain weights: the ones that the saved layers applied."""
    _check_output(output, [source], force)
    _, state = _read(source, key, keep_prefixes)
    with _one_line(source):
        folded = dict(folded_items(state, None, dims))
    _write(folded, output)


def _mean_of_files(
    paths: Sequence[Path], parts: Sequence[float], key: str | None, dims: Dims, keep_prefixes: bool
) -> dict[str, Any]:
    signs: set[str] = set()
    mean = RunningMean(signs)
    dtypes: dict[str, torch.dtype] = {}
    extras: dict[str, Any] = {}

    def tensors(path: Path) -> Iterator[tuple[str, Tensor]]:
        _, state = _read(path, key, keep_prefixes)
        with _one_line(path):
            for name, value in folded_items(state, None, dims):
                if not isinstance(value, Tensor):
                    extras.setdefault(name, value)
                    continue
                indices = state.get(f"{name[:-1]}h") if name.rpartition(".")[2] == "s" else None
                if isinstance(indices, Tensor) and not is_blendable(indices):  # a count sketch
                    signs.add(name)
                dtypes[name] = torch.promote_types(dtypes.get(name, value.dtype), value.dtype)
                yield name, value

    console = Console(stderr=True)
    used = [(path, part) for path, part in zip(paths, parts, strict=True) if part]
    for path, part in track(used, "Averaging", console=console, disable=not console.is_terminal):
        mean.add(tensors(path), part, str(path))
    return {name: mean.mean.pop(name).to(dtype) for name, dtype in dtypes.items()} | extras


@command.command()
@click.argument("inputs", metavar="FILES...", type=_PATH, nargs=-1, required=True)
@click.option("-o", "--output", type=_PATH, required=True, help="The file to write.")
@click.option("--weights", callback=_parse_weights, metavar="W1,W2,...", help="One for each file.")
@click.option("--width", type=float, help="Post-hoc EMA of this width, from one snapshot folder.")
@click.option("--step", type=int, help="With --width: the step to end at. The last by default.")
@click.option("--allow-missing", is_flag=True, help="With --width: allow deleted snapshots.")
@_file_options
@_one_line()
def average(
    inputs: Sequence[Path],
    output: Path,
    weights: list[float] | None,
    width: float | None,
    step: int | None,
    allow_missing: bool,
    key: str | None,
    dims: Dims,
    keep_prefixes: bool,
    force: bool,
) -> None:
    """Write the mean of the files' applied weights, or a post-hoc EMA from a snapshot folder."""
    if width is None:
        if step is not None or allow_missing or inputs[0].is_dir():
            raise ValueError(
                "A snapshot folder, --step and --allow-missing need --width, such as 0.08."
            )
        parts = shares(weights, len(inputs))
        _check_output(output, inputs, force)
        return _write(_mean_of_files(inputs, parts, key, dims, keep_prefixes), output)
    if len(inputs) > 1 or weights or key or dims or keep_prefixes:
        raise ValueError(
            "--width takes one snapshot folder. Leave out other files and their options."
        )
    folder = inputs[0]
    files.check_output(output, folder.glob("*.safetensors"), force)
    if output.suffix == ".safetensors" and folder.is_dir() and output.parent.samefile(folder):
        raise ValueError(f"{output} would be mistaken for a snapshot. Write it to another folder.")
    state = normparam.posthoc.reconstruct(folder, width, step=step, allow_missing=allow_missing)
    return _write(state, output)
