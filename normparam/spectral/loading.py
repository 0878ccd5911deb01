"""Loading one norm's state: ours, at any block size, or a stand-in for another layout's."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from normparam._torch.modules import Load, buffers_of
from normparam._torch.stock_norms import VECTOR_KEYS
from normparam._torch.wrappers import local, whole
from normparam.checkpoints import native
from normparam.checkpoints.reading import from_vectors, warn_if_far
from normparam.linalg.matrix import on_host, probes, working_dtype
from normparam.linalg.state import State, is_moderate
from normparam.spectral import targets
from normparam.spectral.buffers import dtype_of
from normparam.spectral.foreign_keys import HANDOVER_KEY, Handover
from normparam.spectral.sync import optimizers as triggers

if TYPE_CHECKING:
    from normparam.spectral.norm import Norm


def _resized(vectors: Tensor, count: int) -> Tensor:
    """`count` rows that begin with those of `vectors`, so that the estimate is unchanged."""
    if vectors.ndim == 3:
        return torch.stack([_resized(block, count) for block in vectors])
    if len(vectors) >= count:
        return vectors[:count].clone()
    rows = on_host(vectors)
    filler = probes(count - len(rows), rows.shape[1], rows.dtype, rows.device)
    basis = torch.linalg.qr(torch.cat([rows, filler]).mT).Q.mT
    return torch.cat([rows, basis[len(rows) :]]).to(vectors.device, working_dtype(vectors.dtype))


def _take_over(norm: Norm, weight: Tensor, sigma: float | None, name: str) -> None:
    norm.converge(weight, anew=True, divisor=sigma)
    if sigma is None or weight.is_meta:
        return
    if norm.tracks:
        norm.hold(weight, sigma)
        if norm.spec.conv is None:
            found = targets.reached_by(norm, weight).tolist()
            warn_if_far(name, sigma, max(found, key=lambda each: abs(each / sigma - 1)))
    elif (norm.factor(weight) * sigma - 1).abs().max() > 1e-5:
        warnings.warn(
            f"{name} was saved with its own norm estimate, which a certified layer cannot keep, "
            'so its outputs change. Use method="power" to reproduce the checkpoint.',
            stacklevel=2,
        )


def adapt(norm: Norm, version: int) -> None:
    """Derive what is not stored from state of format `version`, which has just been put in."""
    weight, own = norm.current_input(), buffers_of(norm)
    if weight is None:
        return
    for field in own.keys() & {"target", *State._fields}:  # a loader may have cast them
        own[field] = own[field].to(dtype_of(field, weight.dtype))
    if not norm.learnable:
        norm.target.data.abs_()  # it may have been learnt
    if not norm.tracks:
        return
    norm.moderate = is_moderate(norm.fingerprint)
    if version < 2 and not norm.vectors.is_meta:
        parts = whole(weight), norm.vectors, whole(norm.target)
        norm.correction.data.mul_(native.version_1_divisor(norm.spec, *parts))


def adopt(norm: Norm, version: int | None, trust: bool) -> None:
    """Use what a loader has put into the buffers, or rebuild them if it has put nothing."""
    whole_state = not any(tensor.is_meta for tensor in (norm.target, *norm.buffers()))
    if version is None and trust and whole_state:
        # torch's distributed checkpoints are read in place, over the blanks of `to_empty`.
        written = norm.vectors.any() if norm.tracks else (local(norm.target) != 1).any()
        version = native.VERSION if written else None
    if version is not None and whole_state:
        norm.awaits_target = False
        adapt(norm, version)
        return
    if trust and not whole_state and norm.tracks:
        warnings.warn(
            f"{norm.label} came without its spectral-norm state, which has been rebuilt. Outputs "
            "differ a little if the checkpoint had torch's: to keep them, convert it first with "
            "normparam.checkpoints.convert_state_dict.",
            stacklevel=2,
        )
    norm.restart(afresh=True)


def restore(norm: Norm, load: Load) -> None:
    """Load the norm's part of a state dict. Its list's raw tensors are already in."""
    state, prefix = load.state, load.prefix
    weight = norm.current_input()
    if weight is None:
        return load.proceed()
    name = prefix.rsplit(".", 2)[0].replace("parametrizations.", "")
    triggers.expect_moves(norm)
    handover = state.pop(prefix + HANDOVER_KEY, None)
    if all(prefix + key in state for key in VECTOR_KEYS):  # torch's, behind someone else's member
        u, v = (state.pop(prefix + key) for key in VECTOR_KEYS)
        handover = Handover(from_vectors(name, whole(weight), u, v, norm.spec.dim).sigma)
    if handover is not None:
        return _take_over(norm, weight, handover.sigma, name)
    own, key = buffers_of(norm), f"{prefix}vectors"
    if norm.tracks and key in state:
        *blocks, count, size = own["vectors"].shape
        if state[key].ndim > 1 and (*state[key].shape[:-2], state[key].shape[-1]) == (
            *blocks,
            size,
        ):
            state[key] = _resized(state[key], count)
    version = norm.load_own(load)
    if version is None:
        return None
    norm.awaits_target &= f"{prefix}target" not in state
    norm.unloaded &= f"{prefix}target" not in state
    for field, value in own.items():
        if id(value) == id(state.get(prefix + field)):  # `assign=True`: it must not be edited
            own[field] = value.clone()
    adapt(norm, version)
    # After a partial load the weight and its state may be from different models.
    plist = prefix[:-1].rpartition(".")[0] + "."
    if any(missing.startswith(plist) for missing in load.missing):
        norm.refit(always=any(prefix + field in state for field in State._fields))
    return None
