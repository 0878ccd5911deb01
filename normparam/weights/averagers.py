"""Reading the state dicts of averagers, ours and others'."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

STACK, COUNTER = "averages", "num_updates_tracked"
SHADOWS = "shadow_params"
# Each other averager's counter, the prefix of its average, and that of its live model.
_FOREIGN = (
    ("n_averaged", "module.", None),
    ("step", "ema_model.", "online_model."),
    (COUNTER, "averaged_model.", "module."),
)


def under(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


class Foreign(NamedTuple):
    """Where another averager's state dict has its parts."""

    counter: str | None
    average: str | None
    """The prefix of its keys. None for diffusers and torch_ema, which keep a list of `SHADOWS`."""
    live: str | None = None


def foreign(state: Mapping[Any, Any]) -> Foreign | None:
    """The parts of `state`, if it is another averager's."""
    if isinstance(state.get(SHADOWS), list | tuple):
        counters = (key for key in ("optimization_step", "num_updates") if key in state)
        return Foreign(next((key for key in counters if state[key] is not None), None), None)
    for counter, average, live in _FOREIGN:
        if counter in state and any(str(key).startswith(average) for key in state):
            return Foreign(counter, average, live)
    return None


def without_used_scales(state: Mapping[str, Any], keep: Collection[str] = ()) -> dict[str, Any]:
    """Drop the `weight_scale` and `bias_scale` that imaginaire leaves beside a folded weight."""

    def is_left_over(key: str) -> bool:
        layer = key.removesuffix("weight_scale").removesuffix("bias_scale")
        weight = state.get(f"{layer}weight") if layer != key else None
        # Beside integers or float8, a scale is a quantizer's.
        return weight is not None and weight.is_floating_point() and weight.itemsize > 1

    return {key: value for key, value in state.items() if key in keep or not is_left_over(key)}
