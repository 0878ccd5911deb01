"""Interleaved timing, and the tables that the benchmarks print."""

from __future__ import annotations

import gc
import random
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


@dataclass(frozen=True)
class Setup:
    device: torch.device
    quick: bool
    """Tiny sizes and two rounds: it shows that the code runs, and nothing about speed."""
    out: Path

    def pick(self, full: Any, quick: Any) -> Any:
        return quick if self.quick else full

    def clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


def interleave(
    setup: Setup, runs: Mapping[str, Callable[[], object]], rounds: int, repeats: int = 1
) -> dict[str, list[float]]:
    """Milliseconds per call, by round. Each round runs every contender, in a shuffled order."""
    for run in runs.values():
        for _ in range(3 if repeats > 1 else 1):
            run()
    times: dict[str, list[float]] = {name: [] for name in runs}
    shuffler = random.Random(0)
    gc.collect()
    for _ in range(setup.pick(rounds, 2)):
        for name in shuffler.sample(list(runs), len(runs)):
            if repeats > 1:
                runs[name]()  # the previous contender has filled the caches
            start = setup.clock()
            for _ in range(repeats):
                runs[name]()
            times[name].append((setup.clock() - start) * 1000 / repeats)
    return times


def spread(values: Sequence[float]) -> str:
    """The median, and half the distance between the quartiles."""
    low, middle, high = statistics.quantiles(values, n=4, method="inclusive")
    digits = 2 if abs(middle) < 10 else 1 if abs(middle) < 100 else 0
    return f"{middle:.{digits}f} ± {(high - low) / 2:.{digits}f}"


def signed(values: Sequence[float]) -> str:
    """`spread` for an overhead, which is a difference: one inside its own noise says so."""
    low, _, high = statistics.quantiles(values, n=4, method="inclusive")
    return spread(values) if low > 0 else f"under {max(high, high - low):.2g}"


def peak_bytes(setup: Setup, run: Callable[[], object]) -> int:
    """The most that tensors allocated during `run` held at one time."""
    if setup.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(setup.device)
        before = torch.cuda.memory_allocated(setup.device)
        run()
        return torch.cuda.max_memory_allocated(setup.device) - before
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        run()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def table(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return f"### {title}\n\n" + "".join(f"| {' | '.join(map(str, row))} |\n" for row in lines)
