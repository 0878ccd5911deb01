"""A convolution as a linear map: its geometry, its products and its Gram matrix."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from normparam.linalg.certified import SLACK
from normparam.linalg.constants import constants
from normparam.linalg.estimate import Sigma, direction, longer
from normparam.linalg.matrix import peak_of, probes, working_dtype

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


_CONV = (functional.conv1d, functional.conv2d, functional.conv3d)
_TRANSPOSE = (functional.conv_transpose1d, functional.conv_transpose2d, functional.conv_transpose3d)


def input_shape(kernel: Tensor, geometry: Geometry) -> tuple[int, ...]:
    """One input's shape: channels, then space."""
    channels = kernel.shape[0] if geometry.transposed else kernel.shape[1] * geometry.groups
    return (channels, *[axis.size for axis in geometry.axes])


@constants
def _copied(axis: Axis, mode: str, device: torch.device) -> Tensor:
    return torch.tensor(sources(axis, mode, axis.size), device=device)


def _split(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The leading eight bits of each entry, and the rest."""
    high = tensor.bfloat16().to(tensor.dtype).nan_to_num(0.0, 0.0, 0.0)
    return high, tensor - high


class Convolution:
    """An `Operator` whose row vectors are flattened inputs."""

    def __init__(self, kernel: Tensor, geometry: Geometry) -> None:
        self.kernel = kernel.to(working_dtype(kernel.dtype))
        self.geometry = geometry

    def _slide(self, images: Tensor, transposed: bool) -> Tensor:
        axes = self.geometry.axes
        return (_TRANSPOSE if transposed else _CONV)[len(axes) - 1](
            images,
            self.kernel,
            stride=[axis.stride for axis in axes],
            dilation=[axis.dilation for axis in axes],
            groups=self.geometry.groups,
        )

    def _margins(self, sign: int) -> list[int]:
        """Zero padding (or cropping, for sign -1) in the order that `pad` takes."""
        return [
            sign * margin
            for axis in self.geometry.axes[::-1]
            for margin in (axis.before, axis.after - axis.output_padding)
        ]

    def forward(self, block: Tensor) -> Tensor:
        geometry = self.geometry
        images = block.reshape(-1, *input_shape(self.kernel, geometry))
        if geometry.transposed:
            return functional.pad(self._slide(images, True), self._margins(-1)).flatten(1)
        mode = "constant" if geometry.mode == "zeros" else geometry.mode
        return self._slide(functional.pad(images, self._margins(1), mode), False).flatten(1)

    def image(self, row: Tensor) -> Tensor:
        # cuDNN takes TF32 by default. It cannot round a bfloat16, and what is left over is small.
        rows, kernels = torch.cat(_split(row)), _split(self.kernel)
        first, second = (Convolution(each, self.geometry).forward(rows) for each in kernels)
        return (first + second).sum(0, keepdim=True)

    def back(self, block: Tensor) -> Tensor:
        geometry, axes = self.geometry, self.geometry.axes
        if geometry.transposed:
            sizes = [
                (a.size - 1) * a.stride + a.reach - a.before - a.after + a.output_padding
                for a in axes
            ]
            images = functional.pad(block.reshape(len(block), -1, *sizes), self._margins(1))
            return self._slide(images, False).flatten(1)
        spans = [axis.size + axis.before + axis.after - axis.reach for axis in axes]
        sizes = [span // axis.stride + 1 for span, axis in zip(spans, axes, strict=True)]
        unread = [span % axis.stride for span, axis in zip(spans, axes, strict=True)]
        images = self._slide(block.reshape(len(block), -1, *sizes), True)
        images = functional.pad(images, [n for extra in unread[::-1] for n in (0, extra)])
        if geometry.mode == "zeros":
            return functional.pad(images, self._margins(-1)).flatten(1)
        for index, axis in enumerate(axes):
            zeros = torch.zeros_like(images.narrow(2 + index, 0, axis.size))
            images = zeros.index_add(2 + index, _copied(axis, geometry.mode, images.device), images)
        return images.flatten(1)

    def peak(self) -> Tensor:
        return peak_of(self.kernel)


def power_conv_estimate(kernel: Tensor, geometry: Geometry, vectors: Tensor) -> Sigma:
    """The gain on the leading vector, floored by the gain on a fixed one. Both are lower bounds."""
    dtype = working_dtype(kernel.dtype)
    unit = peak_of(kernel.to(dtype))
    fixed = probes(1, math.prod(input_shape(kernel, geometry)), dtype, kernel.device)
    pair = torch.cat([direction(vectors, dtype), direction(fixed, dtype)])
    gains = Convolution(kernel.to(dtype) / unit, geometry).forward(pair)
    return Sigma(longer(gains[0], gains[1])[0], unit)


_CHUNK = 2**22  # entries added at a time


class _Links(NamedTuple):
    """Which pixels each tap joins. `first` is on the side of the kernel's first axis."""

    taps: Tensor
    first: Tensor
    second: Tensor
    pixels: tuple[int, int]
    """How many there are on each side."""


def _links(kernel: Tensor, geometry: Geometry) -> _Links:
    """Found by sliding each tap alone over an image of its own pixels' numbers."""
    geometry = geometry._replace(groups=1)
    units = torch.eye(kernel[0, 0].numel(), dtype=torch.float64).view(-1, 1, 1, *kernel.shape[2:])
    count = math.prod(axis.size for axis in geometry.axes)
    if geometry.transposed:
        count = Convolution(units[0], geometry).forward(units.new_zeros(1, count)).numel()
    numbers = torch.arange(1, count + 1, dtype=torch.float64)[None]
    slide = Convolution.back if geometry.transposed else Convolution.forward
    read = torch.cat([slide(Convolution(unit, geometry), numbers) for unit in units]).round().long()
    taps, first = read.nonzero(as_tuple=True)  # zero padding reads 0
    return _Links(taps, first, read[taps, first] - 1, (read.shape[1], count))


def _by_pixel(pixels: Tensor, count: int) -> Tensor:
    """A row for each pixel, of the indices at which it stands in `pixels`, padded with -1."""
    order, sizes = pixels.argsort(), pixels.bincount(minlength=count)
    slots = torch.arange(len(pixels)) - (sizes.cumsum(0) - sizes)[pixels[order]]
    table = torch.full((count, int(sizes.max())), -1)
    table[pixels[order], slots] = order
    return table


def grams(kernel: Tensor, geometry: Geometry) -> tuple[Tensor, int]:
    """Each group's smaller Gram matrix, and the most terms that one entry is a sum of.

    The kernel is float64, on the host.
    """
    with torch.device("cpu"):
        taps, kept, summed, (pixels, others) = _links(kernel, geometry)
        # By tap and group: a matrix from the side that is summed over to the side that is kept.
        matrices = kernel.flatten(2).unflatten(0, (geometry.groups, -1)).movedim(3, 0)
        if pixels * matrices.shape[2] > others * matrices.shape[3]:
            kept, summed, pixels, others, matrices = summed, kept, others, pixels, matrices.mT
        matrices, partners = matrices.contiguous(), _by_pixel(summed, others)
        _, groups, channels, length = matrices.shape
        blocks = kernel.new_zeros(pixels * pixels, groups * channels * channels)
        terms = torch.zeros(pixels * pixels, dtype=torch.int64)
        for tap, matrix in enumerate(matrices):
            products = (matrix @ matrices.mT).flatten(1)
            own = (taps == tap).nonzero()[:, 0]
            found = partners[summed[own]]
            own, other = own[:, None].expand_as(found)[found >= 0], found[found >= 0]
            places = kept[own] * pixels + kept[other]
            terms.index_add_(0, places, torch.ones_like(places))
            step = max(1, _CHUNK // blocks.shape[1])
            for at, which in zip(places.split(step), taps[other].split(step), strict=True):
                blocks.index_add_(0, at, products[which])
    whole = blocks.view(pixels, pixels, groups, channels, channels).permute(2, 0, 3, 1, 4)
    return whole.reshape(groups, pixels * channels, -1), length + int(terms.max())
