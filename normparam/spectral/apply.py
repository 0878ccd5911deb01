"""Normalizing a whole model, with filters."""

from __future__ import annotations

import collections
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from normparam._torch.modules import CONVS, TRANSPOSED, in_mode
from normparam.spectral.conv_norm import ConvSpectralNorm
from normparam.spectral.matrix_norm import SpectralNorm
from normparam.spectral.norm import Norm
from normparam.weights.choosing import Rules, choose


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
