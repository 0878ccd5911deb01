"""The averaged models that users are handed: ordinary copies, kept equal to the stack."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normparam._torch import stock_norms
from normparam._torch.modules import buffers_of, is_saved
from normparam._torch.wrappers import whole
from normparam.averaging.tracker import Tracker
from normparam.linalg.exact import singular_pair
from normparam.spectral.fold import fold, independent_copy, layers_of
from normparam.spectral.norm import Norm


def solve_afresh(modules: list[nn.Module]) -> None:
    """Fit spectral-norm state, ours and torch's, to raw weights that have just been overwritten."""
    with torch.no_grad():
        for module in modules:
            if isinstance(module, Norm):
                module.refit(always=True)
            for weight, dim, u, v in stock_norms.spectral_vectors(module):
                left, right, _ = singular_pair(whole(weight()), dim)
                u.copy_(left)
                v.copy_(right)


class _Slot(NamedTuple):
    """A tensor of a mirror, reached through its layer or, if that is gone, directly."""

    layer: weakref.ref[nn.Module]
    attribute: str
    tensor: weakref.ref[Tensor]

    def get(self) -> Tensor | None:
        layer = self.layer()
        found = self.tensor() if layer is None else getattr(layer, self.attribute, None)
        return found if isinstance(found, Tensor) else None


class _Mirror:
    """One averaged model, held weakly and part by part: a user may keep only a layer of it."""

    def __init__(self, model: nn.Module, index: int, tracker: Tracker) -> None:
        self.index, self.model, self.retyped = index, weakref.ref(model), tracker.retyped
        self.modules = {path: weakref.ref(module) for path, module in model.named_modules()}
        self.slots = []
        for at, source in enumerate(tracker.inventory.sources):
            for name in (source.name, *source.aliases):
                path, _, attribute = name.rpartition(".")
                layer = model.get_submodule(path)
                tensor = weakref.ref(getattr(layer, attribute))
                self.slots.append((at, _Slot(weakref.ref(layer), attribute, tensor)))

    def fill(self, tracker: Tracker, live: nn.Module, rows: list[Tensor]) -> bool:
        """Copy the averages into whatever is left of the model, and return whether anything is."""
        retype, self.retyped = self.retyped != tracker.retyped, tracker.retyped
        targets = {id(t): (at, t) for at, slot in self.slots if (t := slot.get()) is not None}
        for at, target in targets.values():
            if retype:
                target.data = target.data.to(tracker.inventory.sources[at].raw())
            target.copy_(rows[at][self.index % len(rows[at])])
        modules = {path: m for path, ref in self.modules.items() if (m := ref()) is not None}
        for path, layer in layers_of(live) if modules else ():
            for name, buffer in buffers_of(layer).items():
                if path in modules and buffer is not None and not is_saved(layer, name):
                    old = buffers_of(modules[path]).get(name)
                    like = buffer if retype or old is None else old
                    buffers_of(modules[path])[name] = buffer.detach().to(like, copy=True)
        if not tracker.options.folded:
            solve_afresh(list(modules.values()))
        for module in modules.values():
            if retype and isinstance(module, nn.RNNBase):
                module.flatten_parameters()
        return bool(targets or modules)


class Mirrors:
    """Copies, not views: a view detaches silently after a cast, a pickle or an RNN's flatten.

    A copy is refreshed on each update for as long as anyone can reach it. We keep it alive only
    while it is in use, so a model that is evaluated now and then costs nothing in between.
    """

    def __init__(self) -> None:
        self._mirrors: list[_Mirror] = []
        self._used: dict[int, nn.Module] = {}
        self._used_before: dict[int, nn.Module] = {}

    def get(self, tracker: Tracker, live: nn.Module, index: int) -> nn.Module:
        rows = tracker.rows(live)
        for mirror in self._mirrors:
            model: Any = mirror.model()
            if mirror.index == index and model is not None:
                if not tracker.clock.started or mirror.retyped != tracker.retyped:
                    self.refresh(tracker, live)
                break
        else:
            with torch.inference_mode(False), torch.no_grad():
                model = fold(live) if tracker.options.folded else independent_copy(live)
                self._mirrors.append(_Mirror(model.requires_grad_(False), index, tracker))
                self._mirrors[-1].fill(tracker, live, rows)
                model.eval()
        self._used[index] = model
        return self._used[index]

    def release_idle(self) -> None:
        """Let go of each model that has not been asked for since the last call."""
        self._used_before, self._used = self._used, {}

    def refresh(self, tracker: Tracker, live: nn.Module) -> None:
        if self._mirrors:
            rows = tracker.rows(live)
            with torch.inference_mode(False), torch.no_grad():
                self._mirrors = [m for m in self._mirrors if m.fill(tracker, live, rows)]
