"""Building an average of any width after training, from snapshots."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from normparam._messages import Argument, Message
from normparam.checkpoints.snapshots import Snapshot, read_folder, read_tensors
from normparam.linalg.profiles import best_mix, exponent
from normparam.weights.mean import RunningMean

Mix = list[tuple[Snapshot, float]]


# Up to this, a small net's loss stayed within 2% of that of an average tracked at the width.
LARGEST_ERROR = 0.2


def fit(snapshots: Sequence[Snapshot], width: float) -> tuple[Mix, float]:
    """The snapshots with their shares, some perhaps negative; and the relative error of the fit."""
    end = max(snapshot.step for snapshot in snapshots)
    shares, error = best_mix([(s.step, s.gamma) for s in snapshots], (end, exponent(width)))
    return list(zip(snapshots, shares, strict=True)), error


def mix_for(folder: Path, width: float, step: int | None, allow_missing: bool) -> Mix:
    """The `fit` of a folder's snapshots, if it is close enough."""
    exponent(width)  # a bad width is told before the folder is read
    snapshots = read_folder(folder, step, allow_missing)
    mix, error = fit(snapshots, width)
    if error > LARGEST_ERROR:
        near = [w / 1000 for w in range(5, 290, 5) if fit(snapshots, w / 1000)[1] <= LARGEST_ERROR]
        raise ValueError(
            Message(
                Argument("width", width),
                f" cannot be built from these {len(snapshots)} snapshots: the best fit has an "
                f"error of {error:.0%}, and the limit is {LARGEST_ERROR:.0%}. ",
                f"They give widths from {near[0]} to {near[-1]}. " if near else "",
                "For others, save snapshots more often, or track a width nearer to it.",
            )
        )
    return mix


def mean_of(mix: Mix, into: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """It is summed in the memory of `into`, where that has the right dtype and is on the host."""
    last, _ = max(mix, key=lambda each: (each[0].step, each[1]))
    mean, variances = RunningMean(last.exact, into), {}
    # Largest first, so that the running total stays positive.
    for snapshot, share in sorted(mix, key=lambda each: each[1])[::-1]:
        tensors = read_tensors(snapshot)
        mean.add(tensors.items(), share, str(snapshot.path))
        if snapshot is last:
            mean.keep(tensors)
            variances = {k: v.clone() for k, v in tensors.items() if k.endswith("running_var")}
        del tensors
    # Negative shares can overshoot a variance that has fallen. The last snapshot's then serves.
    for name, tracked in variances.items():
        mean.mean[name] = torch.where(mean.mean[name] > 0, mean.mean[name], tracked)
    return {**mean.mean, **{alias: mean.mean[name] for alias, name in last.aliases.items()}}


def reconstruct(
    folder: str | os.PathLike[str],
    width: float,
    *,
    step: int | None = None,
    allow_missing: bool = False,
) -> dict[str, Tensor]:
    """The state dict that `schedules.power_function(width)` would have reached, for a plain model.

    It is the least-squares mix of the snapshots, which are read one at a time. A width whose
    profile they miss by more than 20% is refused.

    Args:
        folder: where `save_snapshot` wrote them.
        width: as for `power_function`.
        step: the step to end at, which must have a snapshot. The last by default.
        allow_missing: go on when snapshots have been deleted.

    Reference: Karras et al., arXiv 2312.02696, section 3.
    """
    return mean_of(mix_for(Path(folder), width, step, allow_missing))
