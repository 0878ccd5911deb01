"""A weight seen as a matrix, and the small helpers that all the maths shares."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from normparam._torch.fused import lengths
from normparam._torch.runtime import is_eager
from normparam.linalg.constants import constants

_HOST = torch.device("cpu")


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


def on_host(tensor: Tensor) -> Tensor:
    """`tensor` in 64-bit precision on the CPU. Not every device has float64."""
    return double(tensor.detach().cpu())


def read_all(values: Sequence[Tensor]) -> list[float]:
    """Tensors of one number each, with a single wait for the device."""
    first = values[0] if values else None
    return [] if first is None else torch.cat([value.to(first) for value in values]).tolist()


def no_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Switch autocast off: a norm taken in 16 bits is wrong in its third digit."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


@contextlib.contextmanager
def autocast_off() -> Iterator[None]:
    """`no_autocast` on every device. It also decorates a function."""
    accelerator = torch.accelerator.current_accelerator()
    with no_autocast(_HOST), no_autocast(accelerator or _HOST):
        yield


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
    return (weight.movedim(dim, 0) if dim else weight).reshape(sides(weight.shape, dim))


def unflatten(matrix: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """The inverse of `flatten`."""
    if dim == 0:
        return matrix if len(shape) == 2 else matrix.reshape(shape)
    dim %= len(shape)
    return matrix.reshape(shape[dim], *shape[:dim], *shape[dim + 1 :]).movedim(0, dim)


def working_matrix(weight: Tensor, dim: int) -> Tensor:
    """`flatten`, in the working dtype. It copies the weight once at most."""
    dtype = working_dtype(weight.dtype)
    if weight.dtype != dtype:
        moved = weight.movedim(dim, 0)
        weight, dim = moved.to(dtype, memory_format=torch.contiguous_format), 0
    return flatten(weight, dim)


def as_matrix(weight: Tensor, dim: int) -> Tensor:
    """`working_matrix`, transposed if need be to put the short side first."""
    matrix = working_matrix(weight, dim)
    return matrix if matrix.shape[0] <= matrix.shape[1] else matrix.mT


def times(tensor: Tensor, factor: Tensor, like: Tensor | None = None) -> Tensor:
    """`tensor * factor` in the dtype of `like`, or its own, rounded to it only once."""
    like = tensor if like is None else like
    if like.dtype == factor.dtype and tensor.stride() == like.stride():
        return tensor * factor
    if (
        is_eager(tensor)
        and is_eager(factor)
        and not (torch.is_grad_enabled() and (tensor.requires_grad or factor.requires_grad))
    ):
        return torch.mul(tensor, factor, out=torch.empty_like(like))
    return (tensor * factor).to(like.dtype)


def as_unit(peak: Tensor) -> Tensor:
    """`peak`, or 1 where it is so near zero that its reciprocal could overflow."""
    return torch.where(peak < torch.finfo(peak.dtype).tiny * 4096, 1.0, peak)


def peak_of(tensor: Tensor) -> Tensor:
    """The largest magnitude, detached: the unit in which squares cannot overflow."""
    return as_unit(tensor.detach().abs().amax(tuple(range(tensor.ndim))))


@constants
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

    def image(self, row: Tensor) -> Tensor:
        """`forward` of one row, at full precision even where products run in TF32."""

    def back(self, block: Tensor) -> Tensor:
        """`block @ A^H`."""

    def peak(self) -> Tensor:
        """`peak_of` the entries of A."""


class Dense:
    """A matrix as an `Operator`."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix

    def forward(self, block: Tensor) -> Tensor:
        return block.mm(self.matrix)

    def image(self, row: Tensor) -> Tensor:
        return self.matrix.mT.mv(row[0])[None]

    def back(self, block: Tensor) -> Tensor:
        return torch.nn.functional.linear(block, self.matrix.conj())

    def peak(self) -> Tensor:
        return peak_of(self.matrix)


class Rescaled:
    """An operator divided by its peak: half before each product, so that none overflows."""

    def __init__(self, operator: Operator) -> None:
        self.operator, self.unit = operator, operator.peak()
        self.half = self.unit.rsqrt()

    def forward(self, block: Tensor) -> Tensor:
        return self.operator.forward(block * self.half) * self.half

    def image(self, row: Tensor) -> Tensor:
        return self.operator.image(row * self.half) * self.half

    def back(self, block: Tensor) -> Tensor:
        return self.operator.back(block * self.half) * self.half

    def peak(self) -> Tensor:
        return torch.ones_like(self.unit)


_SPAN = 2**16  # float32 values between two bfloat16 ones
_STRIDE = 25033  # the golden section of that, which spreads neighbouring entries evenly
_PRIME = 2**31 - 1


def _summaries(tensors: list[Tensor]) -> Tensor:
    """A few numbers that are all finite only if all the tensors' entries are."""
    if not tensors[0].is_cpu:
        return torch.stack(list(lengths(tensors, math.inf, tensors[0].dtype)))
    # On a CPU the largest magnitude takes many times as long as a sum, and a value is free to read.
    # Last to first, so that the blend begins with what is still in the cache.
    sums = torch.stack([tensor.sum() for tensor in reversed(tensors)])
    if sums.isfinite().all():
        return sums
    return torch.stack([end for each in tensors for end in each.aminmax()])  # a sum can overflow


def not_finite(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """A float32 scalar on `device`: 1 if any entry is a NaN or an infinity, else 0."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        if (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel():
            real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
            groups.setdefault((real.device, real.dtype), []).append(real)
    zeros = [_summaries(group).mul_(0).sum() for group in groups.values()]
    moved = [zero.to(device, torch.float32) for zero in zeros] or [
        torch.zeros((), dtype=torch.float32, device=device)
    ]
    return sum(moved[1:], moved[0]).nan_to_num_(1.0)


def _offset(number: int | Tensor) -> int | Tensor:
    hashed = (number * 1103515245 + 1597334677) % _PRIME
    for _ in range(3):
        hashed = (hashed * hashed + 12345) % _PRIME
    return hashed % _SPAN


def lerp_stochastically(
    row: Tensor, value: Tensor, share: float | Tensor, number: int | Tensor
) -> Tensor:
    """`lerp`, rounded up or down with the odds that leave its mean unchanged.

    The noise is a hash of the update's `number` and the entry's place, so it needs no generator.
    """
    largest = torch.finfo(row.dtype).max
    exact = row.float().lerp_(value.float(), share).clamp_(-largest, largest)
    noise = torch.arange(len(row), dtype=torch.int32, device=row.device).bitwise_and_(_SPAN - 1)
    noise.mul_(_STRIDE).add_(_offset(number)).bitwise_and_(_SPAN - 1)
    exact.view(torch.int32).add_(noise).bitwise_and_(-_SPAN)
    return exact.to(row.dtype)
