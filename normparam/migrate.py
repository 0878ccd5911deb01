"""Opening what earlier releases stored: their pickles' names, and their averages.

A pickle names a class or a function by the file that defined it, so each move needs a line here.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
import types
from typing import Any

from torch import Tensor, nn

from normparam.weights.computed import Scaled, computed_in, inputs_in
from normparam.weights.naming import join, layers_of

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
_RENAMED = {"Keeper": "CallbackCore"}


def _find(old: str, name: str) -> object:
    names, home = _MOVED[old]
    if name not in names.split():
        raise AttributeError(f"module 'normparam.{old}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"normparam.{home}:{_RENAMED.get(name, name)}")


def restore_names() -> None:
    """Have each old module answer to its names. Call it once the package is imported."""
    for old in _MOVED:
        path = f"normparam.{old}"
        module = sys.modules.setdefault(path, types.ModuleType(path))
        vars(module)["__getattr__"] = functools.partial(_find, old)


def folded_rows(model: nn.Module, rows: dict[str, Tensor]) -> dict[str, Tensor]:
    """Averages by name. Version 1 stored imaginaire's raw weights and scales, which are folded."""
    rows = dict(rows)
    for path, layer in layers_of(model):
        scaled = [join(path, k) for k, v in computed_in(layer).items() if isinstance(v, Scaled)]
        for name in scaled:
            if name not in rows and {f"{name}_ori", f"{name}_scale"} <= rows.keys():
                raw, scale = rows[f"{name}_ori"], rows[f"{name}_scale"]
                rows[name] = raw * scale.reshape(-1, *[1] * (raw.ndim - 1))
        for name in inputs_in(layer):
            rows.pop(join(path, name), None)
    return rows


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
