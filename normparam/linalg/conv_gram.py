"""A convolution's Gram matrix, written out from the products of its taps.

The layer's matrix is a sum, over the taps, of a choice of pixels times that tap's matrix. So each
block of the Gram matrix is a sum of products of two taps, and there are few such products.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from normparam.linalg.conv_geometry import Geometry
from normparam.linalg.conv_operator import Convolution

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
