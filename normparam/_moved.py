"""Names that released pickles use, and whose files have since moved.

A pickle names a function by the file that defined it, so one of a model that keeps
`self.norm = spectral_norm` would not open after a move.
"""

from __future__ import annotations

import functools
import pkgutil
import sys
import types

# By the module that had them: the names, and a module that has them now.
_MOVED = {
    "averaging.keeper": ("Keeper", "normparam.averaging.callbacks"),
    "averaging.posthoc": ("reconstruct", "normparam.posthoc"),
    "averaging.snapshots": ("save_snapshot", "normparam.posthoc"),
    "diagnostics.audit": ("audit NormedLayer Report", "normparam.diagnostics.audit.report"),
    "diagnostics.lipschitz": ("lipschitz_bound", "normparam"),
    "diagnostics.replica_run": ("Finding", "normparam.diagnostics.audit.replica_run"),
    "functional.buffers": ("advance_buffers", "normparam.functional"),
    "functional.spectral": ("init_state normalize power_step", "normparam.functional"),
    "spectral.fold": ("fold", "normparam"),
    "spectral.frontends": ("advance remove_spectral_norm spectral_norm", "normparam"),
    "spectral.selection": ("apply_spectral_norm", "normparam"),
    "spectral.tracked": ("norms", "normparam"),
}
_RENAMED = {"Keeper": "CallbackCore"}


def _find(old: str, name: str) -> object:
    names, home = _MOVED[old]
    if name not in names.split():
        raise AttributeError(f"module 'normparam.{old}' has no attribute {name!r}")
    return pkgutil.resolve_name(f"{home}:{_RENAMED.get(name, name)}")


def restore_names() -> None:
    """Have each old module answer to its names. Call it once the package is imported."""
    for old in _MOVED:
        path = f"normparam.{old}"
        module = sys.modules.setdefault(path, types.ModuleType(path))
        vars(module)["__getattr__"] = functools.partial(_find, old)
