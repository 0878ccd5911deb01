"""Pure tensor maths: nothing here keeps state or installs a hook."""

from normparam.functional.buffers import advance_buffers
from normparam.functional.spectral import init_state, normalize, power_step

__all__ = ["advance_buffers", "init_state", "normalize", "power_step"]
