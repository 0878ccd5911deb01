"""The only code that knows what earlier releases stored, and what their pickles called things.

A pickle names a class or a function by the file that defined it, so each move needs a line here.
"""

from __future__ import annotations

import functools
import math
import pkgutil
import sys
import types
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from normparam._torch.wrappers import whole
from normparam.linalg.matrix import as_matrix, on_host
from normparam.linalg.spec import NormSpec

# By the module that had them: the names, and a module that has them now.
_MOVED = {
    "_messages": ("Argument Message", "_checks"),
    "averaging.keeper": ("Keeper", "averaging.callbacks"),
    "averaging.model_average": ("ModelAverage", "averaging.average"),
    "averaging.posthoc": ("reconstruct", "posthoc"),
    "averaging.schedules": (
        "BiasCorrected Constant PowerFunction Ramp Warmup "
        "bias_corrected equal half_life power_function ramp warmup",
        "schedules",
    ),
    "averaging.snapshots": ("save_snapshot", "posthoc"),
    "checkpoints.converting": ("convert_state_dict fold_state_dict to_torch_layout", "checkpoints"),
    "checkpoints.disk.averaging": ("average", "checkpoints"),
    "checkpoints.disk.posthoc": ("reconstruct", "posthoc"),
    "checkpoints.disk.report": ("Report", "checkpoints.report"),
    "checkpoints.layouts": ("detect Entry", "weights.layouts"),
    "diagnostics.audit": ("Report", "diagnostics.audit"),
    "diagnostics.audit.replica_run": ("Finding", "diagnostics.replica"),
    "diagnostics.audit.report": ("audit NormedLayer Report", "diagnostics.audit"),
    "diagnostics.lipschitz.bound": ("lipschitz_bound", "diagnostics.lipschitz"),
    "diagnostics.replica_run": ("Finding", "diagnostics.replica"),
    "functional.buffers": ("advance_buffers", "functional"),
    "functional.spectral": ("init_state normalize power_step", "functional"),
    "layers.discriminator": ("MultiScaleDiscriminator _rename_old_keys", "layers"),
    "layers.sketch": ("CompactBilinearPooling CountSketch _check_loaded", "layers"),
    "spectral.apply": ("apply_spectral_norm", "spectral.api"),
    "spectral.estimates": ("norms", "spectral.monitor"),
    "spectral.fold": ("fold", "weights.copying"),
    "spectral.frontends": ("advance remove_spectral_norm spectral_norm", "spectral.api"),
    "spectral.raw": ("raw_weights", "spectral.layer"),
    "spectral.scaled": ("ScaledLR", "spectral.base"),
    "spectral.selection": ("apply_spectral_norm", "spectral.api"),
    "spectral.tracked": ("norms", "spectral.monitor"),
    "weights.choosing": ("Matrix", "weights.naming"),
}
_CLASSES = {("averaging.keeper", "Keeper"): "CallbackCore"}
_CLASSES |= {(f"diagnostics.audit{end}", "Report"): "AuditReport" for end in ("", ".report")}
_ATTRIBUTES = {
    **{f"_{name}": name for name in ("label", "bound", "warned", "awaits_target")},
    **dict.fromkeys(("moderate", "is_moderate"), "safe_to_square"),
    "_chain": "_home",
    "_recipe": "spec",
}
_FLAGS = ("bound", "unloaded", "awaits_target", "due", "displaced", "warned", "_version_1")


def _find(old: str, name: str) -> object:
    names, home = _MOVED[old]
    if name not in names.split():
        raise AttributeError(f"module 'normparam.{old}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"normparam.{home}:{_CLASSES.get((old, name), name)}")


def restore_names() -> None:
    """Have each old module answer to its names. Call it once the package is imported."""
    for old in _MOVED:
        path = f"normparam.{old}"
        module = sys.modules.setdefault(path, types.ModuleType(path))
        vars(module)["__getattr__"] = functools.partial(_find, old)


def renamed(state: Mapping[str, Any]) -> dict[str, Any]:
    """A pickled object's attributes under their present names."""
    return {_ATTRIBUTES.get(name, name): value for name, value in state.items()}


def parametrization(state: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled parametrization. Up to 0.3, flags stood for its stage."""
    if "stage" in state:
        return dict(state)
    old, stage = renamed(state), "ready"
    if not old.get("bound", old["_home"] is not None):
        stage = "unbound"
    elif old.get("unloaded") or old.get("awaits_target"):
        stage = "empty"
    elif old.get("due"):
        stage = "due"
    added = {"safe_to_square": False, "chunks": 1, "slack": None} if "spec" in old else {}
    return added | {k: v for k, v in old.items() if k not in _FLAGS} | {"stage": stage}


def monitor(state: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled `NormMonitor`. Up to 0.3, it missed a replaced layer."""
    return {"_links": (), **state}


def divisor(version: int, spec: NormSpec, weight: Tensor, vectors: Tensor, target: Tensor) -> float:
    """What to multiply a stored `correction` by, for the layer to apply the weight that it did.

    Version 1 floored the estimate by the longest row, which is higher. It shows in stale state.
    """
    if (
        version > 1
        or spec.conv is not None
        or vectors.is_meta
        or weight.is_meta
        or not weight.numel()
    ):
        return 1.0
    weight, vectors, target = (on_host(whole(each)) for each in (weight, vectors, target))
    sigma = spec.sigma(weight, vectors)
    rows = torch.linalg.vector_norm(as_matrix(weight, spec.dim) / sigma.unit, dim=1)
    then = sigma._replace(size=sigma.size.maximum(rows.max()))
    now, before = (spec.factor(weight, each, target, None) for each in (sigma, then))
    ratio = float(now / before)
    return ratio if 1 + 1e-6 < ratio < math.inf else 1.0


def average(state: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled `ModelAverage`, with the parts that it has gained since."""
    return {"_teachers": (), **state, "_tracker": {"attributes": (), **state["_tracker"]}}


def rows(stored: Mapping[str, Tensor], inputs: Collection[str]) -> dict[str, Tensor]:
    """Averages by name. Version 1 stored the `inputs` of imaginaire's weights, which are folded."""
    found = {name: value for name, value in stored.items() if name not in inputs}
    for name in (each.removesuffix("_ori") for each in inputs if each.endswith("_ori")):
        if name not in found and {f"{name}_ori", f"{name}_scale"} <= stored.keys():
            raw, scale = stored[f"{name}_ori"], stored[f"{name}_scale"]
            found[name] = raw * scale.reshape(-1, *[1] * (raw.ndim - 1))
    return found


def is_stale(
    weights: Iterable[Mapping[str, Tensor]], rows: Mapping[str, Tensor], live: Mapping[str, Tensor]
) -> bool:
    """For a Trainer checkpoint of 0.2, which has no checksums: whether its `weights` are others."""

    def is_near(own: Tensor, value: Tensor) -> bool:
        rounding = 2 * torch.finfo(value.dtype).eps
        return own.shape == value.shape and torch.allclose(own.to(value), value, rounding, 0)

    return any(
        not (is_near(rows[key][0], value) or is_near(live[key], value))
        for state in weights
        for key, value in state.items()
        if key in rows and key in live and value.is_floating_point()
    )


def callback_core(state: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pickled `CallbackCore`. Up to 0.3, only three are worth keeping."""
    if "noted" in state:
        return state
    fresh: dict[str, Any] = {"optimizer": None, "has_stepped": False, "noted": None, "_handles": []}
    return fresh | {name: state[name] for name in ("arguments", "average", "loaded")}


def callback(state: dict[str, Any], own: Any) -> None:
    """Fill a trainer's callback from its pickle. Up to 0.3, it is built again from its settings."""
    if "_is_save_given" in state:
        vars(own).update(state)
        return
    save = "live" if state.get("_adds_folders") else state.get("_saves")
    save = "average" if state.get("_saves_average") else save
    evaluate = state.get("_evaluates", state.get("_evaluate_average"))
    names = ("_submodule", "_optimizer_index", "_chooses")
    own.__init__(save=save, evaluate_average=evaluate)
    vars(own).update({name: state[name] for name in names if name in state})
    core = vars(own)["_core"] = state.get("_core", state.get("_keeper", vars(own)["_core"]))
    if "_arguments" in state:  # 0.1 had no core
        core.arguments, core.average = state["_arguments"], state["average"]
        core.loaded = state["_loaded"]
