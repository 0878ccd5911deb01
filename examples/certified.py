"""An MNIST classifier with certified robust accuracy, checked by a gradient attack.

If the logits are L-Lipschitz, no change to the image shorter than margin / (sqrt(2) L) can alter
the prediction (Tsuzuku et al., 2018).
"""

from __future__ import annotations

import argparse
import math
import time

import digits
import torch
from torch import Tensor, nn
from tqdm import trange

from normparam import apply_spectral_norm, certify, lipschitz_bound

METHODS = {
    "certified": {"conv": "operator", "method": "certified"},
    "slack": {"conv": "operator", "method": "certified", "slack": 0.07},
    "power": {"conv": "operator", "method": "power"},
    "flattened": {},
}


class Abs(nn.Module):
    """1-Lipschitz and, unlike ReLU, it keeps the whole of the gradient's length."""

    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """The right class's lead over the best wrong one."""
    own = logits.gather(1, labels[:, None])[:, 0]
    return own - logits.scatter(1, labels[:, None], -math.inf).amax(1)


def attack(model: nn.Module, images: Tensor, labels: Tensor, radius: float) -> Tensor:
    """Which images projected gradient descent can get misclassified, within `radius`."""
    change, broken = torch.zeros_like(images), torch.zeros_like(labels, dtype=torch.bool)
    for _ in range(50):
        lead = margins(model(images + change.requires_grad_()), labels)
        broken |= lead <= 0
        (slope,) = torch.autograd.grad(lead.sum(), change)
        step = nn.functional.normalize(slope.flatten(1)).view_as(slope)
        change = (change.detach() - radius / 8 * step).renorm(2, 0, radius)
    return broken


def run(method: str, steps: int, radius: float) -> dict[str, float]:
    """Train by one of `METHODS`, certify the result, and attack it."""
    torch.manual_seed(0)
    images, labels = digits.load()
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 4, 2, 1), Abs(), nn.Conv2d(8, 16, 4, 2, 1), Abs(), nn.Flatten()),
        *(nn.Linear(16 * 7 * 7, 64), Abs(), nn.Linear(64, 10)),
    )
    example = images[:1] if "conv" in METHODS[method] else None
    apply_spectral_norm(model, example_input=example, **METHODS[method])

    start = time.perf_counter()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in trange(steps, desc="Training"):
        chosen = torch.randint(4000, (64,))
        handicap = math.sqrt(2) * radius * nn.functional.one_hot(labels[chosen], 10)
        optimizer.zero_grad()
        logits = 4 * (model(images[chosen]) - handicap)
        nn.functional.cross_entropy(logits, labels[chosen]).backward()
        optimizer.step()
        schedule.step()
    plain = certify(model.eval(), images[:1])
    seconds = time.perf_counter() - start

    images, labels = images[4000:], labels[4000:]
    bound, lead = lipschitz_bound(plain, images[:1]), margins(plain(images), labels)
    certified = lead > math.sqrt(2) * bound * radius
    broken = attack(plain, images, labels, radius)
    if (certified & broken).any():
        raise SystemExit("The attack broke a certificate.")
    correct = {
        "Accuracy as trained": margins(model(images), labels) > 0,
        "Accuracy after certify": lead > 0,
        "Accuracy under attack": ~broken,
        "Certified accuracy": certified,
    }
    shares = {name: found.float().mean().item() for name, found in correct.items()}
    return {"Seconds to train and certify": seconds, "Lipschitz bound": bound, **shares}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--method", choices=METHODS, default="certified", help="of training")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--radius", type=float, default=0.5, help="2-norm, for pixels in [0, 1]")
    args = parser.parse_args(argv)
    for name, value in run(args.method, args.steps, args.radius).items():
        print(f"{name} {value:.3f}")


if __name__ == "__main__":
    main()
