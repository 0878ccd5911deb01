"""Normalizing a whole model, with filters."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from normparam._checks import check_rules
from normparam._torch import rnn
from normparam._torch.layer_class import base_class
from normparam._torch.lists import lists_of, originals_of
from normparam._torch.modules import CONVS, TRANSPOSED, in_mode, join, parameters_of
from normparam._torch.stock_norms import hooks_of
from normparam.spectral.conv_norm import ConvSpectralNorm
from normparam.spectral.matrix_norm import SpectralNorm
from normparam.spectral.norm import Norm
from normparam.weights.computed import layers_of

Rule = type[nn.Module] | str | Callable[[str, nn.Module], bool]
_WEIGHTED = (nn.Linear, nn.Embedding, nn.EmbeddingBag, *CONVS, *TRANSPOSED)


class _Candidate(NamedTuple):
    lineage: list[tuple[str, nn.Module]]
    """The layer's ancestors and then itself, each with its path."""
    name: str
    known: bool

    @property
    def path(self) -> str:
        return join(self.lineage[-1][0], self.name)


def _known_names(layer: nn.Module) -> list[str]:
    if isinstance(layer, nn.RNNBase):
        return [name for name in rnn.weight_names(layer) if name.startswith("weight")]
    if isinstance(layer, nn.RNNCellBase):
        return ["weight_ih", "weight_hh"]
    if isinstance(layer, nn.MultiheadAttention):
        return [f"{part}_proj_weight" for part in ("in", "q", "k", "v")]
    return ["weight"] if isinstance(layer, _WEIGHTED) else []


def _candidates(model: nn.Module) -> Iterator[_Candidate]:
    layers = dict(layers_of(model, unwrapped=False))
    for path, layer in layers.items():
        steps = path.split(".") if path else []
        paths = [".".join(steps[:count]) for count in range(len(steps) + 1)]
        lineage = [(each, layers[each]) for each in paths]
        tensors = {name: getattr(layer, name) for name in hooks_of(layer)}
        tensors |= {name: originals_of(plist)[-1] for name, plist in lists_of(layer).items()}
        tensors |= {name: p for name, p in parameters_of(layer).items() if p is not None}
        known = [name for name in _known_names(layer) if name in tensors]
        for name in dict.fromkeys([*known, *tensors]):
            if name in known or (not is_lazy(tensors[name]) and tensors[name].ndim >= 2):
                yield _Candidate(lineage, name, name in known)


def _matches(rule: Rule, candidate: _Candidate, including: bool) -> bool:
    path, layer = candidate.lineage[-1]
    # A layer of unknown kind is included only when it is itself named, and then by its `weight`.
    strict = including and not candidate.known
    lineage = candidate.lineage[-1:] if strict else candidate.lineage
    if isinstance(rule, str):
        # A trailing wildcard alone does not name an unknown layer's tensor.
        spelt = not strict or fnmatchcase(candidate.name, rule.rpartition(".")[2].rstrip("*"))
        if spelt and fnmatchcase(candidate.path, rule):
            return True
        found = any(fnmatchcase(each, rule) for each, _ in lineage)
    elif isinstance(rule, type):
        found = any(isinstance(module, rule) for _, module in lineage)
    else:
        found = bool(rule(path, layer))
    return found and (not strict or candidate.name == "weight")


def _no_match(problem: str, candidates: Sequence[_Candidate], model: nn.Module) -> ValueError:
    layers = {id(c.lineage[-1][1]): c.lineage[-1][1] for c in candidates}.values()
    kinds = collections.Counter(base_class(layer).__name__ for layer in layers or [model])
    seen = " and ".join(f"{kind} ({count})" for kind, count in kinds.most_common())
    if candidates:
        first = candidates[0]
        example = f"include={base_class(first.lineage[-1][1]).__name__} or {first.path!r}"
        fix = f"Filter by those types or by their names, as in {example}."
    else:
        fix = "It holds no matrix weight: pass a model that does."
    return ValueError(
        f"apply_spectral_norm matched no layer: {problem}, but the model has {seen}. {fix}"
    )


def _select(model: nn.Module, include: Any, exclude: Any) -> list[_Candidate]:
    candidates = list(_candidates(model))
    wanted = check_rules("include", include, "layer") or []
    unwanted = check_rules("exclude", exclude, "layer") or []
    paths = [path for path, _ in model.named_modules()]
    # A mistyped name among good ones would otherwise pass unnoticed.
    for rule in wanted:
        if isinstance(rule, str) and not any(_matches(rule, c, True) for c in candidates):
            raise _no_match(f"include has {rule!r}", candidates, model)
    for rule in unwanted:
        names = [*paths, *(candidate.path for candidate in candidates)]
        if isinstance(rule, str) and not any(fnmatchcase(name, rule) for name in names):
            raise _no_match(f"exclude has {rule!r}", candidates, model)
    chosen = [
        c
        for c in candidates
        if (c.known if include is None else any(_matches(rule, c, True) for rule in wanted))
        and not any(_matches(rule, c, False) for rule in unwanted)
    ]
    if not chosen:
        shown = [[getattr(rule, "__name__", rule) for rule in r] for r in (wanted, unwanted)]
        problem = f"include={None if include is None else shown[0]}, exclude={shown[1]}"
        raise _no_match(problem, candidates, model)
    return chosen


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
    include: Rule | Iterable[Rule] | None = None,
    exclude: Rule | Iterable[Rule] | None = None,
    conv: Literal["matrix", "operator"] = "matrix",
    example_input: Tensor | tuple[Any, ...] | None = None,
    **options: Any,
) -> list[str]:
    """Normalize the weights of many layers, and return their names. On an error, none is changed.

    By default these are the weights of Linear, Conv, ConvTranspose, Embedding, RNN, RNN cell and
    attention layers. Any other layer's matrix `weight` is taken when `include` names the layer.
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
    chosen = _select(model, include, exclude)
    sizes = {} if example_input is None else _input_sizes(model, example_input)
    members: list[Norm] = []
    for candidate in chosen:
        layer = candidate.lineage[-1][1]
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
        parametrize.register_parametrization(candidate.lineage[-1][1], candidate.name, member)
        member.label = candidate.path
    return [candidate.path for candidate in chosen]
