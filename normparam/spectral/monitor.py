"""Reading spectral norms: those that normalized layers track, and any model's, from outside."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from normparam import migrate
from normparam._checks import check_count, notify
from normparam._torch.lists import lists_of, members_of, originals_of
from normparam._torch.modules import children_of
from normparam._torch.runtime import uncompiled
from normparam._torch.wrappers import is_sharded
from normparam.linalg.batched import Job, step_in_place
from normparam.linalg.estimate import power_sigmas, scale_factor
from normparam.linalg.matrix import autocast_off, no_autocast, real_dtype, working_dtype
from normparam.linalg.spec import NormSpec
from normparam.linalg.state import State, is_safe_to_square
from normparam.spectral.matrix_norm import matrix_spec
from normparam.spectral.norm import Norm
from normparam.spectral.sharded import operators_for, sigma_for
from normparam.weights import native
from normparam.weights.computed import computed_in
from normparam.weights.mean import first_difference, shapes_of
from normparam.weights.naming import Matrix, Rules, choose, join, layers_of

_FEW = 2  # up to so many norms, a factor each takes fewer kernels than a batch


def _is_usual(norm: Norm, weight: Tensor) -> bool:
    """Whether `power_sigmas` covers it."""
    return (
        norm.tracks
        and norm.safe_to_square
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
        notify(
            "The model has none of normparam's spectral norms, so norms() is empty. To follow any "
            "model's norms, use normparam.NormMonitor(model).",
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


_VERSION = "_format"


def _applied(matrix: Matrix) -> Tensor:
    computed = computed_in(matrix.layer, pruned=True).get(matrix.name)
    if computed is None:
        return getattr(matrix.layer, matrix.name)  # type: ignore[no-any-return]
    with no_autocast(computed.raws()[0].device):
        return computed.compute()


class _Watched:
    """One weight, and the state that follows it."""

    def __init__(self, matrix: Matrix, weight: Tensor, chunks: int, block_size: int) -> None:
        if is_lazy(weight) or weight.is_meta:
            raise ValueError(f"{matrix.path} has no values yet. Build the monitor once it has.")
        weight = weight.detach()
        spec = matrix_spec(NormSpec(chunks=chunks), None, matrix.layer, weight, matrix.path)
        self.matrix, self.spec, self.shape = matrix, spec, weight.shape
        self.take(spec.converged(weight, block_size, operators_for(spec, weight)))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate.renamed(state))

    def take(self, state: State) -> None:
        with torch.inference_mode(False):
            self.state = State(*(field.clone() for field in state))
        self.safe_to_square = is_safe_to_square(state.fingerprint)

    def job(self, weight: Tensor) -> Job:
        if weight.shape != self.shape:
            raise ValueError(
                f"{self.matrix.path} has shape {tuple(weight.shape)}, and had {tuple(self.shape)}. "
                "Build a new NormMonitor."
            )
        dtype, vectors = working_dtype(weight.dtype), self.state.vectors
        if (vectors.dtype, vectors.device) != (dtype, weight.device):
            dtypes = dtype, dtype, real_dtype(dtype)
            self.take(
                State(*(t.to(weight.device, d) for t, d in zip(self.state, dtypes, strict=True)))
            )
        operators = operators_for(self.spec, weight)
        return Job(self.spec, weight, self.state, 1, self.safe_to_square, operators)


class NormMonitor:
    """Follows the spectral norms of a model's weights, to log or penalize. The model is unchanged.

    It starts converged. Each call takes one step of power iteration on the weights that have moved,
    so call it after every optimizer step, or nearly. With sharded weights, call it on all ranks.

    Args:
        model: any model. A weight that is computed counts as its layer applies it.
        include: as for `apply_spectral_norm`. A tied weight goes by its first name.
        exclude: what to leave out of that.
        chunks: as for `SpectralNorm`, and so is `block_size`.

    >>> layer = nn.Linear(2, 2)
    >>> _ = nn.init.constant_(layer.weight, 3.0)
    >>> monitor = NormMonitor(layer)
    >>> round(monitor()["weight"].item(), 4)
    6.0
    """

    @autocast_off()
    def __init__(
        self,
        model: nn.Module,
        *,
        include: Rules = None,
        exclude: Rules = None,
        chunks: int = 1,
        block_size: int = 8,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}. Pass an nn.Module.")
        sizes = check_count("chunks", chunks), check_count("block_size", block_size)
        firsts: dict[object, Matrix] = {}
        for matrix in choose(model, include, exclude, "NormMonitor"):
            own = dict(matrix.layer.named_parameters(recurse=False))
            firsts.setdefault(id(own[matrix.name]) if matrix.name in own else matrix.path, matrix)
        self._all = {m.path: _Watched(m, _applied(m), *sizes) for m in firsts.values()}
        watched = {matrix.layer for matrix in firsts.values()}
        self._links = [
            (children_of(parent), name, child)
            for parent in model.modules()
            for name, child in parent.named_children()
            if not watched.isdisjoint(child.modules())
        ]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migrate.monitor(state))

    def __call__(self) -> dict[str, Tensor]:
        """Each weight's norm, by name: a scalar, or one for each chunk. Nothing waits for a device.

        They are differentiable, unless gradients are off.
        """
        for table, name, layer in self._links:
            if table.get(name) is not layer:
                raise ValueError(f"The layer {name} has been replaced. Build a new NormMonitor.")
        pairs = [(each, _applied(each.matrix)) for each in self._all.values()]
        with torch.no_grad():
            step_in_place([each.job(weight.detach()) for each, weight in pairs], "other")
        sigmas = (
            sigma_for(e.spec, weight, e.state.vectors, e.safe_to_square) for e, weight in pairs
        )
        return {
            name: (s.size * s.unit).squeeze(0) for name, s in zip(self._all, sigmas, strict=True)
        }

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the state. With it, a resumed run goes on bit for bit."""
        state = {
            f"{name}.{field}": value.clone()
            for name, each in self._all.items()
            for field, value in each.state._asdict().items()
        }
        return state | {_VERSION: torch.tensor(native.VERSION, device="cpu")}

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        """Take what `state_dict` gave. On an error nothing changes."""
        native.check_version(int(state_dict.get(_VERSION, native.VERSION)), "The monitor's state")
        if difference := first_difference(shapes_of(self.state_dict()), shapes_of(state_dict)):
            raise ValueError(
                f"The state does not fit this NormMonitor: {difference}. Build it with the same "
                "model and arguments."
            )
        for name, each in self._all.items():
            each.take(State(*(state_dict[f"{name}.{field}"] for field in State._fields)))
