"""Building an average of any width after training, from snapshots."""

from __future__ import annotations

import os
from pathlib import Path

from torch import Tensor

from normparam.checkpoints.disk.snapshots import Snapshot, read_folder, read_tensors
from normparam.checkpoints.mean import RunningMean
from normparam.linalg.profiles import best_mix, exponent

Mix = list[tuple[Snapshot, float]]


def mix_for(folder: Path, width: float, step: int | None, allow_missing: bool) -> Mix:
    """The snapshots to take, each with its share. Some shares may be negative."""
    gamma = exponent(width)
    snapshots = read_folder(folder, step, allow_missing)
    end = max(snapshot.step for snapshot in snapshots)
    shares = best_mix([(s.step, s.gamma) for s in snapshots], (end, gamma))
    return list(zip(snapshots, shares, strict=True))


def mean_of(mix: Mix) -> dict[str, Tensor]:
    last = max((snapshot for snapshot, _ in mix), key=lambda snapshot: snapshot.step)
    mean = RunningMean(last.exact)
    # Largest first, so that the running total stays positive.
    for snapshot, share in sorted(mix, key=lambda each: each[1])[::-1]:
        tensors = read_tensors(snapshot)
        mean.add(tensors.items(), share, str(snapshot.path))
        if snapshot is last:
            mean.keep(tensors)
        del tensors
    for name, value in mean.mean.items():
        if name.endswith("running_var"):
            value.clamp_(min=0)
    return {**mean.mean, **{alias: mean.mean[name] for alias, name in last.aliases.items()}}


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
    return mean_of(mix_for(Path(folder), width, step, allow_missing))
