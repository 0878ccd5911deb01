"""Kernels, memory traffic and advances in a training step: what decides the cost on a GPU."""

from __future__ import annotations

import functools
import gc
import itertools
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.counting import Count
from benchmarks.harness import Setup, table
from benchmarks.workloads import WRAPS, Wrap, mlp, normalize
from normparam import ModelAverage
from normparam.linalg import batched

WIDTHS = (256, 320, 512, 384, 256, 640, 448, 256, 512, 288, 256, 768, 320, 256, 512, 384, 256)


class Case(NamedTuple):
    conv: bool = False
    batch: int = 8
    dtype: torch.dtype = torch.float32
    layout: torch.memory_format = torch.contiguous_format


CASES = {
    "Linear": Case(),
    "Linear, batch 1024": Case(batch=1024),
    "Linear, bfloat16": Case(dtype=torch.bfloat16),
    "Conv2d": Case(conv=True),
    "Conv2d, channels_last": Case(conv=True, layout=torch.channels_last),
}


def count_step(case: Case, wrap: Wrap, widths: tuple[int, ...] = WIDTHS) -> Count:
    """The third step of two forwards, a backward and SGD."""
    gc.collect()  # a step looks in on any normalized model that is still alive
    torch.manual_seed(0)
    model = nn.Sequential()
    for sides in itertools.pairwise(widths):
        model.extend(
            [
                nn.Conv2d(*sides, (1, 2), padding=(0, 1)) if case.conv else nn.Linear(*sides),
                nn.ReLU(),
            ]
        )
    x = torch.randn(case.batch, widths[0], *(1, 1) * case.conv, dtype=case.dtype)
    normalize(model.to(case.dtype, memory_format=case.layout), wrap)  # type: ignore[call-overload]
    optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=True)
    for _ in range(3):
        with Count(big=min(widths) ** 2) as count:
            optimizer.zero_grad()
            (model(x).sum() + model(x).sum()).backward()
            optimizer.step()
    return count


def count_eval(wrap: Wrap) -> Count:
    """The operations of one layer's forward in eval mode, its own product included."""
    layer, x = normalize(nn.Linear(256, 256), wrap).eval(), torch.randn(8, 256)
    for _ in range(2):
        with torch.no_grad(), Count() as count:
            layer(x)
    return count


def kernels(setup: Setup) -> str:
    wraps, rows = [WRAPS[name] for name in ("none", "parametrization", "ours")], []
    for name, case in CASES.items():
        plain, theirs, ours = (count_step(case, w, setup.pick(WIDTHS, (4, 5))) for w in wraps)
        added = [count.kernels - plain.kernels for count in (theirs, ours)]
        traffic = (ours.bytes - plain.bytes) / (theirs.bytes - plain.bytes)
        every = [count.dispatched - plain.dispatched for count in (theirs, ours)]
        shares = f"{added[1] / added[0]:.2f}", *every, f"{traffic:.2f}"
        rows.append([name, plain.kernels, *added, *shares, ours.host_reads])
    bare, *normed = map(count_eval, wraps)
    added = [count.kernels - bare.kernels for count in normed]
    every = [count.dispatched - bare.dispatched for count in normed]
    share = f"{added[1] / added[0]:.2f}"
    rows.append(["One Linear, eval forward", bare.kernels, *added, share, *every, "", ""])
    headings = ["Layers", "Plain kernels", "+ torch's", "+ ours", "Kernels, ours / torch's"]
    headings += ["With views, + torch's", "+ ours", "Bytes, ours / torch's", "Our host reads"]
    return table("Kernels and memory traffic (counts)", headings, rows)


Step = Callable[[], object]


def _plain(model: nn.Module, optimizer: torch.optim.Optimizer, backward: Step) -> Step:
    return lambda: (backward(), optimizer.step())


def _closure(model: nn.Module, optimizer: torch.optim.Optimizer, backward: Step) -> Step:
    return lambda: optimizer.step(backward)  # type: ignore[arg-type]


def _accumulating(model: nn.Module, optimizer: torch.optim.Optimizer, backward: Step) -> Step:
    return lambda: ([backward() for _ in range(8)], optimizer.step())


def _gan(model: nn.Module, optimizer: torch.optim.Optimizer, backward: Step) -> Step:
    generator = torch.optim.SGD([torch.ones(1)], 0.1)
    return lambda: (backward(), optimizer.step(), backward(), generator.step())


def _averaged(model: nn.Module, optimizer: torch.optim.Optimizer, backward: Step) -> Step:
    average = ModelAverage(model, 0.9, 0)
    average.attach(optimizer)
    return lambda: (backward(), optimizer.step(), average)


LOOPS = {
    "Plain": _plain,
    "`step(closure)`": _closure,
    "Accumulating 8 batches": _accumulating,
    "A GAN's two steps": _gan,
    "An attached average": _averaged,
}


def advances_per_step(loop: str, steps: int = 50) -> float:
    """How often each layer is advanced, from the loop's very first step."""
    model, x = mlp(2, 8, 4)
    optimizer = torch.optim.SGD(normalize(model, WRAPS["ours"]).parameters(), 1e-3)
    step = LOOPS[loop](model, optimizer, lambda: model(x).sum().backward())
    with mock.patch.object(batched, "next_states", wraps=batched.next_states) as spy:
        for _ in range(steps):
            step()
    return sum(len(call.args[0]) for call in spy.call_args_list) / (2 * steps)


def advances(setup: Setup) -> str:
    rows = [[loop, f"{advances_per_step(loop, setup.pick(1000, 2)):.2f}"] for loop in LOOPS]
    return table("Advances per optimizer step (counts)", ["Loop", "Advances"], rows)


def _layers(count: int, make: Callable[[], nn.Module]) -> nn.Module:
    return nn.Sequential(*[make() for _ in range(count)])


def _small_convs() -> nn.Module:
    model = _layers(40, lambda: nn.Sequential(nn.Conv2d(16, 16, 3), nn.BatchNorm2d(16)))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


AVERAGED = {
    "8 x Linear(1024, 1024)": lambda: _layers(8, lambda: nn.Linear(1024, 1024)),
    "The same in bfloat16": lambda: _layers(8, lambda: nn.Linear(1024, 1024)).bfloat16(),
    "80 small layers, channels_last": _small_convs,
    "18 x normalized Linear(256, 256)": lambda: normalize(
        _layers(18, lambda: nn.Linear(256, 256)), WRAPS["ours"]
    ),
}


def count_update(update: Callable[[], object]) -> Count:
    """The third update, taking the guard's side for accelerators and leaving its flag unread."""
    with mock.patch.object(torch.Tensor, "is_cpu", property(lambda _: False), create=True):
        for _ in range(3):
            with Count(big=2**15) as count:
                update()
    return count


def updates(setup: Setup) -> str:
    rows = []
    for name, make in AVERAGED.items():
        model = make()
        peer = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
        theirs = count_update(functools.partial(peer.update_parameters, model))
        ours = count_update(ModelAverage(model, 0.999, 0).update_average)
        traffic = f"{ours.bytes / theirs.bytes:.2f}" if theirs.bytes else ""
        rows.append([name, theirs.kernels, ours.kernels, traffic])
    headings = ["Model", "AveragedModel's kernels", "Ours, guarded", "Bytes, ours / torch's"]
    return table("One averaging update (counts)", headings, rows)
