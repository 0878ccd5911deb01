"""Situation by implementation: each cell comes from running it, on a CPU."""

from __future__ import annotations

import copy
import functools
import importlib
import pickle
import warnings
from collections.abc import Callable
from unittest import mock

import torch
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from benchmarks import loops
from benchmarks.harness import Setup, table
from benchmarks.workloads import WRAPS, Wrap, normalize
from normparam import remove_spectral_norm

Situation = Callable[[Wrap], str]
X = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))


def _layer(wrap: Wrap) -> nn.Module:
    return normalize(nn.Linear(64, 64, bias=False), wrap)


def _norm(layer: nn.Module) -> str:
    applied = layer(torch.eye(64)).detach().double()
    if not applied.isfinite().all():
        return "NaN"
    norm = float(torch.linalg.svdvals(applied)[0])
    return "ok" if abs(norm - 1) < 1e-4 else f"norm {norm:.4g}"


def _same(got: Tensor, expected: Tensor) -> str:
    error = float(((got - expected).norm() / expected.norm()).detach())
    return "ok" if error < 1e-5 else f"off by {error:.2%}"


def _gradient(layer: nn.Module, *losses: Callable[[], Tensor]) -> Tensor:
    for loss in losses:
        loss().backward()
    return next(layer.parameters()).grad


def _twins(wrap: Wrap) -> tuple[nn.Module, nn.Module]:
    layer = _layer(wrap)
    return layer, copy.deepcopy(layer)


def read_twice(wrap: Wrap) -> str:
    layer = _layer(wrap)
    return _same(layer(X), layer(X))


def assign(wrap: Wrap) -> str:
    layer, value = _layer(wrap), torch.randn(64, 64)
    layer.weight = value
    return _same(layer.eval()(torch.eye(64)).T, value / torch.linalg.matrix_norm(value, 2))


def reset(wrap: Wrap) -> str:
    layer = _layer(wrap)
    layer(X)
    before = next(layer.parameters()).clone()
    layer.reset_parameters()
    return "lost" if torch.equal(next(layer.parameters()), before) else _norm(layer.eval())


def scaled(wrap: Wrap, scale: float) -> str:
    layer = nn.Linear(64, 64, bias=False)
    layer.weight.data.mul_(scale)
    output = normalize(layer, wrap)(X)
    return _norm(layer) if scale else "ok" if output.isfinite().all() else "NaN"


def checkpointed(wrap: Wrap) -> str:
    a, b = _twins(wrap)
    got = _gradient(a, lambda: checkpoint(a, X, use_reentrant=False).square().sum())
    return _same(got, _gradient(b, lambda: b(X).square().sum()))


def accumulated(wrap: Wrap) -> str:
    a, b = _twins(wrap)
    got = _gradient(a, *[lambda x=x: a(x).square().sum() for x in X.chunk(4)])
    return _same(got, _gradient(b, lambda: b(X).square().sum()))


def inductor(wrap: Wrap) -> str:
    torch.compiler.reset()
    a, b = _twins(wrap)
    got = _gradient(a, lambda: torch.compile(a, fullgraph=True)(X).square().sum())
    return _same(got, _gradient(b, lambda: b(X).square().sum()))


def compiled_twice(wrap: Wrap) -> str:
    torch.compiler.reset()
    a, b = _twins(wrap)
    compiled = torch.compile(a)
    got = _gradient(a, lambda: (compiled(X) * compiled(-X)).sum())
    return _same(got, _gradient(b, lambda: (b(X) * b(-X)).sum()))


def ensemble(wrap: Wrap) -> str:
    models = [nn.Sequential(_layer(wrap)) for _ in range(2)]
    expected = copy.deepcopy(models[1])(X)
    got = torch.vmap(lambda *state: functional_call(models[0], state, X))(
        *stack_module_state(models)
    )
    return _same(got[1], expected)


def replicas(wrap: Wrap) -> str:
    """With the first replica sharing the model's memory, as it does on the first GPU."""
    module = importlib.import_module("torch.nn.parallel.replicate")

    def broadcast(tensors: list[Tensor], devices: list[int], detach: bool) -> list[list[Tensor]]:
        return [[t.view_as(t) for t in tensors], [t.clone() for t in tensors]]

    a, b = _twins(wrap)
    with mock.patch.object(module, "_broadcast_coalesced_reshape", broadcast):
        copies = module.replicate(a, [0, 1])
    return _same(torch.cat([copies[0](X[:8]), copies[1](X[8:])]), b(X))


def copy_in_cached(wrap: Wrap) -> str:
    a, b = _twins(wrap)
    next(b.parameters()).data.neg_()
    with parametrize.cached():
        return _same(-a(X), b(X))


def remove_from_copy(wrap: Wrap) -> str:
    a, b = _twins(wrap)
    expected = a.eval()(X)
    remove_spectral_norm(b)
    return _same(a(X), expected)


def pickled(wrap: Wrap) -> str:
    layer = _layer(wrap)
    return _same(pickle.loads(pickle.dumps(layer))(X), layer(X))


def copy_lstm(wrap: Wrap) -> str:
    lstm = normalize(nn.LSTM(64, 8), wrap).eval()
    return _same(lstm(X)[0], copy.deepcopy(lstm)(X)[0])


def exported(wrap: Wrap) -> str:
    layer = _layer(wrap).eval()
    return _same(torch.export.export(layer, (X,)).module()(X), layer(X))


def peak(loop: Callable[..., object], wrap: Wrap) -> str:
    return f"{loops.peak_norm(loop, lambda model: normalize(model, wrap)):.2f}"


SITUATIONS: dict[str, Situation] = {
    "Wrap, then straight to eval": lambda wrap: _norm(_layer(wrap).eval()),
    "Two forwards in train mode agree": read_twice,
    "`layer.weight = x`, then eval": assign,
    "`reset_parameters()`": reset,
    "All-zero weight": functools.partial(scaled, scale=0),
    "Weight times 1e20": functools.partial(scaled, scale=1e20),
    "Gradient under activation checkpointing": checkpointed,
    "Gradient over four micro-batches": accumulated,
    "Gradient under inductor": inductor,
    "Two compiled forwards, then one backward": compiled_twice,
    "`vmap` over a stacked ensemble": ensemble,
    "`replicate()` (CPU stand-in for the broadcast)": replicas,
    "A copy inside `parametrize.cached()`": copy_in_cached,
    "Remove from a deep copy, then use the original": remove_from_copy,
    "Pickle": pickled,
    "Deep copy of an LSTM after a forward": copy_lstm,
    "`torch.export`": exported,
    **{f"Peak norm, {name}": functools.partial(peak, loop) for name, loop in loops.LOOPS.items()},
    "Peak norm, hand-written SGD with steps 2.5 times as long": functools.partial(
        peak, functools.partial(loops.hand_written_sgd, rate=0.05)
    ),
}


def outcome(situation: Situation, wrap: Wrap) -> str:
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return situation(wrap)
    except Exception:
        return "raises"


def situations(setup: Setup) -> str:
    chosen = list(SITUATIONS.items())[: setup.pick(None, 3)]
    kinds = ("ours", "hook", "parametrization")
    rows = [[name, *(outcome(run, WRAPS[kind]) for kind in kinds)] for name, run in chosen]
    headings = ["Situation", "normparam", "torch's hook", "torch's parametrization"]
    return table("Situation by implementation", headings, rows)
