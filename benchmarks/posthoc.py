"""How close a post-hoc average comes to one that was tracked directly."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from normparam import ModelAverage, apply_spectral_norm, posthoc, schedules


def _distance(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> float:
    return float(torch.cat([(first[key] - second[key]).flatten() for key in first]).norm())


def errors_by_snapshots(steps: int, counts: Sequence[int]) -> dict[int, float]:
    """Width 0.075 from widths 0.05 and 0.10, as a share of the distance between those two."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    apply_spectral_norm(model, target=2.0)
    teacher, optimizer = torch.randn(16, 4) / 4, torch.optim.Adam(model.parameters(), 1e-3)
    tracked = ModelAverage(model, [schedules.power_function(w) for w in (0.05, 0.10)], 0)
    direct = ModelAverage(model, schedules.power_function(0.075), 0)
    tracked.attach(optimizer)
    direct.attach(optimizer)
    with tempfile.TemporaryDirectory() as folder:
        for step in range(1, steps + 1):
            x = torch.randn(32, 16)
            optimizer.zero_grad()
            (model(x) - (x @ teacher).sin()).square().mean().backward()
            optimizer.step()
            for count in counts:
                if step % (steps // count) == 0:
                    posthoc.save_snapshot(tracked, Path(folder, str(count)))
        built = {count: posthoc.reconstruct(Path(folder, str(count)), 0.075) for count in counts}
    apart = _distance(tracked.averaged_state_dict(0), tracked.averaged_state_dict(1))
    return {n: _distance(state, direct.averaged_state_dict()) / apart for n, state in built.items()}
