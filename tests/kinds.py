"""Small models under each parametrization, for the tests that cross them with situations."""

import warnings

import torch
from oracles import normed, plain_mlp, train
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.parametrize import register_parametrization

from normparam import ModelAverage, apply_spectral_norm, posthoc, schedules

KINDS = {
    "power": {},
    "learnable clip": {"learnable": True, "clip": True, "target": 0.4},
    "chunks": {"chunks": 3, "include": "0"},
    "certified": {"method": "certified"},
    "conv slack": {"conv": "operator", "slack": 0.1},
    "conv certified": {"conv": "operator", "learnable": True},
    "conv power": {"conv": "operator", "method": "power", "example_input": torch.ones(1, 2, 5, 5)},
}


def plain(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(75, 11))


def build(kind, seed=0):
    model = plain(seed)
    apply_spectral_norm(model, **KINDS[kind])
    if kind == "chunks":
        normed(model[3], chunks=5, dim=1, learnable=True)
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


def old_weight_norm(layer, name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return nn.utils.weight_norm(layer, name)


WRAPS = {
    "ours": normed,
    "hook": nn.utils.spectral_norm,
    "parametrization": parametrizations.spectral_norm,
    "weight norm": parametrizations.weight_norm,
    "old weight norm": old_weight_norm,
    "user's": lambda layer, name: register_parametrization(layer, name, nn.Tanh()),
}


WIDTHS = [schedules.power_function(0.05), schedules.power_function(0.10)]


def record(folder, seed=0, steps=(5, 10, 15, 20)):
    model = plain_mlp(seed=seed).append(nn.BatchNorm1d(3))
    model[2].bias = model[0].bias
    average = ModelAverage(model, [0.9, *WIDTHS], 2)

    def after():
        average.update_average()
        if average.num_updates_tracked - 2 in (0, *steps):
            posthoc.save_snapshot(average, folder)

    train(model, max(steps) + 2, after=after)
    return average
