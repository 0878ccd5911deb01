"""Checkpoints without their model: key layouts on plain dicts, and the mean of files on disk."""

from normparam.checkpoints.averaging import average
from normparam.weights.converting import convert_state_dict, fold_state_dict, to_torch_layout
from normparam.weights.layouts import detect

__all__ = ["average", "convert_state_dict", "detect", "fold_state_dict", "to_torch_layout"]
