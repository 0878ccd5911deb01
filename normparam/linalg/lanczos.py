"""Converged singular vectors, by restarted block Lanczos."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from normparam.linalg.matrix import Operator, on_host, peak_of, probes

_WHOLE = 192  # a short side up to this is solved exactly, in one block
_BASIS = 384  # vectors held before a restart
_PATIENCE = 1000
# A residual r puts the estimate within r / 2 of a singular value, and usually within r ** 2.
_RESIDUAL = 1e-4


def _orthonormal(block: Tensor, basis: Tensor, noise: Tensor) -> Tensor:
    """Orthonormal rows that extend `basis` by `block`; by `noise` where `block` adds nothing."""
    block = block + 1e-6 * noise
    for _ in range(2):
        block = block - (block @ basis.mH) @ basis
        block = torch.linalg.qr(block.mT).Q.mT
    return block


def _grain(operator: Operator, block: Tensor) -> float:
    """The relative rounding error of products here, seen as their departure from linearity.

    TF32 raises it to about 4e-4, and no residual can fall under it.
    """
    mix = probes(len(block), len(block), block.dtype, block.device)
    first, second = (mix @ operator.back(operator.forward(block * k)) / k for k in (1.0, 1.37))
    return float((first - second).norm() / first.norm())


def leading_vectors(
    operator: Operator, count: int, size: int, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The operator's `count` leading left singular vectors, as rows of length `size`.

    Its entries must be of about unit size. A zero or non-finite operator has no such vectors, and
    gets arbitrary orthonormal rows.
    """
    width = max(count, 16 if size <= 2**14 else 4)
    whole = size <= max(_WHOLE, 6 * width)
    generator = torch.Generator().manual_seed(0)

    def noise() -> Tensor:
        values = torch.randn(width, size, generator=generator, dtype=dtype, device="cpu")
        return values.to(device) / float(size**0.5)

    basis = images = torch.empty(0, size, dtype=dtype, device=device)
    if whole:
        block = torch.eye(size, dtype=dtype, device=device)
    else:
        block = _orthonormal(noise(), basis, noise())
    half = operator.forward(block)
    if not (half.isfinite().all() and half.any()):
        start: Tensor = torch.linalg.qr(probes(count, size, dtype, device).mT).Q.mT
        return start.contiguous()
    tolerance = 0.0 if whole else max(_RESIDUAL, 4 * _grain(operator, block))
    # The next block must always have room beside the basis.
    limit = min(size - width, max(_BASIS if size <= 2**14 else 48, 6 * width))
    for turn in range(1, _PATIENCE + 1):
        image = operator.back(half)
        basis, images = torch.cat([basis, block]), torch.cat([images, image])
        block = image if whole else _orthonormal(image / peak_of(image), basis, noise())
        full = len(basis) + width > limit
        if whole or full or turn % 4 == 0:
            values, columns = torch.linalg.eigh(on_host(images @ basis.mH))
            ritz = columns.mH.flip(0)[: max(count, limit // 6)].to(dtype).to(device)
            best = ritz @ basis
            top = float(values[-1])
            if whole or (ritz[0] @ images - top * best[0]).norm() <= tolerance * top:
                break
            if full:
                basis, images = best, ritz @ images
        half = operator.forward(block)
    else:
        warnings.warn(
            f"The spectral norm had not converged after {_PATIENCE} Lanczos steps, so the layer "
            'may exceed its target slightly. Use method="certified" for a guarantee.',
            stacklevel=2,
        )
    leading: Tensor = best[:count].clone()
    return leading
