"""Getting an average out, putting one in, editing it, and changing the settings."""

import copy
import math

import kinds
import pytest
import torch
from oracles import (
    assert_same,
    batch,
    link,
    mlp,
    plain_mlp,
    sigma,
    snapshot,
    through_safetensors,
    through_torch,
    train,
)
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from torch_ema import ExponentialMovingAverage

from normparam import SN, ModelAverage, NormparamWarning, ScaledLR, fold, schedules

X = batch(99)[0]


def trained(model, beta=(0.5, 0.9), **options):
    average = ModelAverage(model, list(beta), 0, **options)
    train(average, 8, torch.optim.Adam(model.parameters(), 0.03), after=average.update_average)
    return average


def wrapped(name, seed=0):
    if name in ("certified", "learnable", "clip"):
        return mlp(seed=seed, **({"method": name} if name == "certified" else {name: True}))
    model = plain_mlp(seed=seed)
    for layer in model[::2]:
        if name == "scaled":
            register_parametrization(layer, "weight", ScaledLR(0.3))
            register_parametrization(layer, "weight", SN(2.0))
        else:
            kinds.WRAPS[name](layer, "weight")
    return model


NAMES = [*sorted(set(kinds.WRAPS) - {"user's"}), "certified", "learnable", "clip", "scaled"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("folded", [True, False])
def test_the_live_layout_loads_into_the_training_class_and_back(name, folded):
    average = trained(wrapped(name), remove_wn_wrapper=folded)
    before, expected = snapshot(average), average.averaged_models[1](X)
    addresses = [parameter.data_ptr() for parameter in average.parameters()]
    state, fresh = average.averaged_state_dict(1, layout="live"), wrapped(name, 1)
    fresh.load_state_dict(state)
    torch.testing.assert_close(fresh.eval()(X), expected, atol=1e-5, rtol=0)
    assert_same(snapshot(average), before)
    assert [parameter.data_ptr() for parameter in average.parameters()] == addresses
    other = ModelAverage(wrapped(name, 2), 0.9, remove_wn_wrapper=folded)
    other.load_average(state)
    torch.testing.assert_close(other.averaged_model(X), expected, atol=1e-5, rtol=0)


def test_a_live_layout_that_cannot_hold_the_average_is_refused():
    model = plain_mlp()
    nn.utils.parametrizations.orthogonal(model[2])
    average = trained(model)
    before = snapshot(average)
    with pytest.raises(ValueError, match=r"2\.weight cannot take its average"):
        average.averaged_state_dict(layout="live")
    assert_same(snapshot(average), before)
    with pytest.raises(ValueError, match='"plain" or "live"'):
        average.averaged_state_dict(layout="raw")


SAVED = {
    "bare": lambda ema: ema.state_dict(),
    "plain": lambda ema: fold(ema).state_dict(),
    "parallel": lambda ema: nn.DataParallel(ema).state_dict(),
    "params_ema": lambda ema: {"params": mlp().state_dict(), "params_ema": ema.state_dict()},
    "torch_ema": lambda ema: ExponentialMovingAverage(ema.parameters(), 0.9, False).state_dict(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_load_average_resumes_and_leaves_the_live_model(save):
    ema, model = mlp(seed=3), mlp()
    average, before = ModelAverage(model, 0.75), snapshot(model)
    average.load_average(save(ema))
    assert_same(snapshot(model), before)
    average.update_average()
    expected = 0.75 * ema[2].weight + 0.25 * model[2].weight
    torch.testing.assert_close(average.averaged_model[2].weight, expected, atol=1e-5, rtol=0)


def test_load_average_into_one_schedule_with_its_count():
    average = ModelAverage(plain_mlp(), [0.5, schedules.equal()], 0)
    state, live = plain_mlp(seed=1).state_dict(), average.module[0].bias
    with pytest.raises(ValueError, match="num_updates="):
        average.load_average(state)
    average.load_average(state, index=1, num_updates=3)
    average.update_average()
    expected = [live, (3 * state["0.bias"] + live) / 4]
    torch.testing.assert_close([model[0].bias for model in average.averaged_models], expected)


def swa_of(count):
    theirs = torch.optim.swa_utils.AveragedModel(plain_mlp(seed=1))
    theirs.n_averaged.fill_(count)
    return theirs.state_dict()


def ours_of(count):
    average = ModelAverage(plain_mlp(seed=1), [0.5, 0.5], 2)
    for _ in range(count + 2):
        average.update_average()
    return {**average.state_dict(), **nn.ModuleDict({"module": plain_mlp()}).state_dict()}


LOADS = {
    "torch's": lambda average, count: average.load_state_dict(swa_of(count)),
    "torch's, alone": lambda average, count: average.load_average(swa_of(count)),
    "counted": lambda a, count: a.load_average(plain_mlp(seed=1).state_dict(), num_updates=count),
    "ours": lambda average, count: average.load_state_dict(ours_of(count)),
}


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
@pytest.mark.parametrize("count", [20, 999, 1001])
@pytest.mark.parametrize("capturable", [False, True])
def test_a_loaded_average_is_blended_on_whatever_start_iteration_is(load, count, capturable):
    def make():
        return ModelAverage(plain_mlp(), [0.999, schedules.equal()], capturable=capturable)

    average, resumed = make(), make()
    load(average, count)
    average.update_average()
    resumed.load_state_dict(average.state_dict())
    old, live = plain_mlp(seed=1)[0].bias, plain_mlp()[0].bias
    for each in (resumed, copy.deepcopy(average)):
        each.update_average(), each.update_average()
        expected = [torch.lerp(live, old, kept) for kept in (0.999**3, count / (count + 3))]
        torch.testing.assert_close([model[0].bias for model in each.averaged_models], expected)
    average.start_iteration = 2000  # which is asked for, and so is done
    average.update_average()
    torch.testing.assert_close(average.averaged_model[0].bias, live)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (lambda: plain_mlp(9).state_dict(), "has shape"),
        (lambda: plain_mlp()[:3].state_dict(), "lacks 4.weight"),
        (lambda: plain_mlp().append(nn.Linear(1, 1)).state_dict(), "extra 5.weight"),
        (lambda: {k: v * math.nan for k, v in plain_mlp().state_dict().items()}, "not finite"),
        (lambda: {"shadow_params": [*plain_mlp().parameters()]}, "in the place of 0.bias"),
        (lambda: {"shadow_params": []}, "0 tensors"),
        (lambda: {"model": {}, "epoch": 1}, "not a state dict"),
        (lambda: "G_ema.pth", "torch.load"),
    ],
)
def test_a_bad_average_changes_nothing(state, message):
    average = trained(mlp())
    before = snapshot(average)
    with pytest.raises((ValueError, TypeError), match=message):
        average.load_average(state())
    assert_same(snapshot(average), before)


class Standing(nn.Module):
    """Sums its statistics while a flag is set, and divides by their count, as BigGAN's does."""

    def __init__(self):
        super().__init__()
        self.accumulate = False
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        if self.training and self.accumulate:
            self.total += x.detach().mean(0)
            self.count += 1
        return x - (self.total / self.count if self.accumulate else self.total)


def test_editing_keeps_a_users_routine():
    average = trained(mlp().append(Standing()))
    live, other, held = (
        snapshot(average.module),
        average.averaged_state_dict(0),
        average.averaged_models[1],
    )
    with average.editing(1) as model:
        model[5].accumulate = True
        for step in range(3):
            model.train()(batch(step)[0])
        model[0].bias.data.add_(1)
        expected = model.eval()(X)
        with pytest.raises(RuntimeError, match=r"editing\(\)"):
            average.update_average()
    with average.swapped(1):
        swapped = average.eval()(X)
    for output in (held(X), swapped, average.ensemble(X)[1], copy.deepcopy(average).ensemble(X)[1]):
        torch.testing.assert_close(output, expected)
    assert_same((snapshot(average.module), average.averaged_state_dict(0)), (live, other))
    assert not average.module[5].accumulate
    average.update_average()
    torch.testing.assert_close(held[5].count, torch.tensor([2.7]))


def test_editing_keeps_precision_and_is_all_or_nothing():
    average = ModelAverage(nn.Linear(2, 2).bfloat16(), 0.99, 0)
    average.module.weight.data.add_(1)
    average.update_average()
    expected = snapshot(average)
    with average.editing() as model:
        model.weight.data[0, 0] = 3
    expected["averages.weight"][0, 0, 0] = 3

    def edit(value):
        with average.editing() as model:
            model.bias.data.fill_(value)
            assert value != 7

    for value, error in [(math.nan, ValueError), (7, AssertionError)]:
        with pytest.raises(error):
            edit(value)
    assert_same(snapshot(average), expected)


@pytest.mark.parametrize("updates", [0, 2])
@pytest.mark.parametrize("where", ["bias", "target"])
def test_the_advised_call_restores_a_model_that_is_not_finite(updates, where):
    model = mlp(learnable=True)
    average = ModelAverage(model, 0.9, 0)
    train(model, updates, after=average.update_average)
    expected = average.averaged_model(X)
    (model[2].bias if where == "bias" else link(model[2]).target).data.fill_(math.nan)
    with pytest.warns(NormparamWarning, match=r"2\.\w+ is not finite.*copy_to_model"):
        average.update_average()
    average.copy_to_model()
    torch.testing.assert_close(model(X), expected)
    train(model, 2, after=average.update_average)
    assert sigma(model[2].weight) == pytest.approx(1, abs=0.05)


def test_settings_take_effect_or_raise():
    layer = nn.Linear(1, 1, bias=False)
    layer.weight.data.zero_()
    average = ModelAverage(layer, 0.9, 100)
    average.beta, average.start_iteration = 0.5, 0
    layer.weight.data.fill_(8)
    average.update_average()
    assert (average.beta, average.averaged_model.weight.item()) == (0.5, 4)
    for name, value in [("beta", 2), ("beta", [0.1, 0.2]), ("every", 0), ("dtype", torch.float64)]:
        with pytest.raises((ValueError, AttributeError), match=r"beta|every|cannot change"):
            setattr(average, name, value)
    average.module = nn.DataParallel(copy.deepcopy(layer))
    average.module.module.weight.data.zero_()
    average.update_average()
    assert average.averaged_model.weight.item() == 2


class Lookahead(torch.optim.Optimizer):
    def __init__(self, base):
        self.base, self.param_groups = base, base.param_groups

    def zero_grad(self):
        self.base.zero_grad()

    def step(self):
        self.base.step()
        for parameter in self.param_groups[0]["params"]:
            parameter.data.mul_(0.9)


class Aliased(torch.optim.Adam):
    def _step(self, closure=None):
        return super().step(closure)

    step = _step


@pytest.mark.parametrize("make", [lambda p: Lookahead(torch.optim.Adam(p)), Aliased])
def test_attaching_to_unusual_optimizers(make):
    model = mlp()
    torch.optim.Adam(model.parameters())  # from now on the parent class's step fires hooks too
    optimizer, attached, manual = (
        make(model.parameters()),
        *(ModelAverage(model, 0.5, 0) for _ in "ab"),
    )
    handle = attached.attach(optimizer)
    train(model, 3, optimizer, after=manual.update_average)
    assert_same(attached.state_dict(), manual.state_dict())
    with pytest.raises(ValueError, match="already attached"):
        attached.attach(optimizer)
    handle.remove()
    train(model, 1, optimizer)
    assert attached.num_updates_tracked == 3


def adapted(seed=0):
    """A large frozen base, and a small part that trains."""
    model = plain_mlp(200, seed).append(nn.BatchNorm1d(3))
    model[:4].requires_grad_(False)
    return model


@pytest.mark.parametrize("store", [lambda state: state, through_torch, through_safetensors])
@pytest.mark.parametrize(
    "options", [{}, {"beta": [0.5, 0.9], "start_iteration": 1}, {"exclude": "2"}]
)
def test_without_model_is_small_and_resumes_bit_for_bit(store, options):
    whole, resumed = (ModelAverage(adapted(seed), **options) for seed in (0, 1))
    held = resumed.averaged_model
    train(whole, 4, after=whole.update_average)
    state = store(whole.without_model().state_dict())
    assert sum(value.untyped_storage().nbytes() for value in state.values()) < 6000  # of 170 kB
    resumed.module.load_state_dict(whole.module.state_dict())
    resumed.without_model().load_state_dict(state)
    assert_same(held(X), whole.averaged_model(X))
    for average in (whole, resumed):
        train(average, 3, after=average.update_average)
    assert_same(resumed.state_dict(), whole.state_dict())


def test_without_model_keeps_a_weight_that_was_frozen_late_and_reads_a_whole_state_dict():
    average = trained(plain_mlp())
    average.module.requires_grad_(False)
    for state in (average.without_model().state_dict(), average.state_dict()):
        other = ModelAverage(plain_mlp(seed=1), [0.5, 0.9], 0)
        other.without_model().load_state_dict(state)
        assert_same(other.averaged_state_dict(1), average.averaged_state_dict(1))
        assert_same(snapshot(other.module), snapshot(plain_mlp(seed=1)))


@pytest.mark.parametrize(
    ("seed", "change", "message"),
    [
        (1, lambda state: state, r"another frozen 0\.weight.*Load the model first"),
        (0, lambda state: {k: v for k, v in state.items() if "4.bias" not in k}, "lacks.*4.bias"),
        (0, lambda state: {**state, "averages.9.bias": torch.ones(1)}, "extra averages.9.bias"),
        (0, lambda state: {**state, "epoch": torch.ones(1)}, "extra epoch"),
        (0, lambda state: {**state, "averages.4.bias": torch.ones(1, 9)}, "has shape"),
    ],
)
def test_without_model_loads_all_or_nothing(seed, change, message):
    state = change(trained(adapted(), [0.5]).without_model().state_dict())
    average = ModelAverage(adapted(seed))
    before = snapshot(average)
    with pytest.raises(RuntimeError, match=message):
        average.without_model().load_state_dict(state)
    assert_same(snapshot(average), before)
