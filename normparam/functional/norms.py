"""Norms as numbers, for reports."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from normparam.functional.conv_geometry import Geometry, smallest_input
from normparam.functional.matrix import double, flatten
from normparam.functional.recipe import Recipe

_ANY_SIZE = 16


def spectrum(weight: Tensor, dim: int) -> Tensor:
    """The flattened weight's singular values, largest first; NaN if it is not finite."""
    matrix = double(flatten(weight.detach().cpu(), dim))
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
    sigma = Recipe(dim, conv=conv).sigma(double(weight.detach().cpu()), None)
    return float(sigma.size) * float(sigma.unit)
