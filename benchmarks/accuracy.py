"""How near its target the true norm stays in training, and what that costs."""

from __future__ import annotations

import functools
import statistics
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.utils import parametrizations

from benchmarks.harness import Setup, signed, table
from benchmarks.overhead import overheads
from benchmarks.posthoc import errors_by_snapshots
from benchmarks.workloads import WRAPS, Wrap, normalize, workloads
from normparam import spectral_norm

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import digits
import sngan

CONTENDERS: dict[str, Wrap] = {
    **{
        f"torch, {n} iteration{'s' * (n > 1)}": functools.partial(
            parametrizations.spectral_norm, n_power_iterations=n
        )
        for n in (1, 10, 30)
    },
    **{
        f"ours, block {n}": functools.partial(spectral_norm, block_size=n) for n in (1, 2, 4, 8, 16)
    },
}


class WideDiscriminator(nn.Module):
    """Every layer but the last is too wide to be solved outright."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Flatten(), nn.Linear(784, 320), nn.LeakyReLU(0.1)),
            *(nn.Linear(320, 256), nn.LeakyReLU(0.1), nn.Linear(256, 192), nn.LeakyReLU(0.1)),
            nn.Linear(192, 1),
        )

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        return self.net(images)[:, 0]


def _gan_excess(setup: Setup, wrap: Wrap, kind: type[nn.Module], diversity: float) -> list[float]:
    """The worst layer's excess, as the next forward would apply it, every tenth step."""
    torch.manual_seed(0)
    generator, discriminator = sngan.Generator(), normalize(kind(), wrap)
    excess = []
    for step in sngan.train(generator, discriminator, setup.pick(1000, 1), 64, None, diversity):
        if step % 10 == 0:
            excess.append(_worst_excess(discriminator))
    return excess


def _worst_excess(model: nn.Module) -> float:
    """In train mode, where torch iterates before it applies the weight; its state is put back."""
    before = [buffer.clone() for buffer in model.buffers()]
    layers = [layer for layer in model.modules() if hasattr(layer, "parametrizations")]
    weights = [getattr(layer, name) for layer in layers for name in layer.parametrizations]
    for buffer, value in zip(model.buffers(), before, strict=True):
        buffer.copy_(value)
    return max(map(digits.true_norm, weights)) - 1


def accuracy(setup: Setup) -> str:
    name, workload = next(iter(workloads(setup).items()))
    contenders = setup.pick(
        CONTENDERS, {k: CONTENDERS[k] for k in ("torch, 1 iteration", "ours, block 8")}
    )
    costs = overheads(setup, workload, {"none": WRAPS["none"], **contenders})
    excess = {
        label: _gan_excess(setup, wrap, WideDiscriminator, 0) for label, wrap in contenders.items()
    }
    medians = {label: max(statistics.median(values), 1e-8) for label, values in excess.items()}
    figure = Figure((7, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for family, legend in (("torch", "torch, by iterations"), ("ours", "normparam, by block size")):
        labels = [label for label in contenders if label.startswith(family)]
        points = [(max(statistics.median(costs[label]), 0.01), medians[label]) for label in labels]
        axes.loglog(*zip(*points, strict=True), "o-", label=legend)
        for label, point in zip(labels, points, strict=True):
            number = "".join(filter(str.isdigit, label))
            axes.annotate(number, point, xytext=(6, 3), textcoords="offset points")
    axes.set(
        xlabel=f"overhead per step, {name} (ms)", ylabel="median excess of the worst true norm"
    )
    axes.legend()
    figure.savefig(setup.out / "accuracy.png")
    baseline = medians["torch, 1 iteration"]
    rows = [
        [
            label,
            f"{medians[label]:.1e}",
            f"{max(excess[label]):.1e}",
            f"{medians[label] / baseline:.2g}",
            signed(costs[label]),
        ]
        for label in contenders
    ]
    headings = ["", "Median excess", "Peak", "Median / torch's default", "Overhead (ms)"]
    return table("Excess of the true norm while training a GAN", headings, rows)


def demo_accuracy(setup: Setup) -> str:
    """With the demo's diversity term, under which a discriminator has more to learn."""
    rows = []
    for name, kind in (("Wide", WideDiscriminator), ("The demo's", sngan.Discriminator)):
        labels = ("torch, 1 iteration", "ours, block 8")
        runs = [_gan_excess(setup, CONTENDERS[label], kind, 0.5) for label in labels]
        theirs, ours = (max(statistics.median(run), 1e-8) for run in runs)
        cells = [f"{value:.1e}" for value in (theirs, max(runs[0]), ours, max(runs[1]))]
        rows.append([name, *cells, f"{ours / theirs:.2g}"])
    headings = ["Discriminator", "torch, median", "Peak", "Ours, median", "Peak", "Ours / torch's"]
    return table("The same with a diversity term, at default settings", headings, rows)


def _flat_excess(setup: Setup, wrap: Wrap) -> list[float]:
    """An orthogonal layer that is asked to stretch every direction, so all its values crowd up."""
    torch.manual_seed(0)
    width = setup.pick(256, 8)
    layer = nn.Linear(width, width, bias=False)
    goal = 2 * nn.init.orthogonal_(layer.weight).detach().clone()
    wrap(layer, "weight")
    optimizer, excess = torch.optim.Adam(layer.parameters(), 1e-3), []
    for _ in range(setup.pick(300, 2)):
        x = torch.randn(64, width)
        optimizer.zero_grad()
        (layer(x) - x @ goal.T).square().mean().backward()
        optimizer.step()
        excess.append(_worst_excess(layer))
    return excess


def flat_spectrum(setup: Setup) -> str:
    wraps = {
        "torch": parametrizations.spectral_norm,
        "ours": spectral_norm,
        "ours, block 32": functools.partial(spectral_norm, block_size=32),
        'ours, `method="certified"`': functools.partial(spectral_norm, method="certified"),
    }
    found = {label: _flat_excess(setup, wrap) for label, wrap in wraps.items()}
    rows = [[k, f"{statistics.median(v):+.1e}", f"{max(v):+.1e}"] for k, v in found.items()]
    return table("The hard case: a flat spectrum", ["", "Median excess", "Peak"], rows)


def orthogonal_start(setup: Setup) -> str:
    """Every singular value starts at the top, and Adam's first steps are its largest."""
    width, rows = setup.pick(400, 8), []
    for label, wrap in (("torch", parametrizations.spectral_norm), ("ours", spectral_norm)):
        torch.manual_seed(0)
        layers = [nn.Linear(width, width) for _ in range(3)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight)
        model = nn.Sequential(*(part for layer in layers for part in (wrap(layer), nn.ReLU())))
        optimizer, found = torch.optim.Adam(model.parameters()), []
        for _ in range(setup.pick(100, 2)):
            x = torch.randn(64, width)
            optimizer.zero_grad()
            (model(x) - x.roll(1, 1).abs()).square().mean().backward()
            optimizer.step()
            found.append(_worst_excess(model))
        rows.append([label, f"{statistics.median(found):+.1e}", f"{max(found):+.1e}"])
    return table("An orthogonal start", ["", "Median excess", "Peak"], rows)


def _iterating(function: Wrap, count: int) -> Wrap:
    return functools.partial(function, n_power_iterations=count)


def matched(setup: Setup) -> str:
    """Overhead on each task's own model, with torch given as many iterations as match us."""
    width = setup.pick(256, 8)
    tasks = {
        "MNIST": (
            lambda wrap: _gan_excess(setup, wrap, WideDiscriminator, 0),
            lambda batch: (WideDiscriminator().net, torch.randn(batch, 784)),
        ),
        "Flat spectrum": (
            functools.partial(_flat_excess, setup),
            lambda batch: (nn.Linear(width, width, bias=False), torch.randn(batch, width)),
        ),
    }
    rows = []
    for name, (excess, workload) in list(tasks.items())[setup.pick(0, 1) :]:
        goal = statistics.median(excess(spectral_norm))
        for count in setup.pick((10, 15, 20, 30, 50, 100), (2,)):
            theirs = statistics.median(excess(_iterating(parametrizations.spectral_norm, count)))
            if theirs <= goal:
                break
        for mode in ("eager", "compiled"):
            # Compiled, the hook is the slower of torch's two.
            peers = ["parametrization", *["hook"] * (mode == "eager")]
            wraps = {peer: _iterating(WRAPS[peer], count) for peer in peers}
            wraps |= {own: WRAPS[own] for own in ("none", "ours")}
            costs = overheads(setup, workload, wraps, mode=mode)
            faster = min((costs[peer] for peer in peers), key=statistics.median)
            ratio = statistics.median(costs["ours"]) / statistics.median(faster)
            cells = f"{goal:.1e}", count, f"{theirs:.1e}", signed(faster), signed(costs["ours"])
            rows.append([f"{name}, {mode}", *cells, f"{ratio:.2f}"])
    headings = ["Task", "Our median excess", "torch's iterations", "Its median excess"]
    headings += ["+ torch's (ms)", "+ ours (ms)", "Ours / torch's"]
    return table("Overhead at the same accuracy", headings, rows)


def post_hoc(setup: Setup) -> str:
    errors = errors_by_snapshots(*setup.pick((4000, (2, 5, 10, 20, 40, 80)), (10, (2,))))
    row = ["Error", *(f"{error:.2%}" for error in errors.values())]
    return table("Post-hoc error by number of snapshots", ["Snapshots", *map(str, errors)], [row])
