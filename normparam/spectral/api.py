"""Adding, advancing and removing the norms of a layer or a model."""

from __future__ import annotations

import collections
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm as SpectralHook

from normparam._torch import stock_norms
from normparam._torch.layer_class import base_class
from normparam._torch.lists import lists_of, members_of
from normparam._torch.modules import CONVS, TRANSPOSED, in_mode, parameters_of
from normparam._torch.runtime import uncompiled
from normparam.linalg.batched import step_in_place
from normparam.linalg.matrix import autocast_off
from normparam.spectral.conv_norm import ConvSpectralNorm
from normparam.spectral.matrix_norm import SpectralNorm
from normparam.spectral.monitor import traceable_weights
from normparam.spectral.norm import Norm
from normparam.spectral.sync.registration import is_tied
from normparam.spectral.sync.registry import registry
from normparam.spectral.sync.untrained import advance_outside, catch_up, jobs_of
from normparam.weights.copying import restore_order
from normparam.weights.naming import Rules, choose

M = TypeVar("M", bound=nn.Module)


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
    **options: Any,
) -> M:
    """Register `SpectralNorm(dim=dim, **options)` on `module.<name>`, and return the module.

    It takes the arguments of torch's function. `eps` has no effect, because nothing here divides
    by a small number: see `SpectralNorm` for the rest.

    >>> layer = spectral_norm(nn.Linear(4, 4), target=0.9, clip=True)
    """
    try:
        member = SpectralNorm(dim=dim, n_power_iterations=n_power_iterations, **options)
    except ValueError as error:
        raise ValueError(f"{base_class(module).__name__}.{name}: {error}") from None
    parametrize.register_parametrization(module, name, member)
    return module


@autocast_off()
def remove_spectral_norm(module: M, name: str = "weight") -> M:
    """Replace `module.<name>` by the plain parameter that it applies now, and return the module.

    Every parametrization of that tensor is folded in. The parameter stays the same object, so
    optimizers remain valid, unless another layer is tied to it: then this layer gets a new one,
    and the other is unchanged. torch's own spectral norms are removed too.
    """
    plist = lists_of(module).get(name)
    if isinstance(stock_norms.hooks_of(module).get(name), SpectralHook):
        restore_order(nn.utils.remove_spectral_norm(module, name), [name])
        return module
    members = [] if plist is None else members_of(plist)
    if plist is None or not any(isinstance(n, Norm) or stock_norms.is_spectral(n) for n in members):
        raise ValueError(
            f"{base_class(module).__name__}.{name} has no spectral norm to remove. "
            "Pass the layer and the name that it was registered with."
        )
    if "original" in parameters_of(plist) and is_tied(plist):
        plist.original = nn.Parameter(plist.original.detach().clone(), plist.original.requires_grad)
    catch_up(jobs_of(each for each in members if isinstance(each, Norm)), with_pending=False)
    with in_mode(list(plist.modules()), False):
        parametrize.remove_parametrizations(module, name, leave_parametrized=True)
    restore_order(module, [name])
    return module


def advance(model: nn.Module, *, converge: bool = False, tensors: Any = None) -> None:
    """Bring the state of every norm in `model` up to date with its weight.

    Training needs no call, and nor do copies that are moved beside it. Use it after a hand-written
    update in a step that is compiled whole, and where weights move with no optimizer and no
    backward pass at all. With sharded weights, call it on all ranks.

    Args:
        model: any module.
        converge: solve fully, rather than take one step on each weight that has moved. Use it
            after a large change. It also drops an estimate held from a checkpoint.
        tensors: the parameters and buffers that `model` is run on, if they are held outside it: a
            dict by dotted name, or a TensorDict. They may be stacked. Their state is advanced
            in place.
    """
    if converge or tensors is not None or (weights := traceable_weights(model)) is None:
        return _advance(model, converge, tensors)
    with torch.no_grad():
        return step_in_place([norm.job(w) for _, norm, w in weights if norm.tracks], "other")


@uncompiled
def _advance(model: nn.Module, converge: bool, tensors: Any) -> None:
    norms = [module for module in model.modules() if isinstance(module, Norm)]
    for record in filter(None, map(registry.records.get, norms)):
        record.checked_at = None  # one step may not be enough
    if tensors is not None:
        return advance_outside(model, tensors, converge)
    if not converge:
        return Norm.advance_all(norms, "other")
    for norm in norms:
        if norm.stage == "empty" and any(buffer.is_meta for buffer in norm.buffers()):
            norm.finish_load(trust=False)
        norm.refit(always=True)
    return None


def _input_sizes(model: nn.Module, example: Tensor | tuple[Any, ...]) -> dict[nn.Module, Any]:
    """Each convolution's input size, where it saw exactly one."""
    seen: dict[nn.Module, set[tuple[int, ...]]] = collections.defaultdict(set)

    def record(layer: Any, args: tuple[Tensor, ...]) -> None:
        if args:
            seen[layer].add(tuple(args[0].shape[-len(layer.kernel_size) :]))

    convs = [module for module in model.modules() if isinstance(module, CONVS + TRANSPOSED)]
    handles = [conv.register_forward_pre_hook(record) for conv in convs]
    try:
        with torch.no_grad(), in_mode(list(model.modules()), False):
            model(*example) if isinstance(example, tuple) else model(example)
    finally:
        for handle in handles:
            handle.remove()
    return {layer: sizes.pop() for layer, sizes in seen.items() if len(sizes) == 1}


def apply_spectral_norm(
    model: nn.Module,
    *,
    include: Rules = None,
    exclude: Rules = None,
    conv: Literal["matrix", "operator"] = "matrix",
    example_input: Tensor | tuple[Any, ...] | None = None,
    **options: Any,
) -> list[str]:
    """Normalize the weights of many layers, and return their names. On an error, none is changed.

    By default these are the weights of Linear, Conv, ConvTranspose, Embedding, RNN, RNN cell and
    attention layers, and any other layer's matrix `weight`, such as that of GPT-2's Conv1D.
    Each chosen user of a tied weight gets its own norm over the one shared raw parameter; a user
    that is not chosen goes on applying the raw one.

    Args:
        model: changed in place.
        include: what to normalize: a layer type, a glob on a layer's or a tensor's dotted name,
            a function `(name, layer) -> bool`, or several. A type or glob also covers the layers
            inside what it matches.
        exclude: what to leave out of that, in the same terms.
        conv: "operator" gives convolutions a `ConvSpectralNorm`.
        example_input: with `conv="operator"`, run once to find each convolution's input size.
        options: for `SpectralNorm` and `ConvSpectralNorm`.

    >>> apply_spectral_norm(nn.Sequential(nn.Linear(4, 4), nn.GRU(4, 4)), exclude="*_ih_*")
    ['0.weight', '1.weight_hh_l0']
    """
    if conv not in ("matrix", "operator"):
        raise ValueError(f'conv={conv!r} is not known. Pass "matrix" or "operator".')
    if example_input is not None and conv != "operator":
        raise ValueError('example_input is only for input sizes. Pass conv="operator" too.')
    chosen = choose(model, include, exclude, "apply_spectral_norm")
    sizes = {} if example_input is None else _input_sizes(model, example_input)
    members: list[Norm] = []
    for candidate in chosen:
        layer = candidate.layer
        try:
            if conv == "operator" and isinstance(layer, CONVS + TRANSPOSED):
                own = {k: v for k, v in options.items() if k not in ("dim", "chunks")}
                if options.get("chunks", 1) != 1:
                    raise ValueError('chunks needs conv="matrix". Normalize this layer apart.')
                members.append(ConvSpectralNorm(sizes.get(layer), **own))
            else:
                members.append(SpectralNorm(**{k: v for k, v in options.items() if k != "slack"}))
        except ValueError as error:
            raise ValueError(f"{candidate.path}: {error}") from None
        members[-1].validate(layer, candidate.name, candidate.path)
    if options.get("slack") and not any(isinstance(m, ConvSpectralNorm) for m in members):
        raise ValueError('slack is for convolutions under conv="operator". Leave it out.')
    for candidate, member in zip(chosen, members, strict=True):
        parametrize.register_parametrization(candidate.layer, candidate.name, member)
        member.label = candidate.path
    return [candidate.path for candidate in chosen]
