"""Uses outside GANs: a neural ODE, a Wasserstein critic, and watching a transformer's norms."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torchdiffeq import odeint, odeint_adjoint
from transformers import AutoModel, GPT2Config, GPT2Model

from benchmarks.harness import Setup, interleave, spread, table
from benchmarks.workloads import WRAPS, Wrap, normalize
from normparam import NormMonitor

Move = Callable[[Tensor], Tensor]
_NAMES = {"hook": "torch's hook", "parametrization": "torch's parametrization", "ours": "ours"}


class Field(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 128), nn.Tanh(), nn.Linear(128, 128), nn.Tanh())
        self.net.append(nn.Linear(128, 16))

    def forward(self, _: Tensor, y: Tensor) -> Tensor:
        return self.net(y)


def adjoint_errors(wrap: Wrap, steps: int) -> list[float]:
    """At each training step, how far the adjoint's gradient is from backpropagation's."""
    torch.manual_seed(0)
    field, times = normalize(Field().double(), wrap), torch.tensor([0.0, 1.0]).double()
    parameters, errors = list(field.parameters()), []
    optimizer = torch.optim.Adam(parameters, 1e-2)
    for _ in range(steps):
        start, gradients = torch.randn(32, 16).double(), []
        before = [buffer.clone() for buffer in field.buffers()]
        for solve in (odeint, odeint_adjoint):
            for buffer, value in zip(field.buffers(), before, strict=True):
                buffer.copy_(value)
            optimizer.zero_grad()
            end = solve(field, start, times, method="rk4", options={"step_size": 0.1})[-1]
            (end - 2 * start.roll(1, 1)).square().mean().backward()
            gradients.append(torch.cat([parameter.grad.flatten() for parameter in parameters]))
        errors.append(float((gradients[1] - gradients[0]).norm() / gradients[0].norm()))
        optimizer.step()
    return errors


def ode(setup: Setup) -> str:
    names = {"none": "no norm", **_NAMES}
    found = {name: adjoint_errors(WRAPS[key], setup.pick(40, 1)) for key, name in names.items()}
    rows = [[k, f"{statistics.median(v):.1e}", f"{max(v):.1e}"] for k, v in found.items()]
    return table("Relative error of an ODE's adjoint gradient", ["", "Median", "Worst"], rows)


class MaxMin(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return torch.cat([a.maximum(b), a.minimum(b)], -1)


def distance_estimates(wrap: Wrap, size: int, move: Move, steps: int) -> list[float]:
    """A critic's estimates of the distance from a Gaussian to itself after each point's `move`."""
    torch.manual_seed(0)
    layers = [nn.Linear(size, 128), MaxMin(), nn.Linear(128, 128), MaxMin(), nn.Linear(128, 1)]
    critic = normalize(nn.Sequential(*layers), wrap)
    optimizer, estimates = torch.optim.Adam(critic.parameters(), 1e-2, (0.0, 0.9)), []
    for _ in range(steps):
        x = torch.randn(128, size)  # in pairs, so that no luck can take a true bound over 1
        moved, plain = critic(torch.cat([x + move(x) / size**0.5, x])).chunk(2)
        optimizer.zero_grad()
        (estimate := (moved - plain).mean()).neg().backward()
        optimizer.step()
        estimates.append(estimate.item())
    return estimates


def critic(setup: Setup) -> str:
    tasks = {
        "Shifted, 128 wide": (128, torch.ones_like),
        "Pushed off the axes, 4 wide": (4, torch.sign),
    }
    rows = []
    for (task, arguments), (key, name) in itertools.product(tasks.items(), _NAMES.items()):
        own = distance_estimates(WRAPS[key], *arguments, setup.pick(800, 1))
        figures = f"{statistics.median(own[-100:]):.3f}", f"{max(own):.3f}"
        rows.append([task, name, *figures, sum(estimate > 1 for estimate in own)])
    headings = ["Gaussian", "Norm", "Median of the last 100", "Highest", "Steps over 1"]
    return table("A critic's estimate of a distance of 1", headings, rows)


def _monitor_row(setup: Setup, model: nn.Module, exclude: list[str]) -> list[str]:
    start = setup.clock()
    monitor = NormMonitor(model, exclude=exclude)
    seconds = setup.clock() - start
    weights = {name: model.get_parameter(name) for name in monitor()}

    @torch.no_grad()
    def exact() -> list[Tensor]:
        return [torch.linalg.svdvals(weight)[0] for weight in weights.values()]

    runs = {
        "svd": exact,
        "logging": torch.no_grad()(monitor.__call__),
        "penalty": lambda: sum(monitor().values()).backward(),
    }
    times = interleave(setup, runs, 5)
    error = max(
        abs(a.item() / b.item() - 1) for a, b in zip(monitor().values(), exact(), strict=True)
    )
    return [str(len(weights)), *map(spread, times.values()), f"{seconds:.1f}", f"{error:.1e}"]


def monitor(setup: Setup) -> str:
    if setup.quick:
        model = GPT2Model(GPT2Config(vocab_size=9, n_positions=4, n_embd=8, n_layer=1, n_head=1))
    else:
        model = AutoModel.from_pretrained("distilbert/distilgpt2")
    rows = [_monitor_row(setup, model.to(setup.device), each) for each in (["w?e"], [])]
    headings = ["Matrices", "`svdvals` (ms)", "A call (ms)", "With backward (ms)"]
    return table("`NormMonitor` on distilgpt2", [*headings, "Building (s)", "Worst error"], rows)
