"""The life of a norm's target and power-iteration state: made, converged, cast and reset."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from normparam._torch.chains import chains_of, links_of
from normparam._torch.modules import buffers_of
from normparam._torch.stock_norms import is_spectral
from normparam._torch.wrappers import local, whole
from normparam.checkpoints import native
from normparam.functional.iteration import State, fingerprint, has_moved
from normparam.functional.matrix import no_autocast, real_dtype, working_dtype
from normparam.functional.recipe import Recipe
from normparam.functional.spectral import check_count, check_positive
from normparam.spectral import quick, triggers
from normparam.spectral.registered import Registered
from normparam.spectral.sharded import operator_for, sigma_for

Method = Literal["power", "certified"]


class Stateful(Registered):
    """A link with a target norm and, for the power method, the buffers of a `State`."""

    target: Tensor
    vectors: Tensor
    fingerprint: Tensor
    correction: Tensor

    def __init__(
        self,
        target: float | Literal["current"],
        clip: bool,
        learnable: bool,
        method: Method,
        block_size: int,
        n_power_iterations: int,
        auto_advance: bool,
    ) -> None:
        super().__init__()
        if method not in ("power", "certified"):
            raise ValueError(f'method={method!r} is not known. Pass "power" or "certified".')
        current = isinstance(target, str) and target == "current"
        self._goal = None if current else check_positive("target", target, ', or "current"')
        self.clip = bool(clip)
        self.learnable = bool(learnable)
        self.method = method
        self.block_size = check_count("block_size", block_size)
        self.n_power_iterations = check_count("n_power_iterations", n_power_iterations)
        self.auto_advance = bool(auto_advance)
        self._recipe = Recipe(0, self.clip, method == "certified")
        self._bound = False
        self._awaits_target = False  # "current" on the meta device
        self._warned = False

    def _recipe_for(self, layer: nn.Module, name: str, weight: Tensor, label: str) -> Recipe:
        """The recipe for this layer, or an error."""
        raise NotImplementedError

    def _action(self) -> Recipe:
        return self._recipe

    @property
    def tracks(self) -> bool:
        """Whether there is power-iteration state to advance."""
        return self._bound and not self._recipe.certified

    def _state(self) -> State:
        own = buffers_of(self)
        return State(own["vectors"], own["fingerprint"], own["correction"])

    def _factor(self, weight: Tensor, corrected: bool = True) -> Tensor | float:
        """The scalar that `forward` multiplies a detached, possibly sharded, `weight` by."""
        state = buffers_of(self)
        if corrected and (measured := quick.measure(self._recipe, weight, state)) is not None:
            return measured.factor
        sigma = sigma_for(self._recipe, weight, state.get("vectors"))
        correction = state.get("correction") if corrected else None
        return self._recipe.factor(weight, sigma, whole(self.target.detach()), correction)

    def _check(self, layer: nn.Module, name: str, weight: Tensor, label: str) -> None:
        chain = chains_of(layer).get(name)
        earlier = [] if chain is None else links_of(chain)
        if any(isinstance(link, Stateful) or is_spectral(link) for link in earlier):
            raise ValueError(
                f"{label} is already spectrally normalized. Call remove_spectral_norm on it "
                "first, or leave it out."
            )
        if getattr(layer, "sparse", False) is True or weight.layout is not torch.strided:
            raise ValueError(
                f"{label} is sparse, or has sparse gradients, but its norm depends on every "
                "entry. Build the layer with sparse=False, or leave it out."
            )
        self._recipe_for(layer, name, weight, label)
        measurable = self._goal is None and weight.numel() and not weight.is_meta
        if measurable and not (weight.any() and weight.isfinite().all()):
            raise ValueError(
                f'{label} is zero or not finite, so target="current" has no norm to keep. '
                "Pass a number as the target, or leave it out."
            )

    def _bind(self, layer: nn.Module, name: str, weight: Tensor) -> None:
        self._recipe = self._recipe_for(layer, name, weight, self._label)
        self._bound = True
        self._make_target(weight)
        self._awaits_target = self._goal is None
        self._converge(weight)

    def _make_target(self, weight: Tensor) -> None:
        # One element, not a scalar, and the weight's own dtype: FSDP2 shards nothing else.
        dtype = weight.real.dtype if self.learnable else real_dtype(weight.dtype)
        target = torch.full((1,), self._goal or 1.0, dtype=dtype, device=weight.device)
        if self.learnable:
            self.target = nn.Parameter(target)
        else:
            self.register_buffer("target", target)

    def _set_target(self, value: float) -> None:
        local(self.target.detach()).fill_(value)

    def _converge(self, weight: Tensor) -> None:
        """Fit the state to `weight`, and a target that was waiting for a weight to its norm."""
        recipe = self._recipe
        if self.tracks:
            operator = None if weight.is_meta else operator_for(recipe, weight)
            self._store(recipe.converged(weight, self.block_size, operator))
        if self.target.is_meta and not weight.is_meta:
            self._make_target(weight)
        if self._awaits_target and not weight.is_meta:
            sigma = sigma_for(recipe, weight, buffers_of(self).get("vectors"))
            norm = float(sigma.size) * float(sigma.unit) + recipe.reserve(weight)
            self._set_target(norm if sigma.size > 0 and norm < math.inf else 1.0)
            self._awaits_target = False

    def _store(self, state: State) -> None:
        for name, new in state._asdict().items():
            old = buffers_of(self).get(name)
            if old is not None and _kind(old) == _kind(new):
                old.data.copy_(new)  # in place: CUDA graphs and state dicts hold its address
            else:
                self.register_buffer(name, new.contiguous())

    def _has_moved(self, weight: Tensor) -> bool:
        """Whether `weight` is not the one that the state was fitted to. Waits for the device."""
        if not self.tracks or weight.is_meta or weight.numel() == 0:
            return False
        vectors = self.vectors
        if (vectors.device, vectors.dtype) != (weight.device, working_dtype(weight.dtype)):
            return True
        with no_autocast(weight.device):
            current = fingerprint(operator_for(self._recipe, weight), vectors)
        return bool(has_moved(self.fingerprint, current))

    def _refit(self, *, always: bool = False) -> None:
        weight = self._input()
        if weight is not None and (always or self._awaits_target or self._has_moved(weight)):
            self._converge(weight)

    def _restart(self) -> None:
        if self._bound:
            self._awaits_target = self._goal is None
            self._set_target(self._goal or 1.0)
            self._refit(always=self.tracks and not self.target.is_meta and self._is_holding())

    def _is_holding(self) -> bool:
        """Whether a checkpoint's own estimate is in force."""
        return bool(self.correction != 1)

    def _follow(self, originals: Sequence[Tensor]) -> None:
        if self.tracks and self.auto_advance:
            triggers.watch(self, originals)

    def _on_cast(self, before: dict[str, Tensor]) -> None:
        own = buffers_of(self)
        for name, old in before.items():
            new = own[name]
            real = name in ("target", "correction")
            dtype = real_dtype(new.dtype) if real else working_dtype(new.dtype)
            if old.is_meta and not new.is_meta:  # `to_empty`: the memory holds anything
                own[name] = torch.full_like(new, int(real), dtype=dtype)
            elif new.dtype != dtype:
                own[name] = old.to(new.device, dtype)
        if any(old.is_meta for old in before.values()) and not self.target.is_meta:
            self._set_target(self._goal or 1.0)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["_recipe"] = native.encode(native.Settings(1, self._recipe)).tolist()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        settings = native.decode(torch.tensor(state["_recipe"], device="cpu"), "The pickle")
        super().__setstate__({**state, "_recipe": settings.action})


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_inference()
