"""Whole networks: certifying after cheap training, and how tight `lipschitz_bound` is."""

from __future__ import annotations

import itertools
import math
import sys
from pathlib import Path

import torch
from torch import nn

from benchmarks.harness import Setup, table
from normparam import lipschitz_bound
from normparam.diagnostics.lipschitz import empirical_bound

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import certified
import digits


def certifying(setup: Setup) -> str:
    methods = setup.pick(list(certified.METHODS), ["flattened"])
    found = {method: certified.run(method, setup.pick(1200, 1), 0.5) for method in methods}
    rows = [[method, *(f"{v:.3g}" for v in own.values())] for method, own in found.items()]
    return table("The certified example", ["`--method`", *found[methods[0]]], rows)


def _trained(model: nn.Module, steps: int) -> nn.Module:
    images, labels = digits.load()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    for _ in range(steps):
        chosen = torch.randint(4000, (64,))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images[chosen].flatten(1)), labels[chosen]).backward()
        optimizer.step()
    return model


def depth(setup: Setup) -> str:
    rows, x = [], digits.load()[0][:1].flatten(1)
    for steps, count in itertools.product((0, 1000), setup.pick((2, 5, 10, 20), (2,))):
        torch.manual_seed(0)
        sizes = itertools.pairwise([784, *[100] * (count - 1), 10])
        layers = [nn.Linear(*pair) for pair in sizes]
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight)
        model = nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])
        _trained(model, setup.pick(steps, 1))
        product = math.prod(digits.true_norm(layer.weight) for layer in layers)
        bounds = product, lipschitz_bound(model, x), empirical_bound(model, x)
        rows.append(["trained" if steps else "random", count, *(f"{b:.3g}" for b in bounds)])
    headings = [
        "Weights",
        "Layers",
        "Product of norms",
        "`lipschitz_bound`",
        "Steepest slope found",
    ]
    return table("Lipschitz bounds of ReLU networks, 100 wide", headings, rows)
