"""Which norm a weight is divided by: the one formula behind layers, folding and checkpoints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from normparam._torch.runtime import is_eager, is_optimizing
from normparam.linalg import gradient
from normparam.linalg.certified import certified_estimate, underflow
from normparam.linalg.conv import (
    Convolution,
    Geometry,
    frequency_grid,
    input_shape,
    power_conv_estimate,
)
from normparam.linalg.conv_bound import certified_conv_estimate
from normparam.linalg.estimate import (
    Sigma,
    as_matrices,
    power_sigma,
    power_sigmas_of,
    scale_factor,
    spread,
)
from normparam.linalg.lanczos import leading_vectors
from normparam.linalg.matrix import (
    Dense,
    Operator,
    Rescaled,
    as_matrix,
    check_weight,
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
    chunks: int = 1
    """How many equal blocks along `dim` have a norm each. Norms and factors have one entry each."""
    stacked: bool = False
    """Each block is one index along `dim`, and is a matrix without that axis."""
    slack: float | None = None
    """How loose a convolution's certificate may be."""

    def single(self) -> NormSpec:
        """The spec of one of the `blocks`. torch 2.9 could not compile a property here."""
        return self._replace(dim=0 if self.stacked else self.dim, chunks=1, stacked=False)

    def blocks(self, weight: Tensor) -> Sequence[Tensor]:
        """Views of the parts that have a norm each."""
        if self.chunks == 1:
            return [weight]
        return weight.unbind(self.dim) if self.stacked else weight.chunk(self.chunks, self.dim)

    def check(self, weight: Tensor, what: str) -> None:
        """Raise unless `weight` has these norms."""
        check_weight(weight, self.dim, what)
        size = weight.shape[self.dim]
        if size % self.chunks or (self.stacked and (size, weight.ndim) != (self.chunks, 3)):
            raise ValueError(
                f"chunks={self.chunks} does not divide the {size} rows of {what}, of shape "
                f"{tuple(weight.shape)} with dim={self.dim}. Pass a number that does."
            )

    def operator(self, weight: Tensor) -> Operator:
        """The linear map whose norm is meant, for a weight of one block."""
        if self.conv is not None:
            return Convolution(weight, self.conv)
        return Dense(as_matrix(weight, self.dim))

    def _vector_size(self, weight: Tensor) -> int:
        if self.conv is not None:
            return math.prod(input_shape(weight, self.conv))
        shape = list(weight.shape)
        if self.stacked:
            del shape[self.dim]
        else:
            shape[self.dim] //= self.chunks
        return min(sides(shape, self.single().dim))

    def fits(self, weight: Tensor, vectors: Tensor) -> bool:
        """Whether `weight` still has a shape that these vectors can be stepped on."""
        if weight.ndim <= self.dim or weight.shape[self.dim] % self.chunks:
            return False
        if self.conv and list(weight.shape[2:]) != [axis.kernel for axis in self.conv.axes]:
            return False
        return self._vector_size(weight) == vectors.shape[-1]

    def blank_state(self, weight: Tensor, block_size: int) -> State:
        """State of the right shapes that fits no weight."""
        size = self._vector_size(weight)
        dtype, device = working_dtype(weight.dtype), weight.device
        blank = State(
            torch.zeros(min(block_size, size), size, dtype=dtype, device=device),
            torch.zeros(FINGERPRINT_SIZE, dtype=dtype, device=device),
            torch.ones(1, dtype=real_dtype(dtype), device=device),
        )
        return State.joined([blank] * self.chunks)

    def operators(self, weight: Tensor) -> list[Operator]:
        return [self.single().operator(block) for block in self.blocks(weight)]

    def converged(
        self, weight: Tensor, block_size: int, operators: Sequence[Operator] = ()
    ) -> State:
        """State that gives the norm of `weight` to 1e-4. `operators` stand in for its products."""
        blank = self.blank_state(weight, block_size)
        if weight.is_meta or weight.numel() == 0:
            return blank
        (count, size), states = blank.vectors.shape[-2:], []
        with torch.no_grad(), no_autocast(weight.device):
            for operator in map(Rescaled, operators or self.operators(weight.detach())):
                vectors = leading_vectors(operator, count, size, blank.vectors.dtype, weight.device)
                mark = fingerprint(operator, vectors).nan_to_num()
                states.append(State(vectors, mark, blank.correction[:1]))
        return State.joined(states)

    def sigma(self, weight: Tensor, vectors: Tensor | None, safe_to_square: bool = False) -> Sigma:
        """The estimate or bound. Without vectors, the power method converges from scratch.

        `safe_to_square` promises that no entry's square leaves the range, which saves three passes.
        """
        if weight.numel() == 0:
            dtype = real_dtype(weight.dtype)
            return Sigma(torch.ones(self.chunks, dtype=dtype, device=weight.device), 1.0)
        with no_autocast(weight.device):
            if self.certified and self.conv is not None:
                return certified_conv_estimate(weight, self.conv, self.slack)
            if self.certified:
                return certified_estimate(self._matrices(weight), weight.dtype)
            if vectors is None:
                vectors = self.converged(weight, 1).vectors
            if self.chunks > 1:
                return power_sigmas_of(self._matrices(weight), vectors.detach(), safe_to_square)
            if self.conv is not None:
                return power_conv_estimate(weight, self.conv, vectors.detach())
            is_wide = weight.ndim == 4 and not self.dim and len(weight) ** 2 <= weight.numel()
            if is_wide and is_optimizing():  # the columns' order is free, and inductor's is this
                weight = weight.movedim(1, -1)
            return power_sigma(as_matrix(weight, self.dim), vectors.detach(), safe_to_square)

    def _matrices(self, weight: Tensor) -> Tensor:
        return as_matrices(weight, self.dim, self.chunks, self.stacked)

    def scaled(self, weight: Tensor, factor: Tensor) -> Tensor:
        """Each block of `weight` times its factor."""
        return times(weight, factor if self.chunks == 1 else spread(factor, weight, self.dim))

    def factor(
        self, weight: Tensor, sigma: Sigma, target: Tensor | float, correction: Tensor | None
    ) -> Tensor:
        """The factor that takes each block of `weight`, of norm `sigma`, to its target."""
        if not isinstance(target, Tensor):
            target = torch.full_like(sigma.size, target)
        # A learnable target may be driven through zero.
        target = target.reshape(self.chunks).abs().to(sigma.size)
        if self.certified:
            target = (target - self.reserve(weight)).clamp_min(0)
        return scale_factor(sigma, target, correction, self.clip)

    def reserve(self, weight: Tensor) -> float:
        """The part of the target that a certificate sets aside for underflow."""
        if not self.certified:
            return 0.0
        if self.conv is None:
            return underflow(weight)
        grid = frequency_grid(self.conv, self.slack)
        return underflow(weight, math.prod(weight.shape[2:])) * grid.factor

    def apply(
        self,
        weight: Tensor,
        vectors: Tensor | None,
        target: Tensor | float,
        correction: Tensor | None = None,
        safe_to_square: bool = False,
    ) -> Tensor:
        """The normalized weight, in the dtype of `weight`."""
        if safe_to_square and (state := self._written_out(weight, vectors, target, correction)):
            with no_autocast(weight.device):
                return gradient.normalized(weight, state, self.dim)
        sigma = self.sigma(weight, vectors, safe_to_square)
        return self.scaled(weight, self.factor(weight, sigma, target, correction))

    def operands(
        self, weight: Tensor, vectors: Tensor, target: Tensor, correction: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A weight and a factor whose product is normalized. It must be safe to square."""
        if state := self._written_out(weight, vectors, target, correction):
            with no_autocast(weight.device):
                return gradient.factored(weight, state, self.dim)
        return weight, self.factor(weight, self.sigma(weight, vectors, True), target, correction)

    def _written_out(
        self,
        weight: Tensor,
        vectors: Tensor | None,
        target: Tensor | float,
        correction: Tensor | None,
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        """The state, if `gradient` covers this case. Compilers and transforms derive their own."""
        if self.clip or self.conv or self.chunks > 1 or vectors is None or correction is None:
            return None
        if not (isinstance(target, Tensor) and is_eager(weight) and weight.numel()):
            return None
        state = vectors, target, correction
        return state if gradient.covers(working_dtype(weight.dtype), state) else None


def correction_for(
    spec: NormSpec, weight: Tensor, sigma: Sigma, target: Tensor, divisor: float
) -> Tensor:
    """The correction with which our norm, estimating `sigma`, applies `weight / divisor`."""
    return spec.factor(weight, sigma, target, None) * divisor


def target_reached(spec: NormSpec, weight: Tensor, sigma: Sigma) -> Tensor:
    """The target under which our norm leaves `weight` as it is."""
    return sigma.size * sigma.unit + spec.reserve(weight)
