"""A weight seen as a matrix, and the small helpers that all the maths shares."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that sums are taken in: `dtype`, or its 32-bit kin if it is narrower."""
    if dtype in (torch.float64, torch.complex128):
        return dtype
    return torch.complex64 if dtype.is_complex else torch.float32


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The real dtype with the precision of `working_dtype(dtype)`."""
    return torch.float64 if dtype in (torch.float64, torch.complex128) else torch.float32


def double(tensor: Tensor) -> Tensor:
    """`tensor` in 64-bit precision, complex if it was."""
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Switch autocast off: a norm taken in 16 bits is wrong in its third digit."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def check_weight(weight: Tensor, dim: int, what: str = "the weight") -> None:
    """Raise unless `weight` has a spectral norm with axis `dim` as its rows."""
    if not (weight.is_floating_point() or weight.is_complex()):
        raise TypeError(
            f"{what} has dtype {weight.dtype}, which cannot be rescaled. "
            "Choose a floating-point tensor, or convert this one with .float()."
        )
    if weight.ndim == 0:
        raise ValueError(f"{what} is a scalar. Choose a tensor with at least one axis.")
    if not -weight.ndim <= dim < weight.ndim:
        raise ValueError(
            f"dim={dim} is out of range for {what}, of shape {tuple(weight.shape)}. "
            f"Pass its output axis, from 0 to {weight.ndim - 1}."
        )


def sides(shape: Sequence[int], dim: int) -> tuple[int, int]:
    """Rows and columns of the matrix that has axis `dim` first and the rest flattened."""
    dim %= len(shape)
    return shape[dim], math.prod([*shape[:dim], *shape[dim + 1 :]])


def flatten(weight: Tensor, dim: int) -> Tensor:
    """The matrix with axis `dim` first and the rest flattened."""
    if dim == 0 and weight.ndim == 2:
        return weight
    if dim == 0 and weight.ndim > 2:
        return weight.flatten(1)
    return weight.movedim(dim, 0).reshape(sides(weight.shape, dim))


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    """`flatten`, in the working dtype and transposed if need be to put the short side first."""
    matrix = flatten(weight, dim).to(working_dtype(weight.dtype))
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.mT


def peak_of(tensor: Tensor) -> Tensor:
    """The largest magnitude, detached: the unit in which squares cannot overflow.

    It is 1 for a tensor so near zero that its reciprocal could overflow.
    """
    peak = tensor.detach().abs().amax(tuple(range(tensor.ndim)))
    return torch.where(peak < torch.finfo(peak.dtype).tiny * 4096, 1.0, peak)


def tame(block: Tensor) -> Tensor:
    """Each matrix of `block` divided by its largest magnitude. Zero stays zero."""
    peak = block.abs().amax((-2, -1), keepdim=True)
    return block / peak.clamp_min(torch.finfo(peak.dtype).tiny)


def probes(rows: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Fixed patternless vectors of about unit length, with no entry near zero.

    They come from an integer hash, so they are the same on every device and torch version, and
    use no random generator. Stored fingerprints depend on them: they are part of the format.
    """
    prime = 2**31 - 1
    column = torch.arange(1, size + 1, device=device)
    row = torch.arange(1, rows + 1, device=device)[:, None]
    hashed = (column * 1103515245 + row * 1597334677) % prime
    for _ in range(2):
        hashed = (hashed * hashed + 12345) % prime
    centred = (hashed % 4096).to(torch.float32) / 4096 - 0.5
    values = centred * 2 + torch.where(centred < 0, -0.5, 0.5)
    return values.to(dtype) / math.sqrt(max(size, 1))


class Operator(Protocol):
    """A linear map A, known only by its products with blocks of row vectors."""

    def forward(self, block: Tensor) -> Tensor:
        """`block @ A`."""

    def back(self, block: Tensor) -> Tensor:
        """`block @ A^H`."""


class Dense:
    """A matrix, or a batch of them, as an `Operator`."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix

    def forward(self, block: Tensor) -> Tensor:
        return block @ self.matrix

    def back(self, block: Tensor) -> Tensor:
        return block @ self.matrix.mH
