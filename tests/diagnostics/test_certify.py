import math
import pickle

import pytest
import torch
from convolutions import DTYPES, convolutions
from hypothesis import assume, given
from hypothesis import strategies as st
from oracles import assert_same, mlp, normed, operator_norm, raw, sigma, snapshot, train
from standins import Tape
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.parametrize import register_parametrization

from normparam import (
    ConvSpectralNorm,
    NormparamWarning,
    ScaledLR,
    apply_spectral_norm,
    certify,
    lipschitz_bound,
)
from normparam.linalg.conv import grams
from normparam.spectral.conv_norm import geometry_of

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
METHODS = [{}, {"method": "certified"}, {"conv": "operator"}]
METHODS += [{"conv": "operator", "method": "power"}, {"conv": "operator", "slack": 0.3}]


@given(convolutions(DTYPES), st.sampled_from(METHODS))
def test_any_convolution_ends_just_under_its_target(case, options):
    conv, sizes = case
    assume(operator_norm(conv, sizes) > 1e-5)
    x = torch.ones(1, conv.in_channels, *sizes, dtype=conv.weight.dtype)
    example = {"example_input": x} if options.get("method") == "power" else {}
    apply_spectral_norm(conv, target=0.75, **options, **example)
    assert 0.9 * 0.75 <= operator_norm(certify(conv, x), sizes) <= 0.75


@pytest.mark.parametrize("dtype", [*DTYPES, torch.complex64])
@pytest.mark.parametrize("init", [nn.init.eye_, nn.init.ones_, nn.init.normal_])
def test_stale_state_and_rounding_do_not_break_a_matrixs_proof(dtype, init):
    layer = normed(nn.Linear(300, 260, dtype=dtype), auto_advance=False)
    raw(layer).data.copy_(init(torch.empty(260, 300)))
    assert 0.98 <= sigma(certify(layer, torch.ones(300, dtype=dtype)).weight) <= 1


def test_the_copy_is_plain_and_the_model_is_untouched():
    model, x = mlp(), torch.randn(4, 10)
    model.append(nn.BatchNorm1d(3)).append(nn.Linear(3, 3))
    train(model, 5)
    before = snapshot(model)
    plain = certify(nn.DataParallel(model), x)
    assert b"normparam" not in pickle.dumps(plain)
    assert_same(snapshot(model), before)
    assert_same(plain[5:].state_dict(), model[5:].state_dict())
    assert plain.training
    torch.testing.assert_close(plain[:5](x), model[:5](x), atol=1e-4, rtol=0)
    assert lipschitz_bound(plain[:5], x) <= 1


def test_each_kind_of_target():
    rnn = normed(nn.GRU(4, 6), "weight_hh_l0", chunks=3, target="current")
    normed(rnn, "weight_ih_l0", target=50.0, clip=True)
    plain = certify(rnn, (torch.ones(2, 4), torch.ones(1, 6)))
    assert_same(plain.weight_ih_l0, rnn.weight_ih_l0)
    targets = rnn.parametrizations.weight_hh_l0[0].target.tolist()
    for block, target in zip(plain.weight_hh_l0.chunk(3), targets, strict=True):
        assert 0.999 * target <= sigma(block) <= target
    gained = register_parametrization(normed(nn.Linear(4, 4)), "weight", ScaledLR())
    assert sigma(certify(gained, torch.ones(4)).weight) == pytest.approx(sigma(gained.weight), 1e-4)
    for wrap in (nn.utils.spectral_norm, parametrizations.spectral_norm):
        conv = certify(wrap(nn.Conv1d(2, 2, 3)), torch.ones(2, 9))
        assert 0.999 <= operator_norm(conv, [9]) <= 1


def test_a_certificate_that_is_tight_enough_is_left_alone():
    conv = register_parametrization(nn.Conv2d(2, 2, 3, padding=1), "weight", ConvSpectralNorm())
    assert_same(certify(conv, torch.ones(2, 16, 16)).weight, conv.weight)


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.idle = nn.ConvTranspose1d(1, 1, 3, 2, 1), nn.Conv1d(1, 1, 3)
        self.gates = nn.Conv1d(2, 4, 3, groups=2)

    def forward(self, x):
        return self.up(x[:1, :1], output_size=[2]), self.gates(input=x), self.gates(x[:, :3])


def test_every_use_of_a_convolution_is_covered():
    model = Twice()
    apply_spectral_norm(model, exclude="gates")
    normed(model.gates, chunks=2)
    plain = certify(model, torch.ones(2, 12))

    def norm(function, *shape):
        jacobian = torch.autograd.functional.jacobian(function, torch.ones(shape))
        return sigma(jacobian.flatten(0, 1))

    found = [norm(lambda x: plain.up(x, output_size=[2]), 1, 1), operator_norm(plain.idle, [200])]
    found += [norm(lambda x, at=at: plain.gates(x)[at : at + 2], 2, 12) for at in (0, 2)]
    assert 0.98 <= min(found) <= max(found) <= 1


def test_a_large_convolution_is_tight_or_says_so():
    x = torch.ones(1, 1, 96, 96)
    for mode in ("zeros", "reflect"):
        conv = nn.Conv2d(1, 1, 3, padding=1, padding_mode=mode)
        nn.init.ones_(conv.weight)
        if mode == "zeros":
            assert 0.98 <= certify(normed(conv), x).weight.sum() <= 1.001
        else:
            with pytest.warns(NormparamWarning, match=r"only 5\d% of it"):
                certify(normed(conv), x)


def test_a_loose_response_on_a_larger_input_is_written_out():
    conv = nn.Conv1d(1, 1, 3, padding=1, padding_mode="reflect")
    assert 0.999 <= operator_norm(certify(normed(conv), torch.ones(1, 1100)), [1100]) <= 1


class Padded(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.repeat(1, 2))


def test_what_cannot_be_proved_is_refused():
    broken = normed(nn.Linear(4, 4))
    raw(broken).data[0, 0] = torch.nan
    for model, message in [
        (nn.Linear(4, 4), "no spectral norm"),
        (broken, "not finite"),
        (normed(Padded(1, 1, 1)), "forward of its own"),
        (normed(nn.Conv1d(1, 1, 2), chunks=2, dim=2), "channel axis"),
        (register_parametrization(normed(nn.Linear(4, 4)), "weight", nn.Tanh()), "through Tanh"),
    ]:
        with pytest.raises(ValueError, match=message):
            certify(model, torch.ones(1, 4))


@given(convolutions([torch.float64]))
def test_the_gram_matrix_by_taps_has_the_jacobians_spectrum(case):
    conv, sizes = case
    basis = torch.eye(conv.in_channels * math.prod(sizes), dtype=torch.float64)
    conv.bias = None
    jacobian = conv(basis.view(-1, conv.in_channels, *sizes)).detach().flatten(1)
    found, _ = grams(conv.weight.detach(), geometry_of(conv, conv.kernel_size, sizes))
    expected = torch.linalg.svdvals(jacobian).square()
    values = torch.linalg.eigvalsh(found).flatten().sort(descending=True).values
    torch.testing.assert_close(values, expected, atol=1e-12 * float(expected[0]), rtol=0)


def test_certifying_a_wide_convolution_does_not_slide_it_over_every_input():
    conv, x = normed(nn.Conv2d(24, 24, 3, padding=1)), torch.ones(1, 24, 4, 4)
    with Tape() as graph:
        plain = certify(conv, x)
    slid = sum(len(args[0]) for func, args, *_ in graph.tape if "convolution" in func.name())
    assert slid < x.numel()
    assert 0.999 <= operator_norm(plain, (4, 4)) <= 1
