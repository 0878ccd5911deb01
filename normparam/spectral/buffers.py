"""A norm's buffers: where they live, in which precision, and whether they fit its weight."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from normparam._torch.modules import buffers_of
from normparam.linalg.matrix import Rescaled, no_autocast, real_dtype, working_dtype
from normparam.linalg.state import State, fingerprint, has_moved, is_moderate
from normparam.spectral.sharded import operators_for

if TYPE_CHECKING:
    from normparam.spectral.norm import Norm


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.is_inference()


def store(norm: Norm, state: State, stay: bool) -> None:
    """Put in converged state: on its own device, unless the old buffers are to `stay` put."""
    norm.moderate = is_moderate(state.fingerprint)
    for name, new in state._asdict().items():
        old = buffers_of(norm).get(name)
        if old is not None and stay and not old.is_meta:
            new = new.to(old.device)  # an offloaded shard is not where the layer runs
        if old is not None and _kind(old) == _kind(new):
            old.data.copy_(new)  # in place: CUDA graphs and state dicts hold its address
        else:
            norm.register_buffer(name, new.contiguous())


def is_outdated(norm: Norm, weight: Tensor) -> bool:
    """Whether `weight` is not the one that the state was fitted to. Waits for the device."""
    if not norm.tracks or weight.is_meta or weight.numel() == 0:
        return False
    vectors = norm.vectors
    if vectors.is_meta or vectors.dtype != working_dtype(weight.dtype):
        return True
    with no_autocast(weight.device):
        operators = map(Rescaled, operators_for(norm.spec, weight))
        marks = torch.stack([fingerprint(each, vectors.to(weight.device)) for each in operators])
    return bool(has_moved(norm.fingerprint.to(weight.device), marks).any())


def dtype_of(name: str, weight_dtype: torch.dtype) -> torch.dtype:
    return (real_dtype if name in ("target", "correction") else working_dtype)(weight_dtype)


def undo_narrowing(norm: Norm, before: dict[str, Tensor]) -> None:
    """After `.to()` or its kin: keep 32 bits, and blank what `to_empty` left holding anything."""
    own = buffers_of(norm)
    for name, old in before.items():
        new, dtype = own[name], dtype_of(name, own[name].dtype)
        if old.is_meta and not new.is_meta:
            own[name] = torch.full_like(new, int(name in ("target", "correction")), dtype=dtype)
        elif new.dtype != dtype:
            own[name] = old.to(new.device, dtype)
