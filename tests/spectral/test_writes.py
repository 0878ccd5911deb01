"""A write to a computed weight acts as on a layer that is wrapped afterwards, or is told."""

import copy
import io
import pickle

import pytest
import torch
from oracles import assert_same, link, normed, raw, sigma, snapshot
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.parametrize import register_parametrization

from benchmarks.counting import Count
from normparam import ScaledLR, apply_spectral_norm, raw_weights, remove_spectral_norm

pytestmark = pytest.mark.usefixtures("alone")


def by_gates(layer, name):
    for gate in getattr(layer, name).data.chunk(2):
        nn.init.orthogonal_(gate)


def scaled_kaiming(layer, name):
    nn.init.kaiming_normal_(getattr(layer, name))
    getattr(layer, name).data *= 0.1


def replaced(layer, name):
    getattr(layer, name).data = torch.randn(getattr(layer, name).shape)


def one_row(layer, name):
    with torch.no_grad():
        getattr(layer, name)[0] = 0.5
        getattr(layer, name)[1] *= 2


def through_out(layer, name):
    torch.randn(getattr(layer, name).size(), out=getattr(layer, name).data)


def calling(function, *args, **kwargs):
    return lambda layer, name: function(getattr(layer, name), *args, **kwargs)


INITS = {
    "orthogonal": calling(nn.init.orthogonal_, 2.0),
    "xavier": calling(nn.init.xavier_uniform_),
    "kaiming": calling(nn.init.kaiming_uniform_, 0.2),
    "normal": calling(nn.init.normal_, 0, 0.02),
    "truncated": calling(nn.init.trunc_normal_, 0, 1.0, -1, 1),
    "constant": calling(nn.init.constant_, 0.3),
    "data": calling(lambda weight: weight.data.normal_(0, 0.02)),
    "detach": calling(lambda weight: weight.detach().uniform_().sub_(0.5)),
    "clamp": calling(lambda weight: weight.data.clamp_(-0.05, 0.05)),
    "foreach": calling(lambda weight: torch._foreach_mul_([weight.data], 3.0)),
    "init on data": calling(lambda weight: nn.init.xavier_normal_(weight.data, 1.0)),
    **{f.__name__: f for f in (by_gates, scaled_kaiming, replaced, one_row, through_out)},
}
LAYERS = {
    "Linear": (lambda: nn.Linear(7, 6), "weight"),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 2), "weight"),
    "LSTM": (lambda: nn.LSTM(3, 4), "weight_hh_l0"),
    "attention": (lambda: nn.MultiheadAttention(4, 2), "in_proj_weight"),
}


def check(layer, name, init, wrap):
    early = wrap(copy.deepcopy(layer), name)
    for each in (early, layer):
        torch.manual_seed(1)
        init(each, name)
    late = wrap(layer, name)
    torch.testing.assert_close(list(early.parameters()), list(late.parameters()))
    torch.testing.assert_close(getattr(early, name), getattr(late, name))


@pytest.mark.parametrize("init", INITS.values(), ids=INITS)
@pytest.mark.parametrize(("make", "name"), LAYERS.values(), ids=LAYERS)
def test_initialising_after_wrapping_is_as_before_it(make, name, init):
    check(make(), name, init, normed)


def scaled(layer, name):
    return register_parametrization(layer, name, ScaledLR(0.25))


WRAPS = {
    "current": lambda layer, name: normed(layer, name, target="current"),
    "clip": lambda layer, name: normed(layer, name, clip=True),
    "certified": lambda layer, name: normed(layer, name, method="certified"),
    "scaled": scaled,
    "scaled, normed": lambda layer, name: normed(scaled(layer, name), name),
    "normed, scaled": lambda layer, name: scaled(normed(layer, name), name),
    "weight norm, normed": lambda layer, name: normed(
        parametrizations.weight_norm(layer, name), name
    ),
}


@pytest.mark.parametrize("init", ["orthogonal", "data", "scaled_kaiming", "by_gates"])
@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_with_every_option(wrap, init):
    check(nn.Linear(7, 6), "weight", INITS[init], wrap)


def test_apply_reaches_every_layer_inside_cached():
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Linear(4, 4), nn.Embedding(3, 3))
    apply_spectral_norm(model)
    with parametrize.cached():
        model.apply(lambda m: hasattr(m, "parametrizations") and nn.init.ones_(m.weight))
        for layer in model:
            assert_same(raw(layer), torch.ones_like(raw(layer)))
            assert sigma(layer.weight) == pytest.approx(1, abs=1e-5)


def test_a_write_made_of_values_that_were_read_is_in_their_scale():
    layer = normed(nn.Embedding(30, 6))
    expected = layer.weight.detach().clone()
    expected[0] = expected.mean(0)
    with pytest.warns(UserWarning, match="normalized again.*fold first"):
        layer.weight.data[0] = layer.weight.data.mean(0)
    torch.testing.assert_close(layer.weight, expected / sigma(expected))


def test_copying_one_layers_weight_into_another():
    source, layer = normed(nn.Linear(5, 5), target=2), normed(nn.Linear(5, 5), target=2)
    before = snapshot(source)
    layer.weight.data.copy_(source.weight.data)
    torch.testing.assert_close(layer.weight, source.weight)
    assert_same(snapshot(source), before)


def test_a_trained_current_target_is_not_taken_again():
    layer = normed(nn.Linear(5, 5), target="current")
    target = link(layer).target.clone()
    raw(layer).data.mul_(2)
    layer.weight.data.clamp_(-0.1, 0.1)
    assert_same(link(layer).target, target)


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.01, 0.01)
        return super().forward(x)


def in_forward(layer):
    layer(torch.ones(5))


def with_gradients(layer):
    layer.weight.mul_(2)


def through_numpy(layer):
    layer.weight.detach().numpy()[0] = 9
    layer.weight.sum()


@pytest.mark.parametrize("write", [in_forward, with_gradients, through_numpy])
def test_a_write_that_cannot_take_effect_is_told(write):
    layer = normed(Clamping(5, 5))
    before = snapshot(layer)
    with pytest.warns(UserWarning, match=r"Clamping\.weight is computed.*raw_weights"):
        write(layer)
    assert_same(snapshot(layer), before)


def test_an_old_value_does_not_overwrite_the_trained_weight():
    layer = normed(nn.Linear(5, 5))
    kept = layer.weight.detach()
    raw(layer).data.add_(0.1)
    before = snapshot(layer)
    with pytest.warns(UserWarning, match="after it was read and then changed"):
        kept.lerp_(layer.weight.detach(), 0.5)
    assert_same(snapshot(layer), before)


def test_data_of_another_shape_is_refused():
    layer = normed(nn.Linear(5, 5))
    with pytest.raises(ValueError, match=r"\.data cannot become"):
        layer.weight.data = torch.ones(5)


def saved(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "take",
    [
        torch.clone,
        copy.deepcopy,
        saved,
        lambda w: pickle.loads(pickle.dumps(w)),
        lambda w: w + 0,
        nn.Parameter,
    ],
)
def test_copies_are_ordinary_tensors(take):
    layer = normed(nn.Linear(5, 5))
    before, taken = snapshot(layer), take(layer.weight.detach())
    assert type(taken) is (nn.Parameter if take is nn.Parameter else torch.Tensor)
    assert_same(taken, layer.weight)
    nn.init.zeros_(taken)
    assert_same(snapshot(layer), before)
    assert repr(layer.weight).startswith("tensor(")


def test_a_parameter_made_of_the_weight_trains():
    parameter = nn.Parameter(normed(nn.Linear(5, 5)).weight)
    parameter.sum().backward()
    assert_same(parameter.grad, torch.ones(5, 5))


def test_a_value_outlives_its_norm():
    layer = normed(nn.Linear(5, 5))
    kept = layer.weight.detach()
    before = remove_spectral_norm(layer).weight.clone()
    assert not kept.zero_().any()
    assert_same(layer.weight, before)


class Custom(nn.Linear):
    def forward(self, x):
        self.seen = type(self.weight)
        return x


def test_a_forward_gets_a_plain_tensor_and_a_read_costs_no_kernel():
    layer = normed(Custom(5, 5))
    layer(None)
    assert layer.seen is torch.Tensor
    with Count() as inside:
        layer(None)
    with Count() as outside:
        assert layer.weight.requires_grad
    assert outside.ops == inside.ops


def reset(layer):
    layer.reset_parameters()


def assign(layer):
    layer.weight = torch.randn(200, 80)


def exposed(layer):
    with raw_weights(layer):
        nn.init.normal_(layer.weight)


@pytest.mark.parametrize(
    "write", [reset, assign, exposed, lambda layer: nn.init.normal_(layer.weight)]
)
def test_a_tied_layer_is_refitted_too(write):
    table, head = nn.Embedding(200, 80), nn.Linear(80, 200)
    head.weight = table.weight
    apply_spectral_norm(nn.Sequential(table, head))
    write(table)
    assert [sigma(table.weight), sigma(head.weight)] == pytest.approx([1, 1], abs=1e-4)


def test_a_weight_goes_wherever_a_tensor_does():
    layer = normed(nn.Linear(5, 5))
    expected = raw(layer) / sigma(raw(layer))
    torch.testing.assert_close(layer.weight, nn.Parameter(expected))
    torch.testing.assert_close(
        torch.compile(torch.sin, backend="eager")(layer.weight), expected.sin()
    )
    torch.testing.assert_close(torch.vmap(torch.sum)(layer.weight), expected.sum(1))
    torch.testing.assert_close(torch.tensor(layer.weight.tolist()), expected)
    assert f"{layer.weight[0, 0]:.3f}" == f"{expected[0, 0]:.3f}"
    weight = layer.weight
    weight.retain_grad()
    total = weight.square().sum()
    assert_same(torch.autograd.grad(total, weight, retain_graph=True)[0], 2 * weight)
    weight.grad = None
    total.backward()
    assert_same(weight.grad, 2 * weight)
