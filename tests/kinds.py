"""One small model under each parametrization, for the tests that cross them with situations."""

import torch
from torch import nn

from normparam import apply_spectral_norm

KINDS = {
    "power": {},
    "learnable clip": {"learnable": True, "clip": True, "target": 0.4},
    "certified": {"method": "certified"},
    "conv certified": {"conv": "operator", "learnable": True},
    "conv power": {"conv": "operator", "method": "power", "example_input": torch.ones(1, 2, 5, 5)},
}


def plain(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(75, 11))


def build(kind, seed=0):
    model = plain(seed)
    apply_spectral_norm(model, **KINDS[kind])
    return model


def images(step):
    return torch.randn(8, 2, 5, 5, generator=torch.Generator().manual_seed(step))


def objective(output):
    return (output - 1).square().mean()


def fit(model, run=None, steps=5, step=None):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(steps):
        optimizer.zero_grad()
        objective((model if run is None else run)(images(number))).backward()
        optimizer.step() if step is None else step(optimizer)
