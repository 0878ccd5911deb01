"""Products with a weight that is split across ranks, without gathering it."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normparam._torch.wrappers import is_sharded, local, whole
from normparam.linalg.estimate import Sigma, direction, longer
from normparam.linalg.matrix import Operator, Rescaled, flatten, peak_of, sides, working_dtype
from normparam.linalg.spec import NormSpec


class Sharded:
    """An `Operator` for a matrix split on the weight's first axis, as FSDP2 splits it.

    A rank's share is a run of the matrix's rows, or of its columns. Every rank must make the
    same calls in the same order.
    """

    def __init__(self, weight: Any, dim: int, mesh_dim: int) -> None:
        mesh = weight.device_mesh
        self.group, self.device = mesh.get_group(mesh_dim), mesh.device_type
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

    def _reduced(self, part: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        total = part.to(self.device)  # an offloaded weight is not where its process group works
        dist.all_reduce(total, op, group=self.group)
        return total.to(part.device)

    def _summed(self, part: Tensor, place: slice, size: int) -> Tensor:
        total = part.new_zeros(len(part), size)
        total[:, place] = part
        return self._reduced(total)

    def forward(self, block: Tensor) -> Tensor:
        return self._summed(block[:, self.rows] @ self.matrix, self.columns, self.shape[1])

    def back(self, block: Tensor) -> Tensor:
        return self._summed(block[:, self.columns] @ self.matrix.mH, self.rows, self.shape[0])

    def peak(self) -> Tensor:
        peak = self.matrix.abs().amax() if self.matrix.numel() else self.matrix.real.new_zeros(())
        return peak_of(self._reduced(peak, dist.ReduceOp.MAX))

    def sigma(self, vectors: Tensor) -> Sigma:
        """`power_sigma`, with each reduction finished across the ranks."""
        scaled = Rescaled(self)
        image = scaled.forward(direction(vectors.to(self.matrix.device), self.matrix.dtype))
        squares = self._reduced(torch.linalg.vector_norm(self.matrix / scaled.unit).square())
        return Sigma(longer(image, (squares / self.shape[0]).sqrt())[0], scaled.unit)


def _in_place(spec: NormSpec, weight: Tensor) -> Sharded | None:
    """The operator of a weight that is split as FSDP2 splits it. Any other must be gathered."""
    if not is_sharded(weight) or spec.conv is not None or spec.certified:
        return None
    from torch.distributed.tensor import Shard

    split = [(at, how) for at, how in enumerate(weight.placements) if not how.is_replicate()]
    if len(split) == 1 and type(split[0][1]) is Shard and split[0][1].dim == 0:
        return Sharded(weight, spec.dim, split[0][0])
    return None


def operator_for(spec: NormSpec, weight: Tensor) -> Operator:
    """The spec's operator, for a detached weight that may be sharded."""
    return _in_place(spec, weight) or spec.operator(whole(weight))


def sigma_for(spec: NormSpec, weight: Tensor, vectors: Tensor | None) -> Sigma:
    """The spec's estimate, likewise."""
    operator = _in_place(spec, weight)
    if operator is None or vectors is None:
        return spec.sigma(whole(weight), vectors)
    return operator.sigma(vectors)
