"""An upper bound on a convolution's norm, from its response on a grid of frequencies."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normparam._torch.runtime import is_capturing
from normparam.linalg.certified import (
    SLACK,
    exceeds,
    gram_bound,
    gram_of,
    norm_bound,
    squarings,
    with_rounding,
)
from normparam.linalg.conv import Geometry, frequency_grid
from normparam.linalg.estimate import Sigma
from normparam.linalg.matrix import double, peak_of

_CHUNK = 2**19  # response entries held at a time


def _search(name: str) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    def register(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        operator: Any = torch.library.custom_op(f"normparam::{name}", function, mutates_args=())

        def of_each(_: Any, dims: tuple[int, ...], kernel: Tensor, *rest: Any) -> Any:
            return torch.stack([operator(each, *rest) for each in kernel.unbind(dims[0])]), 0

        operator.register_fake(lambda kernel, *_: kernel.new_empty(2, dtype=torch.int64))
        operator.register_vmap(of_each)
        return operator  # type: ignore[no-any-return]

    return register


def _scattered(count: int, device: torch.device) -> Tensor:
    """An order that meets a loud frequency early, which rules out more of the rest."""
    return (torch.arange(count, device=device) * 0.6180339887 % 1).argsort()


def _winner(bounds: Tensor) -> Tensor:
    winner = bounds.argmax()
    return torch.stack([winner // bounds.shape[1], winner % bounds.shape[1]])


@_search("loudest_frequency")
def loudest(kernel: Tensor, angles: Tensor, count: int) -> Tensor:
    """The (group, frequency) at which the Gram bound is largest."""
    groups, _, outputs, inputs = kernel.shape
    flat = kernel.flatten(2).nan_to_num(0.0, 0.0, 0.0)
    bounds = kernel.new_zeros(groups, len(angles))
    order = _scattered(len(angles), kernel.device)
    for chunk in order.split(max(1, _CHUNK // (groups * outputs * inputs))):
        response = torch.complex(angles[chunk].cos() @ flat, angles[chunk].sin() @ flat)
        gram = gram_of(response.unflatten(2, (outputs, inputs)))
        if kernel.device.type != "cpu":  # choosing by value would wait for the device
            bounds[:, chunk] = gram_bound(gram, count)
            continue
        # A response whose norm is under the best bound less its slack cannot have a larger bound,
        # and a Cholesky factorization shows that for a fraction of the squarings' cost.
        group, place = exceeds(gram, bounds.max() * math.exp(-SLACK)).nonzero(as_tuple=True)
        if len(group):
            bounds[group, chunk[place]] = gram_bound(gram[group, place], count)
    return _winner(bounds)


def _autocorrelation(kernel: Tensor, angles: Tensor, places: list[int]) -> tuple[Tensor, Tensor]:
    """A matrix for each lag between two taps, and each lag's phase at each frequency.

    A frequency's Gram matrix is the sum of the first, turned by the second. `places` numbers the
    taps so that a difference names a lag.
    """
    groups, taps, size, _ = kernel.shape
    sums = kernel.new_zeros(groups, 2 * places[-1] + 1, size, size)
    phases = angles.new_zeros(len(angles), 2 * places[-1] + 1)
    for tap, place in enumerate(places):
        products = (kernel[:, tap:].flatten(1, 2) @ kernel[:, tap].mT).unflatten(1, (-1, size))
        for later in range(tap, taps):
            lag = places[-1] + places[later] - place
            sums[:, lag] += products[:, later - tap]
            phases[:, lag] = angles[:, later] - angles[:, tap]
    sums[:, : places[-1]] = sums[:, places[-1] + 1 :].flip(1).mT
    phases[:, : places[-1]] = -phases[:, places[-1] + 1 :].flip(1)
    return sums, phases


@_search("loud_frequency")
def loud(kernel: Tensor, angles: Tensor, count: int, places: list[int], margin: float) -> Tensor:
    """A (group, frequency) whose Gram bound, times `margin`, is proved to cover all the others."""
    kernel = kernel.nan_to_num(0.0, 0.0, 0.0)
    kernel = (kernel if kernel.shape[2] <= kernel.shape[3] else kernel.mT).contiguous()
    groups, taps, size, length = kernel.shape
    sums, phases = _autocorrelation(kernel, angles, places)
    # Each entry of a Gram matrix is a sum of so many rounded terms, whose sizes add up to this.
    error = (length + taps**2 + 64) * 2.0**-50 * taps * kernel.square().sum()
    bounds = kernel.new_zeros(groups, len(angles))
    order, done = _scattered(len(angles), kernel.device), 0
    # Each round is three times the size of all before it, so only a few in it beat their best.
    while len(chunk := order[done : done + max(1, min(3 * done, _CHUNK // sums[:, 0].numel()))]):
        parts = (turn(phases[chunk]) @ sums.flatten(2) for turn in (torch.cos, torch.sin))
        grams = torch.complex(*parts).view(-1, size, size)
        doubtful, found = exceeds(grams, bounds.max() * margin, error), kernel.new_zeros(len(grams))
        if is_capturing():  # a graph cannot choose by value
            found = torch.where(doubtful, gram_bound(grams, count), found)
        elif len(louder := doubtful.nonzero()[:, 0]):
            found[louder] = gram_bound(grams[louder], count)
        bounds[:, chunk], done = found.view(groups, -1), done + len(chunk)
    return _winner(bounds)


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
