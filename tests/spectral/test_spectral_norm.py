"""One layer's behaviour: registering, reading, assigning, casting, resetting and removing."""

import math

import pytest
import torch
from oracles import assert_same, by_svd, link, mlp, normed, raw, sigma, snapshot, train, worst
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.parametrize import register_parametrization

import normparam
from benchmarks.counting import Count
from normparam import (
    SN,
    ConvSpectralNorm,
    ScaledLR,
    advance,
    fold,
    raw_weights,
    remove_spectral_norm,
    spectral_norm,
)

ONE = pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("shape", [(64, 64), (1, 9), (9, 1), (700, 500)])
def test_registration_converges_and_draws_no_random_number(shape):
    layer = nn.Linear(*shape)
    weight, address, rng = layer.weight, layer.weight.data_ptr(), torch.get_rng_state()
    assert sigma(normed(layer).eval().weight) == ONE
    assert torch.equal(torch.get_rng_state(), rng)
    assert raw(layer) is weight
    assert weight.data_ptr() == address


def test_the_defining_line_keeps_an_rnn_at_norm_one():
    rnn = nn.RNN(4, 48)
    register_parametrization(rnn, "weight_hh_l0", SN())
    optimizer, norms = torch.optim.Adam(rnn.parameters(), 2e-3), []
    for _ in range(150):
        x = torch.randn(8, 16, 4)
        optimizer.zero_grad()
        (rnn(x)[0][-1, :, :4] - x[2]).square().mean().backward()
        optimizer.step()
        norms.append(sigma(rnn.weight_hh_l0))
    assert torch.tensor(norms).median() < 1.001
    assert 1 - 1e-5 < min(norms) <= max(norms) < 1.02


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_read_changes_nothing_and_only_the_first_use_of_a_moved_weight_does(training, mode):
    model = mlp().train(training)
    raw(model[2]).data.add_(0.05 * torch.randn(24, 24))
    before, x = snapshot(model), torch.randn(4, 10)
    with mode():
        assert sigma(model[2].weight) == ONE
        assert_same(snapshot(model), before)
        first, before = model(x), snapshot(model)
        assert_same(model(x), first)
    assert_same(snapshot(model), before)


def test_state_dict_keys():
    own = ["target", "vectors", "fingerprint", "correction", "_extra_state"]
    expected = ["bias", "parametrizations.weight.original"]
    assert list(normed(nn.Linear(3, 3)).state_dict()) == expected + [
        f"parametrizations.weight.0.{key}" for key in own
    ]


@pytest.mark.parametrize("shape", [(2, 40), (2, 3, 40), (40,), (100, 40), (0, 40)])
@pytest.mark.parametrize("outputs", [1, 20, 50])
@pytest.mark.parametrize("bias", [True, False])
def test_linear_outputs_and_gradients_match_svd(shape, outputs, bias):
    layer = normed(nn.Linear(40, outputs, bias).double())
    x = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    ours, expected = layer(x), nn.functional.linear(x, by_svd(raw(layer)), layer.bias)
    torch.testing.assert_close(ours, expected)
    inputs = [x, *layer.parameters()]
    grads = [torch.autograd.grad(y.relu_().square().sum(), inputs) for y in (ours, expected)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("size", [3, 9], ids=["input scaled", "kernel scaled"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolution_outputs_and_gradients_match_svd(size, layout):
    layer = nn.Conv2d(4, 12, 3, padding=1, groups=2, padding_mode="reflect").double()
    layer = normed(layer.to(memory_format=layout))
    x = torch.randn(2, 4, size, size, dtype=torch.float64, requires_grad=True)
    padded = nn.functional.pad(x, [1] * 4, "reflect")
    outputs = layer(x), nn.functional.conv2d(padded, by_svd(raw(layer)), layer.bias, groups=2)
    torch.testing.assert_close(*outputs)
    grads = [torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]) for y in outputs]
    torch.testing.assert_close(*grads)


def test_a_large_linear_layers_gradient_matches_svd():
    layer, x = normed(nn.Linear(180, 400).double()), torch.randn(3, 180).double().requires_grad_()
    outputs = layer(x), nn.functional.linear(x, by_svd(raw(layer)), layer.bias)
    grads = [torch.autograd.grad(y.square().sum(), [x, *layer.parameters()]) for y in outputs]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("make", [lambda: nn.Linear(4, 4), lambda: nn.Conv1d(2, 2, 3, padding=1)])
def test_second_derivatives_with_the_layer_applied_twice(make):
    layer = normed(make().double())

    def twice(x, weight):
        swapped = {"parametrizations.weight.original": weight}
        once = torch.func.functional_call(layer, swapped, x).tanh()
        return torch.func.functional_call(layer, swapped, once)

    inputs = (torch.randn(2, 4).double().requires_grad_(), raw(layer).detach().requires_grad_())
    assert torch.autograd.gradcheck(twice, inputs, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(twice, inputs)
    first = torch.autograd.grad(twice(*inputs).sum(), inputs, create_graph=True)
    torch.testing.assert_close(first, torch.autograd.grad(twice(*inputs).sum(), inputs))


def test_assignment_converges_and_does_not_alias():
    layer, value = normed(nn.Linear(64, 64)), torch.randn(64, 64)
    expected = value / sigma(value)
    layer.weight = value
    value.zero_()
    torch.testing.assert_close(layer.eval().weight, expected)


@pytest.mark.parametrize("value", [torch.ones(3, 5), torch.ones(4, 4).double()])
def test_a_wrong_assignment_changes_nothing(value):
    layer = normed(nn.Linear(4, 4))
    before = snapshot(layer)
    with pytest.raises(ValueError, match=r"Linear\.weight has shape"):
        layer.weight = value
    assert_same(snapshot(layer), before)


def test_assigning_a_parameter_ties():
    layer, other = normed(nn.Linear(30, 30)), nn.Linear(30, 30)
    layer.weight = other.weight
    assert raw(layer) is other.weight
    assert sigma(layer.weight) == ONE


@pytest.mark.parametrize(
    ("make", "name", "reset"),
    [
        (lambda: nn.Linear(30, 30), "weight", "reset_parameters"),
        (lambda: nn.LSTM(4, 30), "weight_hh_l0", "reset_parameters"),
        (lambda: nn.MultiheadAttention(30, 2), "in_proj_weight", "_reset_parameters"),
    ],
)
def test_reset_parameters_reinitialises(make, name, reset):
    plain, layer = make(), normed(make(), name, target=2.0, learnable=True)
    link(layer, name).target.data.fill_(7)
    before = raw(layer, name).clone()
    getattr(layer, reset)()
    assert not torch.equal(raw(layer, name), before)
    assert raw(layer, name).std().item() == pytest.approx(
        getattr(plain, name).std().item(), rel=0.1
    )
    assert sigma(getattr(layer, name)) == pytest.approx(2, abs=1e-4)


def test_raw_weights_lets_any_init_through_even_if_it_raises():
    model = mlp()

    def init(layer):
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=5)

    def failing():
        with raw_weights(model):
            model.apply(init)
            raise KeyError

    with pytest.raises(KeyError):
        failing()
    assert raw(model[2]).std().item() == pytest.approx(5, rel=0.1)
    assert worst(model) == ONE


def test_raw_weights_reaches_through_weight_norm():
    layer, value = normed(parametrizations.weight_norm(nn.Linear(20, 20))), torch.randn(20, 20)
    with raw_weights(layer):
        layer.weight.copy_(value)
    torch.testing.assert_close(layer.weight, value / sigma(value))


def test_a_zero_layer_learns():
    model = mlp()
    model[4].weight = torch.zeros(3, 24)
    train(model, 30)
    assert [sigma(model[4].weight), torch.linalg.matrix_rank(model[4].weight)] == [ONE, 3]


def test_recovers_after_a_nan_step():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    good, vectors = raw(model[2]).detach().clone(), link(model[2]).vectors.clone()
    raw(model[2]).grad = torch.zeros_like(good)
    raw(model[2]).grad[3, 3] = math.nan
    optimizer.step()
    assert torch.equal(link(model[2]).vectors, vectors)
    raw(model[2]).data.copy_(good)
    train(model, 3, optimizer)
    assert worst(model) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_casting_keeps_state_in_at_least_float32(dtype):
    layer = normed(nn.Linear(30, 30), target=0.3)
    vectors = link(layer).vectors.clone()
    layer.to(dtype)
    assert layer.weight.dtype == dtype
    assert torch.equal(link(layer).vectors.float(), vectors)
    assert sigma(layer.weight) == pytest.approx(0.3, rel=1e-6 + torch.finfo(dtype).eps)


@pytest.mark.parametrize("target", [2.0, "current"])
@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("how", ["reset", "init", "load", "assign"])
def test_building_on_meta(target, learnable, how):
    source = normed(nn.Linear(30, 30), target=target, learnable=learnable)
    with torch.device("meta"):
        layer = normed(nn.Linear(30, 30), target=target, learnable=learnable)
        assert layer(torch.empty(2, 30)).shape == (2, 30)
    if how != "assign":
        layer.to_empty(device="cpu")
    if how == "reset":
        layer.reset_parameters()
    elif how == "init":
        with raw_weights(layer):
            nn.init.normal_(layer.weight)
    else:
        layer.load_state_dict(snapshot(source), assign=how == "assign")
        assert torch.equal(layer.weight, source.weight)
    expected = sigma(raw(layer)) if target == "current" else target
    assert sigma(layer.weight) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"learnable": True}, {"clip": True}, {"method": "certified"}]
)
def test_current_target_changes_no_output(options):
    layer = nn.Linear(30, 20)
    layer.weight.data.mul_(37)
    before = layer.weight.detach().clone()
    torch.testing.assert_close(
        normed(layer, target="current", **options).weight, before, atol=0, rtol=1e-6
    )


def test_a_learnable_target_is_trained_and_is_the_norm():
    model = mlp(learnable=True)
    train(model, 50)
    target = link(model[0]).target.item()
    assert abs(target - 1) > 0.02
    assert sigma(model[0].weight) == pytest.approx(target, rel=1e-3)


def test_dim_comes_from_the_layer_even_behind_another_parametrization():
    layer = nn.ConvTranspose2d(5, 5, 3)
    register_parametrization(layer, "bias", nn.Tanh())
    assert sigma(normed(layer).weight, 1) == ONE
    assert sigma(normed(nn.ConvTranspose2d(5, 5, 3), dim=0).weight, 0) == ONE


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_vectors_get_unit_length_and_empty_weights_pass():
    assert normed(nn.Linear(3, 7), "bias").bias.norm().item() == ONE
    layer = normed(nn.Linear(0, 4))
    layer(torch.ones(2, 0)).sum().backward()
    torch.optim.SGD(layer.parameters(), 1).step()
    assert fold(layer.eval()).weight.shape == (4, 0)


def test_a_buffer_can_be_normalized():
    layer = nn.Module()
    layer.register_buffer("matrix", torch.randn(9, 9))
    assert sigma(normed(layer, "matrix").matrix) == ONE
    assert sigma(dict(fold(layer).named_buffers())["matrix"]) == ONE


def test_unregistered_it_solves_from_scratch():
    assert sigma(SN(2.0)(torch.randn(9, 9))) == pytest.approx(2)
    layer = register_parametrization(nn.Linear(9, 9), "weight", nn.Sequential(SN()))
    assert sigma(layer.weight) == ONE


def with_integers():
    layer = nn.Linear(3, 3)
    layer.register_buffer("steps", torch.ones(3, 3, dtype=torch.int64))
    return layer


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (lambda: nn.GRU(3, 3), {}, r"GRU\.weight does not exist.*weight_hh_l0"),
        (lambda: nn.Linear(3, 3, False), {"name": "bias"}, r"Linear\.bias does not exist"),
        (with_integers, {"name": "steps"}, r"Linear\.steps has dtype torch.int64.*float"),
        (lambda: nn.Linear(3, 3), {"dim": 2}, r"dim=2.*Linear\.weight.*0 to 1"),
        (lambda: nn.Linear(3, 3), {"dim": 0.5}, "axis number"),
        *[
            (lambda: nn.Linear(3, 3), {"target": bad}, r"Linear\.weight: target.*positive")
            for bad in (0, -1, math.inf, math.nan, "1", True, None)
        ],
        (lambda: nn.Linear(3, 3), {"block_size": 0}, "block_size"),
        (lambda: nn.Linear(3, 3), {"n_power_iterations": 0}, "n_power_iterations"),
        (lambda: nn.Linear(3, 3), {"method": "svd"}, "certified"),
        (lambda: normed(nn.Linear(3, 3)), {}, r"Linear\.weight is already.*remove"),
        (lambda: parametrizations.spectral_norm(nn.Linear(3, 3)), {}, "already"),
        (lambda: nn.utils.spectral_norm(nn.Linear(3, 3)), {}, "already"),
        (lambda: nn.Embedding(3, 3, sparse=True), {}, "sparse=False"),
        (lambda: nn.Embedding.from_pretrained(torch.zeros(3, 3)), {"target": "current"}, "zero"),
    ],
)
def test_bad_input_names_the_layer_and_changes_nothing(make, arguments, message):
    layer = make()
    before, kind = snapshot(layer), type(layer)
    with pytest.raises((ValueError, TypeError), match=message):
        spectral_norm(layer, **arguments)
    assert_same(snapshot(layer), before)
    assert type(layer) is kind


def test_a_lazy_layer_must_run_first():
    layer = nn.LazyLinear(3)
    with pytest.raises(ValueError, match=r"LazyLinear\.weight.*forward"):
        normed(layer)
    layer(torch.ones(1, 5))
    assert sigma(normed(layer).weight) == ONE


def test_one_instance_serves_one_tensor_at_a_time():
    norm, first, second = SN(), nn.Linear(3, 3), nn.Conv1d(3, 5, 2)
    register_parametrization(first, "weight", norm)
    with pytest.raises(ValueError, match=r"already registered on Linear\.weight.*Conv1d\.weight"):
        register_parametrization(second, "weight", norm)
    assert type(second) is nn.Conv1d
    assert sigma(first.weight) == ONE
    remove_spectral_norm(first)
    assert sigma(register_parametrization(second, "weight", norm).weight) == ONE


@pytest.mark.parametrize(
    "wrap", [spectral_norm, nn.utils.spectral_norm, parametrizations.spectral_norm]
)
def test_removal_keeps_the_value_and_the_type(wrap):
    layer = wrap(nn.Linear(9, 9), "weight", 2, 1e-9, 0).eval()
    x = torch.randn(2, 9)
    expected = layer(x)
    assert type(remove_spectral_norm(layer)) is nn.Linear
    torch.testing.assert_close(layer(x), expected)
    with pytest.raises(ValueError, match="no spectral norm"):
        remove_spectral_norm(layer)


def test_removal_keeps_the_parameter_so_optimizers_stay_valid():
    model = mlp()
    optimizer, named = train(model, 1), dict(model.named_parameters())
    remove_spectral_norm(model[0])
    assert model[0].weight is named["0.parametrizations.weight.original"]
    before = model[0].weight.clone()
    train(model, 1, optimizer)
    assert not torch.equal(model[0].weight, before)


def test_removal_leaves_a_tied_user_unchanged():
    embedding, head = nn.Embedding(9, 5), nn.Linear(5, 9)
    head.weight = embedding.weight
    before = embedding.weight.clone()
    remove_spectral_norm(normed(head))
    assert torch.equal(embedding.weight, before)
    assert sigma(head.weight) == ONE


def test_without_auto_advance_only_advance_writes():
    layer = normed(nn.Linear(64, 64), auto_advance=False)
    raw(layer).data.normal_()
    before = snapshot(layer)
    layer.train().eval()(torch.ones(64))
    assert_same(snapshot(layer), before)
    advance(layer, converge=True)
    assert sigma(layer.weight) == ONE


def test_a_third_party_average_of_the_buffers_stays_near_one():
    model = mlp()
    average = snapshot(model)

    def blend():
        for key, value in model.state_dict().items():
            average[key].lerp_(value, 0.02)

    train(model, 300, after=blend)
    model.load_state_dict(average)
    assert worst(model) < 1.1


@pytest.mark.parametrize(("equalized", "gain"), [(False, 0.1), (True, 0.1 * math.sqrt(2 / 18))])
def test_scaled_lr_keeps_outputs_and_scales_adams_step(equalized, gain):
    layer = nn.Conv2d(2, 4, 3)
    before = layer.weight.detach().clone()
    register_parametrization(layer, "weight", ScaledLR(0.1, equalized=equalized))
    torch.testing.assert_close(layer.weight, before)
    layer.weight.sum().backward()
    torch.optim.Adam(layer.parameters(), 0.5).step()
    torch.testing.assert_close(layer.weight, before - 0.5 * gain)
    layer.reset_parameters()
    assert 0.8 < layer.weight.abs().max() * math.sqrt(18) <= 1


@pytest.mark.parametrize("multiplier", [0, -1, math.nan])
def test_scaled_lr_refuses_a_bad_multiplier(multiplier):
    with pytest.raises(ValueError, match="multiplier"):
        ScaledLR(multiplier)


def test_the_public_names():
    assert sorted(normparam.__all__) == sorted(
        "SN SpectralNorm ConvSpectralNorm ScaledLR ModelAverage advance apply_spectral_norm audit "  # noqa: SIM905
        "certify checkpoints fold functional layers lipschitz_bound norms posthoc raw_weights "
        "remove_spectral_norm schedules soup spectral_norm NormMonitor NormparamWarning".split()
    )


@pytest.mark.parametrize("rank", [1, 4])
def test_a_convolution_on_a_large_input_starts_converged_in_few_products(rank):
    conv = nn.Conv2d(4, 4, 1, bias=False)
    conv.weight.data = (torch.randn(4, rank) @ torch.randn(rank, 4))[..., None, None]
    with Count() as count:
        register_parametrization(conv, "weight", ConvSpectralNorm(80, method="power", block_size=6))
    assert sigma(conv.weight) == ONE
    assert len(link(conv).vectors) == 6
    assert count.kernels < 2000
