"""Passing an in-place write to `layer.weight`, which is computed, on to the layer.

The raw weight has another scale than the applied one. So it takes only the writes that mean the
same at either: a whole fill or copy, a scaling, and an initialiser that is given Python numbers.
"""

from __future__ import annotations

import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.frames import is_in_forward, is_initialising, is_merging_adapter
from normparam._torch.handle import Handle, Write, listened
from normparam._torch.lists import forget_cached, lists_of, members_of, originals_of
from normparam._torch.runtime import is_eager
from normparam._torch.wrappers import is_sharded, local
from normparam._undo import Undo
from normparam.spectral.base import Parametrization, ours_in
from normparam.spectral.layer import unwrapped
from normparam.spectral.sync import registration
from normparam.spectral.sync.registry import NormRecord, registry
from normparam.weights.computed import evaluate, up_to_date

_FILLS = {
    *("out", "copy_", "__setitem__", "fill_", "zero_", "fill_diagonal_", "triu_", "tril_"),
    *("masked_fill_", "masked_scatter_", "index_fill_", "index_copy_", "index_put_", "scatter_"),
    *("normal_", "uniform_", "random_", "bernoulli_", "cauchy_", "exponential_", "geometric_"),
    *("log_normal_", "constant_", "kaiming_uniform_"),
}
_SCALINGS = {"mul_", "multiply_", "__imul__", "neg_", "negative_"}
_SCALINGS |= {"div_", "divide_", "true_divide_", "__itruediv__", "__idiv__"}


def _is_same(first: Tensor, second: Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    return torch.allclose(first, second, 0, 0, equal_nan=True)


def _refuse(plist: ParametrizationList, write: str) -> NoReturn:
    raise RuntimeError(
        f"{ours_in(plist)[0].label} is computed from a raw weight of another scale, so it cannot "
        f"take {write}. Write inside `with normparam.raw_weights(model):`, assign a whole value "
        "(layer.weight = value), or first make the model plain: model = normparam.fold(model)."
    )


def record_of(plist: ParametrizationList) -> NormRecord | None:
    """That of our first member. A replica's list has none, nor one inside `raw_weights`."""
    for member in members_of(plist):
        if isinstance(member, Parametrization):
            return registry.records.get(member)
    return None


def check_unwatched(record: NormRecord, plist: ParametrizationList) -> None:
    """Raise if the memory that was last handed out, and could not be watched, has been written."""
    pair, record.unwatched = record.unwatched, None
    if pair and not _is_same(*pair):
        _refuse(plist, "the write that was made to its shards or its NumPy view")


def _is_fill(write: Write) -> bool:
    adds = write.options.get("accumulate") or write.options.get("reduce")
    adds = adds or (write.name == "index_put_" and any(each is True for each in write.operands))
    return write.name in _FILLS and not adds


def _is_scaling(write: Write) -> bool:
    return write.name in _SCALINGS and not write.options.get("rounding_mode")


def _has_values(write: Write) -> bool:
    """Whether it is given values in a tensor or an array, rather than as Python numbers."""
    if write.name == "__setitem__":
        return hasattr(write.operands[-1], "shape") and not isinstance(write.operands[-1], float)
    is_copy = write.name in ("copy_", "out")
    return is_copy or any(each.is_floating_point() or each.is_complex() for each in write.tensors())


def _viewed(plist: ParametrizationList, tensor: Tensor) -> _Value | None:
    """The value of this weight that `tensor` is a view of, if there is one."""
    own = tensor.listener if type(tensor) is Handle else None
    return own if isinstance(own, _Value) and own.plist() is plist else None


def _changes_nothing(write: Write) -> bool:
    """`w[i] *= 2` and `w.data *= 2` each end by assigning a view to itself."""
    if write.name not in ("copy_", "__setitem__") or not write.operands:
        return False
    place = write.target[write.operands[0]] if write.name == "__setitem__" else write.target
    source = write.operands[-1]
    return isinstance(source, Tensor) and source.is_set_to(place)


class _Value:
    """One value of a computed weight, in a user's hands."""

    def __init__(self, layer: nn.Module, name: str, value: Tensor) -> None:
        self.layer, self.name = weakref.ref(layer), name
        self.plist = weakref.ref(lists_of(layer)[name])
        self.memory = value.data
        self._raw: Tensor | None = None
        """The raw weight as the last write through this value left it."""
        self._filled: Tensor | None = None
        """Which entries have been filled, and so are the raw weight's own."""

    def owner(self) -> Tensor | None:
        return None if (plist := self.plist()) is None else originals_of(plist)[-1]

    def on_untracked_view(self) -> None:
        if (plist := self.plist()) is not None and (record := record_of(plist)):
            record.unwatched = self.memory, self.memory.clone()

    def is_current(self, plist: ParametrizationList) -> bool:
        """Whether nothing else has changed the weight since this value was read."""
        if self._raw is None:
            with up_to_date([plist]):
                return _is_same(self.memory, evaluate(plist))
        with unwrapped(plist) as raw:
            return _is_same(self._raw, raw)

    def _laid_out(self, values: Tensor) -> Tensor:
        """A copy of `values` that is laid out in memory as this value is."""
        return torch.empty_strided(
            self.memory.shape, self.memory.stride(), dtype=values.dtype, device=values.device
        ).copy_(values)

    def _part(self, whole: Tensor, view: Tensor) -> Tensor:
        """The part of `whole`, which `_laid_out` made, that `view` is of this value."""
        offset = view.storage_offset() - self.memory.storage_offset()
        return whole.as_strided(view.shape, view.stride(), offset)

    def on_write(self, write: Write) -> Any:
        layer, plist = self.layer(), self.plist()
        if layer is None or plist is None or lists_of(layer).get(self.name) is not plist:
            return write.run(write.target)  # the layer or its norm has gone
        if _changes_nothing(write):
            return write.run(write.target)
        in_forward = is_in_forward()
        if write.differentiable and in_forward:
            return write.run(write.target)  # arithmetic on a temporary
        if write.differentiable or in_forward:
            _refuse(plist, "a write in a forward pass" if in_forward else "a write with gradients")
        if not self.is_current(plist):
            _refuse(plist, "a write to a value that was read before it last changed")
        members = ours_in(plist)
        with torch.no_grad():
            result, values, filled = self._tried(plist, write)
        if values is None and not all(member.takes_any_edit() for member in members):
            _refuse(plist, "an adapter" if is_merging_adapter() else f"this {write.name}")
        with torch.no_grad(), Undo() as undo:
            undo.add(forget_cached)
            undo.add(registration.refit_users, plist)
            for member in members:
                if values is None or member.keeps_norm():
                    undo.add(member.restart)
            if values is None:
                result, self._filled = write.run(write.target), None
                plist.right_inverse(self.memory)
            else:
                with unwrapped(plist) as raw:
                    raw.copy_(values)
                if filled is None:
                    result = write.run(write.target)
                else:
                    self.memory.copy_(torch.where(filled, values, self.memory))
                    self._filled = self._laid_out(filled)
        with unwrapped(plist) as raw:
            self._raw = self._laid_out(raw)
        if record := record_of(plist):
            record.unwatched = None
        return result

    def _tried(
        self, plist: ParametrizationList, write: Write
    ) -> tuple[Any, Tensor | None, Tensor | None]:
        """Run it once, on a copy: its result, the new raw weight, and the entries now filled.

        The raw weight is None for a write that depends on the scale. A scaling fills nothing.
        """
        if write.target.dtype != self.memory.dtype or is_merging_adapter():
            return None, None, None
        with unwrapped(plist) as raw:
            values = self._laid_out(raw)
        before = self._filled
        if before is not None:
            own = self._part(before, write.target).all() and not write.tensors()
            if own or before.all():  # here the value is the raw weight
                return write.run(self._part(values, write.target)), values, before
        if _is_scaling(write):
            return write.run(self._part(values, write.target)), values, None
        computes = write.name == "out" and any(_viewed(plist, each) for each in write.tensors())
        if computes or not _is_fill(write):
            return None, None, None
        unset = torch.full_like(self.memory, -0.7853 * torch.finfo(self.memory.dtype).max)
        new = self._laid_out(unset)
        result, filled = write.run(self._part(new, write.target)), new != unset
        if _has_values(write) and not (filled.all() or is_initialising()):
            return None, None, None
        return (
            result,
            torch.where(filled, new, values),
            filled if before is None else filled | before,
        )


def handed_out(
    record: NormRecord, layer: nn.Module, name: str, value: Tensor, in_forward: bool
) -> Tensor:
    """`value`, the layer's computed tensor `name`, such that no write to it is lost in silence."""
    if is_sharded(value):
        if not in_forward:
            record.unwatched = local(value).data, local(value).data.clone()
    elif type(value) is Tensor and is_eager(value) and not value.is_meta:
        # Another author's parametrization may return a tensor that it keeps.
        is_fresh = isinstance(members_of(lists_of(layer)[name])[-1], Parametrization)
        return listened(
            value if is_fresh else value.as_subclass(Tensor), _Value(layer, name, value)
        )
    return value


def is_own_value(plist: ParametrizationList, value: Tensor) -> bool:
    """Whether `value` is this weight itself, as at the end of `layer.weight *= 2`."""
    own = _viewed(plist, value)
    return own is not None and value.is_set_to(own.memory) and own.is_current(plist)
