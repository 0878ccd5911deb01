"""The keys under which averagers, ours and others, keep their models."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

STACK, COUNTER = "averages", "num_updates_tracked"
TRAINER_FILE = "model_average.pt"
# Each other averager's counter, the prefix of its average, and that of its live model.
FOREIGN = (
    ("n_averaged", "module.", None),
    ("step", "ema_model.", "online_model."),
    (COUNTER, "averaged_model.", "module."),
)


def under(state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): v for key, v in state.items() if key.startswith(prefix)}


def without_used_scales(state: Mapping[str, Any], keep: Collection[str] = ()) -> dict[str, Any]:
    """Drop the `weight_scale` and `bias_scale` that imaginaire leaves beside a folded weight."""

    def is_left_over(key: str) -> bool:
        layer = key.removesuffix("weight_scale").removesuffix("bias_scale")
        weight = state.get(f"{layer}weight") if layer != key else None
        # Beside integers or float8, a scale is a quantizer's.
        return weight is not None and weight.is_floating_point() and weight.itemsize > 1

    return {key: value for key, value in state.items() if key in keep or not is_left_over(key)}
