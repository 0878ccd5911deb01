"""Carrying an in-place write to `layer.weight`, which is computed, over to the layer.

A write that needs no old values (`normal_`, `copy_`, `mul_(0.1)`) acts on the raw weight, as on a
layer that is wrapped afterwards. One that may be made of what the user saw acts on those values.
"""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.handle import Handle, is_in_forward
from normparam._torch.lists import forget_cached, lists_of, originals_of
from normparam._torch.runtime import is_eager
from normparam._torch.wrappers import is_sharded, local
from normparam.linalg.matrix import on_host
from normparam.spectral.base import evaluate, ours_in
from normparam.spectral.raw import refit_users, unwrapped

_seen: weakref.WeakSet[ParametrizationList] = weakref.WeakSet()
"""Weights from which values have been computed since they were last written."""
unwatched: weakref.WeakKeyDictionary[ParametrizationList, tuple[Tensor, Tensor]]
unwatched = weakref.WeakKeyDictionary()
"""Memory that was handed out with no way to see writes, and a copy of it."""

_FIX = "Write inside `with normparam.raw_weights(model):`, or assign: layer.weight = value."


def _is_same(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.allclose(first, second, 0, 0, equal_nan=True)


def _tell(plist: ParametrizationList, message: str) -> None:
    warnings.warn(f"{ours_in(plist)[0].label} {message}", stacklevel=2)


def check_unwatched(plist: ParametrizationList) -> None:
    """Warn if memory that was last handed out for this weight has been written since."""
    if (pair := unwatched.pop(plist, None)) and not _is_same(*pair):
        _tell(
            plist, f"is computed, so a write to its shards or its NumPy view had no effect. {_FIX}"
        )


class _Lent:
    """One value of a computed weight, in a user's hands."""

    def __init__(self, layer: nn.Module, name: str, value: Tensor) -> None:
        self.layer, self.name, self.plist = (
            weakref.ref(layer),
            name,
            weakref.ref(lists_of(layer)[name]),
        )
        self.memory = value.data
        self.shows_raw = False

    def owner(self) -> Tensor | None:
        return None if (plist := self.plist()) is None else originals_of(plist)[-1]

    def on_read(self) -> None:
        if not self.shows_raw and (plist := self.plist()) is not None:
            _seen.add(plist)

    def on_escape(self) -> None:
        if (plist := self.plist()) is not None:
            unwatched[plist] = self.memory, self.memory.clone()

    def _is_current(self, plist: ParametrizationList) -> bool:
        if not self.shows_raw:
            return _is_same(self.memory, evaluate(plist))
        with unwrapped(plist) as raw:
            return _is_same(self.memory, raw)

    @contextlib.contextmanager
    def writing(self, blends: bool, differentiable: bool) -> Iterator[None]:
        layer, plist = self.layer(), self.plist()
        if layer is None or plist is None or lists_of(layer).get(self.name) is not plist:
            yield  # the layer or its norm has gone, and this is an ordinary tensor
            return
        in_forward = is_in_forward()
        if differentiable or in_forward or not self._is_current(plist):
            if not (differentiable and in_forward):  # that is arithmetic on a temporary
                when = (
                    "with gradients on" if differentiable else "after it was read and then changed"
                )
                when = "in a forward pass" if in_forward else when
                _tell(plist, f"is computed, so a write {when} does not reach the layer. {_FIX}")
            yield
            return
        keeping = [member for member in ours_in(plist) if member.keeps_norm()]
        if not self.shows_raw and (blends or plist in _seen):
            yield from self._edit_applied(plist, bool(keeping))
        else:
            with unwrapped(plist) as raw:
                self.memory.copy_(raw)
                self.shows_raw = True
                yield
                raw.copy_(self.memory)
            with unwrapped(plist) as raw:
                self.memory.copy_(raw)  # as it has been rounded on its way in
        for member in keeping:
            member.restart()
        refit_users(plist)
        _seen.discard(plist)
        unwatched.pop(plist, None)
        forget_cached()

    def _edit_applied(self, plist: ParametrizationList, keeping: bool) -> Iterator[None]:
        before = on_host(self.memory).flatten().clone()
        yield
        plist.right_inverse(self.memory)
        now = evaluate(plist)
        written = on_host(self.memory).flatten()
        error = float((on_host(now).flatten() - written).norm() / written.norm())
        # New values, or the old ones times a number, are an initialisation and not an edit.
        likeness = float(written.vdot(before).abs() / (written.norm() * before.norm()))
        edited = (
            min(0.5, 4 / before.numel() ** 0.5) < likeness < 1 - torch.finfo(now.dtype).eps ** 2
        )
        if edited and not keeping and error > max(1e-5, torch.finfo(now.dtype).eps):
            _tell(
                plist,
                f"was edited in place and then normalized again, which changed it by "
                f"{error:.2%}. To keep an edit exactly, as when merging an adapter, fold "
                "first: model = normparam.fold(model).",
            )
        self.memory.copy_(now)


def lend(layer: nn.Module, name: str, value: Tensor) -> Tensor:
    """`value`, the layer's computed tensor `name`, such that no write to it is lost in silence."""
    plist = lists_of(layer)[name]
    if not any(member.place() for member in ours_in(plist)):
        return value  # a replica, or the raw tensor itself
    if is_sharded(value):
        unwatched[plist] = local(value).data, local(value).data.clone()
    elif is_eager(value) and not value.is_meta and type(value) is Tensor:
        return Handle(value, _Lent(layer, name, value))
    return value
