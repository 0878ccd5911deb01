"""A group of weights, multiplied with a batch of blocks that are padded to one width."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from normparam.linalg.constants import constants
from normparam.linalg.matrix import Dense, Operator
from normparam.linalg.power import identity
from normparam.linalg.state import in_units, summary


@constants
def _zeros(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.zeros(rows, columns, dtype=dtype, device=device)


def padded(blocks: Sequence[Tensor], width: int) -> Tensor:
    """Blocks of one height as a batch, with zeros on their right. One kernel."""
    height, pieces = blocks[0].shape[0], []
    for block in blocks:
        pieces.append(block)
        if block.shape[1] < width:
            pieces.append(_zeros(height, width - block.shape[1], block.dtype, block.device))
    return torch.cat(pieces, 1).view(height, len(blocks), width).transpose(0, 1)


def cropped(batch: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """The inverse of `padded`, as views."""
    width = batch.shape[-1]
    pairs = zip(batch.unbind(), sizes, strict=True)
    return [block if size == width else block[:, :size] for block, size in pairs]


class Separate:
    """Operators of any shapes: a product for each, and nothing copied."""

    def __init__(self, operators: Sequence[Operator], sizes: Sequence[int]) -> None:
        self.operators, self.sizes = operators, sizes

    def _forward(self, batch: Tensor) -> list[Tensor]:
        pairs = zip(self.operators, cropped(batch, self.sizes), strict=True)
        return [operator.forward(block) for operator, block in pairs]

    def _back(self, halves: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.operators, halves, strict=True)
        return padded([operator.back(half) for operator, half in pairs], max(self.sizes))

    def _marks(self, images: Sequence[Tensor], exact: bool) -> Tensor:
        lengths = tuple([image.shape[1] for image in images])
        marks = summary(padded(images, max(lengths))[:, 0], lengths, exact)
        return in_units(marks, self.operators[0])

    def marks(self, probe: Tensor) -> Tensor:
        """The fingerprints."""
        pairs = zip(self.operators, cropped(probe, self.sizes), strict=True)
        return self._marks([operator.image(row) for operator, row in pairs], exact=True)

    def times(self, batch: Tensor) -> Tensor:
        """Each block times its `A A^H`."""
        return self._back(self._forward(batch))

    def times_and_marks(self, batch: Tensor, probe: Tensor) -> tuple[Tensor, Tensor]:
        """The same, and fingerprints that TF32 may round: their probe is just one more row."""
        halves = self._forward(torch.cat([batch, probe], 1))
        return self._back([h[:-1] for h in halves]), self._marks([h[-1:] for h in halves], False)

    def grams(self, probe: Tensor) -> Tensor:
        """Each whole `A A^H`, in the dtype and on the device of `probe`."""
        grams, width = [], max(self.sizes)
        for operator, size in zip(self.operators, self.sizes, strict=True):
            if isinstance(operator, Dense):
                half = operator.matrix
            else:
                half = operator.forward(identity(size, size, probe.dtype, probe.device))
            gram, margins = operator.back(half), (0, width - size) * 2
            grams.append(gram if size == width else torch.nn.functional.pad(gram, margins))
        return torch.stack(grams)


class Stacked:
    """Matrices of one shape, so small that copying them costs less than a call for each."""

    def __init__(self, matrices: list[Tensor]) -> None:
        self.matrices = torch.stack(matrices)

    def marks(self, probe: Tensor) -> Tensor:
        return summary((probe.mT * self.matrices).sum(1), (self.matrices.shape[2],))

    def times(self, batch: Tensor) -> Tensor:
        return batch.bmm(self.matrices).bmm(self.matrices.mH)

    def times_and_marks(self, batch: Tensor, probe: Tensor) -> tuple[Tensor, Tensor]:
        images = probe.bmm(self.matrices)[:, 0]
        return self.times(batch), summary(images, (images.shape[1],), exact=False)

    def grams(self, probe: Tensor) -> Tensor:
        return self.matrices.bmm(self.matrices.mH)
