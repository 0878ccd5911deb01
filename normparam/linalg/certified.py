"""An upper bound on the spectral norm by Gram iteration (Delattre et al., 2023)."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from normparam.linalg.estimate import Sigma
from normparam.linalg.matrix import double, peak_of

SLACK = 0.008
"""The bound exceeds the norm by at most the factor `exp(SLACK)`, reached on a flat spectrum."""


def squarings(rank: int) -> int:
    """How often to square: after t times the bound is within `rank ** (1 / 2 ** (t + 2))`."""
    count = 0
    while math.log(max(rank, 1)) > SLACK * 2 ** (count + 2):
        count += 1
    return count


def gram_of(matrices: Tensor) -> Tensor:
    """The smaller of `A A^H` and `A^H A`."""
    wide = matrices.shape[-2] <= matrices.shape[-1]
    return matrices @ matrices.mH if wide else matrices.mH @ matrices


def gram_bound(gram: Tensor, count: int) -> Tensor:
    """An upper bound on the norm of each A, from its Gram matrix squared `count` times.

    It is a Schatten norm of A, so it is smooth where singular values tie.
    """
    null = gram.detach().abs().amax((-2, -1), keepdim=True) < 1e-100
    gram = torch.where(null, 1.0, gram)
    log = torch.zeros_like(null, dtype=torch.float64)
    for done in range(count):
        # Any constant may be taken out, as long as it is put back: it needs no gradient.
        size = torch.linalg.matrix_norm(gram.detach(), keepdim=True)
        log = log + size.log() / 2 ** (done + 1)
        gram = gram / size
        gram = gram @ gram
    log = log + torch.linalg.matrix_norm(gram, keepdim=True).log() / 2 ** (count + 1)
    return torch.where(null, 0.0, log.exp())[..., 0, 0]


def with_rounding(bound: Tensor, scaled: Tensor, dtype: torch.dtype, taps: int = 1) -> Tensor:
    """Raise `bound` to cover rounding, in its own sums and in the weight that it will scale.

    A float64 product of m-by-n matrices is off by at most about `m * n * eps` of the norm, and
    later squarings count for half as much each. Rounding the result to `dtype` moves each entry
    by `eps / 2` of itself, so the norm by `eps / 2` of the Frobenius norm per kernel tap. The
    last term covers a target stored in float32.
    """
    arithmetic = 16 * (scaled.numel() + 64) * 2.0**-52 + 2.0**-23
    squares = (scaled * scaled.conj()).real.sum()
    frobenius = torch.where(bound == 0, 1.0, squares).sqrt()
    storage = 0.51 * torch.finfo(dtype).eps * math.sqrt(taps) * frobenius
    return torch.where(bound == 0, 0.0, bound * (1 + arithmetic) + storage)


def underflow(weight: Tensor, taps: int = 1) -> float:
    """The most that rounding subnormal entries can add to the norm. It matters in float16."""
    info = torch.finfo(weight.dtype)
    return info.tiny * info.eps * math.sqrt(weight.numel() * taps)


def certified_estimate(matrix: Tensor, dtype: torch.dtype) -> Sigma:
    """An upper bound on the norm of `matrix` that still holds once it is rescaled into `dtype`."""
    matrix = double(matrix)
    unit = peak_of(matrix)
    scaled = matrix / unit
    bound = gram_bound(gram_of(scaled), squarings(min(matrix.shape)))
    return Sigma(with_rounding(bound, scaled, dtype)[None], unit)
