"""Products with a weight that is split across ranks, without gathering it."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normparam._torch.wrappers import is_sharded, local, whole
from normparam.functional.estimate import Sigma, direction, longest
from normparam.functional.matrix import Operator, flatten, peak_of, sides, working_dtype
from normparam.functional.recipe import Recipe


class Sharded:
    """An `Operator` for a matrix split on the weight's first axis, as FSDP2 splits it.

    A rank's share is a run of the matrix's rows, or of its columns. Every rank must make the
    same calls in the same order.
    """

    def __init__(self, weight: Any, dim: int, mesh_dim: int) -> None:
        mesh = weight.device_mesh
        self.group = mesh.get_group(mesh_dim)
        part = local(weight)
        chunk = -(-weight.shape[0] // mesh.size(mesh_dim))
        start = min(mesh.get_local_rank(mesh_dim) * chunk, weight.shape[0])
        self.shape = sides(weight.shape, dim)
        self.matrix = flatten(part, dim).to(working_dtype(part.dtype))
        stride = 1 if dim == 0 else math.prod(weight.shape[1:]) // weight.shape[dim]
        run = slice(start * stride, (start + len(part)) * stride)
        self.rows, self.columns = (run, slice(None)) if dim == 0 else (slice(None), run)
        if self.shape[0] > self.shape[1]:
            self.shape, self.matrix = self.shape[::-1], self.matrix.mT
            self.rows, self.columns = self.columns, self.rows

    def _summed(self, part: Tensor, place: slice, size: int) -> Tensor:
        total = part.new_zeros(len(part), size)
        total[:, place] = part
        dist.all_reduce(total, group=self.group)
        return total

    def forward(self, block: Tensor) -> Tensor:
        return self._summed(block[:, self.rows] @ self.matrix, self.columns, self.shape[1])

    def back(self, block: Tensor) -> Tensor:
        return self._summed(block[:, self.columns] @ self.matrix.mH, self.rows, self.shape[0])

    def estimate(self, vectors: Tensor) -> Sigma:
        """`power_estimate`, with each reduction finished across the ranks."""
        peak = self.matrix.abs().amax() if self.matrix.numel() else self.matrix.real.new_zeros(())
        dist.all_reduce(peak, dist.ReduceOp.MAX, group=self.group)
        unit = peak_of(peak)
        squares = torch.linalg.vector_norm(self.matrix / unit, dim=1).square()
        lengths = self._summed(squares[None], self.rows, self.shape[0])[0]
        row = torch.arange(len(lengths), device=lengths.device) == lengths.argmax()
        dtype = self.matrix.dtype
        return longest(self.forward(torch.stack([direction(vectors, dtype), row.to(dtype)])), unit)


def _in_place(recipe: Recipe, weight: Tensor) -> Sharded | None:
    if not is_sharded(weight) or recipe.conv is not None or recipe.certified:
        return None
    from torch.distributed.tensor import Shard

    split = [(at, how) for at, how in enumerate(weight.placements) if not how.is_replicate()]
    if len(split) == 1 and type(split[0][1]) is Shard and split[0][1].dim == 0:
        return Sharded(weight, recipe.dim, split[0][0])
    return None


def operator_for(recipe: Recipe, weight: Tensor) -> Operator:
    """The recipe's operator. A weight that is split in another way than FSDP2's is gathered."""
    return _in_place(recipe, weight) or recipe.operator(whole(weight))


def sigma_for(recipe: Recipe, weight: Tensor, vectors: Tensor | None) -> Sigma:
    """The recipe's estimate, for a detached weight that may be sharded."""
    operator = _in_place(recipe, weight)
    if operator is None or vectors is None:
        return recipe.sigma(whole(weight), vectors)
    return operator.estimate(vectors)
