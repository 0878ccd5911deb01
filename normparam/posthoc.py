"""Post-hoc EMA: choose the averaging width after training."""

from normparam.averaging.io.posthoc import reconstruct
from normparam.averaging.io.snapshots import save_snapshot

__all__ = ["reconstruct", "save_snapshot"]
