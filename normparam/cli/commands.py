"""The three commands: inspect, fold and average."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

import normparam
from normparam.checkpoints.atomic import atomically
from normparam.checkpoints.converting import Dims, folded_items
from normparam.checkpoints.reading import AmbiguousAxisError
from normparam.cli import averaging, display, files, folders
from normparam.cli.inputs import Choice, Input
from normparam.diagnostics import plots

_PATH = click.Path(path_type=Path, readable=False)
_COUNT = click.IntRange(min=1)


@contextlib.contextmanager
def _one_line() -> Iterator[None]:
    """Turn what a bad file or option raises into a one-line error."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OSError, ImportError, RuntimeError) as error:
        message, about = str(error), getattr(error, "about", None)
        if isinstance(error, AmbiguousAxisError):
            message = f"{error.cause} Pass --dim '{error.name}=0' or =1; the name may be a glob."
        named = about is None or message.startswith(f"{about} ")
        raise click.ClickException(
            display.printable(message if named else f"{about}: {message}")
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
        click.option("--force", is_flag=True, help="Replace an output that exists."),
        click.option(
            "--trust-dcp",
            is_flag=True,
            help="Read distributed checkpoints, whose metadata is a pickle that can run code.",
        ),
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


def _write(state: dict[str, Any], output: Path) -> None:
    files.save(state, output)
    display.say(f"Wrote {len(state)} tensors to {output}")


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
    file: Path, as_json: bool, plot: Path | None, dims: Dims, force: bool, **choice: Any
) -> None:
    """Show the layout, and each layer's stored estimate beside its true norm."""
    source = Input(folders.one_model(file), Choice(**choice))
    if plot is not None:
        files.check_output(plot, source.files, force)
    with files.about(file):
        facts = display.describe(source.read(), source.name, dims)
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
def fold(source: Path, output: Path, dims: Dims, force: bool, **choice: Any) -> None:
    """Write plain weights: the ones that the saved layers applied."""
    model = Input(folders.one_model(source), Choice(**choice))
    files.check_output(output, model.files, force)
    with files.about(source):
        folded = dict(folded_items(model.read(), None, dims))
    _write(folded, output)
    display.say(*model.note())


@command.command()
@click.argument("inputs", metavar="CHECKPOINTS...", type=_PATH, nargs=-1, required=True)
@click.option("-o", "--output", type=_PATH, required=True, help="The file or folder to write.")
@click.option("--last", type=_COUNT, metavar="N", help="Take only the N with the highest steps.")
@click.option("--weights", callback=_parse_weights, metavar="W1,W2,...", help="One for each.")
@click.option("--ema", type=float, metavar="BETA", help="A moving average, in the order of steps.")
@click.option("--rank", type=_COUNT, metavar="R", help="For LoRA: the nearest adapter of rank R.")
@click.option("--width", type=float, help="Post-hoc EMA of this width, from one snapshot folder.")
@click.option("--step", type=int, help="With --width: the step to end at. The last by default.")
@click.option("--allow-missing", is_flag=True, help="With --width: allow deleted snapshots.")
@_file_options
@_one_line()
def average(
    inputs: Sequence[Path],
    output: Path,
    last: int | None,
    weights: list[float] | None,
    ema: float | None,
    rank: int | None,
    width: float | None,
    step: int | None,
    allow_missing: bool,
    dims: Dims,
    force: bool,
    **choice: Any,
) -> None:
    """Write the mean of files, of checkpoint folders, or of the checkpoints in a run's folder."""
    if width is None:
        if step is not None or allow_missing:
            raise ValueError("--step and --allow-missing need --width, such as 0.08.")
        mix = averaging.choose(inputs, last, weights, ema)
        return averaging.write(mix, inputs, output, Choice(**choice), dims, rank, force)
    if inputs[1:] or last or weights or ema is not None or rank or dims or any(choice.values()):
        raise ValueError(
            "--width takes one snapshot folder. Leave out other files and their options."
        )
    folder = inputs[0]
    files.check_output(output, folder.glob("*.safetensors"), force)
    if output.suffix == ".safetensors" and folder.is_dir() and output.parent.samefile(folder):
        raise ValueError(f"{output} would be mistaken for a snapshot. Write it to another folder.")
    state = normparam.posthoc.reconstruct(folder, width, step=step, allow_missing=allow_missing)
    return _write(state, output)
