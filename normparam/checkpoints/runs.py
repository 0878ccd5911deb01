"""Which checkpoints to take, from a run's folder or a list, and in what shares."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from normparam._messages import Argument, Message, listed
from normparam.checkpoints import files, folders, snapshots
from normparam.checkpoints.ordering import Order, order_of, scheme_of
from normparam.checkpoints.report import Report, leave_out
from normparam.weights.mean import shares

# These show that the files or folders beside them are the parts of one checkpoint.
_OF_PARTS = re.compile(r"model_index\.json|modules\.json|random_states_\d+\.pkl")
_ONE_MODEL = re.compile(
    r"((diffusion_)?pytorch_|adapter_)?model(\.[a-z]\w*)?\.(safetensors|bin)(\.index.*json)?"
    r"|pytorch_lora_weights\..*|\.metadata"
)


class Mix(NamedTuple):
    paths: list[Path]
    shares: list[float]
    newest: int
    """An index. Where the order is not known, that of the last one."""
    protected: list[Path]
    """What the output must not replace: all that was typed, and all of a run's checkpoints."""


def _has_weights(folder: Path) -> bool:
    try:
        return bool(folders.survey(folder).weights or folders.checkpoint_files(folder))
    except ValueError:
        return True  # they are incomplete, which is told if the folder is taken


def _numbered(paths: list[Path]) -> list[Path]:
    order = order_of(paths) if paths else None
    return [paths[at] for at in order.placed] if order and order.numbered else []


def _series(run: Path, below: list[Path]) -> Iterator[list[Path]]:
    """What could be the checkpoints of `run`. The first list that is not empty is."""
    usual = [path for path in below if folders.NUMBERED.fullmatch(path.name)]
    yield usual if any(map(_has_weights, usual)) else []
    names = [path.name for path in run.iterdir()]
    if any(map(_OF_PARTS.fullmatch, names)):
        return
    is_model = any(map(_ONE_MODEL.fullmatch, names))
    own = folders.checkpoint_files(run)
    found = max(_numbered(own), _numbered(list(filter(_has_weights, below))), key=len)
    yield found if found[1:] or (own[1:] and not is_model) else []
    yield own if len(own) > 1 and not is_model else []


def _checkpoints_in(run: Path, report: Report) -> list[Path]:
    """Those of a run's folder; none if it is itself one checkpoint."""
    if any(snapshots.METADATA in files.metadata_of(p) for p in run.glob("*.safetensors")):
        width = Argument("width", 0.08)
        raise ValueError(Message(f"{run} holds snapshots, which need a width, as in ", width, "."))
    below = sorted(p for p in run.iterdir() if p.is_dir() and not p.name.startswith("."))
    found = next(filter(None, _series(run, below)), [])
    schemes = {scheme_of(path): path.name for path in _numbered(found)}
    if len(schemes) > 1:
        raise ValueError(
            f"{run} numbers its checkpoints in more than one way: {listed(schemes.values(), 3)}. "
            "List the ones to average."
        )
    if taken := set(found):
        rest = [path for path in folders.checkpoint_files(run) if path not in taken]
        rest += [path for path in below if path not in taken and _has_weights(path)]
        leave_out(report, rest, "no place in the run's order")
    return found


def _require_order(paths: Sequence[Path], order: Order, needed_by: Argument) -> None:
    doubt = order.doubt
    if order.unplaced:
        doubt = f"{listed(paths[at] for at in order.unplaced)} cannot be placed among the others"
    if doubt:
        raise ValueError(
            Message(
                needed_by,
                f" needs the checkpoints' order, but {doubt}. List only the ones to average, and "
                "give any shares with ",
                Argument("weights"),
                ".",
            )
        )


def _moving(ema: float, count: int, report: Report) -> list[float]:
    """The shares of a moving average that starts as the oldest."""
    given = [ema ** (count - 1 - n) * (1 - ema if n else 1) for n in range(count)]
    if count > 1 and given[0] > 0.5:
        report.warnings.append(
            Message(
                Argument("ema", ema),
                f" gives the oldest checkpoint {given[0]:.1%} of the mean: beta is per checkpoint, "
                "not per step. For checkpoints k steps apart, pass a step's beta to the power k.",
            )
        )
    return given


def choose(
    typed: Sequence[Path],
    last: int | None,
    weights: Sequence[float] | None,
    ema: float | None,
    report: Report,
) -> Mix:
    """The checkpoints that have a share. Files stay as typed, unless their order in time counts."""
    for path in typed:
        if not path.exists():
            raise ValueError(f"{path} does not exist. Pass a checkpoint.")
    in_run = _checkpoints_in(typed[0], report) if len(typed) == 1 and typed[0].is_dir() else []
    paths = in_run or list(typed)
    order = order_of(paths)
    if in_run and not order.numbered:
        order = order._replace(doubt=order.doubt or f"the files of {typed[0]} have no numbers")
    needs = {"last": last, "ema": ema, "weights": weights if in_run else None}
    for name in (name for name, value in needs.items() if value is not None):
        _require_order(paths, order, Argument(name))
    in_time = list(range(len(paths))) if order.unplaced else order.placed
    if last is not None and last > len(paths):
        cause = f"There are {len(paths)} checkpoints, not {last}. Pass a smaller "
        raise ValueError(Message(cause, Argument("last"), "."))
    older, taken = in_time[: -(last or len(paths))], in_time[-(last or len(paths)) :]
    leave_out(report, (paths[at] for at in older), f"not among the last {last}")
    if ema is not None:
        given = dict(zip(taken, shares(_moving(ema, len(taken), report), len(taken)), strict=True))
    else:  # each weight stays with the path that it was typed for
        owners = taken if in_run else sorted(taken)
        given = dict(zip(owners, shares(weights, len(taken)), strict=True))
    leave_out(report, (paths[at] for at in taken if not given[at]), "a share of 0")
    taken = [at for at in taken if given[at]]
    newest = taken[-1]
    if not in_run and last is None and ema is None and not all(p.is_dir() for p in paths):
        taken.sort()
    if len(paths) == 1 and typed[0].is_dir():
        report.warnings.append(
            f"{paths[0]} is the only checkpoint found, so the output is a copy of it. If there "
            "are more, list them."
        )
    chosen = [paths[at] for at in taken]
    return Mix(chosen, [given[at] for at in taken], taken.index(newest), paths)
