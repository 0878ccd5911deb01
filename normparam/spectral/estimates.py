"""The estimates that a model's norms hold, for logging and for averaging."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from normparam._torch.lists import lists_of, members_of, originals_of
from normparam._torch.runtime import uncompiled
from normparam._torch.wrappers import is_sharded
from normparam.linalg.estimate import power_sigmas, scale_factor
from normparam.linalg.matrix import no_autocast, working_dtype
from normparam.spectral.norm import Norm
from normparam.weights.naming import join, layers_of

_FEW = 2  # up to so many norms, a factor each takes fewer kernels than a batch


def _is_usual(norm: Norm, weight: Tensor) -> bool:
    """Whether `power_sigmas` covers it."""
    return (
        norm.tracks
        and norm.moderate
        and norm.spec.conv is None
        and norm.spec.chunks == 1
        and not is_sharded(weight)
        and weight.numel() > 0
        and (norm.vectors.dtype, norm.vectors.device)
        == (working_dtype(weight.dtype), weight.device)
    )


def factors_of(norms: dict[int, Norm], weights: list[Tensor]) -> dict[int, Tensor]:
    """Each norm's `factor`, which is not finite if its weight is not."""
    factors = {}
    groups: dict[object, list[int]] = {}
    for at, norm in norms.items():
        weight = weights[at]
        kind = (weight.dtype, weight.device, norm.spec.clip, norm.target.dtype)
        groups.setdefault(kind if _is_usual(norm, weight) else at, []).append(at)
    for group in groups.values():
        own, tensors = [norms[at] for at in group], [weights[at] for at in group]
        if len(group) <= _FEW:
            factors.update({at: norms[at].factor(weights[at]) for at in group})
            continue
        with no_autocast(tensors[0].device):
            sigma = power_sigmas(tensors, [n.spec.dim for n in own], [n.vectors for n in own])
        targets, corrections = (
            torch.cat(each) for each in zip(*((n.target, n.correction) for n in own), strict=True)
        )
        found = scale_factor(sigma, targets.abs(), corrections, own[0].spec.clip)
        factors.update(zip(group, found.split(1), strict=True))
    return factors


Weights = list[tuple[str, Norm, Tensor]]
"""Norms, each with its weight's dotted name and its detached input."""


def _lists(model: nn.Module) -> Iterator[tuple[str, ParametrizationList, int, Norm]]:
    for path, layer in layers_of(model):
        for name, plist in lists_of(layer).items():
            for at, member in enumerate(members_of(plist)):
                if isinstance(member, Norm):
                    yield join(path, name), plist, at, member


def traceable_weights(model: nn.Module) -> Weights | None:
    """The model's norms, if it is being compiled and they can all take part in the graph."""
    if not torch.compiler.is_dynamo_compiling():
        return None
    found = []
    for path, plist, at, norm in _lists(model):
        if norm.stage != "ready" or is_sharded((values := originals_of(plist))[-1]):
            return None
        for member in members_of(plist)[:at]:
            values = [member(*values)]
        found.append((path, norm, values[0].detach()))
    return found


@uncompiled
def _weights(model: nn.Module) -> Weights:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass an nn.Module.")
    found = []
    for path, _, _, norm in _lists(model):
        if norm.stage == "empty":
            norm.finish_load()
        if (weight := norm.current_input()) is None:
            raise ValueError(f"FSDP1 holds {path}, so its norm cannot be read. Use FSDP2.")
        found.append((path, norm, weight))
    if not found:
        warnings.warn(
            "The model has none of normparam's spectral norms, so norms() is empty. To follow any "
            "model's norms, use normparam.NormMonitor(model).",
            stacklevel=2,
        )
    return found


@torch.no_grad()
def norms(model: nn.Module) -> dict[str, Tensor]:
    """Each normalized weight's norm before it is normalized, as its layer now estimates it.

    The values are detached scalars on the weights' devices, or one for each of a weight's `chunks`.
    The power method's cost one product each, and never wait for the device. A certified layer keeps
    no estimate, so its bound is computed. With sharded weights, call it on all ranks.

    >>> from normparam import spectral_norm
    >>> layer = nn.Linear(2, 2)
    >>> _ = nn.init.constant_(layer.weight, 3.0)
    >>> norms(nn.Sequential(spectral_norm(layer)))
    {'0.weight': tensor(6.)}
    """
    weights = traceable_weights(model) or _weights(model)
    found, groups = {}, collections.defaultdict(list)
    for path, norm, weight in weights:
        if _is_usual(norm, weight):
            groups[weight.dtype, weight.device].append((path, weight, norm.spec.dim, norm.vectors))
        else:
            sigma = norm.sigma(weight)
            found[path] = (sigma.size * sigma.unit).squeeze(0)
    for (_, device), group in groups.items():
        paths, *arguments = zip(*group, strict=True)
        with no_autocast(device):
            found.update(zip(paths, power_sigmas(*arguments).size.unbind(), strict=True))
    return {path: found[path] for path, _, _ in weights}
