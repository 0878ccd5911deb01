"""Which tensors of several models go into their mean."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from torch import Tensor

from normparam._messages import Argument, Message
from normparam.checkpoints.inputs import Input
from normparam.weights.blending import is_blendable, is_codes
from normparam.weights.mean import first_difference

Shapes = dict[str, Sequence[int]]
SKIP_IT = Message(
    "If it is no weight, but a cache or a statistic, pass it to ", Argument("skip"), "."
)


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


def _is_index(name: str, source: Input) -> bool:
    value = source.like.get(name)
    if not isinstance(value, Tensor) or is_blendable(value):
        return False
    # GPT-2's causal mask was once stored as bytes, under the name `bias`.
    return name.endswith(".bias") or not is_codes(name.rpartition(".")[2], value)


def odd_indices(sources: Sequence[Input], shapes: Sequence[Shapes]) -> list[str]:
    """The integer tensors that only some of the models have."""
    everywhere = set(shapes[0]).intersection(*shapes)
    found = (
        name
        for source, own in zip(sources, shapes, strict=True)
        for name in own
        if name not in everywhere and _is_index(name, source)
    )
    return list(dict.fromkeys(found))


def unlike(sources: Sequence[Input], shapes: Sequence[Shapes]) -> list[str]:
    """All but the floating-point tensors that every model has in one shape."""
    return [
        name
        for source, own in zip(sources, shapes, strict=True)
        for name, shape in own.items()
        if any(other.get(name) != shape for other in shapes) or _is_index(name, source)
    ]


def check_alike(sources: Sequence[Input], shapes: Sequence[Shapes], free: Collection[str]) -> None:
    """Raise unless the models have the same tensors, the `free` ones apart."""
    first, *_ = shapes = [{k: v for k, v in own.items() if k not in free} for own in shapes]
    for source, own in zip(sources, shapes, strict=True):
        if difference := first_difference(first, own):
            where = "" if source.name == "." else f" under {source.name}"
            cause = f"{source.path} does not match {sources[0].path}{where}: {difference}. "
            raise ValueError(f"{cause}Average one architecture.")
