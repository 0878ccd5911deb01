"""What normalization adds to a training step, and what registering a large layer costs."""

from __future__ import annotations

import copy
import functools
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import nn

from benchmarks.harness import Setup, interleave, peak_bytes, signed, spread, table
from benchmarks.workloads import WRAPS, Workload, Wrap, mlp, training_step, workloads
from normparam import norms, spectral_norm


def overheads(
    setup: Setup, workload: Workload, wraps: Mapping[str, Wrap], batch: int = 8, mode: str = "eager"
) -> dict[str, list[float]]:
    """Each round's step time less that of "none", which keeps its own time."""
    torch.compiler.reset()
    steps = {
        name: training_step(setup, workload, wrap, batch, mode) for name, wrap in wraps.items()
    }
    times = interleave(setup, steps, 31 if batch == 8 else 9, setup.pick(2, 1))
    return {
        name: own if name == "none" else [a - b for a, b in zip(own, times["none"], strict=True)]
        for name, own in times.items()
    }


def compare(setup: Setup, title: str, batch: int, mode: str) -> str:
    peers = ["parametrization"] if mode == "cached" else ["hook", "parametrization"]
    wraps = {name: WRAPS[name] for name in ("none", *peers, "ours")}
    rows, ratios = [], []
    for name, workload in workloads(setup).items():
        found = overheads(setup, workload, wraps, batch, mode)
        medians = {key: statistics.median(values) for key, values in found.items()}
        theirs = min(medians[peer] for peer in peers)
        ratios.append(medians["ours"] / theirs if min(medians.values()) > 0 else math.nan)
        rows.append([name, *map(signed, found.values()), _ratio(ratios[-1])])
    mean = math.prod(ratios) ** (1 / len(ratios))
    rows.append(["Geometric mean", *[""] * len(wraps), _ratio(mean)])
    headings = ["Workload", "Plain step", *(f"+ {name}" for name in (*peers, "ours"))]
    return table(f"{title} (ms)", [*headings, "Ours / torch's faster"], rows)


def _ratio(value: float) -> str:
    return "lost in noise" if math.isnan(value) else f"{value:.2f}"


def eager(setup: Setup) -> str:
    return compare(setup, "Overhead, eager, batch 8", 8, "eager")


def allocator(setup: Setup) -> str:
    """By default glibc returns large blocks to the system, and faults their pages in again."""
    raised = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**30))
    options = ["--device", str(setup.device), "--out", str(setup.out), *["--quick"] * setup.quick]
    command = [sys.executable, "-m", "benchmarks", "eager", *options]
    root = Path(__file__).parents[1]
    printed = subprocess.check_output(command, text=True, env=os.environ | raised, cwd=root)
    return (
        "### The same, with the allocator's thresholds raised (ms)\n"
        + printed.split("(ms)\n")[1][:-1]
    )


def cached(setup: Setup) -> str:
    return compare(setup, "Overhead inside `parametrize.cached()`", 8, "cached")


def compiled(setup: Setup) -> str:
    with torch._dynamo.config.patch(recompile_limit=64):  # noqa: SLF001
        return compare(setup, "Overhead, compiled", 8, "compiled")


def large_batch(setup: Setup) -> str:
    return compare(setup, "Overhead, eager, batch 64", 64, "eager")


def registration(setup: Setup) -> str:
    size = setup.pick(4096, 200)
    torch.manual_seed(0)
    weight, found = nn.Linear(size, size, device=setup.device).weight.detach(), {}

    def register() -> None:
        layer = nn.Module()
        layer.weight = nn.Parameter(weight)
        found["layer"] = spectral_norm(layer)

    gram = weight @ weight.T
    times = interleave(setup, {"eigh": lambda: torch.linalg.eigh(gram), "ours": register}, 3)
    applied = found["layer"].weight.detach().double()
    error = abs(float(torch.linalg.eigvalsh(applied @ applied.T)[-1].sqrt()) - 1)
    ratio = statistics.median(times["ours"]) / statistics.median(times["eigh"])
    row = [*map(spread, times.values()), f"{ratio:.2g}", f"{error:.2g}"]
    title = f"Registering a {size} x {size} layer (ms)"
    return table(title, ["Dense `eigh`", "Ours", "Ratio", "Error in the norm"], [row])


def memory(setup: Setup) -> str:
    rows = []
    for name, workload in workloads(setup).items():
        peaks = {}
        for kind, wrap in WRAPS.items():
            step = training_step(setup, workload, wrap)
            step()
            peaks[kind] = peak_bytes(setup, step) / 2**20
        ratio = peaks["ours"] / min(peaks["hook"], peaks["parametrization"])
        rows.append([name, *(f"{peak:.1f}" for peak in peaks.values()), f"{ratio:.2g}"])
    return table("A step's peak memory (MiB)", ["Workload", *WRAPS, "Ours / torch's lower"], rows)


def scaling(setup: Setup) -> str:
    depth, width = setup.pick((4, 512), (1, 8))
    rows = []
    for sizes in ((depth, width), (10 * depth, width), (depth, round(width * 10**0.5))):
        workload = functools.partial(mlp, *sizes)
        found = overheads(setup, workload, {name: WRAPS[name] for name in ("none", "ours")})
        step = training_step(setup, workload, spectral_norm)
        step()
        peak = peak_bytes(setup, step) / 2**20
        rows.append(["MLP {} x {}".format(*sizes), *map(signed, found.values()), f"{peak:.1f}"])
    headings = ["Model", "Plain step (ms)", "+ ours (ms)", "Peak (MiB)"]
    return table("Ten times the layers, and ten times the weight size", headings, rows)


def beside(setup: Setup) -> str:
    """What a step pays for logging its norms, and for a normalized model that is only held."""
    torch.manual_seed(0)
    width = setup.pick(256, 4)
    model = nn.Sequential(*(spectral_norm(nn.Linear(width, width)) for _ in range(8)))
    plain = nn.Sequential(*(nn.Linear(width, width) for _ in range(8))).to(setup.device)
    x, held = torch.randn(64, width, device=setup.device), [model.to(setup.device)]
    optimizer = torch.optim.Adam(plain.parameters())

    def step() -> None:
        optimizer.zero_grad()
        plain(x).square().mean().backward()
        optimizer.step()

    times = interleave(setup, {"`norms(model)`": lambda: norms(held[0])}, 31, 10)
    del model
    alone, watched = "A plain model's step", "The same, with an idle normalized model beside it"
    times |= {alone: [], watched: []}
    for _ in range(setup.pick(15, 1)):
        held[:] = [nn.Sequential(*(spectral_norm(copy.deepcopy(layer)) for layer in plain))]
        times[watched] += interleave(setup, {watched: step}, 2, setup.pick(20, 1))[watched]
        held.clear()
        times[alone] += interleave(setup, {alone: step}, 2, setup.pick(20, 1))[alone]
    rows = [[name, spread(values)] for name, values in times.items()]
    return table(f"Logging and idle models: 8 Linear({width}, {width})", ["", "Time (ms)"], rows)
