"""The models whose training step is timed, and the ways of normalizing them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from benchmarks.harness import Setup
from normparam import spectral_norm

Wrap = Callable[[nn.Module, str], object]
Workload = Callable[[int], tuple[nn.Module, Tensor]]

WRAPS: dict[str, Wrap] = {
    "none": lambda layer, name: layer,
    "hook": nn.utils.spectral_norm,
    "parametrization": parametrizations.spectral_norm,
    "ours": spectral_norm,
}


def discriminator(batch: int, width: int = 64) -> tuple[nn.Module, Tensor]:
    """The CIFAR-10 discriminator of Miyato et al., 2018."""
    layers, channels = [], 3
    for wider in (width, 2 * width, 4 * width):
        layers += [nn.Conv2d(channels, wider, 3, 1, 1), nn.LeakyReLU(0.1)]
        layers += [nn.Conv2d(wider, wider, 4, 2, 1), nn.LeakyReLU(0.1)]
        channels = wider
    layers += [nn.Conv2d(channels, 2 * channels, 3, 1, 1), nn.LeakyReLU(0.1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(32 * channels, 1)), torch.randn(batch, 3, 32, 32)


def mlp(depth: int, width: int, batch: int) -> tuple[nn.Module, Tensor]:
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(batch, width)


class Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.lstm(x)[0]


def lstm(batch: int, width: int = 512) -> tuple[nn.Module, Tensor]:
    return Recurrent(width), torch.randn(16, batch, width)


def workloads(setup: Setup) -> dict[str, Workload]:
    if setup.quick:
        return {
            "CNN": functools.partial(discriminator, width=2),
            "LSTM": functools.partial(lstm, width=4),
        }
    return {
        "SN-GAN discriminator": discriminator,
        "MLP 6 x 1024": functools.partial(mlp, 6, 1024),
        "MLP 24 x 128": functools.partial(mlp, 24, 128),
        "LSTM 2 x 512": lstm,
    }


def normalize(model: nn.Module, wrap: Wrap) -> nn.Module:
    for layer in list(model.modules()):
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight.ndim > 1:
                wrap(layer, name)
    return model


def training_step(
    setup: Setup, workload: Workload, wrap: Wrap, batch: int = 8, mode: str = "eager"
) -> Callable[[], None]:
    """Two forwards, one backward and fused Adam, which includes our advance."""
    torch.manual_seed(0)
    model, x = workload(batch)
    model, real = normalize(model.to(setup.device), wrap), x.to(setup.device)
    fake = torch.randn_like(real)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)
    scope = parametrize.cached if mode == "cached" else contextlib.nullcontext

    def both() -> Tensor:
        return (model(real) - 1).square().mean() + (model(fake) + 1).square().mean()

    # Both forwards in one graph: as two compiled calls, torch's raise on the discriminator.
    run = (
        torch.compile(both, backend=setup.pick("inductor", "eager")) if mode == "compiled" else both
    )

    def step() -> None:
        with scope():
            loss = run()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step
