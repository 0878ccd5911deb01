"""Building an average of any width after training, from snapshots."""

from __future__ import annotations

import os
from pathlib import Path

import torch
from torch import Tensor

from normparam.averaging.io.snapshots import read_folder, read_tensors
from normparam.averaging.schedules import exponent
from normparam.checkpoints.mean import RunningMean


def _overlaps(first: Tensor, second: Tensor) -> Tensor:
    """Inner products of power-function profiles, each given as a row (end step, gamma)."""
    (ta, ga), (tb, gb) = first.mT[:, :, None], second.mT[:, None, :]
    ratio: Tensor = (ta / tb) ** torch.where(ta < tb, gb, -ga)
    overlaps: Tensor = (ga + 1) * (gb + 1) * ratio / ((ga + gb + 1) * torch.maximum(ta, tb))
    return overlaps


def reconstruct(
    folder: str | os.PathLike[str],
    width: float,
    *,
    step: int | None = None,
    allow_missing: bool = False,
) -> dict[str, Tensor]:
    """The state dict that `schedules.power_function(width)` would have reached, for a plain model.

    It is the least-squares mix of the snapshots, which are read one at a time.

    Args:
        folder: where `save_snapshot` wrote them.
        width: as for `power_function`.
        step: the step to end at, which must have a snapshot. The last by default.
        allow_missing: go on when snapshots have been deleted.

    Reference: Karras et al., arXiv 2312.02696, section 3.
    """
    gamma = exponent(width)
    snapshots = read_folder(Path(folder), step, allow_missing)
    last = max(snapshots, key=lambda snapshot: snapshot.step)
    held = torch.tensor([(s.step, s.gamma) for s in snapshots], dtype=torch.float64, device="cpu")
    gram = _overlaps(held, held)
    wanted = _overlaps(held, held.new_tensor([(last.step, gamma)]))[:, 0]
    # Early profiles are narrow and tall. Scaled alike, only true redundancy is left to cut off.
    scale = gram.diagonal().rsqrt()
    inverse = torch.linalg.pinv(gram * scale * scale[:, None], rtol=1e-12, hermitian=True)
    mix = scale * (inverse @ (scale * wanted))
    mean = RunningMean(last.exact)
    # Largest first, so that the running total stays positive.
    for share, at in sorted(zip((mix / mix.sum()).tolist(), range(len(mix)), strict=True))[::-1]:
        tensors = read_tensors(snapshots[at])
        mean.add(tensors.items(), share, str(snapshots[at].path))
        if snapshots[at] is last:
            mean.keep(tensors)
        del tensors
    for name, value in mean.mean.items():
        if name.endswith("running_var"):  # some shares are negative
            value.clamp_(min=0)
    return {**mean.mean, **{alias: mean.mean[name] for alias, name in last.aliases.items()}}
