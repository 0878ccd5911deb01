"""Which norm a weight is divided by: the one formula behind layers, folding and checkpoints."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from normparam._torch.runtime import is_eager
from normparam.linalg import gradient
from normparam.linalg.certified import certified_estimate, underflow
from normparam.linalg.conv_bound import certified_conv_estimate
from normparam.linalg.conv_geometry import Geometry, frequency_grid
from normparam.linalg.conv_operator import Convolution, input_shape, power_conv_estimate
from normparam.linalg.estimate import Sigma, power_sigma, scale_factor
from normparam.linalg.lanczos import leading_vectors
from normparam.linalg.matrix import (
    Dense,
    Operator,
    Rescaled,
    as_matrix,
    no_autocast,
    real_dtype,
    sides,
    times,
    working_dtype,
)
from normparam.linalg.state import FINGERPRINT_SIZE, State, fingerprint


class NormSpec(NamedTuple):
    """The fixed choices of one normalization."""

    dim: int = 0
    clip: bool = False
    certified: bool = False
    conv: Geometry | None = None

    def operator(self, weight: Tensor) -> Operator:
        """The linear map whose norm is meant."""
        if self.conv is not None:
            return Convolution(weight, self.conv)
        return Dense(as_matrix(weight, self.dim))

    def blank_state(self, weight: Tensor, block_size: int) -> State:
        """State of the right shapes that fits no weight."""
        if self.conv is None:
            size = min(sides(weight.shape, self.dim))
        else:
            size = math.prod(input_shape(weight, self.conv))
        dtype, device = working_dtype(weight.dtype), weight.device
        return State(
            torch.zeros(min(block_size, size), size, dtype=dtype, device=device),
            torch.zeros(FINGERPRINT_SIZE, dtype=dtype, device=device),
            torch.ones(1, dtype=real_dtype(dtype), device=device),
        )

    def converged(self, weight: Tensor, block_size: int, operator: Operator | None = None) -> State:
        """State that gives the norm of `weight` to 1e-4. `operator` stands in for its products."""
        blank = self.blank_state(weight, block_size)
        if weight.is_meta or weight.numel() == 0:
            return blank
        count, size = blank.vectors.shape
        with torch.no_grad(), no_autocast(weight.device):
            operator = Rescaled(operator or self.operator(weight.detach()))
            vectors = leading_vectors(operator, count, size, blank.vectors.dtype, weight.device)
            mark = fingerprint(operator, vectors).nan_to_num()
        return State(vectors, mark, blank.correction)

    def sigma(self, weight: Tensor, vectors: Tensor | None, moderate: bool = False) -> Sigma:
        """The estimate or bound. Without vectors, the power method converges from scratch.

        `moderate` promises that the weight's entries can be squared, which saves three passes.
        """
        if weight.numel() == 0:
            return Sigma(torch.ones(1, dtype=real_dtype(weight.dtype), device=weight.device), 1.0)
        with no_autocast(weight.device):
            if self.certified and self.conv is not None:
                return certified_conv_estimate(weight, self.conv)
            if self.certified:
                return certified_estimate(as_matrix(weight, self.dim), weight.dtype)
            if vectors is None:
                vectors = self.converged(weight, 1).vectors
            if self.conv is not None:
                return power_conv_estimate(weight, self.conv, vectors.detach())
            return power_sigma(as_matrix(weight, self.dim), vectors.detach(), moderate)

    def factor(
        self, weight: Tensor, sigma: Sigma, target: Tensor | float, correction: Tensor | None
    ) -> Tensor:
        """The factor, of shape (1,), that takes `weight`, of norm `sigma`, to the target."""
        if not isinstance(target, Tensor):
            target = torch.full_like(sigma.size, target)
        # A learnable target may be driven through zero.
        target = target.reshape(1).abs().to(sigma.size)
        if self.certified:
            target = (target - self.reserve(weight)).clamp_min(0)
        return scale_factor(sigma, target, correction, self.clip)

    def reserve(self, weight: Tensor) -> float:
        """The part of the target that a certificate sets aside for underflow."""
        if not self.certified:
            return 0.0
        if self.conv is None:
            return underflow(weight)
        return underflow(weight, math.prod(weight.shape[2:])) * frequency_grid(self.conv).factor

    def apply(
        self,
        weight: Tensor,
        vectors: Tensor | None,
        target: Tensor | float,
        correction: Tensor | None = None,
        moderate: bool = False,
    ) -> Tensor:
        """The normalized weight, in the dtype of `weight`."""
        if moderate and (state := self._plain(weight, vectors, target, correction)):
            with no_autocast(weight.device):
                return gradient.normalized(weight, state, self.dim)
        sigma = self.sigma(weight, vectors, moderate)
        return times(weight, self.factor(weight, sigma, target, correction))

    def operands(
        self, weight: Tensor, vectors: Tensor, target: Tensor, correction: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A moderate weight and a factor, whose product is the normalized weight."""
        if state := self._plain(weight, vectors, target, correction):
            return gradient.factored(weight, state, self.dim)
        return weight, self.factor(weight, self.sigma(weight, vectors, True), target, correction)

    def _plain(
        self,
        weight: Tensor,
        vectors: Tensor | None,
        target: Tensor | float,
        correction: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """The state, if `gradient` covers this case. Compilers and transforms derive their own."""
        if self.clip or self.conv or vectors is None or correction is None:
            return None
        if not (isinstance(target, Tensor) and is_eager(weight) and weight.numel()):
            return None
        alike = vectors.dtype == target.dtype == correction.dtype == working_dtype(weight.dtype)
        return (vectors, target, correction) if alike and not target.requires_grad else None
