"""Which norm a weight is divided by: the one formula behind layers, folding and checkpoints."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from normparam.functional.conv_bound import certified_conv_estimate
from normparam.functional.conv_geometry import Geometry, frequency_grid
from normparam.functional.conv_operator import Convolution, input_shape, power_conv_estimate
from normparam.functional.estimate import Sigma, power_estimate, scale_factor
from normparam.functional.gram import certified_estimate, underflow
from normparam.functional.iteration import FINGERPRINT_SIZE, State, fingerprint
from normparam.functional.lanczos import leading_vectors
from normparam.functional.matrix import (
    Dense,
    Operator,
    as_matrix,
    double,
    no_autocast,
    real_dtype,
    sides,
    working_dtype,
)


class Recipe(NamedTuple):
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
            operator = operator or self.operator(weight.detach())
            vectors = leading_vectors(operator, count, size, blank.vectors.dtype, weight.device)
            mark = fingerprint(operator, vectors).nan_to_num(0.0, 0.0, 0.0)
        return State(vectors, mark, blank.correction)

    def sigma(self, weight: Tensor, vectors: Tensor | None) -> Sigma:
        """The estimate or bound. Without vectors, the power method converges from scratch."""
        if weight.numel() == 0:
            one = torch.ones((), dtype=real_dtype(weight.dtype), device=weight.device)
            return Sigma(one, one)
        with no_autocast(weight.device):
            if self.certified and self.conv is not None:
                return certified_conv_estimate(weight, self.conv)
            if self.certified:
                return certified_estimate(as_matrix(weight, self.dim), weight.dtype)
            if vectors is None:
                vectors = self.converged(weight, 1).vectors
            if self.conv is not None:
                return power_conv_estimate(weight, self.conv, vectors)
            return power_estimate(as_matrix(weight, self.dim), vectors)

    def factor(
        self, weight: Tensor, sigma: Sigma, target: Tensor | float, correction: Tensor | None
    ) -> Tensor:
        """The scalar that takes `weight`, of norm `sigma`, to the target."""
        if not isinstance(target, Tensor):
            target = torch.full_like(sigma.size, target)
        # A learnable target may be driven through zero.
        target = target.reshape(()).abs().to(sigma.size.dtype)
        if self.certified:
            target = (target - self.reserve(weight)).clamp_min(0)
        factor = scale_factor(sigma, target, self.clip)
        # The reciprocal, so that backward does not hold a buffer that DDP rewrites on each forward.
        return factor if correction is None else factor * correction.reshape(()).reciprocal()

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
    ) -> Tensor:
        """The normalized weight, in the dtype of `weight`."""
        factor = self.factor(weight, self.sigma(weight, vectors), target, correction)
        return self.scaled(weight, factor)

    def scaled(self, weight: Tensor, factor: Tensor) -> Tensor:
        """`weight * factor`, rounded to the weight's dtype only once."""
        wide = double(weight) if self.certified else weight.to(working_dtype(weight.dtype))
        return (wide * factor).to(weight.dtype)
