"""One fixed weight's norm, on the host: its true value, and the tightest provable bound."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from normparam.linalg.certified import exceeds
from normparam.linalg.conv import Convolution, Geometry, grams, input_shape, smallest_input
from normparam.linalg.matrix import as_matrix, flatten, on_host, peak_of, probes
from normparam.linalg.spec import NormSpec

_ANY_SIZE = 16


def spectrum(weight: Tensor, dim: int) -> Tensor:
    """The flattened weight's singular values, largest first; NaN if it is not finite."""
    matrix = flatten(on_host(weight), dim)
    if not matrix.isfinite().all():
        return torch.full((min(matrix.shape),), math.nan, dtype=torch.float64)
    values: Tensor = torch.linalg.svdvals(matrix)
    return values


def true_norm(weight: Tensor, dim: int, conv: Geometry | None = None) -> float:
    """The norm in float64, by Lanczos. A convolution of any size is measured at 16 a side."""
    if conv is not None:
        sizes = [a.size or max(_ANY_SIZE, smallest_input(a, conv)) for a in conv.axes]
        axes = tuple(axis._replace(size=n) for axis, n in zip(conv.axes, sizes, strict=True))
        conv = conv._replace(axes=axes)
    if weight.numel() == 0:
        return 0.0
    return float(NormSpec(dim, conv=conv).sigma(on_host(weight), None))


def singular_pair(weight: Tensor, dim: int) -> tuple[Tensor, Tensor, float]:
    """The flattened weight's leading left and right singular vectors, and their value."""
    matrix = flatten(on_host(weight), dim)
    short = NormSpec().converged(matrix, 1).vectors[0]
    if matrix.shape[0] <= matrix.shape[1]:
        u = short.conj().resolve_conj()
        v = torch.nn.functional.normalize(matrix.mH @ u, dim=0, eps=1e-300)
    else:
        u, v = torch.nn.functional.normalize(matrix @ short, dim=0, eps=1e-300), short
    return u, v, float(torch.vdot(u, matrix @ v).real)


# A convolution with so few inputs or outputs is written out as a matrix: always, or for a patient
# caller when its frequency response is loose.
_ALWAYS, _AT_MOST, _LOOSE = 1024, 8192, 0.92


def _by_cholesky(gram: Tensor, error: float) -> float:
    guess, step = math.sqrt(max(true_norm(gram, 0), error)), 1e-6
    while guess and exceeds(gram, gram.real.new_tensor(guess * (1 + step)), error):
        step *= 10
    return guess * (1 + step)


def gain_found(weight: Tensor, dim: int, conv: Geometry | None) -> float:
    """A lower bound on the norm. For a convolution, by a short power iteration."""
    if conv is None or not all(axis.size for axis in conv.axes):
        return true_norm(weight, dim, conv)
    unit = peak_of(on_host(weight))
    operator = Convolution((on_host(weight) / unit).float(), conv)
    row = probes(1, math.prod(input_shape(weight, conv)), torch.float32, torch.device("cpu"))
    for _ in range(60):
        image = operator.forward(torch.nn.functional.normalize(row))
        row = operator.back(image)
    return float(image.norm() * unit)


def _convolution(kernel: Tensor, conv: Geometry, patient: bool) -> float:
    bound = float(NormSpec(certified=True, conv=conv).sigma(kernel, None))
    if not all(axis.size for axis in conv.axes):
        return bound
    operator, inputs = Convolution(kernel, conv), math.prod(input_shape(kernel, conv))
    outputs = operator.forward(kernel.new_zeros(1, inputs)).numel()
    size = min(inputs, outputs)
    if size > _ALWAYS and (
        not patient or size > _AT_MOST or gain_found(kernel, 0, conv) > _LOOSE * bound
    ):
        return bound
    matrices, terms = grams(kernel, conv)
    # The same sums without cancellation bound the rounding of each row, and so of the norm.
    positive = Convolution(kernel.abs(), conv)
    sums = (
        positive.back(positive.forward(kernel.new_ones(1, inputs))),
        positive.forward(positive.back(kernel.new_ones(1, outputs))),
    )
    error = (terms + 64) * 2.0**-49 * max(float(each.max()) for each in sums)
    return min(bound, max(_by_cholesky(gram, error) for gram in matrices))


def proved_norm(weight: Tensor, dim: int, conv: Geometry | None, patient: bool = False) -> float:
    """An upper bound on the norm of the weight exactly as it is stored; NaN if it is not finite."""
    weight = on_host(weight)
    if not weight.isfinite().all():
        return math.nan
    if not weight.any():
        return 0.0
    unit = 2.0 ** math.frexp(float(peak_of(weight)))[1]  # dividing by it is exact
    if conv is not None:
        return unit * _convolution(weight / unit, conv, patient)
    matrix = as_matrix(weight / unit, dim)
    error = (matrix.shape[1] + 8) * 2.0**-50 * float(matrix.norm()) ** 2
    return unit * _by_cholesky(matrix @ matrix.mH, error)
