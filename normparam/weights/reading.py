"""The weight that a stored layer applies, and the norm estimate that is part of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normparam.linalg.conv_geometry import Geometry
from normparam.linalg.matrix import flatten, on_host, sides
from normparam.linalg.spec import NormSpec

FAR = 1.25
"""A held norm that differs from its target by more than this factor would jump too far."""


class AmbiguousAxisError(ValueError):
    """The keys do not say which axis a layer normalized along, and the answer matters."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.cause = (
            f"{name} has equal first and second axes, so its keys do not show whether it is a "
            "convolution (dim 0) or a transposed one (dim 1)."
        )
        super().__init__(f"{self.cause} Pass model=, or dims={{{name!r}: 0}} or 1.")


class UnknownParametrizationError(ValueError):
    """A parametrization cannot be worked out from keys alone."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} has a parametrization that its keys do not describe. Load the checkpoint "
            "into its model and call normparam.fold(model)."
        )


class Reading(NamedTuple):
    """A stored layer, which applies `raw / sigma`."""

    raw: Tensor
    sigma: float | None = None
    """The stored estimate, which may be far off or negative. None if `raw` is applied as it is."""
    dim: int = 0
    exact: Tensor | None = None
    """The applied weight itself, where the layout gives it."""
    estimate: float | None = None
    """The estimate of the norm of `raw`, where a target makes that differ from `sigma`."""
    conv: Geometry | None = None
    """Set where that is the norm of a convolution, not of a matrix."""
    blocks: Sequence[Reading] = ()
    """Of a weight in chunks, each one. The whole then reads as its applied weight, divided by 1."""

    def applied(self) -> Tensor:
        if self.exact is not None:
            return self.exact
        return self.raw if self.sigma is None else (on_host(self.raw) / self.sigma).to(self.raw)


def _bilinear(raw: Tensor, u: Tensor, v: Tensor, dim: int) -> tuple[float, float]:
    """`u^H M v`, and the cosine between u and M v."""
    u, image = on_host(u), on_host(flatten(raw, dim)) @ on_host(v)
    sigma = torch.vdot(u, image).real
    return float(sigma), float(sigma / (u.norm() * image.norm()))


def fitting_axes(raw: Tensor, u: Tensor, v: Tensor | None) -> list[int]:
    """Those along which these could be the singular vectors of `raw`."""
    return [
        axis
        for axis in range(raw.ndim)
        if u.shape == raw.shape[axis : axis + 1]
        and (v is None or v.shape == sides(raw.shape, axis)[1:])
    ]


def from_vectors(name: str, raw: Tensor, u: Tensor, v: Tensor | None, dim: int | None) -> Reading:
    """A layer that divides by `u^H M v`. `dim` is what the model or the user says, if anything."""
    if not (fitting := fitting_axes(raw, u, v)):
        raise ValueError(
            f"The stored vectors of {name} fit no axis of its shape {tuple(raw.shape)}. "
            "Check that all of the layer's keys come from one checkpoint."
        )
    if v is None:
        return Reading(raw, None, dim if dim in fitting else fitting[0])
    if dim is not None and dim % raw.ndim in fitting:
        fitting = [dim % raw.ndim]
    if fitting[:2] == [0, 1] and raw.ndim > 2 and len(u) > 1:
        # torch's last step sets u along M v (the hook) or v along M^H u (the parametrization).
        # That survives a later optimizer step as a cosine near 1, on the true axis alone.
        cosines = [_bilinear(raw, u, v, axis)[1] for axis in (0, 1)]
        if not (max(cosines) > 0.98 and min(cosines) < 0.7 and len(u) >= 8):
            raise AmbiguousAxisError(name)
        fitting = [cosines.index(max(cosines))]
    return Reading(raw, _bilinear(raw, u, v, fitting[0])[0], fitting[0])


def gains(actions: Sequence[NormSpec | float]) -> float:
    """The product of the constant gains among `actions`."""
    product = 1.0
    for action in actions:
        product *= 1.0 if isinstance(action, NormSpec) else action
    return product
