"""An upper bound on a convolution's norm, from its response on a grid of frequencies."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from normparam.linalg.certified import norm_bound, squarings, with_rounding
from normparam.linalg.conv_geometry import Geometry, frequency_grid
from normparam.linalg.conv_search import loud, loudest
from normparam.linalg.estimate import Sigma
from normparam.linalg.matrix import double, peak_of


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


def _places(geometry: Geometry) -> list[int]:
    """A number for each tap, such that two pairs of taps differ alike only at the same lag."""
    places = [0]
    for axis in geometry.axes:
        places = [p * (2 * axis.taps - 1) + tap for p in places for tap in range(axis.taps)]
    return places


def certified_conv_estimate(kernel: Tensor, geometry: Geometry, slack: float | None) -> Sigma:
    """An upper bound on the convolution's norm that still holds once the kernel is rescaled.

    Only the loudest frequency is differentiated, so the graph holds one matrix, not the grid.
    """
    if list(kernel.shape[2:]) != [axis.kernel for axis in geometry.axes]:
        raise ValueError(
            f"The kernel's shape has become {tuple(kernel.shape)}, for which its bound does not "
            "hold. Remove the norm before resizing a weight, and register it again."
        )
    unit = peak_of(double(kernel))
    scaled = double(kernel) / unit
    unfolded = _unfold(scaled, geometry)
    grid = frequency_grid(geometry, slack)
    angles = _angles(geometry, grid.points, kernel.device)
    count = squarings(min(unfolded.shape[2:]))
    if slack is None:
        where = loudest(unfolded.detach(), angles, count)
    else:
        where = loud(unfolded.detach(), angles, count, _places(geometry), grid.margin)
    taps = unfolded.index_select(0, where[:1])[0]
    phase = angles.index_select(0, where[1:])[0, :, None, None]
    real, imaginary = (taps * phase.cos()).sum(0), (taps * phase.sin()).sum(0)
    response = torch.cat([torch.cat([real, -imaginary], 1), torch.cat([imaginary, real], 1)])
    # The real form has every singular value twice, which adds a known factor to the bound.
    bound = norm_bound(response[None], count, kernel.dtype) / 2 ** (1 / 2 ** (count + 2))
    bound = with_rounding(bound * grid.margin, scaled[None], kernel.dtype, len(taps))
    return Sigma(bound * grid.factor, unit)
