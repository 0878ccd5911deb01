"""Spectral normalization of a weight matrix."""

from __future__ import annotations

from typing import Literal

from torch import Tensor, nn

from normparam._checks import check_count
from normparam._torch.modules import CONVS, TRANSPOSED
from normparam.linalg.spec import NormSpec
from normparam.spectral.norm import FIXED, Method, Norm


def _check_dim(name: str, dim: int | None) -> int | None:
    if dim is not None and (isinstance(dim, bool) or not isinstance(dim, int)):
        raise ValueError(f"{name}={dim!r} is not allowed. Pass an axis number, or None.")
    return dim


def matrix_spec(
    spec: NormSpec, dim: int | None, layer: nn.Module, weight: Tensor, label: str
) -> NormSpec:
    """`spec` with the axis and the blocks of this layer's weight, or an error."""
    if dim is None:
        dim = int(isinstance(layer, TRANSPOSED) and weight.ndim > 1)
    spec._replace(dim=dim).check(weight, label)
    is_stack = weight.ndim == 3 and not isinstance(layer, CONVS + TRANSPOSED)
    stacked = is_stack and 1 < spec.chunks == weight.shape[dim]
    return spec._replace(dim=dim % weight.ndim, stacked=stacked)


class SpectralNorm(Norm):
    """Rescale a weight to a given largest singular value. `SN` is the same class.

    The layer applies `W * target / sigma(W)`, where W is flattened to a matrix. The state behind
    sigma advances when W moves, and not at each forward: two forwards on one W are the same.

    Args:
        target: a positive number, or "current" for the weight's present norm, which leaves
            every output as it is. It can be assigned later: a number, or one for each chunk.
        clip: shrink the weight only when its norm exceeds the target.
        learnable: make the target a parameter. Build the optimizer after registering.
        dim: the axis that forms the rows. By default 1 for transposed convolutions, else 0.
        chunks: give each of so many equal blocks along `dim` its own norm and target: 3 for a
            GRU's gates or a fused QKV. In a stack of matrices (three axes, not a convolution's
            kernel), as many chunks as matrices gives each matrix its own.
        method: "power" tracks sigma from below, cheaply. "certified" bounds it from above, with
            no state, so the true norm never exceeds the target.
        block_size: how many singular vectors the power method tracks.
        n_power_iterations: its iterations per optimizer step (not per forward, as in torch).
        auto_advance: advance with no call from you. If False, call `advance(model)`.

    >>> import torch
    >>> from torch.nn.utils.parametrize import register_parametrization
    >>> rnn = register_parametrization(nn.RNN(8, 32), "weight_hh_l0", SpectralNorm())
    >>> round(torch.linalg.matrix_norm(rnn.weight_hh_l0, 2).item(), 4)
    1.0

    Reference: Miyato et al., "Spectral Normalization for Generative Adversarial Networks", 2018.
    """

    _fixed = FIXED | {"dim": _check_dim, "chunks": check_count}

    def __init__(
        self,
        target: float | Literal["current"] = 1.0,
        *,
        clip: bool = False,
        learnable: bool = False,
        dim: int | None = None,
        chunks: int = 1,
        method: Method = "power",
        block_size: int = 8,
        n_power_iterations: int = 1,
        auto_advance: bool = True,
    ) -> None:
        super().__init__(
            target, clip, learnable, method, block_size, n_power_iterations, auto_advance
        )
        self.dim, self.chunks = dim, chunks

    def _spec_for(self, layer: nn.Module, name: str, weight: Tensor, label: str) -> NormSpec:
        return matrix_spec(self.spec._replace(chunks=self.chunks), self.dim, layer, weight, label)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", chunks={self.chunks}" if self.chunks > 1 else "")


SN = SpectralNorm
