"""Proving that a norm is at most s, by one Cholesky factorization of `s^2 I - A A^H`."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

_PANEL = 32


def exceeds(grams: Tensor, limit: Tensor, error: Tensor | float = 0.0) -> Tensor:
    """For each `A A^H`, known to within `error`: False if the norm of A is proved at most `limit`.

    A factorization that succeeds in float64 is exact for a matrix within about `n^2 eps` of its
    input's norm (Higham, "Accuracy and Stability of Numerical Algorithms", theorem 10.3).
    """
    gap = -grams
    room = limit**2 * (1 - (grams.shape[-1] + 8) ** 2 * 2.0**-50) - error
    gap.diagonal(dim1=-2, dim2=-1).add_(room)
    failed = torch.zeros(gap.shape[:-2], dtype=torch.bool, device=gap.device)
    # In a batch, a panel at a time: LAPACK takes twice as long over many small matrices.
    panel = _PANEL if gap.ndim > 2 and gap.shape[-1] <= 8 * _PANEL else gap.shape[-1]
    while gap.numel():
        factor, info = torch.linalg.cholesky_ex(gap[..., :panel, :panel])
        failed |= (info != 0) | ~factor.diagonal(dim1=-2, dim2=-1).real.isfinite().all(-1)
        rest = torch.linalg.solve_triangular(factor, gap[..., :panel, panel:], upper=False)
        gap = gap[..., panel:, panel:].sub_(rest.mH @ rest)
    return failed


@functools.cache
def load_solvers(device: torch.device) -> None:
    """Make the device's first factorization now, on this thread.

    CUDA loads its solvers on first use, and raises if two threads do that at once, as
    DataParallel's would (pytorch issue 90613).
    """
    torch.linalg.cholesky_ex(torch.ones(1, 1, dtype=torch.float32, device=device))
