"""The tightest upper bound that we can prove on one fixed weight, on the host."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from normparam.linalg.conv_geometry import Geometry
from normparam.linalg.conv_gram import grams
from normparam.linalg.conv_operator import Convolution, input_shape
from normparam.linalg.exact import true_norm
from normparam.linalg.matrix import as_matrix, on_host, peak_of, probes
from normparam.linalg.proofs import exceeds
from normparam.linalg.spec import NormSpec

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
