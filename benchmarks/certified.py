"""Tightness and cost of the certified norms, beside deel-torchlip's layers and a dense SVD."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from deel import torchlip
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from benchmarks.harness import Setup, interleave, peak_bytes, spread, table
from normparam import ConvSpectralNorm, spectral_norm


class BySVD(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight / torch.linalg.svdvals(weight)[0]


def _derive(layer: nn.Module) -> None:
    """The weight and its gradient, which is all that a norm adds to a step."""
    weight = layer.weight
    weight.backward(weight.detach())
    layer.zero_grad()


def _rows(
    setup: Setup,
    layers: dict[str, nn.Module],
    norm: Callable[[Tensor], float],
    beside: dict[str, Callable[[], object]] | None = None,
) -> list[list[str]]:
    runs = {
        name: functools.partial(_derive, layer.to(setup.device)) for name, layer in layers.items()
    } | (beside or {})
    times = interleave(setup, runs, 15)
    return [
        [
            name,
            f"{norm(layers[name].weight.detach().cpu().double()):.4f}" if name in layers else "",
            spread(times[name]),
            f"{peak_bytes(setup, run) / 2**20:.0f}",
        ]
        for name, run in runs.items()
    ]


def _conv_norm(kernel: Tensor, size: int) -> float:
    """At a zero-padded size, by ARPACK on the layer itself: a dense Jacobian would not fit."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    shape, kernel = (1, kernel.shape[1], size, size), kernel.float()

    def gram(vector: object) -> object:
        image = nn.functional.conv2d(torch.tensor(vector).float().view(shape), kernel, padding=1)
        return nn.functional.conv_transpose2d(image, kernel, padding=1).flatten().numpy()

    count = shape[1] * size * size
    return float(eigsh(LinearOperator((count, count), gram, dtype="f4"), 1, tol=1e-4)[0][0]) ** 0.5


def certified(setup: Setup) -> str:
    torch.manual_seed(0)
    width, headings = setup.pick(1024, 4), ["", "True norm", "Time (ms)", "Peak (MiB)"]
    linear = functools.partial(nn.Linear, width, width)
    flat = linear()
    nn.init.orthogonal_(flat.weight)
    matrices = {
        "certified": spectral_norm(linear(), method="certified"),
        "certified, flat spectrum": spectral_norm(flat, method="certified"),
        "dense SVD": register_parametrization(linear(), "weight", BySVD()),
        "torchlip SpectralLinear": torchlip.SpectralLinear(width, width),
    }
    rows = _rows(setup, matrices, lambda weight: float(torch.linalg.svdvals(weight)[0]))
    text = table(f"Certified: a {width} x {width} matrix", headings, rows)

    width = setup.pick(128, 4)

    def conv(*arguments: object, **options: object) -> nn.Module:
        layer = nn.Conv2d(width, width, 3, padding=1)
        return register_parametrization(layer, "weight", ConvSpectralNorm(*arguments, **options))

    convs = {
        "certified for 16 x 16, `slack=0.07`": conv(16, slack=0.07),
        "the same, identity kernel": conv(16, slack=0.07),
        "certified for 16 x 16": conv(16),
        "certified for every size": conv(),
        "power, 16 x 16 (without its advance)": conv(16, method="power"),
        "torchlip SpectralConv2d": torchlip.SpectralConv2d(width, width, 3, padding=1),
        "`SN()` on the flattened kernel": spectral_norm(nn.Conv2d(width, width, 3, padding=1)),
    }
    nn.init.dirac_(convs["the same, identity kernel"].weight)
    own = nn.Conv2d(width, width, 3, padding=1, device=setup.device)
    x = torch.randn(64, width, 16, 16, device=setup.device, requires_grad=True)
    step = {"the layer's own forward and backward, batch 64": lambda: own(x).sum().backward()}
    rows = _rows(setup, convs, functools.partial(_conv_norm, size=16), step)
    title = f"Certified: a 3 x 3 convolution of {width} channels, measured at 16 x 16"
    return f"{text}\n{table(title, headings, rows)}"
