"""What may be blended, and the weighted mean of models, for soups, files and snapshots."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from normparam._checks import Message
from normparam._torch.modules import EXTRA_STATE_KEY
from normparam.linalg.matrix import working_dtype

Role = Literal["value", "exact", "structure", "codes"]
"""Only a value has a mean. The others are: a count, an index or a sign; a mask or a quantizer's
range, which says how the weights are used now; and quantized weights."""

_CODES = re.compile(r"weight|qzeros|_blocks$")


def is_blendable(tensor: Tensor) -> bool:
    """Whether its dtype has a mean."""
    return tensor.is_floating_point() or tensor.is_complex()


def is_codes(last: str, tensor: Tensor) -> bool:
    """Whether a tensor whose name ends in `last` holds quantized weights."""
    if is_blendable(tensor):
        return tensor.itemsize == 1
    small = tensor.ndim > 1 and tensor.itemsize == 1 and tensor.dtype is not torch.bool
    return "mask" not in last and (small or tensor.is_quantized or bool(_CODES.search(last)))


def role_of(name: str, tensor: Tensor, owner: nn.Module | Mapping[str, Any]) -> Role:
    """What the tensor `name` is. `owner` is its layer, or for a file, its state dict."""
    last = name.rpartition(".")[2]
    is_structure = False
    if isinstance(owner, nn.Module):
        exact, packed = last in getattr(owner, "never_average", ()), False
        is_structure = not isinstance(tensor, nn.Parameter) and (
            hasattr(owner, "calculate_qparams")
            or ("mask" in last and bool(((tensor == 0) | (tensor == 1)).all()))
        )
    else:  # a count sketch's signs lie beside its indices, and bitsandbytes packs codes as floats
        indices = owner.get(f"{name[:-1]}h") if last == "s" else None
        exact = isinstance(indices, Tensor) and not is_blendable(indices)
        exact, packed = exact and indices.shape == tensor.shape, f"{name}.absmax" in owner  # type: ignore[union-attr]
    if packed or is_codes(last, tensor):
        return "codes"
    if is_structure:
        return "structure"
    return "value" if is_blendable(tensor) and not exact else "exact"


_CHUNK = 2**20
_APPLIED, _PRESENT = " (applied)", " (present)"


def shares(weights: Iterable[float] | None, count: int) -> list[float]:
    """`weights` scaled to sum to 1; equal ones for None."""
    given = [1.0] * count if weights is None else [float(weight) for weight in weights]
    if len(given) != count:
        raise ValueError(f"There are {len(given)} weights for {count} models. Give one for each.")
    if not (all(0 <= weight < math.inf for weight in given) and any(given)):
        raise ValueError(
            f"The weights {given} are not allowed. Give finite numbers of 0 or more, not all 0."
        )
    if sum(given) == math.inf:
        largest = max(given)
        given = [weight / largest for weight in given]
    total = sum(given)
    return [weight / total for weight in given]


def first_difference(
    first: Mapping[str, Sequence[int]], other: Mapping[str, Sequence[int]]
) -> str | None:
    """In words, the first name or shape in which `other` differs from `first`."""
    for name, shape in first.items():
        if name not in other:
            return f"it lacks {name}"
        if tuple(other[name]) != tuple(shape):
            return f"its {name} has shape {tuple(other[name])}, not {tuple(shape)}"
    return next((f"it has an extra {name}" for name in other if name not in first), None)


def shapes_of(state: Mapping[str, Tensor]) -> dict[str, Sequence[int]]:
    return {name: tensor.shape for name, tensor in state.items()}


def _blend(mean: Tensor, value: Tensor, share: float) -> bool:
    """Move `mean` towards `value`, piece by piece. False if either is not finite."""
    pieces = zip(mean.view(-1).split(_CHUNK), value.reshape(-1).split(_CHUNK), strict=True)
    for old, new in pieces:
        new = new.to(old.dtype)
        blend = old.lerp(new, share)
        if not blend.sum().isfinite():  # one pass, where `isfinite` takes four
            same = old == new  # a mask's infinities are fine while they agree
            if not (same | blend.isfinite()).all():
                return False
            blend = torch.where(same, old, blend)
        old.copy_(blend)
    return True


class RunningMean:
    """Sums in at least float32. A tensor that never differs comes out exactly.

    Integer and boolean tensors, and those named `exact`, keep the first value added. A sum is
    kept in the tensor of its name in `memory`, if that fits.
    """

    def __init__(
        self, exact: Collection[str] = (), memory: Mapping[str, Tensor] | None = None
    ) -> None:
        self.exact, self._memory = exact, memory or {}
        self.total = 0.0
        self.mean: dict[str, Tensor] = {}

    def add(self, state: Iterable[tuple[str, Tensor]], weight: float, label: str) -> None:
        """Blend in one model's tensors. A weight may be negative while the total stays positive."""
        first, seen = not self.mean, {}
        self.total += weight
        for name, value in state:
            seen[name] = value.shape
            blended = is_blendable(value) and name not in self.exact
            if first:
                dtype = working_dtype(value.dtype) if blended else value.dtype
                own, form = self._memory.get(name), (dtype, value.device, value.shape, True)
                if own is None or (own.dtype, own.device, own.shape, own.is_contiguous()) != form:
                    own = value.new_empty(value.shape, dtype=dtype)
                self.mean[name] = own.copy_(value.detach())
                continue
            fits = name in self.mean and self.mean[name].shape == value.shape
            if (
                blended
                and fits
                and not _blend(self.mean[name], value.detach(), weight / self.total)
            ):
                raise ValueError(
                    f"{name} is not finite in {label}, or in one before it. Leave that one out."
                )
        if difference := first_difference(shapes_of(self.mean), seen):
            raise ValueError(
                f"{label} does not match the first: {difference}. Average one architecture."
            )

    def keep(self, state: Mapping[str, Tensor]) -> None:
        """Take the tensors that are not blended from `state`, which has been added."""
        for name, value in state.items():
            if name in self.exact or not is_blendable(value):
                self.mean[name] = value.clone()


def masks_in(state: Mapping[str, Any]) -> dict[str, str]:
    """The key of each pruned weight's mask, by the key of its raw weight."""
    pairs = ((key, key[: -len("orig")] + "mask") for key in state if key.endswith("_orig"))
    return {
        raw: mask
        for raw, mask in pairs
        if getattr(state[raw], "shape", 0) == getattr(state.get(mask), "shape", 1)
    }


def _are_equal(first: Tensor, other: Tensor) -> bool:
    if (first.layout, first.shape) != (other.layout, other.shape):
        return False
    if first.layout is not torch.strided:
        first, other = (each.to_sparse_coo().coalesce() for each in (first, other))
        return first.indices().equal(other.indices()) and first.values().equal(other.values())
    is_alike = first.dtype == other.dtype or not (is_blendable(first) or is_blendable(other))
    return (is_alike or min(first.itemsize, other.itemsize) > 1) and first.equal(other.to(first))


class ModelMean:
    """The model that applies the mean of what several do, or an error if there is none.

    A tensor that has no mean must be the same in all, but for a count, which is the first's.

    Args:
        role: what a tensor is.
        masks: see `masks_in`. An entry stays pruned only if all the models prune it.
        grown: the shapes of tensors that some models have only the first rows of.
        fix: what to advise for a tensor that has no mean.
    """

    def __init__(
        self,
        role: Callable[[str, Tensor], Role],
        masks: Mapping[str, str],
        grown: Mapping[str, Sequence[int]],
        fix: str,
    ) -> None:
        self._role, self._masks, self._grown, self._fix = role, masks, grown, fix
        self._sums, self._fixed = RunningMean(), dict[str, Any]()
        self._dtypes: dict[str, torch.dtype | None] = {}
        self.counts: dict[str, None] = {}
        """The counts that were not the same in all."""

    def _keep(self, name: str, value: Any, role: Role | None, label: str) -> None:
        first = self._fixed.setdefault(name, value)
        if role is None or first is value or _are_equal(first, value):
            return
        if role == "codes":
            raise ValueError(
                f"{name} is quantized, and differs in {label}. Average the models from before "
                "quantizing."
            )
        if is_blendable(value) or value.numel() != 1:
            raise ValueError(Message(f"{name} has no mean, and differs in {label}. ", self._fix))
        self.counts[name] = None

    def _values(self, state: Iterable[tuple[str, Any]], label: str) -> Iterator[tuple[str, Tensor]]:
        masks, pruned = set(self._masks.values()), {}
        for name, value in state:
            is_data = isinstance(value, Tensor) and not name.endswith(EXTRA_STATE_KEY)
            role = self._role(name, value) if is_data else None
            is_value = role == "value" and value.layout is torch.strided
            if not is_value and name not in masks and name in self._sums.mean:
                self._fixed[name] = self._sums.mean[name]  # it was a value in an earlier model
            if name in masks:
                pruned[name], self._dtypes[name] = value, value.dtype
            elif name in self._fixed or not is_value:
                self._dtypes[name] = None
                self._keep(name, value, role, label)
            else:
                self._dtypes[name] = torch.promote_types(
                    self._dtypes.get(name) or value.dtype, value.dtype
                )
                if name in self._masks:
                    pruned[name] = value
                if name in self._grown:
                    sizes = zip(self._grown[name], value.shape, strict=True)
                    ends = [n for wanted, own in reversed([*sizes]) for n in (0, wanted - own)]
                    yield name + _PRESENT, torch.nn.functional.pad(torch.ones_like(value), ends)
                    value = torch.nn.functional.pad(value, ends)
                yield name, value
        for raw, mask in self._masks.items():
            yield raw + _APPLIED, pruned[raw] * pruned[mask]
            yield mask, pruned[mask].ne(0).float()

    def add(self, state: Iterable[tuple[str, Any]], share: float, label: str) -> None:
        self._sums.add(self._values(state, label), share, label)

    def result(self, wide: Collection[str] = ()) -> dict[str, Any]:
        """In the widest of the models' dtypes; or for the `wide` names, in at least float32."""
        mean = self._sums.mean
        for name in self._grown.keys() & mean.keys():
            mean[name] /= mean.pop(name + _PRESENT)
        for raw, mask in self._masks.items():
            mean[mask] = mean[mask] != 0
            mean[raw] = torch.where(mean[mask], mean.pop(raw + _APPLIED), mean[raw])
        return {
            name: mean.pop(name).to(dtype=None if name in wide else dtype)
            if dtype
            else self._fixed[name]
            for name, dtype in self._dtypes.items()
        }
