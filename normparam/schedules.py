"""Schedules for `ModelAverage`. Any function from the update's number to a beta is one too."""

from normparam.averaging.schedules import (
    bias_corrected,
    equal,
    half_life,
    power_function,
    ramp,
    warmup,
)

__all__ = ["bias_corrected", "equal", "half_life", "power_function", "ramp", "warmup"]
