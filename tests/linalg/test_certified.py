"""Certified and convolution norms, against the dense Jacobian's float64 SVD."""

import math

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracles import assert_same, link, normed, operator_norm, raw, sigma, snapshot
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

from normparam import ConvSpectralNorm, advance
from normparam.checkpoints import fold_state_dict

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def conv_normed(conv, *arguments, **options):
    return register_parametrization(conv, "weight", ConvSpectralNorm(*arguments, **options))


@st.composite
def convolutions(draw, dtypes=(torch.float32, torch.float64)):
    """A layer and an input size that it accepts."""
    count = draw(st.sampled_from([1, 1, 2, 2, 3]))

    def axes(least, most):
        return tuple(draw(st.integers(least, most)) for _ in range(count))

    groups = draw(st.integers(1, 2))
    channels = [groups * draw(st.integers(1, 2)) for _ in range(2)]
    kernel, sizes = axes(1, (5, 4, 3)[count - 1]), axes(1, (40, 9, 4)[count - 1])
    options = {
        "stride": axes(1, 3),
        "dilation": axes(1, 3),
        "padding": axes(0, 3),
        "groups": groups,
    }
    if transposed := draw(st.booleans()):
        limits = zip(options["stride"], options["dilation"], strict=True)
        options["output_padding"] = tuple(draw(st.integers(0, max(pair) - 1)) for pair in limits)
    else:
        options["padding_mode"] = draw(
            st.sampled_from(["zeros", "circular", "reflect", "replicate"])
        )
        if draw(st.integers(0, 3)) == 0:
            options.update(stride=1, padding=draw(st.sampled_from(["same", "valid"])))
    torch.manual_seed(draw(st.integers(0, 999)))
    conv = getattr(nn, f"Conv{'Transpose' * transposed}{count}d")(*channels, kernel, **options)
    try:
        assume(conv(torch.zeros(1, channels[0], *sizes)).numel())
    except RuntimeError:
        assume(False)
    # Coherent kernels come nearest to the bound; one that peaks between grid points, too.
    shape, waves = (
        draw(st.sampled_from(["random", "ones", "signs", "wave"])),
        torch.arange(kernel[-1]),
    )
    values = {
        "random": conv.weight,
        "ones": 1,
        "signs": conv.weight.sign(),
        "wave": (waves * 1.3 + 0.4).cos(),
    }
    conv.weight.data.copy_(torch.as_tensor(values[shape]) * draw(st.sampled_from([1e-3, 1, 1e3])))
    return conv.to(draw(st.sampled_from(dtypes))), sizes


@settings(max_examples=3 * settings().max_examples)
@given(convolutions((torch.float16, torch.bfloat16, torch.float32, torch.float64)), st.booleans())
def test_no_convolution_exceeds_its_target(case, sized):
    conv, sizes = case
    conv_normed(conv, sizes if sized else None, 0.7)
    assert operator_norm(conv, sizes) <= 0.7


@given(convolutions())
def test_the_power_method_finds_the_operators_norm(case):
    conv, sizes = case
    assume(operator_norm(conv, sizes) > 1e-6)
    conv_normed(conv, sizes, 0.7, method="power")
    assert operator_norm(conv, sizes) == pytest.approx(0.7, rel=1e-4)
    assert_same(fold_state_dict(conv.state_dict())["weight"], conv.weight)


def hostile_steps(layer, x, norm, steps=12):
    """Train the layer to be as steep as it can, and yield its norm after each step."""
    optimizer = torch.optim.Adam([*layer.parameters(), x.requires_grad_()], 0.3)
    for _ in range(steps):
        optimizer.zero_grad()
        (-(layer(x) - layer(0 * x)).square().sum() / x.square().sum()).backward()
        optimizer.step()
        yield norm()


@settings(max_examples=settings().max_examples // 4)
@given(convolutions((torch.float32,)), st.booleans())
def test_hostile_training_cannot_break_a_convolutions_certificate(case, sized):
    conv, sizes = case
    conv_normed(conv, sizes if sized else None)
    x = torch.randn(1, conv.in_channels, *sizes)
    assert max(hostile_steps(conv, x, lambda: operator_norm(conv, sizes), 6)) <= 1


@pytest.mark.parametrize(
    "init", [nn.init.eye_, nn.init.orthogonal_, nn.init.ones_, nn.init.normal_]
)
def test_hostile_training_cannot_break_a_matrixs_certificate(init):
    layer = nn.Linear(96, 80)
    init(layer.weight)
    normed(layer, method="certified")
    assert 0.99 <= sigma(layer.weight) <= 1
    norms = list(hostile_steps(layer, torch.randn(200, 96), lambda: sigma(layer.weight)))
    assert 0.99 <= min(norms) <= max(norms) <= 1


@pytest.mark.parametrize("size", [1, 2, 61, 256, 700])
def test_a_flat_spectrum_reaches_99_percent_with_finite_gradients(size):
    layer = nn.Linear(size, size)
    nn.init.eye_(layer.weight)
    normed(layer, method="certified").weight.square().sum().backward()
    assert 0.99 <= sigma(layer.weight) <= 1
    assert raw(layer).grad.isfinite().all()
    assert list(dict(link(layer).named_buffers())) == ["target", "_extra_state"]


@pytest.mark.parametrize(("size", "declared"), [(16, 16), (16, None), (36, 36)])
@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("kernel", ["random", "ones", "identity", "corners"])
def test_a_3x3_convolution_reaches_95_percent(size, declared, stride, kernel):
    channels = 3 if size == 16 else 1
    conv = nn.Conv2d(channels, channels, 3, stride, 1)
    if kernel == "identity":
        nn.init.dirac_(conv.weight)
    elif kernel != "random":
        conv.weight.data.fill_(1)
        conv.weight.data[..., 1, :] = conv.weight.data[..., 1] = kernel == "ones"
    conv_normed(conv, declared).weight.square().sum().backward()
    assert 0.95 <= operator_norm(conv, (size, size)) <= 1
    assert raw(conv).grad.isfinite().all()


def test_ruling_out_frequencies_keeps_the_loudest():
    """With this many channels the grid is searched in chunks. The oracle is an FFT and an SVD."""
    conv = nn.Conv2d(128, 128, 3, padding=1, padding_mode="circular")
    conv_normed(conv, 10)
    response = torch.fft.fft2(conv.weight.detach().double(), (10, 10)).permute(2, 3, 0, 1)
    assert 0.99 <= torch.linalg.svdvals(response).max() <= 1


@pytest.mark.parametrize("method", ["certified", "power"])
def test_gradients(method):
    conv = conv_normed(nn.Conv2d(2, 2, 3, 2, 1, padding_mode="reflect").double(), 5, method=method)
    weight = raw(conv).detach().requires_grad_()
    assert torch.autograd.gradcheck(link(conv), weight)
    assert torch.autograd.gradgradcheck(link(conv), weight)


@pytest.mark.parametrize("method", ["certified", "power"])
def test_clip_current_and_zero(method):
    for options in ({"target": 50.0, "clip": True}, {"target": "current"}):
        conv = nn.Conv1d(2, 3, 3)
        before = conv.weight.detach().clone()
        torch.testing.assert_close(conv_normed(conv, 9, method=method, **options).weight, before)
    conv.weight = 0 * before
    conv(torch.ones(1, 2, 9)).sum().backward()
    assert not conv.weight.any()
    assert 0 < raw(conv).grad.abs().max() < 100


def test_the_power_method_follows_training():
    conv = conv_normed(nn.Conv2d(3, 4, 3, padding=1), 8, method="power")
    optimizer, x = torch.optim.Adam(conv.parameters(), 1e-3), torch.randn(16, 3, 8, 8)
    for _ in range(100):
        optimizer.zero_grad()
        (conv(x)[:, :3] - 2 * x).square().mean().backward()
        optimizer.step()
    assert 1 - 1e-5 < operator_norm(conv, (8, 8)) < 1.03
    advance(conv, converge=True)
    assert operator_norm(conv, (8, 8)) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("mode", "size"), [("zeros", (8, 9)), ("circular", (8, 7)), ("reflect", (3, 8))]
)
def test_a_size_that_the_certificate_does_not_cover_raises(mode, size):
    conv = conv_normed(nn.Conv2d(1, 1, 3, padding=1, padding_mode=mode), 8)
    with pytest.raises(ValueError, match=r"input_size=\(8, 8\)"):
        conv(torch.ones(1, *size))


@given(convolutions(), st.integers(1, 5))
def test_a_larger_declared_size_covers_a_zero_padded_smaller_one(case, extra):
    conv, sizes = case
    assume(conv.padding_mode == "zeros")
    conv_normed(conv, [size + extra for size in sizes])
    conv(torch.ones(1, conv.in_channels, *sizes, dtype=conv.bias.dtype))
    assert operator_norm(conv, sizes) <= 1


def test_output_size_is_covered_by_the_certificate_alone():
    x = torch.ones(1, 1, 4)
    assert conv_normed(nn.ConvTranspose1d(1, 1, 3, 2), 4)(x, [10]).shape == (1, 1, 10)
    with pytest.raises(ValueError, match="output_padding"):
        conv_normed(nn.ConvTranspose1d(1, 1, 3, 2), 4, method="power")(x, output_size=[10])


class Upsampling(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.repeat_interleave(2, -1))


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (nn.Linear(2, 2), {}, "Use SpectralNorm"),
        (Upsampling(1, 1, 1), {}, "own forward"),
        (nn.Conv2d(1, 1, 3), {"input_size": (1, 8, 8)}, "2 spatial sizes"),
        (nn.Conv2d(1, 1, 3), {"input_size": 2}, "too small"),
        (nn.Conv2d(1, 1, 3), {"input_size": 0}, "input_size"),
        (nn.Conv2d(1, 1, 3), {"method": "power"}, "Pass input_size"),
        (nn.Conv2d(1, 1, 3), {"target": math.inf}, "positive"),
        (normed(nn.Conv2d(1, 1, 3)), {}, "already"),
    ],
)
def test_bad_input_changes_nothing(layer, options, message):
    before = snapshot(layer)
    with pytest.raises((ValueError, TypeError), match=message):
        conv_normed(layer, **options)
    assert_same(snapshot(layer), before)
