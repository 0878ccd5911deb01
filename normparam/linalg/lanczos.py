"""Converged singular vectors, by restarted block Lanczos.

The long vectors stay on the operator's device, where they only meet products. The small
eigenproblems are solved on the host, since not every device has `qr` or `eigh`.
"""

from __future__ import annotations

import torch
from torch import Tensor

from normparam.linalg.matrix import Operator, on_host, peak_of
from normparam.linalg.state import resized

_WHOLE = 192  # a short side up to this is solved exactly, in one block
_LONG = 2**14  # longer vectors get a block of one, and a small basis
_PATIENCE = 1000
# Of the squared norm. A residual r puts the estimate within r / 2 of a singular value, and usually
# within r ** 2.
_TOLERANCE = 1e-4


def _extension(block: Tensor, basis: Tensor) -> Tensor:
    """Orthonormal rows for what `block`, which has been projected once, adds to `basis`.

    There are fewer rows than in `block` where it adds less, as when the operator's rank is low.
    Rescaling a short row magnifies what rounding left of the basis in it, so the projection is
    repeated until it leaves every row long.
    """
    for done in range(4):
        block = block - (block @ basis.mH) @ basis if done else block / peak_of(block)
        squares, columns = torch.linalg.eigh(on_host(block @ block.mH))
        last = done == 3 or (done > 0 and squares[0] > 0.25)
        if last:
            squares, columns = squares[squares > 0.25], columns[:, squares > 0.25]
        else:
            squares = squares.clamp_min(1e-6 * max(float(squares[-1]), 1.0))
        block = (columns / squares.sqrt()).mH.to(block.dtype).to(block.device) @ block
        if last:
            break
    return block


def _leading(projected: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues of a Hermitian matrix, and their left eigenvectors as rows."""
    values, columns = torch.linalg.eigh(projected)  # which reads the lower triangle alone
    return values.flip(0)[:count], columns.mH.flip(0)[:count].resolve_conj()


def _random_rows(count: int, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(size, count, generator=generator, dtype=dtype, device="cpu")
    rows: Tensor = torch.linalg.qr(on_host(values)).Q.mT.to(dtype).contiguous().to(device)
    return rows


def leading_vectors(
    operator: Operator, count: int, size: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The operator's `count` leading left singular vectors, as rows of length `size`.

    Its entries must be of about unit size. A zero or non-finite operator has no such vectors, and
    gets arbitrary orthonormal rows.
    """
    width = max(count, 16) if size <= _LONG else 1
    whole = size <= max(_WHOLE, 6 * max(width, count))
    block = (
        torch.eye(size, dtype=dtype, device=device)
        if whole
        else _random_rows(width, size, dtype, device)
    )
    half = operator.forward(block)
    if not (half.isfinite().all() and half.any()):
        return _random_rows(count, size, dtype, device)
    if whole:
        return _leading(on_host(operator.back(half)), count)[1].to(dtype).to(device)
    limit = min(size - width, max(384 if size <= _LONG else 24, 6 * max(width, count)))
    return resized(_iterate(operator, block, half, count, limit), (count, size))


def _iterate(operator: Operator, block: Tensor, half: Tensor, count: int, limit: int) -> Tensor:
    """Lanczos from `block`, whose image is `half`, on a basis of at most `limit` rows."""
    store = block.new_empty(limit, block.shape[1])
    projected = on_host(block.new_zeros(limit, limit))  # the basis times `A A^H` times the basis
    used, before, checked = 0, 0.0, 0
    between = 4 if len(block) > 1 else 8  # steps between two looks at the estimate
    for step in range(1, _PATIENCE + 1):
        new = slice(used, used + len(block))
        store[new], used = block, new.stop
        basis, image = store[:used], operator.back(half)
        shares = image @ basis.mH
        projected[new, :used] = on_host(shares)
        rest = image - shares @ basis
        block = _extension(rest, basis)
        full = used + len(block) > limit
        if full or not len(block) or step - checked >= between or step == _PATIENCE:
            values, rows = _leading(projected[:used, :used], max(count, limit // 3))
            ritz, top = rows.to(basis.dtype).to(basis.device), float(values[0])
            # Under a flat top the residual stays large long after the estimate has settled. The
            # error then falls as 1 / step**2, so the rate of the latest gain tells what is left.
            left = min(
                float((ritz[:1, new] @ rest).norm()), (top - before) * step / (step - checked) / 2
            )
            if left <= _TOLERANCE * top or not len(block) or step == _PATIENCE:
                break
            before, checked = top, step
            if full:
                used = len(ritz)
                store[:used] = ritz @ basis
                projected[:used, :used] = values.diag()
        half = operator.forward(block)
    if step == _PATIENCE:
        raise RuntimeError(
            f"The spectral norm has not converged in {_PATIENCE} Lanczos steps, so the layer could "
            'exceed its target. Use method="certified".'
        )
    return ritz[:count] @ basis
