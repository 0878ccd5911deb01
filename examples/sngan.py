"""A class-conditional hinge-loss SN-GAN on MNIST digits, with an averaged generator.

python examples/sngan.py [--compile]
torchrun --nproc-per-node 2 examples/sngan.py
"""

from __future__ import annotations

import argparse
import copy
import os
import statistics
from collections.abc import Iterator
from pathlib import Path

import digits
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from tqdm import tqdm

from normparam import ModelAverage, apply_spectral_norm, fold, schedules

NOISE = 48
WIDTHS = (0.02, 0.05, 0.10)  # the default, and one on each side
History = dict[int, dict[str, float]]


class Generator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.label = nn.Embedding(10, 32)
        self.net = nn.Sequential(
            *(nn.Linear(NOISE + 32, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU()),
            *(nn.Linear(256, 48 * 7 * 7, bias=False), nn.Unflatten(1, (48, 7, 7))),
            *(nn.BatchNorm2d(48), nn.ReLU()),
            *(nn.ConvTranspose2d(48, 24, 4, 2, 1, bias=False), nn.BatchNorm2d(24), nn.ReLU()),
            *(nn.ConvTranspose2d(24, 1, 4, 2, 1), nn.Tanh()),
        )

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        return self.net(torch.cat([noise, self.label(labels)], 1))


class Discriminator(nn.Module):
    """With a projection onto the label's embedding (Miyato and Koyama, 2018)."""

    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 24, 4, 2, 1), nn.LeakyReLU(0.1)),
            *(nn.Conv2d(24, 48, 4, 2, 1), nn.LeakyReLU(0.1)),
            *(nn.Conv2d(48, 96, 3, 2, 1), nn.LeakyReLU(0.1)),
            nn.Flatten(),
        )
        self.score = nn.Linear(96 * 4 * 4, 1)
        self.label = nn.Embedding(10, 96 * 4 * 4)
        nn.init.normal_(self.label.weight, std=0.02)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        features = self.net(images)
        return self.score(features)[:, 0] + (self.label(labels) * features).sum(1)


def adam(model: nn.Module) -> torch.optim.Adam:
    return torch.optim.Adam(model.parameters(), 1e-3, betas=(0.5, 0.99), fused=True)


def variety(images: Tensor, labels: Tensor) -> Tensor:
    """The mean distance between two images of one digit."""
    same = (labels[:, None] == labels).triu(1)
    distances = torch.cdist(images.flatten(1), images.flatten(1))
    return (distances * same).sum() / same.sum().clamp_min(1)


def train(
    generator: nn.Module,
    discriminator: nn.Module,
    steps: int,
    batch: int = 64,
    average: ModelAverage | None = None,
    diversity: float = 0.0,
) -> Iterator[int]:
    """An ordinary GAN loop: nothing in it knows of the norm. Yields after each step."""
    images, labels = digits.load()
    g_optimizer, d_optimizer = adam(generator), adam(discriminator)
    if average is not None:
        average.attach(g_optimizer)
    for step in range(steps):
        chosen = torch.randint(len(images), (batch,))
        real, label = 2 * images[chosen] - 1, labels[chosen]
        fake = generator(torch.randn(batch, NOISE), label)
        scores = discriminator(torch.cat([real, fake.detach()]), label.repeat(2))
        d_optimizer.zero_grad()
        ((1 - scores[:batch]).relu().mean() + (1 + scores[batch:]).relu().mean()).backward()
        d_optimizer.step()
        g_optimizer.zero_grad()
        loss = -discriminator(fake, label).mean()
        if diversity:  # without it, so short a run settles on one image of each digit
            loss = loss + diversity * (variety(real, label) - variety(fake, label)).relu()
        loss.backward()
        g_optimizer.step()
        yield step


def true_norms(discriminator: nn.Module) -> dict[str, float]:
    """Of the weights that the next forward would apply. On a copy, since torch's reads write."""
    layers = copy.deepcopy(discriminator).named_modules()
    return {n: digits.true_norm(layer.weight) for n, layer in layers if is_parametrized(layer)}


def norms_under_torch(steps: int) -> History:
    """The same run, with torch's spectral norm in place of ours."""
    torch.manual_seed(0)
    generator, discriminator = Generator(), Discriminator()
    for layer in list(discriminator.modules()):
        if hasattr(layer, "weight"):
            nn.utils.parametrizations.spectral_norm(layer)
    run = tqdm(train(generator, discriminator, steps, diversity=0.5), "With torch's", steps)
    return {step: true_norms(discriminator) for step in run if step % 20 == 0}


def draw_samples(average: ModelAverage, path: Path) -> None:
    """The live generator beside each average, on the same noise; a row for each digit."""
    average.recalibrate_batch_norm(
        lambda: (torch.randn(128, NOISE), torch.randint(10, (128,))), progress=False
    )
    inputs = torch.randn(60, NOISE), torch.arange(10).repeat_interleave(6)
    with torch.no_grad():
        sheets = [fold(average.module).eval()(*inputs), *average.ensemble(*inputs)]
    figure = Figure((9, 4), dpi=110, layout="constrained")
    titles = ["live", *(f"averaged, width {width}" for width in WIDTHS)]
    for axes, sheet, title in zip(figure.subplots(1, len(sheets)), sheets, titles, strict=True):
        axes.imshow(sheet.view(10, 6, 28, 28).transpose(1, 2).reshape(280, 168), cmap="gray")
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    figure.savefig(path)


def draw_norms(histories: dict[str, History], path: Path) -> None:
    figure = Figure((9, 3.5), dpi=110, layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (title, history) in zip(panels, histories.items(), strict=True):
        for name in history[0]:
            axes.plot(list(history), [norms[name] for norms in history.values()], label=name, lw=1)
        axes.set(xlabel="step", title=title)
        axes.ticklabel_format(useOffset=False)
    panels[0].set_ylabel("true norm of each discriminator layer")
    panels[1].legend(fontsize=8)
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2200)
    parser.add_argument("--compile", action="store_true", help="run the compiled loop")
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the pictures go")
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))

    torch.manual_seed(rank)
    generator, discriminator = Generator(), Discriminator()
    apply_spectral_norm(discriminator)
    models: list[nn.Module] = [generator, discriminator]
    if ranks > 1:
        dist.init_process_group("gloo")
        models = [nn.parallel.DistributedDataParallel(model) for model in models]
    if args.compile:
        models = [torch.compile(model, fullgraph=ranks == 1) for model in models]
    average = ModelAverage(generator, [schedules.power_function(w) for w in WIDTHS], 0)

    history = {}
    run = train(*models, args.steps, max(2, 64 // ranks), average, diversity=0.5)
    for step in tqdm(run, "Training", args.steps, disable=rank > 0):
        if step % 20 == 0 and rank == 0:
            history[step] = true_norms(discriminator)
    if ranks > 1:
        dist.barrier()
        dist.destroy_process_group()
    if rank == 0:
        args.out.mkdir(parents=True, exist_ok=True)
        draw_samples(average, args.out / "samples.png")
        histories = {"torch": norms_under_torch(args.steps), "normparam": history}
        draw_norms(histories, args.out / "norms.png")
        for name, each in histories.items():
            worst = [max(norms.values()) for norms in each.values()]
            median, peak = statistics.median(worst), max(worst)
            print(f"The worst true norm under {name}: median {median:.5f}, peak {peak:.5f}")
        print(f"Wrote {args.out / 'samples.png'} and {args.out / 'norms.png'}")


if __name__ == "__main__":
    main()
