"""Which tensors of several models go into their mean, and whether the models mean the same."""

from __future__ import annotations

import contextlib
import filecmp
import glob
import re
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from torch import Tensor

from normparam._messages import Argument, Message
from normparam.checkpoints import files
from normparam.checkpoints.inputs import Input
from normparam.checkpoints.report import Report, leave_out
from normparam.weights.blending import is_blendable, is_codes
from normparam.weights.mean import first_difference

Units = dict[str, list[str]]
_MOST_GLOBS = 6
_VOCABULARIES = ("vocab.json", "added_tokens.json", "tokenizer.json")


class Skip:
    """The user's globs. It remembers which of them have matched."""

    def __init__(self, globs: Sequence[str]) -> None:
        self.globs, self.unused = globs, dict.fromkeys(globs)

    def matches(self, *names: str) -> bool:
        found = [g for g in self.globs if any(g == n or fnmatchcase(n, g) for n in names)]
        for each in found:
            self.unused.pop(each, None)
        return bool(found)

    def check_all_used(self, example: str) -> None:
        for each in self.unused:
            cause = f" matches no tensor. Give a whole name, such as {example}, or use *."
            raise ValueError(Message(Argument("skip", [each]), cause))


def _skipping(odd: Iterable[str], others: Collection[str]) -> Argument | None:
    """A few globs that match the `odd` names and none of the `others`, if there are such."""
    groups: dict[str, list[str]] = {}
    for name in odd:
        groups.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", glob.escape(name)), []).append(name)
    if len(groups) > _MOST_GLOBS or not others:
        return None
    globs: list[str] = []
    for each, names in groups.items():
        is_loose = any(fnmatchcase(other, each) for other in others)
        globs += map(glob.escape, names) if is_loose or len(names) == 1 else [each]
    return Argument("skip", globs) if len(globs) <= _MOST_GLOBS else None


def _is_index(name: str, source: Input) -> bool:
    value = source.like.get(name)
    if not isinstance(value, Tensor) or is_blendable(value):
        return False
    # GPT-2's causal mask was once stored as bytes, under the name `bias`.
    return name.endswith(".bias") or not is_codes(name.rpartition(".")[2], value)


def shared_names(
    sources: Sequence[Input], units: Sequence[Units], skipped: Collection[str], report: Report
) -> list[str]:
    """The names to average. Raises if the models differ in anything but extra integer tensors."""
    shapes = [
        {n: getattr(s.like[keys[0]], "shape", ()) for n, keys in own.items() if n not in skipped}
        for s, own in zip(sources, units, strict=True)
    ]
    everywhere = set(shapes[0]).intersection(*shapes)
    extra = {
        name: None
        for source, own in zip(sources, shapes, strict=True)
        for name in own
        if name not in everywhere and _is_index(name, source)
    }
    leave_out(report, extra, "integer tensors that only some inputs have")
    shapes = [{name: own[name] for name in own if name not in extra} for own in shapes]
    for source, own in zip(sources, shapes, strict=True):
        if difference := first_difference(shapes[0], own):
            alike = {n for n in everywhere if all(each[n] == shapes[0][n] for each in shapes)}
            odd = {name: None for each in shapes for name in each if name not in alike}
            skip = _skipping(odd, alike) if len(odd) < len(alike) else None
            fix = Message(", or pass ", skip) if skip else ""
            cause = f"{source.path} does not match {sources[0].path}: {difference}."
            raise ValueError(Message(cause, " Average one architecture", fix, "."))
    return list(shapes[0])


def _differing(sources: Sequence[Input], name: str) -> Iterable[tuple[Path, Path, Any, Any]]:
    """The JSON files called `name` beside the sources that are not the same as the first's."""
    first, *rest = (source.path.parent / name for source in sources)
    for path in rest:
        if first.is_file() and path.is_file() and not filecmp.cmp(first, path, shallow=False):
            with contextlib.suppress(ValueError):  # the mean does not need them
                yield first, path, files.read_json(first), files.read_json(path)


def _tokens(contents: dict[str, Any], name: str) -> Any:
    if name != "tokenizer.json" or not isinstance(model := contents.get("model"), dict):
        return contents
    return model.get("vocab"), contents.get("added_tokens")


def check_meanings(sources: Sequence[Input], names: Collection[str], report: Report) -> None:
    """Tell if the configs beside the models give their rows different labels or tokens."""
    for first, path, *configs in _differing(sources, "config.json"):
        ours, theirs = (config.get("id2label") for config in configs)
        if ours == theirs or not (isinstance(ours, dict) and isinstance(theirs, dict)):
            continue
        like = sources[0].like
        head = [n for n in names if getattr(like.get(n), "shape", ())[:1] == (len(ours),)]
        head = [name for name in head if "embed" not in name]
        if not head:
            continue
        skip = Argument("skip", list(map(glob.escape, head[-_MOST_GLOBS:])))
        cause = f"{path} and {first} differ in id2label, so the mean would mix classes. "
        message = Message(cause, "Reorder one model's head, or pass ", skip, " for the newest's.")
        if sorted(map(str, ours.values())) == sorted(map(str, theirs.values())):
            raise ValueError(message)
        report.warnings.append(Message(message, " If only the names differ, all is well."))
        break
    for name in _VOCABULARIES:
        for first, path, ours, theirs in _differing(sources, name):
            if _tokens(ours, name) != _tokens(theirs, name):
                cause = f"{path} and {first} have other tokens, so the mean mixes their rows. Pass "
                fix = " for the embedding and the output layer, to keep the newest's."
                report.warnings.append(Message(cause, Argument("skip"), fix))
                return
