"""What `SpectralNorm` and `ConvSpectralNorm` share: a forward that only reads, and its state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from normparam._checks import check_count, check_flag, check_positive
from normparam._torch.buffers import steady
from normparam._torch.lists import lists_of, members_of, originals_of
from normparam._torch.modules import Load, buffers_of
from normparam._torch.runtime import is_eager
from normparam._torch.stock_norms import is_spectral
from normparam._torch.wrappers import is_sharded, local, sharded_like, whole
from normparam.checkpoints import native
from normparam.linalg.proofs import load_solvers
from normparam.linalg.spec import NormSpec
from normparam.linalg.state import State
from normparam.spectral import buffers, loading, targets
from normparam.spectral.advance import advance_on
from normparam.spectral.base import Checks, pretrained_call
from normparam.spectral.forward import scales_input
from normparam.spectral.sharded import operators_for, sigma_for
from normparam.spectral.sync import on_eval as modes
from normparam.spectral.sync import optimizers as triggers
from normparam.spectral.sync import untrained as strays
from normparam.spectral.sync.registration import Registered

Method = Literal["power", "certified"]


def _check_method(name: str, method: str) -> str:
    if method not in ("power", "certified"):
        raise ValueError(f'{name}={method!r} is not known. Pass "power" or "certified".')
    return method


FIXED: Checks = {"method": _check_method, "learnable": check_flag, "block_size": check_count}


class Norm(Registered):
    """Rescales its input to a target norm. The power method keeps a `State` in buffers."""

    target: Tensor
    vectors: Tensor
    fingerprint: Tensor
    correction: Tensor
    due = False
    """Under FSDP1: the weight has moved, and can only be reached in the next forward."""
    displaced = False
    """`eval()` found another weight than the one that was being trained."""
    _free = {"clip": check_flag, "auto_advance": check_flag, "n_power_iterations": check_count}  # noqa: RUF012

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
        self.spec = NormSpec()
        self.method, self.clip, self.learnable = method, clip, learnable
        current = isinstance(target, str) and target == "current"
        self._goal = None if current else check_positive("target", target, ', or "current"')
        self.block_size, self.n_power_iterations = block_size, n_power_iterations
        self.auto_advance = auto_advance
        self.moderate = True  # whether the weight's entries can be squared
        self.awaits_target = False  # "current" on the meta device
        self._version_1 = False

    def _take_effect(self, name: str) -> None:
        if name == "clip":
            self.spec = self.spec._replace(clip=self.clip)
        elif name == "method":
            self.spec = self.spec._replace(certified=self.method == "certified")
        elif name == "auto_advance" and (place := self.place()):
            self.follow(originals_of(place[0]))

    def stored_action(self) -> NormSpec:
        return self.spec

    @property
    def tracks(self) -> bool:
        """Whether there is power-iteration state to advance."""
        return self.bound and not self.spec.certified

    @property
    def follows(self) -> bool:
        """Whether that state advances with no call from the user."""
        return self.tracks and self.auto_advance and not self.vectors.is_inference()

    def state(self) -> State:
        own = buffers_of(self)
        return State(own["vectors"], own["fingerprint"], own["correction"])

    def _read(self, weight: Tensor) -> list[Any]:
        """The vectors, target and correction, beside `weight`."""
        own = buffers_of(self)
        target = whole(self.target) if self.learnable else own["target"]
        found = [own.get("vectors"), target, own.get("correction")]
        if torch.compiler.is_compiling() or target.device != weight.device:
            return [None if each is None else steady(each).to(weight.device) for each in found]
        return found

    def _on_use(self, weight: Tensor) -> None:
        if torch.compiler.is_compiling():
            return
        strays.reads[id(self)] = id(weight)
        if self.unloaded and is_eager(weight) and not weight.is_meta and not pretrained_call():
            self.arrive()
        if self.due:
            advance_on(self, weight.detach())

    def forward(self, weight: Tensor) -> Tensor:
        if not self.bound:
            if self._goal is None or self.learnable:
                raise ValueError(
                    'A learnable or "current" target is set when the parametrization is '
                    "registered. Pass it to register_parametrization directly."
                )
            self._warn_unbound("it keeps no state and solves from scratch on each call")
            return self._spec_for(self, "weight", weight, self.label).apply(
                weight, None, self._goal
            )
        self._on_use(weight)
        if is_sharded(weight):
            return sharded_like(Norm.forward(self, whole(weight)), weight)
        vectors, target, correction = self._read(weight)
        return self.spec.apply(weight, vectors, target, correction, self.moderate)

    def operands(self, input: Tensor, raw: Tensor) -> tuple[Tensor, Tensor] | None:
        stock = (
            self.bound
            and self.moderate
            and not self.unloaded
            and type(self).forward is Norm.forward
        )
        if not (stock and scales_input(self.spec, input, raw)):
            return None
        self._on_use(raw)
        weight, factor = self.spec.operands(raw, *self._read(raw))
        return input * factor, weight

    def factor(self, weight: Tensor, corrected: bool = True) -> Tensor:
        """What `forward` multiplies each block of a detached, possibly sharded, `weight` by."""
        vectors, target, correction = self._read(weight)
        if corrected and self.tracks and self.moderate and not is_sharded(weight):
            return self.spec.operands(weight, vectors, target.detach(), correction)[1]
        sigma = sigma_for(self.spec, weight, vectors)
        return self.spec.factor(weight, sigma, target.detach(), correction if corrected else None)

    def right_inverse(self, weight: Tensor) -> Tensor:
        if self.place() is None:
            return weight  # being registered: the parameter keeps its memory
        self._check_assignment(weight)
        self.converge(weight.detach())
        return weight.clone()

    def _spec_for(self, layer: nn.Module, name: str, weight: Tensor, label: str) -> NormSpec:
        """The spec for this layer, or an error."""
        raise NotImplementedError

    def _check(self, layer: nn.Module, name: str, weight: Tensor, label: str) -> None:
        plist = lists_of(layer).get(name)
        if any(isinstance(m, Norm) or is_spectral(m) for m in (members_of(plist) if plist else ())):
            raise ValueError(
                f"{label} is already spectrally normalized. Call remove_spectral_norm on it "
                "first, or leave it out."
            )
        if getattr(layer, "sparse", False) is True or weight.layout is not torch.strided:
            raise ValueError(
                f"{label} is sparse, or has sparse gradients, but its norm depends on every "
                "entry. Build the layer with sparse=False, or leave it out."
            )
        spec = self._spec_for(layer, name, weight, label)
        measurable = self._goal is None and weight.numel() and not weight.is_meta
        if measurable and not all(
            b.any() and b.isfinite().all() for b in spec.blocks(whole(weight))
        ):
            raise ValueError(
                f'{label} is zero, has a zero chunk or is not finite, so target="current" has no '
                "norm to keep. Pass a number as the target, or leave it out."
            )

    def _bind(self, layer: nn.Module, name: str, weight: Tensor) -> None:
        self.spec = self._spec_for(layer, name, weight, self.label)
        targets.create(self, weight, self._goal or 1.0)
        self.converge(weight, anew=True)

    def converge(self, weight: Tensor, anew: bool = False, divisor: float | None = None) -> None:
        """Fit the state to `weight`.

        A "current" target that is waiting, or wanted `anew`, becomes its norm over `divisor`.
        """
        self.unloaded &= weight.is_meta
        self.awaits_target |= anew and self._goal is None
        if self.tracks:
            operators = () if weight.is_meta else operators_for(self.spec, weight)
            state = self.spec.converged(weight, self.block_size, operators)
            buffers.store(self, state, is_sharded(weight))
        if self.target.is_meta and not weight.is_meta:
            targets.create(self, weight, self._goal or 1.0)
        if self.awaits_target and not weight.is_meta:
            targets.take_from(self, weight, divisor or 1.0)
            self.awaits_target = False

    def hold(self, weight: Tensor, divisor: float) -> None:
        """Apply `weight / divisor` until the weight next moves."""
        self.correction.data.copy_(self.factor(weight, corrected=False) * divisor)

    def refit(self, *, always: bool = False) -> None:
        weight = self.current_input()
        if weight is not None and (
            always or self.awaits_target or buffers.is_outdated(self, weight)
        ):
            self.converge(weight)

    def restart(self, afresh: bool = False) -> None:
        if self.bound:
            self.awaits_target = self._goal is None
            local(self.target.detach()).fill_(self._goal or 1.0)
            holding = (
                self.tracks and not self.correction.is_meta and bool(self.correction.ne(1).any())
            )
            self.refit(always=afresh or holding)

    def keeps_norm(self) -> bool:
        weight = self.current_input() if self._goal is None else None
        if weight is None or self.awaits_target:
            return self.awaits_target
        return float((self.factor(weight) - 1).abs().max()) < 1e-5

    def peers(self) -> list[Any]:
        return triggers.sharing(self)

    def _adopt(self, version: int | None, trust: bool) -> None:
        loading.adopt(self, version, trust)

    def reset_parameters(self) -> None:
        """Return to the first target and converge on the weight, as registration does."""
        self.restart()

    def follow(self, originals: Sequence[Tensor]) -> None:
        if self.spec.certified:
            load_solvers(originals[0].device)
        triggers.watch(self, originals if self.tracks and self.auto_advance else None)

    def train(self, mode: bool = True) -> Norm:
        super().train(mode)
        if (self.displaced or not mode) and self.place() and not torch.compiler.is_compiling():
            modes.on_mode_change(Norm)
        return self

    def _on_load(self, load: Load) -> None:
        loading.restore(self, load)

    def _on_cast(self, before: dict[str, Tensor]) -> None:
        super()._on_cast(before)
        buffers.undo_narrowing(self, before)
        if any(old.is_meta for old in before.values()) and not self.target.is_meta:
            local(self.target.detach()).fill_(self._goal or 1.0)

    def __getstate__(self) -> dict[str, Any]:
        spec = native.encode(native.Settings(1, self.spec)).tolist()
        return {**super().__getstate__(), "spec": spec}

    def __setstate__(self, state: dict[str, Any]) -> None:
        key = "spec" if "spec" in state else "_recipe"
        _, spec, version = native.decode(torch.tensor(state[key], device="cpu"), "The pickle")
        super().__setstate__({"moderate": False, **state, key: spec, "_version_1": version < 2})

    def migrate(self) -> None:
        super().migrate()
        if self._version_1:
            self._version_1 = False
            loading.adapt(self, 1)

    def extra_repr(self) -> str:
        target = targets.shown(self) or self._goal or "current"
        shown = [f"target={target!r}", f"method={self.method!r}"]
        return ", ".join(shown + [f"{n}=True" for n in ("clip", "learnable") if getattr(self, n)])
