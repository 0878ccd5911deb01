"""`Norm`: the forward, the state and the lifecycle that both spectral norms share."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from normparam import migrate
from normparam._checks import check_count, check_flag, check_positive, not_allowed, notify
from normparam._torch.lists import forget_cached, lists_of, members_of, originals_of
from normparam._torch.modules import Load, buffers_of, parameters_of
from normparam._torch.runtime import is_eager, is_tracing_for_onnx, steady, unobserved, when_traced
from normparam._torch.stock_norms import VECTOR_KEYS, is_spectral
from normparam._torch.wrappers import is_sharded, local, sharded_like, whole
from normparam.linalg import gradient
from normparam.linalg.batched import Job, gaps, step_in_place
from normparam.linalg.certified import load_solvers
from normparam.linalg.estimate import Sigma, spread
from normparam.linalg.matrix import real_dtype, working_dtype
from normparam.linalg.spec import NormSpec, correction_for, target_reached
from normparam.linalg.state import STILL, Cause, State, is_safe_to_square, resized
from normparam.spectral.base import STORED_SIGMA_KEY, Checks, Parametrization, StoredSigma
from normparam.spectral.sharded import operators_for, sigma_for
from normparam.weights import native
from normparam.weights.layouts import FAR, from_vectors

Method = Literal["power", "certified"]


def _check_method(name: str, method: str) -> str:
    if method not in ("power", "certified"):
        raise ValueError(f'{name}={method!r} is not known. Pass "power" or "certified".')
    return method


FIXED: Checks = {"method": _check_method, "learnable": check_flag, "block_size": check_count}


def _dtype_of(name: str, weight_dtype: torch.dtype) -> torch.dtype:
    return (real_dtype if name in ("target", "correction") else working_dtype)(weight_dtype)


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_inference()


@when_traced
def _note_traced() -> None:
    Parametrization.follower.runs_unseen()


class Norm(Parametrization):
    """Rescales its input to a target norm. Only this class writes its target and its state.

    Its `stage` is one of four:

    unbound   Built, and not registered. It has no state. `bind` makes it ready, or empty if the
              weight is on the meta device.
    empty     The buffers hold nothing, and a "current" target has not been taken. A load,
              `finish_load` or `converge` makes it ready. Its first forward calls `finish_load`.
    ready     The state fits the weight as it was at the last `advance_all` or `converge`, and
              `forward` only reads it. `to_empty` makes it empty.
    due       Under FSDP1: an advance could not reach the weight. The next forward takes that step,
              and makes it ready.

    It never decides when to advance. It reports events to its `follower`, which calls back.
    """

    target: Tensor
    vectors: Tensor
    fingerprint: Tensor
    correction: Tensor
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
        self._goal: float | list[float] | None
        self._goal = None if current else check_positive("target", target, ', or "current"')
        self.block_size, self.n_power_iterations = block_size, n_power_iterations
        self.auto_advance = auto_advance
        self.safe_to_square = True  # whether the weight's entries can be squared

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "target" or isinstance(value, nn.Parameter):
            return super().__setattr__(name, value)
        if self._replaces_target(value):
            return super().__setattr__(name, value.clone() if self.place() else value)
        count = getattr(self, "chunks", 1)
        given = value.tolist() if hasattr(value, "tolist") else value
        given = list(given) if isinstance(given, list | tuple) else [given]
        if len(given) not in (1, count):
            raise not_allowed("target", value, f"one number, or one for each of the {count} chunks")
        goal = [check_positive("target", each) for each in given]
        self._goal = goal[0] if len(set(goal)) == 1 else goal
        if self.bound:
            self._reset_target()
            forget_cached()
        return None

    def _replaces_target(self, value: Any) -> bool:
        """Whether assigning `value` is torch's own way to put in another tensor, as loaders do."""
        if not (isinstance(value, Tensor) and self.bound) or "target" in parameters_of(self):
            return False
        old = buffers_of(self).get("target")  # a replica is given a learnt one as a plain tensor
        return old is None or (value.shape == old.shape and value.is_floating_point())

    def _on_setting(self, name: str) -> None:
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
        return self.stage != "unbound" and not self.spec.certified

    @property
    def follows(self) -> bool:
        """Whether that state advances with no call from the user."""
        return self.tracks and self.auto_advance and not self.vectors.is_inference()

    # Reading

    def state(self) -> State:
        own = buffers_of(self)
        return State(own["vectors"], own["fingerprint"], own["correction"])

    def _read(self, weight: Tensor) -> tuple[Any, Any, Any]:
        """The vectors, target and correction, beside `weight`."""
        own = buffers_of(self)
        target = whole(self.target) if self.learnable else own["target"]
        found: Any = own.get("vectors"), target, own.get("correction")
        if is_compiling() and self.tracks:
            _note_traced()
        if is_compiling() or target.device != weight.device:
            found = tuple(None if t is None else steady(t).to(weight.device) for t in found)
        return found  # type: ignore[no-any-return]

    def forward(self, weight: Tensor) -> Tensor:
        if self.stage == "unbound":
            return self._forward_unbound(weight)
        if self.stage != "ready" and not is_compiling():
            self._get_ready(weight)
        if is_sharded(weight):
            return sharded_like(Norm.forward(self, whole(weight)), weight)
        if is_tracing_for_onnx():
            return weight * unobserved(lambda: self._factors(weight.detach()))
        vectors, target, correction = self._read(weight)
        return self.spec.apply(weight, vectors, target, correction, self.safe_to_square)

    def _factors(self, weight: Tensor) -> Tensor:
        return spread(self.factor(weight), weight, self.spec.dim).to(weight.real.dtype)

    def _forward_unbound(self, weight: Tensor) -> Tensor:
        if self._goal is None or self.learnable:
            raise ValueError(
                'A learnable or "current" target is set when the parametrization is '
                "registered. Pass it to register_parametrization directly."
            )
        goal = weight.real.new_tensor(self._goal) if isinstance(self._goal, list) else self._goal
        return self._spec_for(self, "weight", weight, self.label).apply(weight, None, goal)

    def _get_ready(self, weight: Tensor) -> None:
        if self.stage == "due":
            self.stage = "ready"
            step_in_place([self.job(weight.detach())], "other")
        elif is_eager(weight) and not weight.is_meta:
            self.follower.needs_state(self)

    def _is_stock(self) -> bool:
        return self.stage == "ready" and self.safe_to_square and type(self).forward is Norm.forward

    def operands(self, weight: Tensor) -> tuple[Tensor, Tensor] | None:
        """A weight and a factor whose product is `self(weight)`, if it has that form."""
        return self.spec.operands(weight, *self._read(weight)) if self._is_stock() else None

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """A Linear layer's output where `scales_input` holds, if `self(weight)` has that form."""
        if not self._is_stock():
            return None
        spec, stored = self.spec, self._read(weight)
        if not (spec.dim or spec.clip or is_compiling()) and gradient.covers(weight.dtype, stored):
            return gradient.linear(input, weight, bias, stored)
        weight, factor = spec.operands(weight, *stored)
        return nn.functional.linear(input * factor, weight, bias)

    def sigma(self, weight: Tensor) -> Sigma:
        """The estimate or the bound, for a detached and possibly sharded `weight`."""
        return sigma_for(self.spec, weight, self.vectors.to(weight.device) if self.tracks else None)

    def factor(self, weight: Tensor) -> Tensor:
        """What `forward` multiplies each block of such a weight by."""
        vectors, target, correction = self._read(weight)
        if self.tracks and self.safe_to_square and not is_sharded(weight):
            return self.spec.operands(weight, vectors, target.detach(), correction)[1]
        return self.spec.factor(weight, self.sigma(weight), target.detach(), correction)

    def keeps_norm(self) -> bool:
        if self._goal is not None or self.stage == "empty":
            return self._goal is None
        weight = self.current_input()
        return weight is not None and float((self.factor(weight) - 1).abs().max()) < 1e-5

    def takes_any_edit(self) -> bool:
        return self._goal is None

    # Registration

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
        self._create_target(weight)
        self.converge(weight, anew=True)

    def follow(self, originals: Sequence[Tensor]) -> None:
        if self.spec.certified:
            load_solvers(originals[0].device)
        super().follow(originals)

    # The target

    def _create_target(self, weight: Tensor) -> None:
        # Never a scalar, and learnt in the weight's own dtype: FSDP2 shards nothing else.
        dtype = weight.real.dtype if self.learnable else real_dtype(weight.dtype)
        target = torch.ones(self.spec.chunks, dtype=dtype, device=weight.device)
        if self.learnable:
            self.target = nn.Parameter(target)
        else:
            self.register_buffer("target", target)
        self._reset_target()

    def _set_target(self, values: Tensor) -> None:
        local(self.target).data.copy_(local(sharded_like(values, self.target)))

    def _reset_target(self) -> None:
        if isinstance(self._goal, list):
            self._set_target(local(self.target).new_tensor(self._goal))
        else:
            local(self.target).data.fill_(self._goal or 1.0)

    def _take_target(self, weight: Tensor, divisor: float) -> None:
        """Make the target the norm of `weight / divisor`. One that has none counts as 1."""
        found = target_reached(self.spec, weight, self.sigma(weight))
        usable = (found > self.spec.reserve(weight)) & (found < math.inf)
        self._set_target(torch.where(usable, found, 1.0) / abs(divisor))

    def _shown_target(self) -> float | list[float] | str:
        """The target as it stands, or as it will be where it cannot be read."""
        if self.stage in ("unbound", "empty") or not is_eager(self.target) or self.target.is_meta:
            return self._goal or "current"
        values = [float(f"{abs(value):.6g}") for value in self.target.tolist()]
        return values[0] if len(set(values)) == 1 else values

    # Following the weight

    def job(self, weight: Tensor) -> Job:
        """The step that would take the state towards `weight`, the norm's detached input."""
        operators = operators_for(self.spec, weight)
        return Job(
            self.spec, weight, self.state(), self.n_power_iterations, self.safe_to_square, operators
        )

    @staticmethod
    def jobs(norms: Iterable[Norm]) -> dict[Norm, Job]:
        """A job for each norm that has state and a weight. One that FSDP1 hides becomes due."""
        jobs = {}
        for norm in norms:
            if norm.stage == "empty":
                norm.finish_load()
            if not norm.tracks:
                continue
            if (weight := norm.current_input()) is None:
                if norm.stage == "ready" and norm.place():
                    norm.stage = "due"
            elif not weight.is_meta and weight.numel():
                jobs[norm] = norm.job(weight)
        return jobs

    @staticmethod
    def advance_all(norms: Iterable[Norm], cause: Cause, iterations: int = 1) -> None:
        """Step each norm whose weight has moved, by at least so many `iterations`.

        Sharded ranks must pass the norms in the same order.
        """
        jobs = list(Norm.jobs(norms).values())
        if iterations > 1:
            jobs = [job._replace(iterations=max(job.iterations, iterations)) for job in jobs]
        if jobs:
            step_in_place(jobs, cause)

    def converge(self, weight: Tensor, anew: bool = False, divisor: float = 1.0) -> None:
        """Fit the state to `weight`.

        A "current" target that is waiting, or wanted `anew`, becomes its norm over `divisor`.
        """
        anew |= self.stage == "empty"
        self.stage = "empty" if weight.is_meta else "ready"
        if self.tracks:
            operators = () if weight.is_meta else operators_for(self.spec, weight)
            self._store(self.spec.converged(weight, self.block_size, operators), is_sharded(weight))
        if not weight.is_meta:
            if self.target.is_meta:
                self._create_target(weight)
            if anew and self._goal is None:
                self._take_target(weight, divisor)

    def _store(self, state: State, stay: bool) -> None:
        """Put in converged state: on its own device, unless the old buffers are to `stay` put."""
        self.safe_to_square = is_safe_to_square(state.fingerprint)
        for name, new in state._asdict().items():
            old = buffers_of(self).get(name)
            if old is not None and stay and not old.is_meta:
                new = new.to(old.device)  # an offloaded shard is not where the layer runs
            if old is not None and _kind(old) == _kind(new):
                old.data.copy_(new)  # in place: CUDA graphs and state dicts hold its address
            else:
                self.register_buffer(name, new.contiguous())

    def _is_outdated(self, weight: Tensor) -> bool:
        """Whether `weight` is not the one that the state was fitted to. Waits for the device."""
        if self.stage == "empty" and self._goal is None:
            return True
        if not self.tracks or weight.is_meta or weight.numel() == 0:
            return False
        if self.vectors.is_meta or self.vectors.dtype != working_dtype(weight.dtype):
            return True
        return bool(gaps([self.job(weight)._replace(safe_to_square=False)])[0] > STILL)

    def refit(self, *, always: bool = False) -> None:
        weight = self.current_input()
        if weight is not None and (always or self._is_outdated(weight)):
            self.converge(weight)

    def restart(self) -> None:
        self._restart(afresh=self.stage == "empty")

    def _restart(self, afresh: bool) -> None:
        if (weight := self.current_input()) is None:
            return
        self._reset_target()
        holding = self.tracks and not self.correction.is_meta and bool(self.correction.ne(1).any())
        if afresh or holding or self._goal is None or self._is_outdated(weight):
            self.converge(weight, anew=True)

    def reset_parameters(self) -> None:
        """Return to the target that was last given, and converge on the weight."""
        self.restart()

    def right_inverse(self, weight: Tensor) -> Tensor:
        if self.place() is None:
            return weight  # being registered: the parameter keeps its memory
        self._check_assignment(weight)
        self.converge(weight.detach())
        return weight.clone()

    def _keep_divisor(self, weight: Tensor, divisor: float) -> None:
        """Apply `weight / divisor` until the weight next moves."""
        target, sigma = self._read(weight)[1].detach(), self.sigma(weight)
        self.correction.data.copy_(correction_for(self.spec, weight, sigma, target, divisor))

    def keep_input_norm(self, retarget: bool) -> None:
        if (weight := self.current_input()) is None:
            return
        if self.learnable or (retarget and not self.tracks):
            target = whole(self.target.detach())
            reached = target_reached(self.spec, weight, self.sigma(weight))
            if retarget and not self.tracks:
                self._set_target(reached.maximum(target * self.spec.clip))
            else:  # a learnt target may have gone with the weight that is being restored
                self._set_target(torch.where(target.isfinite(), target, reached))
        if self.tracks:
            self._keep_divisor(weight, 1.0)

    # Loading

    def _on_load(self, load: Load) -> None:
        """Load the norm's part of a state dict. Its list's raw tensors are already in."""
        state, prefix = load.state, load.prefix
        if (weight := self.current_input()) is None:
            return load.proceed()
        self.follower.loaded(self)
        name = prefix.rsplit(".", 2)[0].replace("parametrizations.", "")
        stored_sigma = state.pop(prefix + STORED_SIGMA_KEY, None)
        if all(prefix + key in state for key in VECTOR_KEYS):  # torch's, behind another's member
            u, v = (state.pop(prefix + key) for key in VECTOR_KEYS)
            stored_sigma = StoredSigma(from_vectors(name, whole(weight), u, v, self.spec.dim).sigma)
            if refusal := self.refusal(name, whole(weight), stored_sigma):
                return load.errors.append(refusal)
        if stored_sigma is not None:
            return self._load_foreign(weight, stored_sigma)
        own, key, before = buffers_of(self), f"{prefix}vectors", self._shown_target()
        if self.tracks and key in state:
            state[key] = resized(state[key], own["vectors"].shape)
        if (version := self._load_own(load)) is None:
            return None
        for field, value in own.items():
            if id(value) == id(state.get(prefix + field)):  # `assign=True`: it must not be edited
                own[field] = value.clone()
        self._adapt(version)
        if f"{prefix}target" in state and not self.target.is_meta:
            self.stage = "ready"
            if prefix + native.SETTINGS_KEY in state:  # key by key, it may be a loader's blank
                self._notify_if_retargeted(name, before)
        # After a partial load the weight and its state may be from different models.
        plist = prefix[:-1].rpartition(".")[0] + "."
        if any(missing.startswith(plist) for missing in load.missing):
            self.refit(always=any(prefix + field in state for field in State._fields))
        return None

    def refusal(self, name: str, weight: Tensor, stored_sigma: StoredSigma) -> str | None:
        if weight.is_meta or not weight.numel() or self.target.is_meta:
            return None
        spec, sigma = self.spec, stored_sigma.sigma
        if not self._is_fixed() and (sigma or 1) > 0:
            return None
        found = target_reached(spec, weight, spec.sigma(weight, None)) / (sigma or 1)
        ratios = (found / whole(self.target.detach()).to(found)).tolist()
        most = FAR if self.tracks else 1 + max(1e-4, torch.finfo(weight.dtype).eps)
        # An average has a lower norm than its layer, and is held there until it moves.
        least = 0 if spec.clip or (sigma is None and self.tracks) else 1 / most
        if not any(ratio < least or ratio > most for ratio in ratios):
            return None
        return (
            f"{name} was saved with a norm of {max(found.tolist()):.4g}, so under target="
            f"{self._shown_target()} its outputs would change, now or at the next step. To keep "
            'them, build the layer with target="current". To rescale the weight, load it into a '
            "plain model and normalize that."
        )

    def _load_foreign(self, weight: Tensor, stored_sigma: StoredSigma) -> None:
        """Go on from another layout's weight, with the outputs that it had."""
        divisor = stored_sigma.sigma or 1.0
        self.converge(weight, anew=True, divisor=divisor)
        if self.learnable and not weight.is_meta:
            self._take_target(weight, divisor)
        if self.tracks and not weight.is_meta and (stored_sigma.sigma or self._is_fixed()):
            self._keep_divisor(weight, divisor)

    def _is_fixed(self) -> bool:
        """Whether the user chose the target, so that a checkpoint's would be a surprise."""
        return self._goal is not None and not self.learnable

    def _notify_if_retargeted(self, name: str, before: Any) -> None:
        now = self._shown_target()
        # An average is stored in a certified layer as a target that is somewhat lower.
        under = 0.5 if self.spec.certified else 0.0
        if self._is_fixed() and not (_is_near(now, before) or _is_near(now, self._goal, under)):
            notify(
                f"{name} is built with target={self._goal}, but was saved with {now}, which it now "
                "has. Build it with that target, or assign the norm's .target after loading.",
            )

    def _adapt(self, version: int) -> None:
        """Derive what is not stored from state of format `version`, which has just been put in."""
        weight, own = self.current_input(), buffers_of(self)
        if weight is None:
            return
        for field in own.keys() & {"target", *State._fields}:  # a loader may have cast them
            own[field] = own[field].to(_dtype_of(field, weight.dtype))
        if not self.learnable:
            self.target.data.abs_()  # it may have been learnt
        if not self.tracks:
            return
        self.safe_to_square = is_safe_to_square(self.fingerprint)
        self.correction.data.mul_(
            migrate.divisor(version, self.spec, weight, self.vectors, self.target)
        )

    def _adopt(self, version: int | None, trust: bool) -> None:
        is_whole = not any(tensor.is_meta for tensor in (self.target, *self.buffers()))
        if version is None and trust and is_whole:
            # torch's distributed checkpoints are read in place, over the blanks of `to_empty`.
            written = self.vectors.any() if self.tracks else (local(self.target) != 1).any()
            version = native.VERSION if written else None
        if version is not None and is_whole:
            self.stage = "ready"
            self._adapt(version)
            return self._notify_if_retargeted(self.label, self._goal)
        if trust and not is_whole and self.tracks:
            raise RuntimeError(
                f"{self.label} was loaded without its spectral-norm state, on which its outputs "
                "depend. Convert the checkpoint with normparam.checkpoints.convert_state_dict, or "
                "call normparam.advance(model, converge=True) to rebuild the state."
            )
        return self._restart(afresh=True)

    def _on_cast(self, before: dict[str, Tensor]) -> None:
        """Keep 32 bits, and blank what `to_empty` has left holding anything."""
        super()._on_cast(before)
        own = buffers_of(self)
        for name, old in before.items():
            new, dtype = own[name], _dtype_of(name, own[name].dtype)
            if old.is_meta and not new.is_meta:
                own[name] = torch.full_like(new, int(name in ("target", "correction")), dtype=dtype)
            elif new.dtype != dtype:
                own[name] = old.to(new.device, dtype)
        if any(old.is_meta for old in before.values()) and not self.target.is_meta:
            self._reset_target()
            self.stage = "empty"

    def __getstate__(self) -> dict[str, Any]:
        spec = native.encode(native.Settings(1, self.spec)).tolist()
        return {**super().__getstate__(), "spec": spec}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = migrate.parametrization(state)
        spec = native.decode(torch.tensor(state["spec"], device="cpu"), "The pickle").action
        super().__setstate__({**state, "spec": spec})

    def finish_unpickling(self) -> int:
        if (version := super().finish_unpickling()) != native.VERSION:
            self._adapt(version)
        return version

    def extra_repr(self) -> str:
        shown = [f"target={self._shown_target()!r}", f"method={self.method!r}"]
        return ", ".join(shown + [f"{n}=True" for n in ("clip", "learnable") if getattr(self, n)])


def _is_near(first: Any, second: Any, under: float = 0.0) -> bool:
    """Whether a target, one number or one for each chunk, is the `second` or that share `under`."""
    ours, theirs = (torch.tensor(each, device="cpu") for each in (first, second))
    ratio = ours / theirs
    return bool(((ratio <= 1 + 2**-8) & (ratio >= 1 - 2**-8 - under)).all())
