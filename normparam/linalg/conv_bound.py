"""An upper bound on a convolution's norm, from its response on a grid of frequencies."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from normparam.linalg.certified import SLACK, gram_bound, gram_of, squarings, with_rounding
from normparam.linalg.conv_geometry import Geometry, frequency_grid
from normparam.linalg.estimate import Sigma
from normparam.linalg.matrix import double, peak_of

_CHUNK = 2**19  # response entries held at a time


def _unfold(kernel: Tensor, geometry: Geometry) -> Tensor:
    """The stride-1 kernel of the same norm: (groups, taps, outputs, inputs times phases)."""
    axes = geometry.axes
    padding = [n for axis in axes[::-1] for n in (0, axis.taps * axis.phases - axis.kernel)]
    split = [n for axis in axes for n in (axis.taps, axis.phases)]
    outputs = kernel.shape[0] // geometry.groups
    kernel = torch.nn.functional.pad(kernel, padding)
    kernel = kernel.reshape(geometry.groups, outputs, kernel.shape[1], *split)
    taps, phases = range(3, kernel.ndim, 2), range(4, kernel.ndim, 2)
    count = math.prod([axis.taps for axis in axes])
    return kernel.permute(0, *taps, 1, 2, *phases).reshape(geometry.groups, count, outputs, -1)


def _angles(geometry: Geometry, points: tuple[int, ...], device: torch.device) -> Tensor:
    """Each tap's phase at each frequency: (frequencies, taps).

    A real kernel responds alike at opposite frequencies, so one axis is halved.
    """
    angles = torch.zeros(1, 1, dtype=torch.float64, device=device)
    halved = points.index(max(points))
    for index, (axis, count) in enumerate(zip(geometry.axes, points, strict=True)):
        used = count // 2 + 1 if index == halved else count
        turns = torch.arange(used, device=device)[:, None] * torch.arange(axis.taps, device=device)
        own = (turns % count).to(torch.float64) * (2 * math.pi / count)
        angles = (angles[:, None, :, None] + own[None, :, None, :]).flatten(2).flatten(0, 1)
    return angles


# An operator of its own, so that compilers do not unroll its loop or meet its complex numbers.
@torch.library.custom_op("normparam::loudest_frequency", mutates_args=())
def _loudest(kernel: Tensor, angles: Tensor, count: int) -> Tensor:
    """The (group, frequency) at which the Gram bound of an unfolded kernel is largest."""
    groups, _, outputs, inputs = kernel.shape
    flat = kernel.flatten(2).nan_to_num(0.0, 0.0, 0.0)
    bounds = kernel.new_zeros(groups, len(angles))
    # A scattered order meets a loud frequency early, which rules out more of the rest.
    order = (torch.arange(len(angles), device=kernel.device) * 0.6180339887 % 1).argsort()
    for chunk in order.split(max(1, _CHUNK // (groups * outputs * inputs))):
        response = torch.complex(angles[chunk].cos() @ flat, angles[chunk].sin() @ flat)
        gram = gram_of(response.unflatten(2, (outputs, inputs)))
        if kernel.device.type != "cpu":  # choosing by value would wait for the device
            bounds[:, chunk] = gram_bound(gram, count)
            continue
        # A response whose norm is under the best bound less its slack cannot have a larger bound,
        # and a Cholesky factorization shows that for a fraction of the squarings' cost.
        gap = -gram
        gap.diagonal(dim1=-2, dim2=-1).add_((bounds.max() * math.exp(-SLACK)) ** 2)
        group, place = torch.linalg.cholesky_ex(gap).info.nonzero(as_tuple=True)
        if len(group):
            bounds[group, chunk[place]] = gram_bound(gram[group, place], count)
    winner = bounds.argmax()
    return torch.stack([winner // len(angles), winner % len(angles)])


@_loudest.register_fake
def _(kernel: Tensor, angles: Tensor, count: int) -> Tensor:
    return kernel.new_empty(2, dtype=torch.int64)


def _loudest_of_each(
    info: Any, in_dims: tuple[int, ...], kernel: Tensor, angles: Tensor, count: int
) -> tuple[Tensor, int]:
    return torch.stack([_loudest(each, angles, count) for each in kernel.unbind(in_dims[0])]), 0


_loudest.register_vmap(_loudest_of_each)


def certified_conv_estimate(kernel: Tensor, geometry: Geometry) -> Sigma:
    """An upper bound on the convolution's norm that still holds once the kernel is rescaled.

    Only the loudest frequency is differentiated, so the graph holds one matrix, not the grid.
    """
    unit = peak_of(double(kernel))
    scaled = double(kernel) / unit
    unfolded = _unfold(scaled, geometry)
    grid = frequency_grid(geometry)
    angles = _angles(geometry, grid.points, kernel.device)
    count = squarings(min(unfolded.shape[2:]))
    where = _loudest(unfolded.detach(), angles, count)
    taps = unfolded.index_select(0, where[:1])[0]
    phase = angles.index_select(0, where[1:])[0, :, None, None]
    real, imaginary = (taps * phase.cos()).sum(0), (taps * phase.sin()).sum(0)
    response = torch.cat([torch.cat([real, -imaginary], 1), torch.cat([imaginary, real], 1)])
    # The real form has every singular value twice, which adds a known factor to the bound.
    bound = gram_bound(gram_of(response), count) / 2 ** (1 / 2 ** (count + 2))
    return Sigma(with_rounding(bound, scaled, kernel.dtype, len(taps))[None] * grid.factor, unit)
