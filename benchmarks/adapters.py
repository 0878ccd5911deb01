"""How far the live average of a LoRA's two factors is from the average of their product."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from benchmarks.harness import Setup, table
from normparam import ModelAverage

_WIDTH, _RANK, _BETAS = 128, 8, (0.9, 0.99, 0.999)


def _product(adapter: nn.Sequential) -> Tensor:
    return (adapter[1].weight @ adapter[0].weight).detach().double()


def _errors(rate: float, steps: int) -> list[str]:
    torch.manual_seed(0)
    wanted = torch.randn(_WIDTH, 4 * _RANK) @ torch.randn(4 * _RANK, _WIDTH) / _WIDTH
    adapter = nn.Sequential(nn.Linear(_WIDTH, _RANK, False), nn.Linear(_RANK, _WIDTH, False))
    nn.init.zeros_(adapter[1].weight)
    optimizer = torch.optim.Adam(adapter.parameters(), rate)
    average = ModelAverage(adapter, list(_BETAS), 0)
    average.attach(optimizer)
    means = [_product(adapter) for _ in _BETAS]
    for _ in range(steps):
        x = torch.randn(32, _WIDTH)
        optimizer.zero_grad()
        (adapter(x) - x @ wanted.T - torch.randn_like(x)).square().mean().backward()
        optimizer.step()
        for mean, beta in zip(means, _BETAS, strict=True):
            mean.lerp_(_product(adapter), 1 - beta)
    pairs = zip(average.averaged_models, means, strict=True)
    return [f"{(_product(model) - mean).norm() / mean.norm():.1e}" for model, mean in pairs]


def adapters(setup: Setup) -> str:
    rows = [[f"{rate:g}", *_errors(rate, setup.pick(3000, 3))] for rate in (1e-4, 1e-3, 1e-2)]
    headings = ["Adam's learning rate", *(f"beta {beta}" for beta in _BETAS)]
    return table("Live average of an adapter: relative error of its update", headings, rows)
