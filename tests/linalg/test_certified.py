"""Certified and convolution norms, against the dense Jacobian's float64 SVD."""

import copy
import math
from unittest import mock

import pytest
import torch
from convolutions import DTYPES, convolutions
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracles import assert_same, link, normed, operator_norm, raw, sigma, snapshot, wide
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

from normparam import ConvSpectralNorm, advance, certify, fold
from normparam.checkpoints import fold_state_dict
from normparam.linalg import conv_bound
from normparam.linalg.certified import exceeds

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def conv_normed(conv, *arguments, **options):
    return register_parametrization(conv, "weight", ConvSpectralNorm(*arguments, **options))


@settings(max_examples=3 * settings().max_examples)
@given(convolutions(DTYPES), st.booleans(), st.sampled_from([None, 0.1, 0.3]))
def test_no_convolution_exceeds_its_target(case, sized, slack):
    conv, sizes = case
    conv_normed(conv, sizes if sized else None, 0.7, slack=slack)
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
@given(convolutions((torch.float32,)), st.booleans(), st.sampled_from([None, 0.1]))
def test_hostile_training_cannot_break_a_convolutions_certificate(case, sized, slack):
    conv, sizes = case
    conv_normed(conv, sizes if sized else None, slack=slack)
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


def response(kernel, groups=1, size=96):
    """The largest singular value at any frequency, which is the norm on an endless input."""
    parts = torch.fft.rfft2(kernel.detach().double(), (size, size)).unflatten(0, (groups, -1))
    return float(torch.linalg.svdvals(parts.permute(0, 3, 4, 1, 2)).max())


@settings(max_examples=settings().max_examples // 3)
@given(st.data(), st.sampled_from([0.02, 0.07, 0.5]), st.booleans())
def test_a_slack_is_kept_and_a_captured_graph_agrees(data, slack, learnt):
    groups, *sizes = (data.draw(st.integers(1, most)) for most in (2, 3, 3, 3, 4))
    torch.manual_seed(data.draw(st.integers(0, 99)))
    conv = nn.Conv2d(groups * sizes[0], groups * sizes[1], sizes[2:], groups=groups)
    conv_normed(conv, slack=slack)
    if learnt:
        list(hostile_steps(conv, torch.randn(4, conv.in_channels, 9, 9), lambda: None, 3))
    assert 1 / (1 + slack) - 2e-3 <= response(conv.weight, groups) <= 1
    with mock.patch.object(conv_bound, "is_capturing", return_value=True):
        captured = conv.weight
    torch.testing.assert_close(captured, conv.weight)


def test_a_slack_with_many_channels_survives_saving_compiling_and_vmap():
    conv = conv_normed(nn.Conv2d(70, 80, 3), slack=0.07)
    assert 1 / 1.07 <= response(conv.weight, size=20) <= 1
    assert_same(fold_state_dict(conv.state_dict())["weight"], conv.weight)
    assert_same(copy.deepcopy(conv).weight, conv.weight)
    with pytest.raises(RuntimeError, match=r"slack=0\.07.*slack=None"):
        conv_normed(nn.Conv2d(70, 80, 3)).load_state_dict(conv.state_dict())
    torch.compiler.reset()
    compiled = torch.compile(link(conv), fullgraph=True, backend="aot_eager")
    for weight in (compiled(raw(conv)), torch.vmap(link(conv))(raw(conv)[None])[0]):
        torch.testing.assert_close(weight, conv.weight)


@pytest.mark.parametrize("size", [3, 70, 300])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_a_cholesky_proof_fails_just_under_the_norm(size, dtype):
    matrices = torch.randn(2, size, size + 1, dtype=dtype)
    matrices[1] *= 0.5 * sigma(matrices[0]) / sigma(matrices[1])
    grams, norm = matrices @ matrices.mH, torch.tensor(sigma(matrices[0]), dtype=torch.float64)
    assert exceeds(grams, norm * (1 + 1e-8)).tolist() == [False, False]
    assert exceeds(grams, norm).tolist() == [True, False]
    assert exceeds(grams * math.nan, norm).tolist() == [True, True]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize(("rows", "columns", "decay"), [(400, 420, 1), (9, 5, 1), (40, 40, 0.3)])
def test_the_matrix_bound_and_its_gradient_are_a_schatten_norms(dtype, rows, columns, decay):
    layer = nn.Linear(columns, rows, dtype=dtype)
    layer.weight.data.mul_(decay ** torch.arange(columns))
    weight = wide(layer.weight).clone().requires_grad_()
    normed(layer, method="certified")
    values = torch.linalg.svdvals(weight)
    order = next(2**n for n in range(2, 20) if math.log(len(values)) <= 0.008 * 2**n)
    expected = weight / (values[0] * torch.linalg.vector_norm(values / values[0], order))
    expected = expected / (1 + 2**-23)  # the allowance for a target in float32
    for each in (layer.weight, expected):
        each.backward(weight.detach().to(each.dtype) + 0.01)
    close = {"atol": 2e-5 if dtype is torch.float32 else 2e-7, "rtol": 0}
    torch.testing.assert_close(wide(layer.weight), expected.detach(), **close)
    torch.testing.assert_close(wide(raw(layer).grad), weight.grad, **close)


CHANGES = {"stride": (1, 1), "dilation": 2, "padding": (3, 3), "groups": 2, "transposed": True}
CHANGES |= {"padding_mode": "replicate", "_reversed_padding_repeated_twice": [2] * 4}


@pytest.mark.parametrize("options", [{}, {"method": "power"}, {"slack": 0.1}])
@pytest.mark.parametrize("name", CHANGES)
def test_a_certificate_does_not_outlive_the_layers_geometry(name, options):
    mode = "circular" if name[0] == "_" else "zeros"
    conv = conv_normed(nn.Conv2d(4, 4, 3, 3, 1, padding_mode=mode), 9, **options)
    x = torch.randn(1, 4, 9, 9)
    before = conv(x)
    with pytest.raises(ValueError, match="register it again"):
        setattr(conv, name, CHANGES[name])
    conv.stride = 3
    assert_same(conv(x), before)
    vars(conv)[name] = CHANGES[name]
    for use in (lambda: conv(x), lambda: fold(conv), lambda: certify(conv, x)):
        with pytest.raises(ValueError, match="register it again"):
            use()


def test_what_the_layer_really_does_is_what_is_certified():
    conv = nn.Conv2d(1, 1, 1, padding=2, padding_mode="replicate")
    conv.padding, conv.kernel_size = (0, 0), (5, 5)  # torch reads neither
    conv_normed(conv, 4)
    jacobian = torch.autograd.functional.jacobian(conv, torch.ones(1, 4, 4))
    assert sigma(jacobian.view(-1, 16)) <= 1
    conv = conv_normed(nn.Conv2d(1, 1, (1, 3), (1, 3)))
    raw(conv).data = raw(conv).data.mT
    with pytest.raises(ValueError, match="register it again"):
        conv(torch.ones(1, 9, 9))


@pytest.mark.parametrize("options", [{}, {"method": "power"}, {"slack": 0.1}])
def test_gradients(options):
    conv = conv_normed(nn.Conv2d(2, 2, 3, 2, 1, padding_mode="reflect").double(), 5, **options)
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
    power = conv_normed(nn.ConvTranspose1d(1, 1, 3, 2), 4, method="power")
    assert power(x, output_size=[9]).shape == (1, 1, 9)
    with pytest.raises(ValueError, match="says nothing of this call"):
        power(x, output_size=[10])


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
        (nn.Conv2d(1, 1, 3), {"slack": 0.001}, "0.02 to 1"),
        (nn.Conv2d(1, 1, 3), {"slack": 0.1, "method": "power", "input_size": 5}, "certificate"),
        (nn.Conv3d(1, 1, 7), {"slack": 0.02}, "larger slack"),
        (normed(nn.Conv2d(1, 1, 3)), {}, "already"),
    ],
)
def test_bad_input_changes_nothing(layer, options, message):
    before = snapshot(layer)
    with pytest.raises((ValueError, TypeError), match=message):
        conv_normed(layer, **options)
    assert_same(snapshot(layer), before)
