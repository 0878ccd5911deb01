"""What a GPU would show, on stand-ins: kernels, host reads, TF32, graph replay and placement."""

import copy
from unittest import mock

import pytest
import torch
from kinds import build, images, objective
from oracles import (
    assert_same,
    link,
    loss_of,
    mlp,
    normed,
    operator_norm,
    raw,
    sigma,
    snapshot,
    train,
    worst,
)
from standins import NoFloat64, Reduced, Tape
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.parametrize import register_parametrization

from benchmarks import counts
from benchmarks.counting import Count
from benchmarks.workloads import WRAPS
from normparam import ConvSpectralNorm, advance, apply_spectral_norm
from normparam.checkpoints import fold_state_dict, to_torch_layout
from normparam.linalg import batched

pytestmark = pytest.mark.usefixtures("alone")


@pytest.mark.parametrize(
    ("case", "kernels", "traffic"),
    [
        ("Linear", 1.0, 0.7),
        ("Conv2d", 1.0, 0.7),
        ("Linear, batch 1024", 1.0, 1.0),
        ("Linear, bfloat16", 1.25, 2.0),
        ("Conv2d, channels_last", 1.25, 1.0),
    ],
)
def test_a_step_against_torchs(case, kernels, traffic):
    plain, theirs, ours = (
        counts.count_step(counts.CASES[case], WRAPS[name])
        for name in ("none", "parametrization", "ours")
    )
    assert ours.kernels - plain.kernels <= kernels * (theirs.kernels - plain.kernels)
    assert ours.bytes - plain.bytes <= traffic * (theirs.bytes - plain.bytes)
    assert ours.host_reads == 0


def test_an_eval_forward_is_short():
    assert counts.count_eval(WRAPS["ours"]) <= 12


@pytest.mark.parametrize("loop", counts.LOOPS)
def test_one_advance_a_step(loop):
    assert 1 <= counts.advances_per_step(loop) <= 1.25


@pytest.mark.parametrize("kind", ["power", "learnable clip", "certified", "conv power"])
def test_training_reads_nothing_on_the_host(kind):
    model = build(kind)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with Count() as count:
        objective(model(images(0))).backward()
        optimizer.step()
    assert count.host_reads == 0


def test_eval_reads_the_device_once_and_names_each_stale_layer():
    model = nn.Sequential(mlp(), nn.Sequential(*(mlp(n, auto_advance=False) for n in (80, 100))))
    raw(model[1][1][2]).data.normal_()
    raw(model[1][0][2]).data.normal_()
    tolist = mock.Mock(wraps=torch.Tensor.tolist)
    with (
        mock.patch.object(torch.Tensor, "tolist", lambda tensor: tolist(tensor)),
        Count() as count,
        pytest.warns(UserWarning, match="2.weight") as caught,
    ):
        model.eval()
    assert (tolist.call_count + count.host_reads, len(caught)) == (1, 2)


def trained_spectrum(size):
    left, right = (torch.linalg.qr(torch.randn(size, size)).Q for _ in range(2))
    return left * torch.linspace(1, 0.5, size) @ right


@pytest.mark.parametrize("size", [64, 200, 256, 400])
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(("bits", "tolerance"), [(10, 2e-3), (7, 1e-2)])
def test_wrapping_under_reduced_products(size, flat, bits, tolerance):
    layer = nn.Linear(size, size)
    if flat:
        layer.weight.data = trained_spectrum(size)
    before = layer.weight.detach().clone()
    with Reduced(bits):
        unit = normed(copy.deepcopy(layer)).weight
        kept = normed(layer, target="current").weight
    assert sigma(unit) == pytest.approx(1, abs=tolerance)
    torch.testing.assert_close(kept, before, rtol=tolerance, atol=0)


def test_training_under_tf32():
    with Reduced():
        model = mlp(200)
        train(model, 40)
    assert worst(model) == pytest.approx(1, abs=5e-3)


@pytest.mark.parametrize("matmul", [False, True])
def test_a_convolution_converges_quietly_under_tf32(matmul):
    with Reduced(matmul=matmul):
        conv = nn.Conv2d(6, 6, 3, padding=1)
        register_parametrization(conv, "weight", ConvSpectralNorm(8, method="power"))
    assert operator_norm(conv, (8, 8)) == pytest.approx(1, abs=2e-3)


def test_a_replayed_step_trains_as_the_eager_one():
    def step(model, optimizer):
        optimizer.zero_grad(set_to_none=False)
        model(x).sub(1).square().mean().backward()
        optimizer.step()

    x, runs = torch.randn(8, 10), []
    for model in (mlp(80), mlp(80)):
        runs.append((model, torch.optim.SGD(model.parameters(), 0.1)))
        step(*runs[-1])
    with Tape() as graph:
        step(*runs[0])
    for _ in range(9):
        graph.replay()
    for _ in range(10):
        step(*runs[1])
    torch.testing.assert_close(snapshot(runs[0][0]), snapshot(runs[1][0]))


def test_the_stand_in_refuses_float64():
    weight = torch.ones(2)
    with NoFloat64([weight]):
        assert weight.cpu().double().sum() == 2
        with pytest.raises(TypeError, match="has none"):
            (weight * 2).double()


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_torchs_checkpoints_load_with_no_float64(wrap):
    theirs, ours = wrap(nn.Linear(300, 200)).eval(), normed(nn.Linear(300, 200))
    for _ in range(30):
        theirs.train()(torch.ones(300))
    state = snapshot(theirs.eval())
    with NoFloat64([*state.values(), *ours.parameters(), *ours.buffers()]):
        ours.load_state_dict(state)
        folded = fold_state_dict(to_torch_layout(ours.state_dict()))
    torch.testing.assert_close(ours(torch.ones(300)), theirs(torch.ones(300)))
    torch.testing.assert_close(folded["weight"], ours.weight)


def test_state_on_another_device_is_brought_to_the_weight():
    """The meta device stands in for a second one. It refuses to mix with the CPU."""
    layer = normed(nn.Linear(80, 90))
    norm, weight = link(layer), raw(layer).detach().to("meta")
    (state,) = batched.next_states([batched.Job(norm.spec, weight, norm.state(), moderate=True)])
    assert [(new.device, new.shape) for new in state] == [
        (weight.device, old.shape) for old in norm.state()
    ]
    assert norm(weight).is_meta


@pytest.mark.parametrize("scale", [1e-33, 1e-20, 1e20, 1e38])
@pytest.mark.parametrize("size", [5, 250])
def test_extreme_scales_wrap_and_advance(scale, size):
    layer = nn.Linear(size, size)
    layer.weight.data.uniform_(-1, 1).mul_(scale)
    normed(layer)
    assert sigma(layer.weight) == pytest.approx(1, abs=1e-4)
    for _ in range(10):
        raw(layer).data.lerp_(torch.rand(size, size) * scale, 0.03)
        advance(layer)
    assert sigma(layer.weight) == pytest.approx(1, abs=1e-3)


def test_a_weight_that_outgrows_float32s_squares_is_loud_until_converged():
    layer = normed(nn.Linear(9, 9))
    raw(layer).data.mul_(1e25)
    assert layer.weight.isnan().all()
    advance(layer, converge=True)
    assert sigma(layer.weight) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("width", [12, 100])
@pytest.mark.parametrize("budget", [2**26, 15000])
def test_stacked_and_split_groups_advance_as_single_layers_do(width, budget):
    layers = nn.ModuleList(nn.Linear(width + 5, width, dtype=torch.bfloat16) for _ in range(9))
    apply_spectral_norm(layers)
    for layer in layers[1:]:
        raw(layer).data.add_(0.01 * torch.randn_like(raw(layer)))
    singles, still = copy.deepcopy(layers), snapshot(layers[0])
    with mock.patch.object(batched, "_COPIED", budget):
        advance(layers)
    for layer in singles:
        advance(layer)
    assert_same(snapshot(layers[0]), still)
    torch.testing.assert_close(snapshot(layers), snapshot(singles), atol=1e-3, rtol=0)


def test_a_model_first_run_in_inference_mode_still_trains():
    model = mlp(73)
    with torch.inference_mode():
        loss_of(model, 0)
        advance(model)
    train(model, 3)
    assert worst(model) < 1.001
