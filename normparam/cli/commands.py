"""The three commands: inspect, fold and average."""

from __future__ import annotations

import contextlib
import io
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

import normparam
from normparam._checks import text_of
from normparam.checkpoints import averaging, files, folders, trainer_file
from normparam.checkpoints.files import atomically
from normparam.checkpoints.inputs import Choice, Input
from normparam.cli import display
from normparam.diagnostics import plots
from normparam.weights.converting import Dims, folded_items

_PATH = click.Path(path_type=Path, readable=False)
_COUNT = click.IntRange(min=1)


@contextlib.contextmanager
def _one_line() -> Iterator[None]:
    """Turn what a bad file or option raises into a one-line error."""
    try:
        yield
    except (ValueError, TypeError, LookupError, OSError, ImportError, RuntimeError) as error:
        raise click.ClickException(display.line(text_of(error))) from error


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


def _opened(path: Path, choice: Choice) -> Input:
    if parts := folders.part_of([folders.located(path)], choice.key):
        path, choice = parts[0], choice._replace(key=None)
    return trainer_file.opened(folders.one_model(path), choice)[0]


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
        click.option("--key", help="Take one model out of a checkpoint that holds several."),
    ):
        function = option(function)
    return function


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(normparam.__version__)
def command() -> None:
    """Inspect, fold and average torch and safetensors checkpoints, without the model's code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that its encoding lacks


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
    source = _opened(file, Choice(**choice))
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
    model = _opened(source, Choice(**choice))
    files.check_output(output, model.files, force)
    with files.about(source):
        folded = dict(folded_items(model.read(), None, dims))
    files.save(folded, output)
    display.say(f"Wrote {len(folded)} tensors to {output}", *model.note())


@command.command()
@click.argument("inputs", metavar="CHECKPOINTS...", type=_PATH, nargs=-1, required=True)
@click.option("-o", "--output", type=_PATH, required=True, help="The file or folder to write.")
@click.option("--last", type=_COUNT, metavar="N", help="Take only the N newest.")
@click.option(
    "--best", type=_COUNT, metavar="N", help="Take only the N best, by one of the next two."
)
@click.option("--lowest", metavar="METRIC", help="With --best: such as eval_loss.")
@click.option("--highest", metavar="METRIC", help="With --best: such as eval_accuracy.")
@click.option("--weights", callback=_parse_weights, metavar="W1,W2,...", help="One for each.")
@click.option(
    "--ema", type=float, metavar="BETA", help="A moving average, with BETA for each checkpoint."
)
@click.option("--rank", type=_COUNT, metavar="R", help="For LoRA: the nearest adapter of rank R.")
@click.option(
    "--skip",
    multiple=True,
    metavar="GLOB",
    help="Leave these tensors out of the mean, and keep the newest input's. Repeat it for more.",
)
@click.option(
    "--keep-container/--no-keep-container",
    default=None,
    help="By default the output opens as the inputs do. Else it is one model's plain weights.",
)
@click.option("--width", type=float, help="Post-hoc EMA of this width, from one snapshot folder.")
@click.option("--step", type=int, help="With --width: the step to end at. The last by default.")
@click.option("--allow-missing", is_flag=True, help="With --width: allow deleted snapshots.")
@_file_options
@_one_line()
def average(inputs: Sequence[Path], output: Path, **options: Any) -> None:
    """Write the mean of files, of checkpoint folders, or of the checkpoints in a run's folder."""
    report = averaging.run(inputs, output, averaging.Arguments(**options), display.Progress())
    display.say(*report.notes)
    for warning in report.warnings:
        click.echo(f"Warning: {display.line(warning)}", err=True)
