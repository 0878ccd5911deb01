"""Independent answers, and the small models and loops that the tests share."""

import copy
import importlib
import io
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

from normparam import SN, apply_spectral_norm


def wide(tensor):
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def sigma(weight, dim=0):
    """The largest singular value, by numpy in float64."""
    array = np.moveaxis(wide(weight).resolve_conj().numpy(), dim, 0)
    return float(np.linalg.svd(array.reshape(len(array), -1), compute_uv=False)[0])


def by_svd(weight, dim=0):
    """The normalized weight, differentiable through torch's SVD."""
    return weight / torch.linalg.svdvals(weight.movedim(dim, 0).flatten(1))[0]


def operator_norm(conv, sizes):
    """The norm of a convolution layer's dense Jacobian, with the kernel that it applies."""
    twin = type(conv).__mro__[1] if hasattr(conv, "parametrizations") else type(conv)
    names = ["kernel_size", "stride", "padding", "dilation", "groups", "padding_mode"]
    options = {name: getattr(conv, name) for name in names + ["output_padding"] * conv.transposed}
    plain = twin(conv.in_channels, conv.out_channels, bias=False, dtype=torch.float64, **options)
    basis = torch.eye(conv.in_channels * int(np.prod(sizes)), dtype=torch.float64)
    with torch.no_grad():
        plain.weight.copy_(conv.weight)
        return sigma(plain(basis.reshape(-1, conv.in_channels, *sizes)))


def normed(layer, name="weight", **options):
    return register_parametrization(layer, name, SN(**options))


def link(layer, name="weight", index=0):
    return layer.parametrizations[name][index]


def raw(layer, name="weight"):
    return layer.parametrizations[name].original


def plain_mlp(width=24, seed=0):
    torch.manual_seed(seed)
    layers = [nn.Linear(10, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(width, 3))


def mlp(width=24, seed=0, **options):
    model = plain_mlp(width, seed)
    apply_spectral_norm(model, **options)
    return model


def worst(model):
    return max(sigma(layer.weight) for layer in model.modules() if isinstance(layer, nn.Linear))


def batch(step, size=16):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(size, 10, generator=generator)
    return x, 3 * x[:, :3] * x[:, 3:6].sign()


def loss_of(model, step, dtype=torch.float32):
    x, y = batch(step)
    return (model(x.to(dtype)) - y.to(dtype)).square().mean()


def train(model, steps, optimizer=None, start=0, after=None):
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(start, start + steps):
        optimizer.zero_grad()
        loss_of(model, step).backward()
        optimizer.step()
        if after:
            after()
    return optimizer


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def through_torch(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def assert_same_layers(first, second, atol=1e-5):
    """Equal parameters and applied weights. Trailing vectors may differ without any effect."""
    close = {"atol": atol, "rtol": 0}
    torch.testing.assert_close(list(first.parameters()), list(second.parameters()), **close)
    for a, b in zip(first.modules(), second.modules(), strict=True):
        for name in getattr(a, "parametrizations", ()):
            torch.testing.assert_close(getattr(a, name), getattr(b, name), **close)


def replicate(model, count=2):
    """torch's real `replicate`, with only the broadcast replaced by copies on the CPU."""
    module = importlib.import_module("torch.nn.parallel.replicate")

    def broadcast(tensors, devices, detach=False):
        return [[(t.detach() if detach else t).clone() for t in tensors] for _ in devices]

    with mock.patch.object(module, "_broadcast_coalesced_reshape", broadcast):
        return module.replicate(model, list(range(count)))


def data_parallel(model, x, count=2, pick=lambda output: output):
    with ThreadPoolExecutor(count) as pool:
        outputs = pool.map(lambda r, part: pick(r(part)), replicate(model, count), x.chunk(count))
        return torch.cat(list(outputs))
