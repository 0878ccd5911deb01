"""Held-out loss of our default average, beside the live model and other libraries' defaults.

It needs diffusers and timm: run it with `make bench-defaults`. It fails if ours is over 2% worse
than the live model in any setting, or if another library has a better geometric mean.
"""

from __future__ import annotations

import argparse
import copy
import importlib.metadata
import itertools
import runpy
import statistics
import sys
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import ema_pytorch
import torch
from diffusers.training_utils import EMAModel
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.harness import table
from examples import digits
from normparam import ModelAverage, schedules

SEEDS = (0, 1, 2)
WIDTHS = (0.025, 0.1)
BATCH = 32
Batch = tuple[Tensor, Tensor]


class Task(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    draw: Callable[[], Batch]
    held_out: Batch
    loss: Callable[[Tensor, Tensor], Tensor] = functional.cross_entropy


def _mlp(*widths: int) -> nn.Sequential:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[m for a, b in pairs for m in (nn.Linear(a, b), nn.ReLU())][:-1])


def regression() -> Task:
    truth = torch.randn(16, 4) / 4

    def draw(size: int = BATCH) -> Batch:
        x = torch.randn(size, 16)
        return x, (x @ truth).sin() + 0.3 * torch.randn(size, 4)

    model = _mlp(16, 64, 64, 4)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    return Task(model, optimizer, draw, draw(10_000), functional.mse_loss)


def _on_digits(model: nn.Module, optimizer: torch.optim.Optimizer) -> Task:
    images, labels = digits.load()

    def draw() -> Batch:
        chosen, shift = torch.randint(4000, (BATCH,)), torch.randint(-2, 3, (2,)).tolist()
        return images[chosen].roll(shift, (2, 3)), labels[chosen]

    return Task(model, optimizer, draw, (images[4000:], labels[4000:]))


def digits_mlp() -> Task:
    model = nn.Sequential(nn.Flatten(), _mlp(784, 64, 10))
    return _on_digits(model, torch.optim.AdamW(model.parameters(), 1e-3))


def digits_batch_norm() -> Task:
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 4, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 4, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16 * 7 * 7, 10)),
    )
    return _on_digits(model, torch.optim.SGD(model.parameters(), 0.02, 0.9, weight_decay=5e-4))


def text() -> Task:
    """The next character of Python's help topics, from the eight before it."""
    letters = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    windows = torch.tensor(list(letters.encode("ascii", "ignore"))).unfold(0, 9, 1)
    train, held_out = windows[:-20_008], windows[-20_000:]

    def draw() -> Batch:
        chosen = train[torch.randint(len(train), (BATCH,))]
        return chosen[:, :8], chosen[:, 8]

    model = nn.Sequential(nn.Embedding(128, 16), nn.Flatten(), _mlp(128, 128, 128))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    return Task(model, optimizer, draw, (held_out[:, :8], held_out[:, 8]))


TASKS = {
    "Noisy regression": (regression, (300, 3000, 20_000)),
    "MNIST, MLP": (digits_mlp, (300, 3000, 20_000)),
    "MNIST, batch norm": (digits_batch_norm, (300, 3000)),
    "Characters": (text, (300, 3000)),
}


def losses(task: Task, steps: int, decays: bool) -> dict[str, float]:
    """Train once, with every averager watching. Each one's held-out loss, over the live model's."""
    model, optimizer = task.model, task.optimizer
    # `import timm` needs torchvision, and this file of it does not.
    file = importlib.metadata.distribution("timm").locate_file("timm/utils/model_ema.py")
    timm = runpy.run_path(str(file))["ModelEmaV3"](model)
    diffusers = EMAModel(model.parameters())
    ema = ema_pytorch.EMA(model)
    swa, torchs = AveragedModel(model), AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn())
    ours = ModelAverage(model)
    others = ModelAverage(model, [schedules.power_function(width) for width in WIDTHS], 0)
    rate = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0 if decays else 1.0, steps)
    for step in range(1, steps + 1):
        x, y = task.draw()
        optimizer.zero_grad()
        task.loss(model(x), y).backward()
        optimizer.step()
        rate.step()
        ours.update_average()
        others.update_average()
        timm.update(model, step)
        diffusers.step(model.parameters())
        ema.update()
        swa.update_parameters(model)
        torchs.update_parameters(model)
    diffused = copy.deepcopy(model)
    diffusers.copy_to(diffused.parameters())
    models = {
        "ours": ours.averaged_model,
        "timm": timm.module,
        "diffusers": diffused,
        "ema-pytorch": ema.ema_model,
        "torch, SWA": swa,
        "torch, EMA": torchs,
        **{f"width {w}": each for w, each in zip(WIDTHS, others.averaged_models, strict=True)},
    }
    x, y = task.held_out
    with torch.no_grad():
        live = task.loss(model.eval()(x), y)
        return {name: float(task.loss(each.eval()(x), y) / live) for name, each in models.items()}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("benchmarks.defaults", description=__doc__)
    parser.add_argument("--longest", type=int, default=20_000, help="leave out longer runs")
    longest = parser.parse_args(argv).longest
    torch.set_num_threads(1)
    runs: dict[tuple[str, int, str], list[dict[str, float]]] = {}
    for title, (make, lengths) in TASKS.items():
        for steps in (steps for steps in lengths if steps <= longest):
            for rate in ("constant", "to zero"):
                print(f"{title}, {steps} steps, rate {rate}", file=sys.stderr)
                for seed in SEEDS:
                    torch.manual_seed(seed)
                    found = losses(make(), steps, rate != "constant")
                    runs.setdefault((title, steps, rate), []).append(found)
    names = list(found)
    means = {
        n: [statistics.geometric_mean(r[n] for r in rs) for rs in runs.values()] for n in names
    }
    overall = {name: statistics.geometric_mean(means[name]) for name in names}
    summaries = {
        "**Geometric mean**": overall.values(),
        "**Worst setting**": map(max, means.values()),
        "**Worst single run**": (max(r[n] for rs in runs.values() for r in rs) for n in names),
    }
    rows = [[*key, *(f"{means[n][at]:.3f}" for n in names)] for at, key in enumerate(runs)]
    rows += [[title, "", "", *(f"{x:.4f}" for x in each)] for title, each in summaries.items()]
    print(table("Held-out loss over the live model's", ["Task", "Steps", "Rate", *names], rows))
    libraries = [name for name in names if not name.startswith("width")]
    return int(max(means["ours"]) > 1.02 or min(libraries, key=overall.__getitem__) != "ours")


if __name__ == "__main__":
    sys.exit(main())
