"""Making one layer apply a given value for a tensor that it derives."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normparam._torch import stock_norms
from normparam._torch.hooks import Transient
from normparam._torch.lists import lists_of, members_of, with_members
from normparam._torch.modules import pre_hooks_of
from normparam._torch.wrappers import is_sharded, local, whole
from normparam.averaging.core.sources import Source
from normparam.checkpoints.reading import gains
from normparam.linalg.matrix import flatten, no_autocast, on_host, working_dtype
from normparam.spectral import targets
from normparam.spectral.base import ours_in
from normparam.spectral.norm import Norm
from normparam.spectral.raw import Constant, Passthrough
from normparam.weights import computed as derived


def _members(source: Source) -> list[nn.Module]:
    plist = source.plist()
    return [] if plist is None else members_of(plist)


def parameters_behind(source: Source) -> list[Tensor]:
    """The parameters that the tensor is, or is made of."""
    inner: list[Tensor] = [
        parameter for member in _members(source) for parameter in member.parameters()
    ]
    return [*source.raws(), *inner] if source.is_parameter else inner


def _refuse_saving(*_: Any) -> None:
    raise RuntimeError(
        "A model with normalized layers cannot be saved inside swapped(). Save "
        "averaged_state_dict() for the average, or state_dict() after the block."
    )


@contextlib.contextmanager
def bypassed(source: Source, value: Tensor | None) -> Iterator[None]:
    """The layer applies `value`, or else its raw tensor, whatever it would compute."""
    layer, name = source.layer, source.attribute
    with contextlib.ExitStack() as undo:
        undo.enter_context(layer.register_state_dict_pre_hook(Transient(_refuse_saving)))
        if name in lists_of(layer):
            member = Passthrough() if value is None else Constant(whole(value))
            undo.enter_context(with_members(lists_of(layer)[name], [member]))
        else:
            fixed = whole(source.raw().detach() if value is None else value).clone()
            hooks, own = pre_hooks_of(layer), stock_norms.hooks_of(layer).get(name)
            # In place of torch's own hook, which would iterate; after any other.
            keys = [key for key, hook in hooks.items() if hook is own]
            hook = Transient(lambda module: setattr(module, name, fixed))
            if keys:
                undo.callback(hooks.__setitem__, keys[0], own)
                hooks[keys[0]] = hook
            else:
                undo.enter_context(layer.register_forward_pre_hook(hook))
            setattr(layer, name, fixed)
        yield


def check_assignable(source: Source) -> None:
    for member in _members(source):
        if not hasattr(member, "right_inverse") and source.mask() is None:
            raise TypeError(
                f"{source.name} is parametrized by {type(member).__name__}, which has no "
                "right_inverse, so the average cannot be assigned to it. Add one, or build "
                "the ModelAverage with remove_wn_wrapper=False."
            )


def _write_raws(source: Source, value: Tensor) -> bool:
    """Write the raw tensors in place, if we know how. A spectral norm is not undone."""
    layer, name, members = source.layer, source.attribute, _members(source)
    raws = [local(raw).data for raw in source.raws()]
    only: Any = members[0] if len(members) == 1 else stock_norms.hooks_of(layer).get(name)
    if members and len(ours := ours_in(lists_of(layer)[name])) == len(members):
        raws[0].copy_(local(value) / gains([member.stored_action() for member in ours]))
    elif name in derived.scaled_names(layer):
        raws[0].copy_(local(value) / getattr(layer, f"{name}_scale"))
    elif stock_norms.is_spectral(only) or (len(members) == 1 and source.mask() is not None):
        raws[0].copy_(local(value))
    elif stock_norms.is_weight_norm(only) and not is_sharded(value):
        raws[0].copy_(torch.norm_except_dim(value, 2, only.dim))
        raws[1].copy_(value)
    else:
        return False
    return True


def assign(source: Source, value: Tensor) -> None:
    """The first half of making the layer apply `value`. `cancel_norms` is the second."""
    if not _write_raws(source, value):
        setattr(source.layer, source.attribute, value.clone())


def cancel_norms(source: Source, retarget: bool) -> None:
    """Have each spectral norm divide by 1, until its weight next moves or torch's next iterates.

    An average lies inside the target, not on it.
    """
    for norm in _members(source):
        if isinstance(norm, Norm) and (weight := norm.current_input()) is not None:
            target = whole(norm.target.detach())
            if retarget and not norm.tracks:
                bound = targets.reached_by(norm, weight)
                targets.assign(norm, bound.maximum(target * norm.spec.clip))
            elif norm.learnable:  # it may have gone with the weight that is being restored
                bound = targets.reached_by(norm, weight)
                targets.assign(norm, torch.where(target.isfinite(), target, bound))
            if norm.tracks:
                norm.hold(weight, 1.0)
    if stock := derived.stock_spectral(source.layer).get(source.attribute):
        weight, dim, u, v = stock
        matrix = flatten(weight, dim).to(working_dtype(weight.dtype))
        v.data.copy_(nn.functional.normalize(matrix.mH.mv(u.to(matrix)), dim=0))
        image = matrix.mv(v.to(matrix))
        u.data.copy_(image / image.conj().dot(image))


def impose_in_place(source: Source, value: Tensor) -> None:
    """Both halves, where they can be done without giving any tensor new memory."""
    if _write_raws(source, value):
        with no_autocast(value.device):
            cancel_norms(source, retarget=True)


def applies(source: Source, value: Tensor) -> bool:
    got, wanted = on_host(whole(source.value())), on_host(whole(value))
    tolerance = max(1e-5, 2 * torch.finfo(value.dtype).eps)
    return bool((got - wanted).norm() <= tolerance * wanted.norm())
