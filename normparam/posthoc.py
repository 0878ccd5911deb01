"""Post-hoc EMA: choose the averaging width after training."""

from normparam.averaging.posthoc import reconstruct
from normparam.averaging.snapshots import save_snapshot

__all__ = ["reconstruct", "save_snapshot"]
