"""Passing an in-place write to `layer.weight`, which is computed, on to the layer.

The operation alone decides. A fill, a copy or a scaling by a number is done to the raw weight too.
After any other, or one that is given the weight itself or the result of one operation on it, the
edited values become the raw weight.
"""

from __future__ import annotations

import numbers
import warnings
import weakref
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.frames import is_in_forward
from normparam._torch.handle import Handle, Write, listened
from normparam._torch.lists import forget_cached, lists_of, members_of, originals_of
from normparam._torch.runtime import is_eager
from normparam._torch.wrappers import is_sharded, local
from normparam.linalg.matrix import on_host
from normparam.spectral.base import Parametrization, ours_in
from normparam.spectral.raw import unwrapped
from normparam.spectral.sync import ties
from normparam.spectral.sync.registry import Record, registry
from normparam.weights.members import evaluate

_FIX = "Write inside `with normparam.raw_weights(model):`, or assign: layer.weight = value."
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


def _tell(plist: ParametrizationList, message: str) -> None:
    warnings.warn(f"{ours_in(plist)[0].label} {message}", stacklevel=2)


def record_of(plist: ParametrizationList) -> Record | None:
    """That of our first member. A replica's list has none, nor one inside `raw_weights`."""
    for member in members_of(plist):
        if isinstance(member, Parametrization):
            return registry.records.get(member)
    return None


def check_unwatched(record: Record, plist: ParametrizationList) -> None:
    """Warn if the memory that was last handed out, and could not be watched, has been written."""
    pair, record.unwatched = record.unwatched, None
    if pair and not _is_same(*pair):
        _tell(
            plist, f"is computed, so a write to its shards or its NumPy view had no effect. {_FIX}"
        )


def _is_fill(write: Write) -> bool:
    adds = write.options.get("accumulate") or write.options.get("reduce")
    adds = adds or (write.name == "index_put_" and any(each is True for each in write.operands))
    return write.name in _FILLS and not adds


def _is_scaling(write: Write) -> bool:
    given = [*write.operands, *(each for each in write.options.values() if each is not None)]
    return write.name in _SCALINGS and all(
        isinstance(each, numbers.Number) or getattr(each, "ndim", None) == 0 for each in given
    )


def _viewed(plist: ParametrizationList, tensor: Tensor) -> _Value | None:
    """The value of this weight that `tensor` is a view of, if there is one."""
    own = tensor.listener if type(tensor) is Handle else None
    return own if isinstance(own, _Value) and own.plist() is plist else None


def _is_of(plist: ParametrizationList, tensor: Tensor, results: Container[UntypedStorage]) -> bool:
    """Whether `tensor` is a view of this weight, or of one of the `results` computed from it."""
    if _viewed(plist, tensor):
        return True
    has_memory = type(tensor) is Tensor and tensor.layout is torch.strided
    return has_memory and tensor.untyped_storage() in results


def _changes_nothing(write: Write) -> bool:
    """`w[i] *= 2` and `w.data *= 2` each end by assigning a view to itself."""
    if write.name not in ("copy_", "__setitem__") or not write.operands:
        return False
    place = write.target[write.operands[0]] if write.name == "__setitem__" else write.target
    source = write.operands[-1]
    return isinstance(source, Tensor) and source.is_set_to(place)


def _tell_if_undone(
    plist: ParametrizationList, before: Tensor, after: Tensor, slack: float, least: float
) -> None:
    """Warn if `after` is at `least` so like `before`, and the layer applies something else."""
    old, written, now = (on_host(t).flatten() for t in (before, after, evaluate(plist)))
    error, eps = float((now - written).norm() / written.norm()), torch.finfo(before.dtype).eps
    # New values, or the old ones times a number, are an initialisation and not an edit.
    likeness = float(written.vdot(old).abs() / (written.norm() * old.norm()))
    if least < likeness < 1 - eps**2 and error > max(slack, eps):
        _tell(
            plist,
            f"was edited in place and then normalized again, which changed it by {error:.2%}. To "
            "keep an edit exactly, as when merging an adapter, fold first: "
            "model = normparam.fold(model).",
        )


def _tell_if_mixed(plist: ParametrizationList, before: Tensor, after: Tensor, raw: Tensor) -> None:
    """Warn if a fill has put values other than zero beside raw ones of another scale."""
    if after[after != before].any() and not torch.allclose(after, raw, 1e-2, 0, equal_nan=True):
        _tell(
            plist,
            "is normalized, and values were copied into part of its raw weight, which has another "
            "scale. If they were computed from the normalized weight, they are now the wrong size. "
            "Compute and write them inside `with normparam.raw_weights(model):`.",
        )


class _Value:
    """One value of a computed weight, in a user's hands."""

    def __init__(self, layer: nn.Module, name: str, value: Tensor, in_forward: bool) -> None:
        self.layer, self.name, self.in_forward = weakref.ref(layer), name, in_forward
        self.plist = weakref.ref(lists_of(layer)[name])
        self.memory = value.data
        self._raw: Tensor | None = None
        """The raw weight as the last write through this value left it."""

    def owner(self) -> Tensor | None:
        return None if (plist := self.plist()) is None else originals_of(plist)[-1]

    def on_escape(self) -> None:
        if (plist := self.plist()) is not None and (record := record_of(plist)):
            record.unwatched, record.taken_out = (self.memory, self.memory.clone()), True

    def on_result(self, source: Handle, result: Tensor) -> None:
        if self.in_forward or self._holds_raw(source):
            return
        if (plist := self.plist()) is not None and (record := record_of(plist)):
            record.results.add(result.untyped_storage())
            record.taken_out |= result.ndim > 0

    def _holds_raw(self, part: Handle) -> bool:
        """Whether a write has left this part equal to the raw weight's, as a fill does."""
        if self._raw is None or part.dtype != self.memory.dtype:
            return False
        return _is_same(self._part(self._raw, part), part)

    def is_current(self, plist: ParametrizationList) -> bool:
        """Whether nothing else has changed the weight since this value was read."""
        if self._raw is None:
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
        if write.differentiable or in_forward or not self.is_current(plist):
            when = (
                "with gradients on"
                if write.differentiable
                else "after it was read and then changed"
            )
            when = "in a forward pass" if in_forward else when
            _tell(plist, f"is computed, so a write {when} does not reach the layer. {_FIX}")
            return write.run(write.target)
        before, keeping = (
            self.memory.clone(),
            [member for member in ours_in(plist) if member.keeps_norm()],
        )
        record = record_of(plist)
        is_whole_copy = write.name == "copy_" and write.target.numel() == before.numel() > 0
        # A whole copy leaves no raw entry beside the new ones, so their scale does not matter.
        results = () if record is None or is_whole_copy else record.results
        reads_itself = any(_is_of(plist, each, results) for each in write.tensors())
        is_first, is_plain = self._raw is None, write.target.dtype == self.memory.dtype
        fills = is_plain and _is_fill(write) and not reads_itself
        with torch.no_grad():
            if fills:
                result = self._fill(plist, write)
            elif is_plain and _is_scaling(write):
                result = self._scale(plist, write)
            else:
                result = self._edit(plist, write, before, bool(keeping))
        with unwrapped(plist) as raw:
            self._raw = self._laid_out(raw)
        for member in keeping:
            member.restart()
        ties.refit_users(plist)
        if is_whole_copy and is_first and fills and not keeping:
            # Another network's weight, as copied to a target, is a little off its norm anyway.
            _tell_if_undone(plist, before, self.memory, 2e-3, 4 / before.numel() ** 0.5)
        forget_cached()
        if record:
            taken_out, record.taken_out, record.unwatched = record.taken_out, False, None
            if taken_out and fills and any(each.ndim for each in write.tensors()):
                _tell_if_mixed(plist, before, self.memory, self._raw)
        return result

    def _fill(self, plist: ParametrizationList, write: Write) -> Any:
        """Run it once, since it may be random, on a value that shows which entries it has set."""
        unset = torch.full_like(self.memory, -0.7853 * torch.finfo(self.memory.dtype).max)
        values = self._laid_out(unset)
        result, written = write.run(self._part(values, write.target)), values != unset
        with unwrapped(plist) as raw:
            for each in (self.memory, raw):
                each.copy_(torch.where(written, values, each))
        return result

    def _scale(self, plist: ParametrizationList, write: Write) -> Any:
        with unwrapped(plist) as raw:
            values = self._laid_out(raw)
            write.run(self._part(values, write.target))
            raw.copy_(values)
        return write.run(write.target)

    def _edit(self, plist: ParametrizationList, write: Write, before: Tensor, keeping: bool) -> Any:
        result = write.run(write.target)
        if self._raw is not None and torch.allclose(before, self._raw, 1e-2, 0, equal_nan=True):
            with unwrapped(plist) as raw:  # it has been filled, and holds the raw weight
                raw.copy_(self.memory)
            return result
        plist.right_inverse(self.memory)
        if not keeping:
            _tell_if_undone(plist, before, self.memory, 1e-5, min(0.5, 4 / before.numel() ** 0.5))
        return result


def handed_out(
    record: Record, layer: nn.Module, name: str, value: Tensor, in_forward: bool
) -> Tensor:
    """`value`, the layer's computed tensor `name`, such that no write to it is lost in silence."""
    if is_sharded(value):
        if not in_forward:
            record.unwatched = local(value).data, local(value).data.clone()
    elif type(value) is Tensor and is_eager(value) and not value.is_meta:
        # Another author's parametrization may return a tensor that it keeps.
        is_fresh = isinstance(members_of(lists_of(layer)[name])[-1], Parametrization)
        return listened(
            value if is_fresh else value.as_subclass(Tensor), _Value(layer, name, value, in_forward)
        )
    return value


def is_own_value(plist: ParametrizationList, value: Tensor) -> bool:
    """Whether `value` is this weight itself, as at the end of `layer.weight *= 2`."""
    own = _viewed(plist, value)
    return own is not None and value.is_set_to(own.memory) and own.is_current(plist)
