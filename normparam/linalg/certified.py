"""Upper bounds on a matrix's norm: by Gram iteration (Delattre et al., 2023), or by Cholesky."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from normparam._torch.runtime import is_eager
from normparam.linalg.estimate import Sigma
from normparam.linalg.matrix import as_unit, double, no_autocast, working_dtype

SLACK = 0.008
"""The bound exceeds the norm by at most the factor `exp(SLACK)`, reached on a flat spectrum."""
_STRIP = 128


def squarings(rank: int) -> int:
    """How often to square: after t times the bound is within `rank ** (1 / 2 ** (t + 2))`."""
    count = 0
    while math.log(max(rank, 1)) > SLACK * 2 ** (count + 2):
        count += 1
    return count


def gram_of(matrices: Tensor) -> Tensor:
    """The smaller of `A A^H` and `A^H A`."""
    wide = matrices.shape[-2] <= matrices.shape[-1]
    return _hermitian(matrices, matrices.mH) if wide else _hermitian(matrices.mH, matrices)


def _is_scratch(tensor: Tensor) -> bool:
    """Whether nothing records what is done to `tensor`, so that results may be written in place."""
    return is_eager(tensor) and not (tensor.requires_grad and torch.is_grad_enabled())


def _hermitian(left: Tensor, right: Tensor, spare: Tensor | None = None) -> Tensor:
    """`left @ right` where that is Hermitian, from the strips on and above the diagonal."""
    size = left.shape[-2]
    if size < 3 * _STRIP or not _is_scratch(left):
        return left @ right
    product = left.new_empty(*left.shape[:-1], size) if spare is None else spare
    step = max(_STRIP, size // 8)
    for rows, columns, out in zip(*(x.flatten(0, -3) for x in (left, right, product)), strict=True):
        for start in range(0, size, step):
            end = start + step
            torch.mm(rows[start:end], columns[:, start:], out=out[start:end, start:])
            out[end:, start:end] = out[start:end, end:].mH
    return product


def _squared(gram: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`gram_bound`, and the last square at unit length."""
    null = gram.detach().diagonal(dim1=-2, dim2=-1).real.amax(-1)[..., None, None] < 1e-100
    gram, spare = torch.where(null, 1.0, gram), None
    log = torch.zeros_like(null, dtype=torch.float64)
    for done in range(count + 1):
        # Any constant may be taken out, as long as it is put back: it needs no gradient.
        parts = torch.view_as_real(gram).flatten(-2) if gram.is_complex() else gram
        size = torch.linalg.matrix_norm(parts.detach() if done < count else parts, keepdim=True)
        log = log + size.log() / 2 ** (done + 1)
        gram = (Tensor.mul_ if _is_scratch(gram) else Tensor.mul)(gram, size.reciprocal())
        if done < count:
            gram, spare = _hermitian(gram, gram.mH, spare), gram
    return torch.where(null, 0.0, log.exp())[..., 0, 0], gram


def gram_bound(gram: Tensor, count: int) -> Tensor:
    """An upper bound on the norm of each A in a batch, from its Gram matrix squared `count` times.

    It is a Schatten norm of A, so it is smooth where singular values tie.
    """
    return _squared(gram, count)[0]


class _Bound(torch.autograd.Function):
    """The bound of wide matrices A, whose derivative is a multiple of `P G^-1 P A`.

    G is A's Gram matrix and P its last square. The derivative is no part of the proof, so it is
    taken in the weight's own `dtype`.
    """

    @staticmethod
    def forward(ctx: Any, matrices: Tensor, count: int, dtype: torch.dtype) -> Tensor:
        gram = gram_of(matrices)
        bound, power = _squared(gram, count)
        ctx.count = count
        ctx.save_for_backward(matrices, gram.to(dtype), power.to(dtype), bound)
        return bound

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        matrices, gram, power, bound = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative
            again = gram_bound(gram_of(matrices), ctx.count)
            return torch.autograd.grad(again, matrices, grad, create_graph=True)[0], None, None
        # P leaves only G's largest eigenvalues, on which a small shift acts as a constant factor.
        shift = math.sqrt(torch.finfo(gram.dtype).eps) * bound.square().clamp_min(0.1)
        shifted, narrow = gram.clone(), matrices.to(gram.dtype)
        shifted.diagonal(dim1=-2, dim2=-1).add_(shift[:, None])
        with no_autocast(matrices.device):
            factor = torch.linalg.cholesky_ex(shifted).L
            half = torch.linalg.solve_triangular(factor, power @ narrow, upper=False)
            slope = power @ torch.linalg.solve_triangular(factor.mH, half, upper=True)
        # The bound is homogeneous, so the derivative's product with A is the bound itself.
        along = (slope * narrow.conj()).real.sum((-2, -1))
        scale = torch.where(bound == 0, 0.0, grad * bound / along)[:, None, None]
        return slope * scale, None, None


def norm_bound(matrices: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """`gram_bound` of float64 matrices that stand for a weight of `dtype`."""
    wide = matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mT
    if is_eager(wide) and not _is_scratch(wide):
        bound: Tensor = _Bound.apply(wide, count, working_dtype(dtype))  # type: ignore[no-untyped-call]
        return bound
    return gram_bound(gram_of(wide), count)


def with_rounding(bound: Tensor, scaled: Tensor, dtype: torch.dtype, taps: int = 1) -> Tensor:
    """Raise `bound` to cover rounding, in its own sums and in the weight that it will scale.

    A float64 product of m-by-n matrices is off by at most about `m * n * eps` of the norm, and
    later squarings count for half as much each. Rounding the result to `dtype` moves each entry
    by `eps / 2` of itself, so the norm by `eps / 2` of the Frobenius norm per kernel tap. The
    last term covers a target stored in float32. `scaled` has a first axis for the bounds.
    """
    arithmetic = 16 * (scaled[0].numel() + 64) * 2.0**-52 + 2.0**-23
    squares = torch.stack([each.vdot(each).real for each in scaled.flatten(1)])
    frobenius = torch.where(bound == 0, 1.0, squares).sqrt()
    storage = 0.51 * torch.finfo(dtype).eps * math.sqrt(taps) * frobenius
    return torch.where(bound == 0, 0.0, bound * (1 + arithmetic) + storage)


def underflow(weight: Tensor, taps: int = 1) -> float:
    """The most that rounding subnormal entries can add to the norm. It matters in float16."""
    info = torch.finfo(weight.dtype)
    return info.tiny * info.eps * math.sqrt(weight.numel() * taps)


def certified_estimate(matrices: Tensor, dtype: torch.dtype) -> Sigma:
    """An upper bound on each matrix's norm that still holds once it is rescaled into `dtype`."""
    matrices = double(matrices)
    unit = as_unit(matrices.detach().abs().amax((1, 2)))
    scaled = matrices / unit[:, None, None]
    bound = norm_bound(scaled, squarings(min(matrices.shape[1:])), dtype)
    return Sigma(with_rounding(bound, scaled, dtype), unit)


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
