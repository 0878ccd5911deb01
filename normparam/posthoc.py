"""Post-hoc EMA: choose the averaging width after training."""

from __future__ import annotations

import os
from pathlib import Path

from normparam.averaging.average import ModelAverage, tracker_of
from normparam.averaging.snapshots import write_snapshots
from normparam.checkpoints.posthoc import reconstruct

__all__ = ["reconstruct", "save_snapshot"]


def save_snapshot(average: ModelAverage, folder: str | os.PathLike[str]) -> list[Path]:
    """Write each `power_function` average as it is now into `folder`, and return the files.

    Each file appears whole or not at all. Before `start_iteration` has passed there is no
    average, and nothing is written. With a sharded model, call it on all ranks: rank 0 writes.
    """
    return write_snapshots(tracker_of(average), folder)
