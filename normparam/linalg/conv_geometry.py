"""How a convolution reads its input, and the frequency grid that bounds its norm."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from normparam.linalg.certified import SLACK

MODES = ("zeros", "circular", "reflect", "replicate")


class Axis(NamedTuple):
    """One spatial axis of a convolution."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    output_padding: int
    size: int
    """The input's length; 0 for any."""

    @property
    def reach(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def phases(self) -> int:
        """How many interleaved parts of the input the taps fall on."""
        return min(self.kernel, self.stride // math.gcd(self.stride, self.dilation))

    @property
    def taps(self) -> int:
        """The kernel's length once its phases are unfolded into channels."""
        return -(-self.kernel // self.phases)


class Geometry(NamedTuple):
    """All that decides a convolution's norm, besides its kernel."""

    axes: tuple[Axis, ...]
    groups: int
    mode: str
    transposed: bool


class Grid(NamedTuple):
    """The norm is at most `factor` times the kernel's largest response at `points` frequencies."""

    points: tuple[int, ...]
    factor: float
    sampling: float
    """The part of `factor` that a finer grid would save."""
    margin: float = 1.0
    """How far under the largest response the one that is found may be."""


def per_axis(value: int | Sequence[int], count: int) -> list[int]:
    """A setting that torch takes as one number or as one for each axis."""
    values = [value] if isinstance(value, int) else list(value)
    return values * count if len(values) == 1 else values


def sources(axis: Axis, mode: str, size: int) -> list[int]:
    """For each position of the padded input, the input position that it copies."""
    places = range(-axis.before, size + axis.after)
    if mode == "circular":
        return [place % size for place in places]
    if mode == "reflect":
        return [size - 1 - abs(size - 1 - abs(place)) for place in places]
    return [min(max(place, 0), size - 1) for place in places]


def smallest_input(axis: Axis, geometry: Geometry) -> int:
    """The shortest input that the layer accepts on this axis."""
    if geometry.transposed:
        short = axis.before + axis.after + 1 - axis.reach - axis.output_padding
        return max(1, 1 - (-short // axis.stride))
    pad = max(axis.before, axis.after)
    padding_needs = {"reflect": pad + 1, "circular": pad}.get(geometry.mode, 1)
    return max(1, padding_needs, axis.reach - axis.before - axis.after)


def _embedding(axis: Axis, geometry: Geometry) -> tuple[int, int]:
    """A period, and how often padding may repeat one pixel.

    Repeats aside, the layer is a submatrix of the circular convolution with that period. It is 0
    where no single period serves.
    """
    size, padding = axis.size, axis.before + axis.after
    if geometry.transposed:
        return size and (size - 1) * axis.stride + axis.reach, 1
    if geometry.mode == "zeros" or padding == 0:
        starts = size + padding - axis.reach + 1
        return size and max(size + max(axis.before, axis.after), starts), 1
    wraps_evenly = axis.stride == 1 or (size > 0 and size % axis.stride == 0)
    if geometry.mode == "circular" and padding < axis.reach and wraps_evenly:
        return size, 1
    # A pixel repeats most in the shortest input, where the two ends' padding overlap.
    length = size or smallest_input(axis, geometry)
    repeats = 1
    for tried in range(length, length + (1 if size else 3)):
        copied = sources(axis, geometry.mode, tried)
        ends = copied[: axis.before] + copied[len(copied) - axis.after :]
        repeats = max([repeats] + [1 + ends.count(place) for place in ends])
    return size and size + padding, repeats


def _grid(geometry: Geometry, oversampling: int) -> Grid:
    points, factor, sampling = [], 1.0, 1.0
    for axis in geometry.axes:
        period, repeats = _embedding(axis, geometry)
        factor *= math.sqrt(repeats)
        exact = -(-period // axis.stride)
        exact //= math.gcd(exact, axis.dilation // math.gcd(axis.stride, axis.dilation))
        sampled = oversampling * (axis.taps - 1)
        if axis.taps == 1:
            points.append(1)
        elif 0 < exact <= sampled:
            points.append(exact)
        else:
            # The response is a trigonometric polynomial of degree (taps - 1) / 2. Within a
            # distance d of its peak it keeps cos(degree * d) of it (Bernstein-Szego).
            points.append(sampled)
            sampling /= math.cos(math.pi / (2 * oversampling))
    return Grid(tuple(points), factor * sampling, sampling)


def _coarsest(geometry: Geometry, slack: float) -> Grid:
    for oversampling in range(2, 65):
        grid = _grid(geometry, oversampling)
        margin = (1 + slack) / (grid.sampling * math.exp(SLACK))
        if math.prod(grid.points) > 2**15:
            break
        if margin >= 1.005:
            return grid._replace(margin=min(margin, 1.02))
    raise ValueError(
        f"slack={slack} needs more than {2**15} frequencies for this kernel. Pass a larger slack, "
        "or None."
    )


def frequency_grid(geometry: Geometry, slack: float | None = None) -> Grid:
    """The coarsest grid within `slack`, or without one the finest of at most 2048 points."""
    if slack is not None:
        return _coarsest(geometry, slack)
    for oversampling in (16, 12, 8, 6, 4):
        grid = _grid(geometry, oversampling)
        if math.prod(grid.points) <= 2048:
            break
    return grid


def covers(geometry: Geometry, sizes: Sequence[int]) -> bool:
    """Whether a norm taken for `geometry` also holds for an input of `sizes`.

    With zero padding a smaller input gives a submatrix. Other paddings give another operator.
    """
    for axis, size in zip(geometry.axes, sizes, strict=True):
        if axis.size and (size > axis.size if geometry.mode == "zeros" else size != axis.size):
            return False
    return True
