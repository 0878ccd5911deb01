"""What `SpectralNorm` and `ConvSpectralNorm` share: a forward that only reads."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from normparam._torch.buffers import steady
from normparam._torch.modules import Load, buffers_of
from normparam._torch.runtime import is_concrete
from normparam._torch.wrappers import is_sharded, sharded_like, whole
from normparam.functional.iteration import State, advanced, fingerprint, step
from normparam.functional.matrix import no_autocast
from normparam.spectral import compiled, quick
from normparam.spectral.restoring import restore
from normparam.spectral.sharded import operator_for
from normparam.spectral.stateful import Stateful

STALE = 1.05
"""State is called stale when the layer's norm is this many times its target."""


class Norm(Stateful):
    """A parametrization that rescales its input to a target norm."""

    def forward(self, weight: Tensor) -> Tensor:
        recipe = self._recipe
        if not self._bound:
            if self._goal is None or self.learnable:
                raise ValueError(
                    'A learnable or "current" target is set when the parametrization is '
                    "registered. Pass it to register_parametrization directly."
                )
            return recipe.apply(weight, None, self._goal)
        if not torch.compiler.is_compiling():
            measured = quick.measure(recipe, weight, buffers_of(self))
            if measured is not None:
                return quick.scale(weight, measured)
            if is_sharded(weight):
                return sharded_like(self._apply_to(whole(weight), whole(self.target)), weight)
        return self._apply_to(weight, self.target)

    def _apply_to(self, weight: Tensor, target: Tensor) -> Tensor:
        if self._recipe.certified:
            return self._recipe.apply(weight, None, steady(target))
        return self._recipe.apply(
            weight, steady(self.vectors), steady(target), steady(self.correction)
        )

    def _linear(self, input: Tensor, raw: Tensor, bias: Tensor | None) -> Tensor | None:
        if type(self).forward is not Norm.forward:
            return None
        if torch.compiler.is_compiling():
            operands = self._operands(input, raw)
            return None if operands is None else torch.nn.functional.linear(*operands, bias)
        return quick.linear(self._recipe, buffers_of(self), input, raw, bias)

    def _operands(self, input: Tensor, raw: Tensor) -> tuple[Tensor, Tensor] | None:
        if type(self).forward is not Norm.forward:
            return None
        recipe = self._recipe
        if not torch.compiler.is_compiling():
            return quick.operands(recipe, buffers_of(self), input, raw)
        if not (self._bound and compiled.scales_input(recipe, input, raw)):
            return None
        sigma = recipe.sigma(raw, steady(self.vectors))
        return input * recipe.factor(raw, sigma, steady(self.target), steady(self.correction)), raw

    def right_inverse(self, weight: Tensor) -> Tensor:
        if self._place() is None:
            return weight  # being registered: the parameter keeps its memory
        self._check_assignment(weight)
        self._converge(weight.detach())
        return weight.clone()

    def next_state(self, weight: Tensor, state: State) -> State:
        """The pure step behind every trigger: `state`, advanced if `weight` has moved."""
        if weight.numel() == 0:
            return state
        with torch.no_grad(), no_autocast(weight.device):
            operator = operator_for(self._recipe, weight.detach())
            current = fingerprint(operator, state.vectors)
            return advanced(state, step(operator, state.vectors, self.n_power_iterations), current)

    def reset_parameters(self) -> None:
        """Return to the first target and converge on the weight, as registration does."""
        self._restart()

    def train(self, mode: bool = True) -> Norm:
        super().train(mode)
        if not (mode or torch.compiler.is_compiling() or self._warned) and self._is_stale():
            self._warned = True
            warnings.warn(
                f"{self._label} was changed by something other than an optimizer (an EMA, a copy, "
                "an edit), so its spectral-norm state no longer fits and its norm exceeds the "
                "target. Call normparam.advance(model, converge=True).",
                stacklevel=2,
            )
        return self

    def _is_stale(self) -> bool:
        place = self._place()
        # A sharded weight is skipped: one rank alone may call `eval`, and must not wait for more.
        if place is None or not self.tracks or not all(map(is_concrete, place[0].parameters())):
            return False
        weight, recipe = self._input(), self._recipe
        if weight is None or not self._has_moved(weight):
            return False
        with no_autocast(weight.device):
            vectors = step(recipe.operator(weight), self.vectors.to(weight.device), 4)
        better = recipe.factor(weight, recipe.sigma(weight, vectors), self.target.detach(), None)
        return bool(self._factor(weight, corrected=False) > STALE * better)

    def _on_load(self, load: Load) -> None:
        restore(self, load)

    def extra_repr(self) -> str:
        shown = [f"target={self._goal or 'current'!r}", f"method={self.method!r}"]
        return ", ".join(shown + [f"{n}=True" for n in ("clip", "learnable") if getattr(self, n)])
