"""What the configs and tokenizers beside several models say of their rows: tokens, labels, ties."""

from __future__ import annotations

import contextlib
import filecmp
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from normparam.checkpoints import files
from normparam.checkpoints.inputs import Input
from normparam.checkpoints.unpickling import children

CONFIG = "config.json"
TIE = "tie_word_embeddings"
_VOCABULARIES = ("vocab.txt", "vocab.json", "added_tokens.json", "tokenizer.json")
_PIECES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm")


def _json(path: Path) -> dict[str, Any]:
    with contextlib.suppress(ValueError, OSError):  # the mean does not need it
        return files.read_json(path)
    return {}


def config_of(source: Input) -> dict[str, Any]:
    """With the settings of its language model at the top."""
    config = _json(source.path.parent / CONFIG)
    return (inner if isinstance(inner := config.get("text_config"), dict) else {}) | config


def size_of(source: Input) -> int:
    """How many tokens its config gives it; 0 if it says nothing."""
    return size if isinstance(size := config_of(source).get("vocab_size"), int) else 0


def _shape(source: Input, name: str) -> tuple[int, ...]:
    return tuple(getattr(source.like.get(name), "shape", ()))


def restore_ties(sources: Sequence[Input]) -> bool:
    """Give each tied model the head that only the others store. Returns whether any is untied."""
    every = {name: source for source in sources for name in source.like}
    if all(len(source.like) == len(every) for source in sources):
        return len({config_of(source).get(TIE) is False for source in sources}) > 1
    for source in sources:
        size, own = size_of(source), list(source.like)
        for name, other in every.items() if size and config_of(source).get(TIE, True) else ():
            if name not in source.like and (shape := _shape(other, name))[:1] == (size_of(other),):
                twins = [key for key in own if _shape(source, key) == (size, *shape[1:])]
                if len(twins) == 1:
                    source.tie(name, twins[0])
    return any(config_of(source).get(TIE) is False for source in sources)


def grown(sources: Sequence[Input]) -> dict[str, Sequence[int]]:
    """The largest shape of each tensor whose shapes differ only as the vocabularies' sizes do."""
    sizes, found = [size_of(source) for source in sources], {}
    for name in sources[0].like if len(set(sizes)) > 1 and all(sizes) else ():
        shapes = [_shape(source, name) for source in sources]
        axes = [list(axis) for axis in zip(*shapes, strict=False) if len(set(axis)) > 1]
        if axes == [sizes] and len(set(map(len, shapes))) == 1:
            found[name] = max(shapes)
    return dict(found)


def _entries(folder: Path) -> Iterator[tuple[Any, Any]]:
    if (folder / "vocab.txt").is_file():
        yield from enumerate((folder / "vocab.txt").read_text("utf-8-sig", "replace").split("\n"))
    whole = _json(folder / "tokenizer.json")
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        for table in (_json(folder / "vocab.json"), _json(folder / "added_tokens.json")):
            yield from ((at, token) for token, at in table.items())
        yield from ((each["id"], each["content"]) for each in whole["added_tokens"] or ())
        if isinstance(table := whole["model"]["vocab"], dict):
            yield from ((at, token) for token, at in table.items())
        else:
            yield from enumerate(token for token, _ in table)


def _differ(first: Path, other: Path, names: Sequence[str]) -> list[str]:
    pairs = ((name, first / name, other / name) for name in names)
    return [n for n, a, b in pairs if a.is_file() and b.is_file() and not filecmp.cmp(a, b, False)]


def _tokenizer_of(source: Input) -> Path:
    """A pipeline keeps `tokenizer_2` beside `text_encoder_2`."""
    folder = source.path.parent
    return (
        folder.parent / re.sub("^text_encoder", "tokenizer", folder.name) if folder.name else folder
    )


def _check_tokens(sources: Sequence[Input], most_rows: int) -> None:
    first, *others = map(_tokenizer_of, sources)
    others = [each for each in others if _differ(first, each, _VOCABULARIES + _PIECES)]
    seen: dict[int, tuple[Any, Path]] = {}
    for folder in (first, *others) if others else ():
        tokens = {
            at: token for at, token in _entries(folder) if isinstance(at, int) and token != ""
        }
        if not tokens and (pieces := _differ(first, folder, _PIECES)):
            raise ValueError(
                f"{folder} and {first} differ in {pieces[0]}, so their rows may stand for other "
                "tokens. Save each tokenizer as tokenizer.json, which can be compared."
            )
        for at, token in tokens.items() if most_rows >= len(tokens) else ():
            if (before := seen.setdefault(at, (token, folder)))[0] != token:
                raise ValueError(
                    f"Token {at} is {token!r} in {folder}, but {before[0]!r} in {before[1]}, so "
                    "the mean would mix their rows. Average models of one vocabulary."
                )


def check_rows_agree(sources: Sequence[Input], names: Collection[str]) -> None:
    """Raise if a row of one of these tensors has another label or token in another model."""
    rows = {size for source in sources for name in names for size in _shape(source, name)[:1]}
    named: dict[tuple[str, ...], Path] = {}
    for source in sources:
        labels = config_of(source).get("id2label")
        if isinstance(labels, dict) and len(labels) in rows:
            own = tuple(f"{at}: {label}" for at, label in sorted(labels.items()))
            if any(label != f"LABEL_{at}" for at, label in labels.items()):  # those say nothing
                named.setdefault(own, source.path.parent / CONFIG)
        elif classes := [pair for pair in children(source.labels) if isinstance(pair[1], str)]:
            named.setdefault(tuple(map(str, classes)), source.path)
    if len(named) > 1:
        first, other, *_ = named.values()
        raise ValueError(
            f"{other} and {first} differ in id2label or names, so the mean would mix classes. "
            "Put the heads' rows in one order, and give them the same names."
        )
    _check_tokens(sources, max(rows, default=0))
