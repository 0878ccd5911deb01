"""Training loops in which no optimizer step follows each move of the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from normparam.weights.computed import computed_in

Loss = Callable[[], Tensor]


def hand_written_sgd(model: nn.Module, loss: Loss, rate: float = 0.02) -> Iterator[None]:
    for _ in range(200):
        model.zero_grad()
        loss().backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= rate * parameter.grad
        yield


def lbfgs(model: nn.Module, loss: Loss) -> Iterator[None]:
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=10, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        value = loss()
        value.backward()
        return value

    for _ in range(10):
        optimizer.step(closure)
        yield


def master_weights(model: nn.Module, loss: Loss) -> Iterator[None]:
    pairs = [(parameter, parameter.detach().clone()) for parameter in model.parameters()]
    optimizer = torch.optim.Adam([master for _, master in pairs], 3e-3)
    for _ in range(200):
        model.zero_grad()
        loss().backward()
        for parameter, master in pairs:
            master.grad = parameter.grad
        optimizer.step()
        for parameter, master in pairs:
            parameter.data.copy_(master)
        yield


LOOPS = {"hand-written SGD": hand_written_sgd, "LBFGS": lbfgs, "master weights": master_weights}


def peak_norm(
    loop: Callable[[nn.Module, Loss], Iterator[None]], normalize: Callable[[nn.Module], object]
) -> float:
    """The largest true norm that training applies, on a regression that wants a steeper model."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 16)
    )
    x = torch.randn(256, 32)
    y = x @ torch.randn(32, 16) / 2
    normalize(model)
    peak = 0.0
    for _ in loop(model, lambda: (model(x) - y).square().mean()):
        for layer in model[::2]:  # with the state as it stands, which `fold` would refresh
            weight = computed_in(layer)["weight"].compute().detach()
            peak = max(peak, torch.linalg.svdvals(weight.double())[0].item())
    return peak
