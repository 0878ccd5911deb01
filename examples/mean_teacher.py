"""Train a mean teacher (Tarvainen and Valpola, 2017) on MNIST with ten labels for each digit."""

from __future__ import annotations

import argparse
import copy
import math

import digits
import torch
from torch import Tensor, nn
from torch.nn import functional

from normparam import ModelAverage, schedules


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in ((1, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64, 1)):
        layers += [nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(0.3), nn.Linear(64 * 4 * 4, 10))


def distorted(images: Tensor, amount: float) -> Tensor:
    """Each image under its own random affine map."""
    maps = torch.eye(2, 3) + amount * (2 * torch.rand(len(images), 2, 3) - 1)
    grid = functional.affine_grid(maps, list(images.shape), align_corners=False)
    return functional.grid_sample(images, grid, align_corners=False)


def train(images: Tensor, labels: Tensor, steps: int, taught: bool) -> tuple[nn.Module, nn.Module]:
    """The student and its teacher. Unless it is `taught`, the student sees labelled digits only."""
    torch.manual_seed(0)
    known = torch.cat([(labels == digit).nonzero()[:10, 0] for digit in range(10)])
    student = network()
    teacher = copy.deepcopy(student)  # it stays in train mode, with statistics of its own
    optimizer = torch.optim.Adam(student.parameters(), 3e-3)
    average = ModelAverage(student, schedules.ramp(0.99), start_iteration=0)
    average.attach(optimizer)
    average.add_teacher(teacher)
    for step in range(steps):
        chosen = known[torch.randint(len(known), (32,))]
        loss = functional.cross_entropy(student(distorted(images[chosen], 0.25)), labels[chosen])
        if taught:
            unlabelled = images[torch.randint(len(images), (96,))]
            with torch.no_grad():
                wanted = teacher(distorted(unlabelled, 0.1)).softmax(1)
            found = student(distorted(unlabelled, 0.25)).softmax(1)
            ramp = math.exp(-5 * max(1 - 3 * step / steps, 0) ** 2)
            loss = loss + 30 * ramp * functional.mse_loss(found, wanted)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return student, teacher


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    args = parser.parse_args(argv)
    images, labels = digits.load()
    baseline, _ = train(images[:4000], labels[:4000], args.steps, taught=False)
    student, teacher = train(images[:4000], labels[:4000], args.steps, taught=True)
    for name, model in {"Labels only": baseline, "Student": student, "Teacher": teacher}.items():
        with torch.no_grad():
            right = model.eval()(images[4000:]).argmax(1) == labels[4000:]
        print(f"{name}: accuracy {right.float().mean():.3f} on 1,000 held-out digits")


if __name__ == "__main__":
    main()
