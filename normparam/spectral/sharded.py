"""Products with a weight that is split across ranks, without gathering it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from normparam._torch.wrappers import is_sharded, whole
from normparam.linalg.estimate import Sigma, direction, longer
from normparam.linalg.matrix import (
    Dense,
    Operator,
    Rescaled,
    autocast_off,
    flatten,
    peak_of,
    sides,
    working_dtype,
)
from normparam.linalg.spec import NormSpec


class Sharded:
    """An `Operator` for a matrix split on the weight's first axis, as FSDP2 splits it.

    A rank's share is a run of the matrix's rows, or of its columns. Every rank must make the
    same calls in the same order.
    """

    rows: slice
    columns: slice

    def __init__(
        self, part: Tensor, start: int, shape: Sequence[int], dim: int, peers: Any
    ) -> None:
        """`part` begins at index `start` of a weight of `shape`."""
        self.group, self.device = peers
        self.shape = sides(shape, dim)
        self.matrix = flatten(part, dim).to(working_dtype(part.dtype))
        stride = 1 if dim == 0 else math.prod(shape[1:]) // shape[dim]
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

    def image(self, row: Tensor) -> Tensor:
        part = Dense(self.matrix).image(row[:, self.rows])
        return self._summed(part, self.columns, self.shape[1])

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

    def with_gradient(self, vectors: Tensor) -> Sigma:
        """`sigma`, with its first derivative in this rank's part. Backward needs no other rank."""
        with torch.no_grad():
            size, unit = self.sigma(vectors)
            left = direction(vectors.to(self.matrix.device), self.matrix.dtype)
            right = direction(self.forward(left) / unit, self.matrix.dtype)
        own = (left[:, self.rows] @ self.matrix * right[:, self.columns].conj()).real.sum() / unit
        return Sigma(size + (own - own.detach()), unit)


def _blocks(spec: NormSpec, weight: Any, mesh_dim: int) -> list[Sharded]:
    mesh, part, dim = weight.device_mesh, weight.to_local(), spec.single().dim
    peers = mesh.get_group(mesh_dim), mesh.device_type
    start = min(mesh.get_local_rank(mesh_dim) * -(-len(weight) // mesh.size(mesh_dim)), len(weight))
    shape = spec.blocks(torch.empty(weight.shape, device="meta"))[0].shape
    if spec.dim:
        return [Sharded(block, start, shape, dim, peers) for block in spec.blocks(part)]
    if spec.stacked:  # as one tall matrix
        part, start = part.flatten(0, 1), start * shape[0]
    found = []
    for first in range(0, spec.chunks * shape[0], shape[0]):
        own = part[max(first - start, 0) : max(first + shape[0] - start, 0)]
        found.append(Sharded(own, min(max(start - first, 0), shape[0]), shape, dim, peers))
    return found


def _in_place(spec: NormSpec, weight: Tensor) -> list[Sharded]:
    """The operators of a weight that is split as FSDP2 splits it. Any other must be gathered."""
    if not is_sharded(weight) or spec.conv is not None or spec.certified or not weight.numel():
        return []
    from torch.distributed.tensor import Shard

    split = [(at, how) for at, how in enumerate(weight.placements) if not how.is_replicate()]
    if len(split) == 1 and type(split[0][1]) is Shard and split[0][1].dim == 0:
        return _blocks(spec, weight, split[0][0])
    return []


def operators_for(spec: NormSpec, weight: Tensor) -> Sequence[Operator]:
    """What must stand in for the spec's own operators: nothing, unless the weight is sharded."""
    if not is_sharded(weight):
        return ()
    return _in_place(spec, weight) or spec.operators(whole(weight))


def sigma_for(
    spec: NormSpec, weight: Tensor, vectors: Tensor | None, safe_to_square: bool = False
) -> Sigma:
    """The spec's estimate of a weight that may be sharded, with a gradient if that has one."""
    operators = _in_place(spec, weight)
    if not operators or vectors is None:
        return spec.sigma(whole(weight), vectors, safe_to_square)
    blocks = vectors.view(spec.chunks, *vectors.shape[-2:])
    is_tracked = weight.requires_grad and torch.is_grad_enabled()
    estimate = Sharded.with_gradient if is_tracked else Sharded.sigma
    with autocast_off():
        return Sigma.joined(list(map(estimate, operators, blocks)))
