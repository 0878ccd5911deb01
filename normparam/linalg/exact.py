"""Norms as numbers, for reports."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from normparam.linalg.conv_geometry import Geometry, smallest_input
from normparam.linalg.matrix import flatten, on_host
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
