"""The cost of one averaging update, beside other averagers and a bare `lerp`."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable

import ema_pytorch
import torch
import torch_ema
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.harness import Setup, interleave, peak_bytes, spread, table
from normparam import ModelAverage

BETAS = (0.99, 0.999, 0.9995, 0.9999)


def _updates(model: nn.Module) -> dict[str, Callable[[], object]]:
    theirs = [AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(beta)) for beta in BETAS]
    live = [parameter.detach() for parameter in model.parameters()]
    shadow = copy.deepcopy(live)
    ema = ema_pytorch.EMA(model, update_after_step=0, update_every=1, use_foreach=True)
    holder = ModelAverage(model, 0.999, 0)
    held = [holder.averaged_model]

    teaching = ModelAverage(model, 0.999, 0)
    teaching.add_teacher(copy.deepcopy(model))

    def update_and_read() -> None:
        holder.update_average()
        held[0] = holder.averaged_model

    return {
        "bare `_foreach_lerp_`": lambda: torch._foreach_lerp_(shadow, live, 0.001),
        "AveragedModel": lambda: theirs[0].update_parameters(model),
        "ema-pytorch": ema.update,
        "torch_ema": torch_ema.ExponentialMovingAverage(model.parameters(), 0.999).update,
        "ours, unguarded": ModelAverage(model, 0.999, 0, check_finite=False).update_average,
        "ours, guarded": ModelAverage(model, 0.999, 0).update_average,
        "ours, guarded, its model held and read": update_and_read,
        "ours, guarded, with a teacher": teaching.update_average,
        "four AveragedModels": lambda: [each.update_parameters(model) for each in theirs],
        "ours, four, unguarded": ModelAverage(model, BETAS, 0, check_finite=False).update_average,
        "ours, four, guarded": ModelAverage(model, BETAS, 0).update_average,
    }


def _model(setup: Setup, count: int, width: int, bias: bool) -> nn.Module:
    return nn.Sequential(*[nn.Linear(width, width, bias) for _ in range(count)]).to(setup.device)


def averaging(setup: Setup) -> str:
    large = _updates(_model(setup, *setup.pick((50, 707), (2, 130)), bias=False))
    small = _updates(_model(setup, *setup.pick((300, 32), (3, 4)), bias=True))
    times = [interleave(setup, runs, 31, 3) for runs in (large, small)]
    big, little = ({name: statistics.median(t) for name, t in each.items()} for each in times)
    rows = [
        [name, *(spread(each[name]) for each in times), f"{peak_bytes(setup, run) / 2**20:.2f}"]
        for name, run in large.items()
    ]
    headings = [
        "Averager",
        "25M in 50 tensors (ms)",
        "600 small tensors (ms)",
        "Temporaries, 25M (MiB)",
    ]
    pairs = [
        ("ours, unguarded", "AveragedModel"),
        ("ours, guarded", "AveragedModel"),
        ("ours, guarded, its model held and read", "AveragedModel"),
        ("ours, guarded, with a teacher", "AveragedModel"),
        ("ours, four, unguarded", "four AveragedModels"),
    ]
    bars = [
        [f"{ours} / {theirs}", *(f"{each[ours] / each[theirs]:.2f}" for each in (big, little))]
        for ours, theirs in pairs
    ]
    return (
        table("One averaging update", headings, rows)
        + "\n"
        + table("Averaging ratios", ["", "25M", "600 small"], bars)
    )


def averaging_scaling(setup: Setup) -> str:
    count, width = setup.pick((10, 707), (1, 4))
    rows = []
    for sizes in ((count, width), (10 * count, width), (count, round(width * 10**0.5))):
        average = ModelAverage(_model(setup, *sizes, bias=True), 0.999, 0)
        times = interleave(setup, {"ours": average.update_average}, 15, 3)["ours"]
        held = sum(v.nbytes for k, v in average.state_dict().items() if k.startswith("averages."))
        rows.append(["{} x {}".format(*sizes), spread(times), f"{held / 2**20:.0f}"])
    return table(
        "Averaging ten times as much", ["Layers x width", "Update (ms)", "Stack (MiB)"], rows
    )
