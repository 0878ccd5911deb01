"""Loading one norm's state: ours, at any block size, or a stand-in for another layout's."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from normparam._torch.modules import Load, buffers_of
from normparam._torch.stock_norms import VECTOR_KEYS
from normparam._torch.wrappers import whole
from normparam.checkpoints.reading import from_vectors, warn_if_far
from normparam.functional.iteration import State
from normparam.functional.matrix import probes, real_dtype, working_dtype
from normparam.spectral import triggers
from normparam.spectral.adoption import HANDOVER_KEY, Handover
from normparam.spectral.sharded import sigma_for
from normparam.spectral.stateful import Stateful


def _resized(vectors: Tensor, count: int) -> Tensor:
    """`count` rows that begin with those of `vectors`, so that the estimate is unchanged."""
    if len(vectors) >= count:
        return vectors[:count].clone()
    vectors = vectors.to(working_dtype(vectors.dtype))
    filler = probes(count - len(vectors), vectors.shape[1], vectors.dtype, vectors.device)
    basis = torch.linalg.qr(torch.cat([vectors, filler]).mT).Q.mT
    return torch.cat([vectors, basis[len(vectors) :]])


def hold(link: Stateful, weight: Tensor, sigma: float) -> None:
    """Make the converged link apply `weight / sigma` until the weight next moves."""
    link.correction.data.fill_(float(link._factor(weight, corrected=False)) * sigma)


def _take_over(link: Stateful, weight: Tensor, sigma: float | None, name: str) -> None:
    link._awaits_target = link._goal is None
    link._converge(weight)
    if sigma is None or weight.is_meta:
        return
    if link._goal is None:
        link._set_target(float(whole(link.target.detach())) / abs(sigma))
    if link.tracks:
        hold(link, weight, sigma)
        if link._recipe.conv is None:
            found = sigma_for(link._recipe, weight, link.vectors)
            warn_if_far(name, sigma, float(found.size) * float(found.unit))
    elif abs(float(link._factor(weight)) * sigma - 1) > 1e-5:
        warnings.warn(
            f"{name} was saved with its own norm estimate, which a certified layer cannot keep, "
            'so its outputs change. Use method="power" to reproduce the checkpoint.',
            stacklevel=2,
        )


def restore(link: Stateful, load: Load) -> None:
    """Load the link's part of a state dict. Its chain's raw tensors are already in."""
    state, prefix = load.state, load.prefix
    weight = link._input()
    if weight is None:
        return load.proceed()
    name = prefix.rsplit(".", 2)[0].replace("parametrizations.", "")
    triggers.expect_moves(link)
    handover = state.pop(prefix + HANDOVER_KEY, None)
    if all(prefix + key in state for key in VECTOR_KEYS):  # torch's, behind someone else's link
        u, v = (state.pop(prefix + key).to(weight.device) for key in VECTOR_KEYS)
        handover = Handover(from_vectors(name, whole(weight), u, v, link._recipe.dim).sigma)
    if handover is not None:
        return _take_over(link, weight, handover.sigma, name)
    if not link._settings_match(load):
        return None
    own, key = buffers_of(link), f"{prefix}vectors"
    if link.tracks and key in state and state[key].shape[1:] == own["vectors"].shape[1:]:
        state[key] = _resized(state[key], len(own["vectors"]))
    if f"{prefix}target" in state:
        link._awaits_target = False
    load.proceed()
    for field, value in own.items():  # `assign=True` takes a 16-bit checkpoint's dtype
        wanted = real_dtype if field in ("target", "correction") else working_dtype
        own[field] = value.to(wanted(weight.dtype))
    # After a partial load the weight and its state may be from different models.
    chain = prefix[:-1].rpartition(".")[0] + "."
    if any(missing.startswith(chain) for missing in load.missing):
        link._refit(always=any(prefix + field in state for field in State._fields))
    return None
