"""Writes the fixtures of a new format version: `python tests/stored.py tests/fixtures/v3`.

A released version's folder is never rewritten.
"""

import sys
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

from normparam import SN, ConvSpectralNorm, ModelAverage, ScaledLR, posthoc, schedules
from normparam.layers import CompactBilinearPooling, MultiScaleDiscriminator


def build():
    """Every parametrization and every schedule."""
    model = nn.Sequential(
        register_parametrization(nn.Conv1d(2, 3, 3), "weight", ConvSpectralNorm()),
        register_parametrization(
            nn.ConvTranspose1d(3, 2, 2), "weight", ConvSpectralNorm(4, method="power")
        ),
        nn.BatchNorm1d(2),
        register_parametrization(nn.Linear(5, 4), "weight", SN(2.0, method="certified")),
        register_parametrization(nn.Linear(4, 4), "weight", ScaledLR(0.5)),
        CompactBilinearPooling(4, 4, 3),
        register_parametrization(nn.GRU(3, 3), "weight_hh_l0", SN(0.5, clip=True, learnable=True)),
    )
    register_parametrization(model[4], "weight", SN("current"))
    betas = [schedules.power_function(0.05), schedules.power_function(0.1), 0.5, schedules.equal()]
    betas += [
        schedules.ramp(),
        schedules.warmup(),
        schedules.half_life(2),
        schedules.bias_corrected(0.9),
    ]
    return ModelAverage(model, betas, 1)


def step(average, x):
    average.train().zero_grad()
    average(x)[0].square().sum().backward()
    torch.optim.SGD(average.parameters(), 0.01).step()
    average.update_average()


def outputs(average, x):
    return torch.cat([average.eval()(x)[0][None], average.ensemble(x)[0]]).detach()


def stale_layers():
    model = nn.Sequential(nn.Linear(30, 20), nn.Linear(20, 40), nn.Linear(40, 40))
    register_parametrization(model[2], "weight", ScaledLR(0.5))
    for layer, options in zip(
        model, [{}, {"clip": True, "target": 3.0}, {"target": 2.0}], strict=True
    ):
        register_parametrization(layer, "weight", SN(**options))
    return model


def write_stale(folder):
    """Layers whose state does not fit their weights, so that the estimate's floor decides."""
    torch.manual_seed(0)
    model = stale_layers()
    for layer in model:
        layer.parametrizations.weight.original.data[0, 0] = 9
    torch.save((model, [layer.weight.detach() for layer in model]), folder / "stale.pt")
    safetensors.torch.save_file(model.state_dict(), folder / "stale.safetensors")


def later_options():
    """Those that version 1 lacked."""
    conv = register_parametrization(nn.Conv2d(2, 3, 3), "weight", ConvSpectralNorm(slack=0.07))
    stack = nn.Bilinear(3, 4, 2)
    gates = register_parametrization(nn.Linear(4, 6), "weight", SN("current", chunks=3))
    return nn.Sequential(conv, register_parametrization(stack, "weight", SN(chunks=2)), gates)


def write(folder):
    folder.mkdir()
    torch.manual_seed(0)
    model = later_options()
    weights = [layer.weight.detach().clone() for layer in model]
    torch.save((model, model.state_dict(), weights), folder / "options.pt")
    write_stale(folder)
    torch.manual_seed(0)
    average, x = build(), torch.randn(3, 2, 6)
    for number in range(1, 6):
        step(average, x)
        if number in (3, 5):
            posthoc.save_snapshot(average, folder / "snapshots")
    safetensors.torch.save_file(average.state_dict(), folder / "state.safetensors")
    discriminator = MultiScaleDiscriminator(1, 1, 1).eval()
    torch.save([average, discriminator], folder / "pickle.pt")
    expected = {"x": x, "outputs": outputs(average, x)}
    expected["scores"] = discriminator(torch.ones(1, 1, 6, 6))[0].detach()
    step(average, x)
    safetensors.torch.save_file(
        {**expected, "next": outputs(average, x)}, folder / "expected.safetensors"
    )


if __name__ == "__main__":
    write(Path(sys.argv[1]))
