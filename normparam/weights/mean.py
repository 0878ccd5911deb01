"""A weighted mean of state dicts that holds one of them at a time."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from normparam.linalg.matrix import working_dtype
from normparam.weights.blending import is_blendable

_CHUNK = 2**20


def shares(weights: Iterable[float] | None, count: int) -> list[float]:
    """`weights` scaled to sum to 1; equal ones for None."""
    given = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(given) != count:
        raise ValueError(f"There are {len(given)} weights for {count} models. Give one for each.")
    if not (all(0 <= weight < math.inf for weight in given) and any(given)):
        raise ValueError(
            f"The weights {given} are not allowed. Give finite numbers of 0 or more, not all 0."
        )
    if sum(given) == math.inf:
        largest = max(given)
        given = [weight / largest for weight in given]
    total = sum(given)
    return [weight / total for weight in given]


def first_difference(
    first: Mapping[str, Sequence[int]], other: Mapping[str, Sequence[int]]
) -> str | None:
    """In words, the first name or shape in which `other` differs from `first`."""
    for name, shape in first.items():
        if name not in other:
            return f"it lacks {name}"
        if tuple(other[name]) != tuple(shape):
            return f"its {name} has shape {tuple(other[name])}, not {tuple(shape)}"
    return next((f"it has an extra {name}" for name in other if name not in first), None)


def shapes_of(state: Mapping[str, Tensor]) -> dict[str, Sequence[int]]:
    return {name: tensor.shape for name, tensor in state.items()}


def _blend(mean: Tensor, value: Tensor, share: float) -> bool:
    """Move `mean` towards `value`, piece by piece. False if either is not finite."""
    pieces = zip(mean.view(-1).split(_CHUNK), value.reshape(-1).split(_CHUNK), strict=True)
    for old, new in pieces:
        new = new.to(old.dtype)
        blend = old.lerp(new, share)
        if not blend.sum().isfinite():  # one pass, where `isfinite` takes four
            same = old == new  # a mask's infinities are fine while they agree
            if not (same | blend.isfinite()).all():
                return False
            blend = torch.where(same, old, blend)
        old.copy_(blend)
    return True


class RunningMean:
    """Sums in at least float32. A tensor that never differs comes out exactly.

    Integer and boolean tensors, and those named `exact`, keep the first value added. A sum is
    kept in the tensor of its name in `memory`, if that fits.
    """

    def __init__(
        self, exact: Collection[str] = (), memory: Mapping[str, Tensor] | None = None
    ) -> None:
        self.exact, self._memory = exact, memory or {}
        self.total = 0.0
        self.mean: dict[str, Tensor] = {}

    def add(self, state: Iterable[tuple[str, Tensor]], weight: float, label: str) -> None:
        """Blend in one model's tensors. A weight may be negative while the total stays positive."""
        first, seen = not self.mean, {}
        self.total += weight
        for name, value in state:
            seen[name] = value.shape
            blended = is_blendable(value) and name not in self.exact
            if first:
                dtype = working_dtype(value.dtype) if blended else value.dtype
                own, form = self._memory.get(name), (dtype, value.device, value.shape, True)
                if own is None or (own.dtype, own.device, own.shape, own.is_contiguous()) != form:
                    own = value.new_empty(value.shape, dtype=dtype)
                self.mean[name] = own.copy_(value.detach())
                continue
            fits = name in self.mean and self.mean[name].shape == value.shape
            if (
                blended
                and fits
                and not _blend(self.mean[name], value.detach(), weight / self.total)
            ):
                raise ValueError(
                    f"{name} is not finite in {label}, or in one before it. Leave that one out."
                )
        if difference := first_difference(shapes_of(self.mean), seen):
            raise ValueError(
                f"{label} does not match the first: {difference}. Average one architecture."
            )

    def keep(self, state: Mapping[str, Tensor]) -> None:
        """Take the tensors that are not blended from `state`, which has been added."""
        for name, value in state.items():
            if name in self.exact or not is_blendable(value):
                self.mean[name] = value.clone()
