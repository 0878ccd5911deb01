"""How a live layer computes a weight, and where its parts are. `layouts` has the formulas."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch import stock_norms
from normparam._torch.layer_class import base_class
from normparam._torch.lists import lists_of, members_of, originals_of, replace_members
from normparam._torch.modules import (
    HookedModule,
    TransientHook,
    bare_copy,
    buffers_of,
    children_of,
    in_mode,
    parameters_of,
    pre_hooks_of,
)
from normparam._torch.wrappers import local, sharded_like, whole
from normparam._undo import Undo
from normparam.linalg.matrix import autocast_off, no_autocast, on_host
from normparam.linalg.tight import singular_pair
from normparam.weights import layouts


class OwnMember(HookedModule):
    """What the tools for any model may ask of one of our parametrizations."""

    gain = 1.0
    """The constant that it multiplies by, apart from any norm."""

    def check_layer(self, layer: nn.Module) -> None:
        """Raise if the layer has changed so that the weight is no longer what it promises."""

    def use_fresh_state(self, undo: Undo, always: bool) -> None:
        """Until `undo`, hold state that fits the weight: if that may have moved, or `always`."""

    def refit(self, *, always: bool = False) -> None:
        """Converge on the weight if it has been overwritten, or `always`."""

    def keep_input_norm(self, retarget: bool) -> None:
        """Leave the input's norm as it is, until the weight next moves.

        A certified norm holds no estimate. It can only `retarget`: give up its target for that.
        """


class Passthrough(nn.Module):
    """A member that does nothing."""

    def forward(self, weight: Tensor) -> Tensor:
        return weight

    def right_inverse(self, weight: Tensor) -> Tensor:
        return weight.clone()


class FixedWeight(nn.Module):
    """A member that ignores its input."""

    value: Tensor

    def __init__(self, value: Tensor) -> None:
        super().__init__()
        self.register_buffer("value", value, persistent=False)

    def forward(self, *originals: Tensor) -> Tensor:
        return self.value.to(originals[-1].dtype)  # FSDP2 may compute in another dtype


def ours_in(plist: ParametrizationList) -> list[OwnMember]:
    return [member for member in members_of(plist) if isinstance(member, OwnMember)]


def up_to_date(plists: Iterable[ParametrizationList], always: bool = False) -> Undo:
    """A block inside which these lists give the weights that their next use would."""
    with Undo() as undo:
        for plist in plists:
            for member in ours_in(plist):
                member.use_fresh_state(undo, always)
        return undo.transferred()


def evaluate(plist: ParametrizationList, stop: int | None = None) -> Tensor:
    """What the list's first `stop` members give in eval mode, detached. Nothing is written."""
    originals = originals_of(plist)
    if stop == 0:
        return originals[0].detach()
    members = members_of(plist)[:stop]
    # Another author's parametrization may not know sharded tensors, so it is given whole ones.
    gather = not all(isinstance(member, OwnMember) for member in members)
    modules = [module for member in members for module in member.modules()]
    with torch.no_grad(), no_autocast(originals[0].device), in_mode(modules, False):
        values = [whole(original) for original in originals] if gather else originals
        for member in members:
            values = [member(*values)]
        return (sharded_like(values[0], originals[-1]) if gather else values[0]).detach()


class TorchNorm(NamedTuple):
    """One of torch's spectral norms, which divides `input` by `u^H M v`."""

    input: Tensor
    dim: int
    u: Tensor
    v: Tensor


def _put(layout: layouts.Layout, value: Tensor, **parts: Tensor) -> None:
    """Write into a layer's own `parts` what makes them `value` in this layout."""
    gathers = isinstance(layout, layouts.WeightNorm)  # which sums over the shards
    old = {role: whole(part.detach()) for role, part in parts.items()} if gathers else parts
    for role, new in layout.write(old, whole(value) if gathers else value).items():
        local(parts[role]).data.copy_(local(sharded_like(new, parts[role]) if gathers else new))


class Computed:
    """The tensor `name` of `layer`. The defaults suit a hook that sets it before each forward.

    To make the layer apply a value: `write` it, `refit` once every tied tensor has been written
    too, and then `keep_norm`.
    """

    is_ours = False
    """Whether normparam has a part in it."""

    def __init__(self, layer: nn.Module, name: str) -> None:
        self.layer, self.name = layer, name

    def inputs(self) -> list[str]:
        """The layer's own tensors that serve only to compute this one."""
        raise NotImplementedError

    def raws(self) -> list[Tensor]:
        """What it is computed from. The first says whether it is a parameter."""
        return [getattr(self.layer, name) for name in self.inputs()]

    def steps(self) -> list[Any]:
        """Its parametrizations, or its hooks."""
        raise NotImplementedError

    def parameters(self) -> list[Tensor]:
        """Those that its steps have of their own."""
        return []

    def compute(self) -> Tensor:
        """What the layer applies in eval mode, differentiably. Nothing is written."""
        raise NotImplementedError

    def read(self) -> Tensor:
        """The same, detached."""
        with torch.no_grad(), autocast_off():
            return self.compute()

    def applies(self, value: Tensor) -> bool:
        """Whether the layer applies `value`, but for rounding. Waits for the device."""
        got, wanted = on_host(whole(self.read())), on_host(whole(value))
        allowed = max(1e-5, 2 * torch.finfo(value.dtype).eps) * wanted.norm()
        return bool((got - wanted).norm() <= allowed or not allowed.isfinite())

    def unwritable(self) -> str | None:
        """Why `write` cannot work, if it cannot."""
        return None

    def writes_in_place(self) -> bool:
        """Whether `write` leaves every tensor in the memory that it has."""
        return self.unwritable() is None

    def write(self, value: Tensor) -> None:
        """Set the raw tensors so that the layer applies `value`, but for a spectral norm."""
        _put(layouts.HOOK, value, raw=self.raws()[0])

    def torch_norm(self) -> TorchNorm | None:
        """torch's spectral norm, if it is among the steps."""
        return None

    def refit(self) -> None:
        """The raw tensors have been overwritten: solve any spectral norm's state afresh."""
        if (norm := self.torch_norm()) is not None:
            left, right, _ = singular_pair(norm.input, norm.dim)
            norm.u.data.copy_(left)
            norm.v.data.copy_(right)

    def keep_norm(self, retarget: bool) -> None:
        """Have any spectral norm divide by 1, until its weight moves or torch's iterates."""
        if (norm := self.torch_norm()) is not None:
            left, right = layouts.HOOK.vectors_of_one(norm.input, norm.dim, norm.u)
            norm.u.data.copy_(left)
            norm.v.data.copy_(right)

    def refresh(self) -> None:
        """Bring up to date the plain attribute that a hook sets."""
        setattr(self.layer, self.name, self.read())

    def replace(self, value: Tensor | None, undo: Undo) -> None:
        """Until `undo`, the layer applies `value`, or else its first raw tensor."""
        fixed = whole(self.raws()[0].detach() if value is None else value).clone()
        hook = TransientHook(lambda layer: setattr(layer, self.name, fixed))
        hooks, own = pre_hooks_of(self.layer), stock_norms.hooks_of(self.layer).get(self.name)
        # In place of torch's own hook, which would iterate; after any other.
        if keys := [key for key, each in hooks.items() if each is own]:
            undo.add(hooks.__setitem__, keys[0], own)
            hooks[keys[0]] = hook
        else:
            undo.add(self.layer.register_forward_pre_hook(hook).remove)
        hook(self.layer)

    def strip(self, twin: nn.Module) -> None:
        """Take the computation out of `twin`, a copy of the layer that shares its hooks."""
        for name in (self.name, *self.inputs()):
            for table in (vars(twin), parameters_of(twin), buffers_of(twin)):
                table.pop(name, None)
        stock_norms.drop_hooks(twin, self.name, self.steps())


class Parametrized(Computed):
    """By a list of `torch.nn.utils.parametrize`, whoever wrote its members."""

    @property
    def plist(self) -> ParametrizationList:
        return lists_of(self.layer)[self.name]

    @property
    def is_ours(self) -> bool:  # type: ignore[override]
        return bool(ours_in(self.plist))

    def inputs(self) -> list[str]:
        return []

    def raws(self) -> list[Tensor]:
        return originals_of(self.plist)

    def steps(self) -> list[Any]:
        return members_of(self.plist)

    def parameters(self) -> list[Tensor]:
        return [parameter for member in self.steps() for parameter in member.parameters()]

    def mask(self) -> Tensor | None:
        """The mask of `torch.ao.pruning`'s parametrization, if that comes last."""
        last = self.steps()[-1]
        return last.mask if type(last).__name__ == "FakeSparsity" else None

    def compute(self) -> Tensor:
        with in_mode(list(self.plist.modules()), False):
            value: Tensor = self.plist()
        return value

    def read(self) -> Tensor:
        for member in ours_in(self.plist):
            member.check_layer(self.layer)
        with up_to_date([self.plist]):
            return evaluate(self.plist)

    def unwritable(self) -> str | None:
        for member in self.steps():
            if not hasattr(member, "right_inverse") and self.mask() is None:
                return f"is parametrized by {type(member).__name__}, which has no right_inverse"
        return None

    def writes_in_place(self) -> bool:
        first, *rest = steps = self.steps()
        known = stock_norms.is_spectral(first) or stock_norms.is_weight_norm(first)
        return steps == ours_in(self.plist) or (not rest and (known or self.mask() is not None))

    def write(self, value: Tensor) -> None:
        if not self.writes_in_place():
            setattr(self.layer, self.name, value.clone())
        elif stock_norms.is_weight_norm(self.steps()[0]):
            gain, direction = self.raws()
            _put(layouts.WEIGHT_PARAMETRIZED, value, g=gain, raw=direction)
        else:
            for member in ours_in(self.plist):
                value = value / member.gain
            super().write(value)

    def torch_norm(self) -> TorchNorm | None:
        for at, member in enumerate(self.steps()):
            if vectors := stock_norms.vectors_of(member):
                return TorchNorm(whole(evaluate(self.plist, at)), member.dim, *vectors)
        return None

    def refit(self) -> None:
        for member in ours_in(self.plist):
            member.refit(always=True)
        super().refit()

    def keep_norm(self, retarget: bool) -> None:
        for member in ours_in(self.plist):
            member.keep_input_norm(retarget)
        super().keep_norm(retarget)

    def refresh(self) -> None:
        """It is computed on each read."""

    def replace(self, value: Tensor | None, undo: Undo) -> None:
        member = Passthrough() if value is None else FixedWeight(whole(value))
        replace_members(self.plist, [member], undo)

    def strip(self, twin: nn.Module) -> None:
        object.__setattr__(twin, "__class__", base_class(self.layer))
        children_of(twin).pop("parametrizations", None)
        super().strip(twin)


class Hooked(Computed):
    """By one of torch's two hooks. A subclass, as DUE and i-ResNet have, can only be read."""

    def __init__(self, layer: nn.Module, name: str, hook: Any) -> None:
        super().__init__(layer, name)
        self.hook = hook

    def inputs(self) -> list[str]:
        log = f"{self.name}_sigma"
        return stock_norms.hook_tensors(self.hook) + [log] * (log in buffers_of(self.layer))

    def steps(self) -> list[Any]:
        return [self.hook]

    def compute(self) -> Tensor:
        return self.compute_from({})

    def compute_from(self, given: dict[str, Tensor]) -> Tensor:
        """The weight, with the `given` tensors in place of the layer's."""
        layer = self.layer
        buffers = {k: b if b is None else b.clone() for k, b in buffers_of(layer).items()}
        scratch = bare_copy(layer, base_class(layer), dict(parameters_of(layer)), buffers)
        vars(scratch).update(given, training=False)
        return stock_norms.hook_value(scratch, self.hook)

    def unwritable(self) -> str | None:
        if stock_norms.is_spectral(self.hook) or stock_norms.is_weight_norm(self.hook):
            return None
        return f"is computed by {type(self.hook).__name__}, which has no known inverse"

    def write(self, value: Tensor) -> None:
        if stock_norms.is_weight_norm(self.hook):
            return _put(layouts.WEIGHT_HOOK, value, g=self.raws()[0], raw=self.raws()[1])
        return super().write(value)

    def torch_norm(self) -> TorchNorm | None:
        if not stock_norms.is_spectral(self.hook):
            return None
        raw, u, v, *_ = self.raws()
        return TorchNorm(whole(raw.detach()), self.hook.dim, u, v)


class Scaled(Computed):
    """By imaginaire's hook, as `<name>_ori * <name>_scale`; `then` perhaps by one of torch's."""

    def __init__(self, layer: nn.Module, name: str, hook: Any, then: Hooked | None) -> None:
        super().__init__(layer, name)
        self.hook, self.then = hook, then

    def inputs(self) -> list[str]:
        return [
            f"{self.name}_ori",
            f"{self.name}_scale",
            *(self.then.inputs() if self.then else ()),
        ]

    def raws(self) -> list[Tensor]:
        return [getattr(self.layer, f"{self.name}_ori")]

    def steps(self) -> list[Any]:
        return [self.hook, *(self.then.steps() if self.then else ())]

    @property
    def scale(self) -> Any:
        return getattr(self.layer, f"{self.name}_scale")

    def _scaled(self) -> Tensor:
        value: Tensor = self.raws()[0] * self.scale
        return value

    def compute(self) -> Tensor:
        if self.then is None:
            return self._scaled()
        return self.then.compute_from({self.then.inputs()[0]: self._scaled()})

    def write(self, value: Tensor) -> None:
        _put(layouts.SCALED, value, raw=self.raws()[0], scale=self.scale)

    def torch_norm(self) -> TorchNorm | None:
        norm = self.then.torch_norm() if self.then else None
        return norm and norm._replace(input=self._scaled().detach())


class Pruned(Computed):
    """By `torch.nn.utils.prune`, as `<name>_orig * <name>_mask`."""

    def inputs(self) -> list[str]:
        return [f"{self.name}_orig", f"{self.name}_mask"]

    def steps(self) -> list[Any]:
        return [stock_norms.pruning_hooks(self.layer)[self.name]]

    def compute(self) -> Tensor:
        value: Tensor = self.steps()[0].apply_mask(self.layer)
        return value


def _scaling_hook(layer: nn.Module) -> Any:
    if "weight_ori" not in parameters_of(layer) or not hasattr(layer, "weight_scale"):
        return None
    hooks = [h for h in pre_hooks_of(layer).values() if not isinstance(h, stock_norms.Hook)]
    hooks = [hook for hook in hooks if len(hooks) == 1 or hasattr(hook, "weight_name")]
    return hooks[0] if len(hooks) == 1 else None


def computed_in(layer: nn.Module, pruned: bool = False) -> dict[str, Computed]:
    """The layer's computed tensors, by name.

    A pruned one is listed only on request: folding and averaging keep it as a tensor and a mask.
    """
    found: dict[str, Computed] = {name: Parametrized(layer, name) for name in lists_of(layer)}
    if not pre_hooks_of(layer):
        return found
    hooked = {name: Hooked(layer, name, hook) for name, hook in stock_norms.hooks_of(layer).items()}
    found |= hooked
    if (scaling := _scaling_hook(layer)) is not None:
        for name in ("weight", "bias"):
            if parameters_of(layer).get(f"{name}_ori") is not None:
                found[name] = Scaled(layer, name, scaling, hooked.get(name))
    if pruned:
        found = {name: Pruned(layer, name) for name in stock_norms.pruning_hooks(layer)} | found
    return found


def inputs_in(layer: nn.Module) -> list[str]:
    """The layer's tensors that a fold would remove. A plain layer has none."""
    found = computed_in(layer).values()
    names = [name for each in found for name in each.inputs()]
    # imaginaire keeps these two even where there is no bias.
    return names + ["bias_ori", "bias_scale"] * any(isinstance(each, Scaled) for each in found)


def refit_all(layers: Iterable[nn.Module]) -> None:
    """Fit spectral-norm state, ours and torch's, to raw weights that have just been overwritten."""
    with torch.no_grad(), autocast_off():
        for layer in layers:
            for each in computed_in(layer).values():
                each.refit()


def refresh_all(layers: Iterable[nn.Module]) -> None:
    """Bring up to date the plain attributes that hooks set in forward."""
    for layer in layers:
        if pre_hooks_of(layer):
            for each in computed_in(layer, pruned=True).values():
                each.refresh()


def _refuse_saving(*_: Any) -> None:
    raise RuntimeError(
        "A model with normalized layers cannot be saved inside swapped(). Save "
        "averaged_state_dict() for the average, or state_dict() after the block."
    )


def bypass(computed: Computed, value: Tensor | None, undo: Undo) -> None:
    """`replace`, on a layer that meanwhile refuses to be saved."""
    undo.add(computed.layer.register_state_dict_pre_hook(TransientHook(_refuse_saving)).remove)
    computed.replace(value, undo)
