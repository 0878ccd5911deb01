"""What a GPU would show, on stand-ins: kernels, host reads, TF32, graph replay and placement."""

import copy
import gc
import math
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
    plain_mlp,
    raw,
    sigma,
    snapshot,
    train,
    worst,
)
from standins import LikeMps, Reduced, Tape
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.parametrize import register_parametrization

from benchmarks import counts
from benchmarks.counting import Count
from benchmarks.workloads import WRAPS
from normparam import ConvSpectralNorm, ModelAverage, NormparamWarning, advance, apply_spectral_norm
from normparam.averaging import update
from normparam.checkpoints import fold_state_dict, to_torch_layout
from normparam.linalg import batched, certified

pytestmark = pytest.mark.usefixtures("alone")


@pytest.mark.parametrize(
    ("case", "kernels", "traffic"),
    [
        ("Linear", 1.15, 0.7),
        ("Conv2d", 1.15, 0.7),
        ("Linear, batch 1024", 1.15, 1.0),
        ("Linear, bfloat16", 1.35, 2.0),
        ("Conv2d, channels_last", 1.15, 1.0),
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
    assert counts.count_eval(WRAPS["ours"]).kernels <= 12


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


def test_eval_reads_the_device_once():
    model = nn.Sequential(mlp(), nn.Sequential(*(mlp(n) for n in (80, 100))))
    tolist = mock.Mock(wraps=torch.Tensor.tolist)
    with mock.patch.object(torch.Tensor, "tolist", lambda tensor: tolist(tensor)), Count() as count:
        model.eval()
    assert tolist.call_count + count.host_reads == 1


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
    with LikeMps([weight]):
        assert weight.cpu().double().sum() == 2
        with pytest.raises(TypeError, match="has none"):
            (weight * 2).double()
        with pytest.raises(NotImplementedError, match="for MPS"):
            torch.linalg.qr(weight[None])


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_torchs_checkpoints_load_with_no_float64(wrap):
    theirs, ours = wrap(nn.Linear(300, 200)).eval(), normed(nn.Linear(300, 200))
    for _ in range(30):
        theirs.train()(torch.ones(300))
    state = snapshot(theirs.eval())
    with LikeMps([*state.values(), *ours.parameters(), *ours.buffers()]):
        ours.load_state_dict(state)
        folded = fold_state_dict(to_torch_layout(ours.state_dict()))
    torch.testing.assert_close(ours(torch.ones(300)), theirs(torch.ones(300)))
    torch.testing.assert_close(folded["weight"], ours.weight)


def test_state_on_another_device_is_brought_to_the_weight():
    """The meta device stands in for a second one. It refuses to mix with the CPU."""
    layer = normed(nn.Linear(80, 90))
    norm, weight = link(layer), raw(layer).detach().to("meta")
    (state,) = batched.next_states(
        [batched.Job(norm.spec, weight, norm.state(), safe_to_square=True)], "other"
    )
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


def test_wrapping_training_and_a_default_average_run_on_mps():
    def run(model):
        apply_spectral_norm(model)
        average = ModelAverage(model, 0.9, 2)
        train(model, 5, after=average.update_average)
        raw(model[0]).data[0, 0] = math.nan
        with pytest.warns(NormparamWarning, match="not finite"):
            average.update_average()
        return average.averaged_state_dict()

    expected, model = run(plain_mlp(200)), plain_mlp(200)
    with LikeMps(model.parameters()), mock.patch.object(update, "SKIPS_ON_FLAG", {"cuda"}):
        found = run(model)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("conv", ["matrix", "operator"])
@pytest.mark.parametrize("loaded_under_tf32", [False, True])
def test_tf32s_rounding_is_no_move_of_a_frozen_network(conv, loaded_under_tf32):
    def make():
        layers = [nn.Conv2d(2, 3, 3, padding=1), nn.Flatten(), nn.Linear(75, 90)]
        return nn.Sequential(*layers, *(nn.Linear(90, 90) for _ in range(8)), nn.Linear(90, 9))

    theirs, frozen, model = make(), make().requires_grad_(False), mlp()
    for layer in (theirs[0], *theirs[2:]):
        parametrizations.spectral_norm(layer)
    example = {"example_input": images(0), "target": "current"} if conv == "operator" else {}
    apply_spectral_norm(frozen, conv=conv, method="power", **example)
    with Reduced(10 if loaded_under_tf32 else 22):
        frozen.load_state_dict(theirs.state_dict())
    before = snapshot(frozen)
    with Reduced():
        train(model, 6, after=lambda: frozen(images(0)))
        advance(frozen)
    advance(frozen)
    assert_same(snapshot(frozen), before)


def power_conv(size, *arguments, **options):
    conv = nn.Conv2d(*arguments, **options)
    return register_parametrization(conv, "weight", ConvSpectralNorm(size, method="power"))


@pytest.mark.parametrize(("bits", "tolerance"), [(22, 1e-5), (10, 2e-3)])
@pytest.mark.parametrize("outputs", [1, 3])
def test_an_operator_of_low_rank_converges_at_once(outputs, bits, tolerance):
    with Reduced(bits), Count() as count:
        conv = power_conv(64, 32, outputs, 1)
    assert count.ops["convolution"] < 50
    assert sigma(conv.weight) == pytest.approx(1, abs=tolerance)  # a 1 x 1 kernel's own norm


@pytest.mark.parametrize(("bits", "tolerance"), [(22, 1e-4), (10, 2e-3)])
def test_a_convolutions_flat_top_converges_quickly(bits, tolerance):
    with Reduced(bits), Count() as count:
        conv = power_conv(40, 12, 12, 3, padding=1, padding_mode="circular")
    assert count.ops["convolution"] < 200
    response = torch.fft.fft2(conv.weight.detach().double(), (40, 40)).permute(2, 3, 0, 1)
    assert float(torch.linalg.svdvals(response).max()) == pytest.approx(1, abs=tolerance)


def test_a_convolutions_step_solves_nothing_wide_and_copies_nothing_from_the_host():
    conv = power_conv(9, 4, 4, 3, padding=1, padding_mode="reflect")
    optimizer = torch.optim.SGD(conv.parameters(), 0.1)
    for _ in range(2):
        with Tape() as graph:
            objective(conv(torch.ones(1, 4, 9, 9))).backward()
            optimizer.step()
    solves = [args[1].shape[-2:] for func, args, *_ in graph.tape if "triangular" in func.name()]
    assert solves == [(4, 4)] * 2
    assert not [func for func, *_ in graph.tape if "lift_fresh" in func.name()]


def test_a_dropped_convolutions_constants_are_freed():
    def held():
        gc.collect()
        return sum(t.nbytes for t in gc.get_objects() if type(t) is torch.Tensor and not t.is_meta)

    before, conv = held(), power_conv(100, 8, 8, 1)
    raw(conv).data.mul_(2)
    advance(conv)
    assert held() > before + 2 * link(conv).vectors.nbytes
    del conv
    assert held() < before + 2**18


@pytest.mark.parametrize("kind", ["certified", "conv slack"])
def test_a_certified_layer_loads_the_solvers_when_it_moves(kind):
    model = build(kind)
    certified.load_solvers.cache_clear()
    with Tape() as graph:
        model.to("meta")
    assert [args[0].is_meta for func, args, *_ in graph.tape if "cholesky" in func.name()] == [True]
