"""Finding the frequency at which a convolution is loudest, or nearly so.

Each search is an operator of its own, so that compilers do not unroll its loop or meet its complex
numbers. Kernels come unfolded, as (groups, taps, outputs, inputs), in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normparam._torch.runtime import is_capturing
from normparam.linalg.certified import SLACK, gram_bound, gram_of
from normparam.linalg.proofs import exceeds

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
