"""An MNIST classifier with certified robust accuracy, checked by a gradient attack.

If the logits are L-Lipschitz, no change to the image shorter than margin / (sqrt(2) L) can alter
the prediction (Tsuzuku et al., 2018).
"""

from __future__ import annotations

import argparse
import math

import digits
import torch
from torch import Tensor, nn
from tqdm import trange

from normparam import apply_spectral_norm, fold, lipschitz_bound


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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--radius", type=float, default=0.5, help="2-norm, for pixels in [0, 1]")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    images, labels = digits.load()

    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 4, 2, 1), Abs(), nn.Conv2d(8, 16, 4, 2, 1), Abs(), nn.Flatten()),
        *(nn.Linear(16 * 7 * 7, 64), Abs(), nn.Linear(64, 10)),
    )
    apply_spectral_norm(model, conv="operator", method="certified", example_input=images[:1])

    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    for _ in trange(args.steps, desc="Training"):
        chosen = torch.randint(4000, (64,))
        handicap = math.sqrt(2) * args.radius * nn.functional.one_hot(labels[chosen], 10)
        optimizer.zero_grad()
        logits = 4 * (model(images[chosen]) - handicap)
        nn.functional.cross_entropy(logits, labels[chosen]).backward()
        optimizer.step()
        schedule.step()

    plain, images, labels = fold(model).eval(), images[4000:], labels[4000:]
    bound, lead = lipschitz_bound(plain, images[:1]), margins(plain(images), labels)
    certified = lead > math.sqrt(2) * bound * args.radius
    broken = attack(plain, images, labels, args.radius)
    counter_examples = int((certified & broken).sum())
    print(
        f"Lipschitz bound {bound:.4f}. Held-out accuracy {(lead > 0).float().mean():.3f}; "
        f"at radius {args.radius}, under attack {(~broken).float().mean():.3f}, certified "
        f"{certified.float().mean():.3f}. Counter-examples: {counter_examples}"
    )
    if counter_examples:
        raise SystemExit("The attack broke a certificate.")


if __name__ == "__main__":
    main()
