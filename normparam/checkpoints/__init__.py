"""Other projects' key layouts and our own, on plain dicts."""

from normparam.checkpoints.converting import convert_state_dict, fold_state_dict, to_torch_layout
from normparam.checkpoints.layouts import detect

__all__ = ["convert_state_dict", "detect", "fold_state_dict", "to_torch_layout"]
