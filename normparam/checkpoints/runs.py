"""Which checkpoints to take, by their order or their scores, and in what shares."""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from torch import Tensor

from normparam._checks import Argument, Message, listed
from normparam.checkpoints import files, folders, snapshots
from normparam.checkpoints.inputs import Source
from normparam.checkpoints.report import Report, leave_out
from normparam.checkpoints.unpickling import children
from normparam.weights.mean import shares

_NUMBER = r"(\d+(?:\.\d+)?)([kmb](?![a-z\d]))?"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_STEP = r"steps?|(?<![a-z])(?:iter(?:ation)?s?|updates?)"
_EPOCH = r"epochs?|(?<![a-z])ep"
_SCORE = re.compile(
    rf"(?<![a-z])(?!(?:{_STEP}|{_EPOCH}|checkpoint|ckpt)=)[a-z]+\d*=-?{_NUMBER}(e-?\d+)?"
    r"|-v\d+(?=\.ckpt)"  # Lightning gives a freed version number to a later file
)
# kohya calls a run "last", unless it is given a name.
_ROLE = re.compile(
    r"(?<![a-z])(best|last(?!-(step)?\d{6})|latest|final|avg|averaged?|mean|soup)(?![a-z])"
)
Key = tuple[Fraction, ...]


class Order(NamedTuple):
    placed: list[int]
    """Indices, oldest first. They are as given where `doubt` is set, or no path has a number."""
    unplaced: list[int]
    doubt: str | None
    """Why the order of the placed ones is not known."""
    numbered: bool


def _names(paths: Sequence[Path]) -> list[str]:
    """Each path below the folders that all of them share, in lower case."""
    parts = [Path(os.path.abspath(path)).parts for path in paths]
    shared = len(os.path.commonprefix([each[:-1] for each in parts]))  # noqa: RUF071
    return ["/".join(each[shared:]).lower() for each in parts]


def _whole(found: Iterable[tuple[str, str]]) -> Key:
    """1.5m is a whole number, and a score such as 0.25 is not."""
    return tuple(Fraction(n) * _UNITS[unit] for n, unit in found if unit or "." not in n)


def _numbers(name: str) -> Key:
    """The whole numbers, but for scores such as `acc=91`."""
    return _whole(re.findall(_NUMBER, _SCORE.sub("", name)))


def _labelled(label: str, name: str) -> Key:
    """The last number with this label. In `8epochs_91` that is the one that touches it."""
    patterns = (
        rf"(?<![a-z\d.=]){_NUMBER}(?:{label})(?![a-z\d=])",
        rf"(?:{label})[-_= ]?{_NUMBER}",
        rf"{_NUMBER}[-_]?(?:{label})(?![a-z])",
    )
    return next(filter(None, (_whole(re.findall(each, name))[-1:] for each in patterns)), ())


def _keys(names: Sequence[str]) -> list[Key]:
    """What to sort each by. It is empty for one that cannot be placed."""
    steps, epochs = ([_labelled(label, name) for name in names] for label in (_STEP, _EPOCH))
    if any(steps):
        return steps
    numbers = list(map(_numbers, names))
    if len(set(filter(None, epochs))) > 1:
        return [epoch and epoch + own for epoch, own in zip(epochs, numbers, strict=True)]
    differing = set(filter(None, numbers))
    shared = len(os.path.commonprefix(list(differing))) if len(differing) > 1 else 0  # noqa: RUF071
    return [own[shared:] for own in numbers]


def _doubt(names: Sequence[str], keys: Sequence[Key], placed: Sequence[int]) -> tuple[int, ...]:
    """Two neighbours whose order the numbers do not settle, or contradict."""
    for old, new in itertools.pairwise(placed):
        epochs = [_labelled(_EPOCH, names[at]) for at in (old, new)]
        is_tie = keys[new][: len(keys[old])] == keys[old] and names[old] != names[new]
        if is_tie or (all(epochs) and epochs[0] > epochs[1]):
            return old, new
    return ()


def order_of(paths: Sequence[Path]) -> Order:
    """Sort by the number labelled step, else epoch, else by the whole numbers that differ."""
    names, given = _names(paths), list(range(len(paths)))
    plain = [at for at in given if not _ROLE.search(names[at])]
    counted = plain if any(_numbers(names[at]) for at in plain) else given
    found = dict(zip(counted, _keys([names[at] for at in counted]), strict=True))
    keys = [found.get(at, ()) for at in given]
    if len({re.sub(r"\d", "", name) for name in names}) < len(set(names)) and not any(keys):
        return Order(given, [], f"{listed(paths, 2)} differ in no whole number", False)
    if not any(keys) or len(set(names)) == 1:
        return Order(given, [], None, any(keys))
    placed = [at for at in given if keys[at]]
    unplaced = [at for at in given if not keys[at]]
    in_time = sorted(placed, key=keys.__getitem__)
    if pair := _doubt(names, keys, in_time):
        first, second = (paths[at] for at in pair)
        return Order(placed, unplaced, f"the names do not put {first} and {second} in order", True)
    return Order(in_time, unplaced, None, True)


def scheme_of(path: Path) -> tuple[str, int]:
    """What the names that one loop writes have in common."""
    name = path.name.lower()
    return re.sub(rf"{_NUMBER}|[\W_]|(?<==)(nan|inf)", "", name), len(_numbers(name))


_WORD = r"[a-z][a-z\d@]*"
_NAMED = re.compile(
    rf"((?:{_WORD}(?:-\d+)?_)*{_WORD}(?:_\d+)?)=(-?(?:\d*\.?\d+(?:e[-+]?\d+)?|inf)|nan)", re.I
)


def _from_transformers(path: Path) -> Iterator[tuple[Any, Any]]:
    """Its history holds all the run so far, so only the rows of its own step count."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        state = files.read_json(path / "trainer_state.json")
        for row in state["log_history"]:
            yield from row.items() if row.get("step") == state["global_step"] else ()


def _from_lightning(path: Path) -> Iterator[tuple[Any, Any]]:
    """A `current_score` may be an earlier file's, so only a score under this file's name counts."""
    if path.is_file() and not files.is_safetensors(path) and not files.shard_paths(path):
        for _, state in children(dict(children(files.load(path))).get("callbacks")):
            own = dict(children(state))
            for name, score in children(own.get("best_k_models")):
                if PureWindowsPath(str(name)).name == path.resolve().name:  # either separator
                    yield own.get("monitor"), score


def scores_of(path: Path) -> dict[str, float]:
    """By metric. A recorded score wins over a name's, which is rounded."""
    found = {name: float(value) for name, value in _NAMED.findall(path.name)}
    for name, value in (*_from_transformers(path), *_from_lightning(folders.located(path))):
        is_number = isinstance(value, int | float) or (
            isinstance(value, Tensor) and value.numel() == 1
        )
        if isinstance(name, str) and is_number:
            found[name] = float(value)
    return found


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


class Wanted(NamedTuple):
    """The arguments of `average` that choose the checkpoints and their shares."""

    last: int | None
    best: int | None
    lowest: str | None
    highest: str | None
    weights: Sequence[float] | None
    ema: float | None
    trust_dcp: bool


def _has_weights(folder: Path) -> bool:
    try:
        found = folders.survey(folder, folders.shared_averages([folder]))
        return bool(found.weights or folders.checkpoint_files(folder))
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


def _checkpoints_in(run: Path, by_score: bool, report: Report) -> list[Path]:
    """Those of a run's folder; none if it is itself one checkpoint."""
    if any(snapshots.METADATA in files.metadata_of(p) for p in run.glob("*.safetensors")):
        width = Argument("width", 0.08)
        raise ValueError(Message(f"{run} holds snapshots, which need a width, as in ", width, "."))
    below = sorted(p for p in run.iterdir() if p.is_dir() and not p.name.startswith("."))
    found = next(filter(None, _series(run, below)), [])
    rest = [*folders.checkpoint_files(run), *filter(_has_weights, below)] if found else []
    rest = [path for path in rest if path not in found]
    if by_score:  # which needs no order. A link is its target again.
        return [*{path.resolve(): path for path in (*rest, *found)}.values()]
    schemes = {scheme_of(path): path.name for path in _numbered(found)}
    if len(schemes) > 1:
        raise ValueError(
            f"{run} numbers its checkpoints in more than one way: {listed(schemes.values(), 3)}. "
            "List the ones to average."
        )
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


def _moving(ema: float, count: int) -> list[float]:
    """The shares of a moving average that starts as the oldest."""
    given = [ema ** (count - 1 - n) * (1 - ema if n else 1) for n in range(count)]
    if count > 1 and given[0] > 0.5:
        most = int(100 * 0.5 ** (1 / (count - 1))) / 100
        raise ValueError(
            Message(
                Argument("ema", ema),
                f" would give the oldest checkpoint {given[0]:.1%} of the mean: beta is per "
                "checkpoint, not per step. For checkpoints k steps apart, pass a step's beta to "
                f"the power k. For these {count}, it can be {most} at most.",
            )
        )
    return given


def _open(path: Path, trust_dcp: bool) -> None:
    path = folders.located(path)
    for each in folders.weights_of(path).weights.values() if path.is_dir() else [path]:
        if not (source := Source(each, trust_dcp)).stored:
            files.load(source.path)


def _newest_whole(paths: Sequence[Path], wanted: Wanted, report: Report) -> list[Path]:
    """Without those that cannot be read. Any that are older than the last few are not tried."""
    whole: list[Path] = []
    errors = []
    for path in reversed(paths):
        try:
            if wanted.last is None or len(whole) < wanted.last:
                _open(path, wanted.trust_dcp)
            whole.append(path)
        except files.UnreadableError as error:
            errors.append(error)
            leave_out(report, [path], f"it cannot be read: {str(error).partition('. ')[0]}")
    if not whole:
        raise errors[0]
    return whole[::-1]


def _best(paths: Sequence[Path], wanted: Wanted, report: Report) -> dict[int, float]:
    """The scores of the best of `paths`, by index. Of equal ones, the newest wins."""
    metric, sign = (wanted.lowest, -1) if wanted.highest is None else (wanted.highest, 1)
    found = list(map(scores_of, paths))
    if not any(metric in each for each in found):
        names = listed(sorted({name for each in found for name in each}), 40)
        fix = f"Choose among: {names}." if names else "Put metric=value in their names."
        raise ValueError(f"None of the {len(paths)} checkpoints has a score for {metric}. {fix}")
    scores = {at: each.get(metric or "", math.nan) for at, each in enumerate(found)}
    for at, each in enumerate(found):
        if "step" in each and metric in each and each in found[at + 1 :]:
            leave_out(report, [paths[at]], "another has its step and its scores")
            del scores[at]
    # Lightning stores a NaN as an infinity.
    leave_out(report, (paths[at] for at in scores if not math.isfinite(scores[at])), f"no {metric}")
    ranked = sorted((sign * score, at) for at, score in scores.items() if math.isfinite(score))
    if len(ranked) < (count := wanted.best or 0):
        cause = f"Only {len(ranked)} checkpoints have a score for {metric}. Pass a smaller "
        raise ValueError(Message(cause, Argument("best"), "."))
    for _, at in ranked[:-count][::-1]:
        leave_out(report, [paths[at]], f"{metric} {scores[at]:.6g} is not among the best {count}")
    return {at: scores[at] for at in sorted(at for _, at in ranked[-count:])}


def choose(typed: Sequence[Path], wanted: Wanted, report: Report) -> Mix:
    """The checkpoints that have a share. Files stay as typed, unless their order in time counts."""
    last, weights, ema = wanted.last, wanted.weights, wanted.ema
    for path in typed:
        if not path.exists():
            raise ValueError(f"{path} does not exist. Pass a checkpoint.")
    by_score = wanted.best is not None and last is None and ema is None and weights is None
    is_run = len(typed) == 1 and typed[0].is_dir()
    in_run = _checkpoints_in(typed[0], by_score, report) if is_run else []
    paths = in_run or list(typed)
    order = order_of(paths)
    if in_run and not order.numbered:
        order = order._replace(doubt=order.doubt or f"the files of {typed[0]} have no numbers")
    needs = {"last": last, "ema": ema, "weights": weights if in_run else None}
    for name in (name for name, value in needs.items() if value is not None):
        _require_order(paths, order, Argument(name))
    taken = list(range(len(paths))) if order.unplaced else order.placed
    taken = [*order.unplaced, *order.placed] if by_score else taken
    if in_run:
        whole = set(_newest_whole([paths[at] for at in taken], wanted, report))
        taken = [at for at in taken if paths[at] in whole]
    if last is not None:
        if last > len(taken):
            cause = f"There are {len(taken)} checkpoints, not {last}. Pass a smaller "
            raise ValueError(Message(cause, Argument("last"), "."))
        leave_out(report, (paths[at] for at in taken[:-last]), f"not among the last {last}")
        taken = taken[-last:]
    scores = {}
    if wanted.best is not None:
        best = _best([paths[at] for at in taken], wanted, report)
        taken = list(scores := {taken[at]: score for at, score in best.items()})
    if ema is not None:
        given = dict(zip(taken, shares(_moving(ema, len(taken)), len(taken)), strict=True))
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
    report.inputs, report.shares = [paths[at] for at in taken], [given[at] for at in taken]
    report.scores = [scores[at] for at in taken] if scores else None
    return Mix(report.inputs, report.shares, taken.index(newest), paths)
