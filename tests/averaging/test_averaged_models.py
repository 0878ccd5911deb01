"""Using an average: as a model, an ensemble, in the live model's place, and recalibrated."""

import contextlib
import copy
import sys
import traceback
import weakref

import pytest
import torch
from kinds import WRAPS
from oracles import (
    assert_same,
    batch,
    mlp,
    normed,
    plain_mlp,
    raw,
    sigma,
    snapshot,
    train,
    wide,
)
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from normparam import ModelAverage, fold, schedules, soup
from normparam._undo import Undo

X = batch(99)[0]


def trained(model=None, beta=(0.5, 0.9), **options):
    average = ModelAverage(model or mlp(), list(beta), 0, **options)
    train(average, 6, after=average.update_average)
    return average


def test_imaginaires_interface():
    model = mlp()
    average = ModelAverage(model, 0.5, 0, True)
    assert_same(average(X), model(X))
    train(average, 3, after=average.update_average)
    averaged = average.train().averaged_model
    assert average.num_updates_tracked == 3
    assert [type(layer) for layer in averaged] == [type(layer) for layer in plain_mlp()]
    assert not any(m.training for m in averaged.modules())
    assert not any(p.requires_grad for p in averaged.parameters())
    average.copy_s2t()
    torch.testing.assert_close(averaged(X), model(X))


def test_restarting_restarts_the_schedule():
    average = trained(nn.Linear(10, 3), [schedules.equal()])
    average.copy_s2t()
    for value in (2, 4):
        average.module.bias.data.fill_(value)
        average.update_average()
    assert average.averaged_model.bias.tolist() == [3, 3, 3]


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.parametrize("recurrent", [False, True])
def test_every_parametrization_is_averaged_as_applied_and_swaps(wrap, recurrent):
    name, x = "weight_hh_l0" if recurrent else "weight", torch.randn(2, 4, 4)
    layer = wrap(nn.GRU(4, 4) if recurrent else nn.ConvTranspose1d(4, 4, 2), name)
    layer(x)
    average, applied = ModelAverage(layer, schedules.equal(), 0), []
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        layer.train()(x)[0].sum().backward()
        optimizer.step()
        average.update_average()
        layer.eval()(x)
        applied.append(getattr(layer, name).detach())
    torch.testing.assert_close(getattr(average.averaged_model, name), sum(applied) / 3)
    before, live = snapshot(average), layer(x)
    with average.swapped():
        torch.testing.assert_close(layer(x), average.averaged_model(x))
    assert_same((snapshot(average), layer(x)), (before, live))


@pytest.mark.parametrize("wrap", [normed, parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_unfolded_averages_raw_weights_and_solves_state_afresh(wrap):
    layer = wrap(nn.Linear(30, 20))
    weight = next(p for p in layer.parameters() if p.ndim == 2)
    average, old = ModelAverage(layer, 0.5, 0, False), weight.detach().clone()
    held = average.averaged_model
    weight.data.normal_(std=0.1)
    average.update_average()
    expected = (old + weight) / 2
    x = torch.eye(30)
    before = snapshot(layer)
    with average.swapped():
        swapped = fold(layer)(x)
    assert_same(snapshot(layer), before)
    for output in (held(x), swapped, average.ensemble(x)[0]):
        torch.testing.assert_close(output, expected.T / sigma(expected) + layer.bias)
    assert (
        list(held.state_dict()) == list(average.averaged_state_dict()) == list(layer.state_dict())
    )


def test_a_weight_that_is_tied_but_normalized_once_has_two_averages():
    model = tied_and_normalized()
    average = trained(model, [0.0])
    torch.testing.assert_close(average.averaged_model(X), model(X))
    average = trained(model)
    with average.swapped(1):
        torch.testing.assert_close(model(X), average.averaged_models[1](X))


def test_earlier_references_stay_current_even_to_a_part():
    average = trained()
    whole, part = average.averaged_model, average.averaged_models[1][2]
    tensor = average.averaged_models[1][0].weight
    train(average, 4, after=average.update_average)
    assert_same(whole.state_dict(), average.averaged_state_dict(0))
    expected = average.averaged_state_dict(1)
    assert_same([part.weight, tensor], [expected["2.weight"], expected["0.weight"]])
    average.double()
    assert whole is average.averaged_model
    assert whole(X.double()).dtype == torch.float64
    average.load_state_dict(trained().state_dict())
    torch.testing.assert_close(whole(X.double()).float(), trained().averaged_model(X))


@pytest.mark.parametrize("width", [24, 200])
def test_an_unused_averaged_model_is_let_go_with_its_memory(width):
    average = trained(mlp(width))
    model = weakref.ref(average.averaged_model)
    memory = weakref.ref(model()[2].weight.untyped_storage())
    train(average, 2, after=average.update_average)
    assert model() is None
    train(average, 1, after=average.update_average)
    assert memory() is None


def test_a_model_first_read_in_inference_mode_is_still_refreshed():
    average = trained()
    with torch.inference_mode():
        held = average.averaged_model
    train(average, 1, after=average.update_average)
    assert_same(held.state_dict(), average.averaged_state_dict())


class Branching(nn.Linear):
    def forward(self, x, scale=1):
        y = super().forward(x)
        return {"y": scale * y if y.sum() > 0 else -y, "nothing": None}


def test_ensemble_is_one_vmapped_call():
    average, calls = trained(beta=(0.1, 0.5, 0.9)), []
    expected = torch.stack([model(X) for model in average.averaged_models])
    with nn.modules.module.register_module_forward_hook(lambda m, *_: calls.append(type(m))):
        torch.testing.assert_close(average.ensemble(X), expected)
    assert calls.count(nn.Sequential) == 1


@pytest.mark.parametrize("make", [lambda: nn.LSTM(10, 3), lambda: Branching(10, 3)])
def test_ensemble_loops_where_torch_cannot_vmap(make):
    average = ModelAverage(make(), [0.2, 0.8], 0)
    for parameter in average.parameters():
        parameter.data.normal_()
    average.update_average()
    key = "y" if isinstance(average.module, Branching) else 0
    assert_same(average.ensemble(X)[key], torch.stack([m(X)[key] for m in average.averaged_models]))


def test_swapped_restores_everything_after_an_exception():
    average = trained(mlp().append(nn.BatchNorm1d(3)))
    model, before = average.module, snapshot(average)
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    pending = model.eval()(X).sum()

    def use():
        with average.swapped(1):
            model.train()(X)
            model[5].running_var = torch.zeros(3)
            raise KeyError

    with pytest.raises(KeyError):
        use()
    assert_same(snapshot(average), before)
    assert [parameter.data_ptr() for parameter in model.parameters()] == addresses
    pending.backward()


class Interrupter:
    """Raises KeyboardInterrupt at the n-th line of ours that a step of the restore runs."""

    def __init__(self, lines):
        self.lines = lines

    def start(self):
        sys.settrace(self)

    def __call__(self, frame, event, _):
        callers = [each.f_code for each, _ in traceback.walk_stack(frame.f_back)]
        if Undo.__exit__.__code__ not in callers or "normparam" not in frame.f_code.co_filename:
            return None
        self.lines -= event == "line"
        if self.lines == 0:
            raise KeyboardInterrupt
        return self


@pytest.mark.parametrize("wrap", ["ours", "hook", "weight norm"])
def test_ctrl_c_at_any_line_of_the_restore_leaves_the_live_model_whole(wrap):
    model = nn.Sequential(WRAPS[wrap](nn.Linear(10, 3), "weight"), nn.BatchNorm1d(3))
    average = trained(model)
    before = snapshot(average.eval()), model(X)
    for lines in range(1, 10_000):
        interrupter = Interrupter(lines)
        with contextlib.suppress(KeyboardInterrupt), average.swapped():
            interrupter.start()
        sys.settrace(None)
        assert_same((snapshot(average), model(X)), before)
        if interrupter.lines:
            break
    assert lines > 20


def test_swapped_restores_a_parameter_that_was_given_new_memory():
    average = trained(orthogonal())
    before = snapshot(average)
    with average.swapped():
        average.module[0].weight.data = torch.zeros(24, 10)
    assert_same(snapshot(average), before)


def test_swapped_is_not_fooled_by_caches_or_a_compiled_model():
    average = trained(mlp(exclude="4"))
    compiled = torch.compile(average.module, backend="eager")
    with torch.autocast("cpu"), parametrize.cached():
        live = average(X)
        with average.swapped(1):
            assert_same(average(X), average.averaged_models[1](X))
        assert_same(average(X), live)
    live = compiled(X)
    with average.swapped(1):
        torch.testing.assert_close(compiled(X), average.averaged_models[1](X))
    assert_same(compiled(X), live)


@pytest.mark.parametrize(
    "misuse",
    [
        ModelAverage.update_average,
        ModelAverage.state_dict,
        ModelAverage.copy_s2t,
        lambda average: average.module.state_dict(),
        lambda average: average.swapped().__enter__(),
    ],
)
def test_what_would_mistake_the_average_for_the_live_model_raises(misuse):
    average = trained()
    with average.swapped(), pytest.raises(RuntimeError, match=r"swapped\(\)"):
        misuse(average)


@pytest.mark.parametrize("other", [None, WRAPS["weight norm"], WRAPS["old weight norm"]])
def test_copy_t2s_gives_the_averages_outputs_and_trains_on(other):
    model = mlp(exclude="4")
    if other:
        other(model[4], "weight")
    average, parameters = trained(model), list(model.parameters())
    expected = average.averaged_models[1](X)
    average.copy_t2s(1)
    torch.testing.assert_close(model(X), expected)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    train(model, 1)
    assert sigma(model[2].weight) == pytest.approx(1, abs=1e-4)


def test_a_certified_layer_keeps_its_target_unless_the_named_call_is_made():
    average = trained(mlp(method="certified"))
    before, expected = snapshot(average), average.averaged_models[1](X)
    with pytest.raises(ValueError, match=r'certified.*layout="live"'):
        average.copy_to_model(1)
    assert_same(snapshot(average), before)
    average.module.load_state_dict(average.averaged_state_dict(1, layout="live"))
    torch.testing.assert_close(average(X), expected)


def orthogonal(width=24):
    model = plain_mlp(width)
    parametrizations.orthogonal(model[2])
    parametrizations.orthogonal(model[4])
    return model


def tied_and_normalized():
    model = nn.Sequential(nn.Linear(10, 10), nn.Linear(10, 10), nn.Linear(10, 3))
    model[1].weight = model[0].weight
    normed(model[1], target=5.0)
    return model


def unit_bias():
    return parametrizations.spectral_norm(nn.Linear(10, 3), "bias")


@pytest.mark.parametrize("make", [orthogonal, tied_and_normalized, unit_bias])
def test_a_weight_that_cannot_take_its_average_is_refused_unchanged(make):
    average = trained(make(), [0.7])
    model, teacher = average.module, make()

    def look():
        addresses = [parameter.data_ptr() for parameter in model.parameters()]
        return snapshot(model), snapshot(teacher), model(X), addresses

    before = look()
    for use in (average.copy_to_model, lambda: average.add_teacher(teacher)):
        with pytest.raises(ValueError, match=r"cannot take its average.*swapped\(\)"):
            use()
    assert_same(look(), before)


def test_a_teacher_that_took_the_first_average_and_cannot_take_the_next_is_refused():
    average, teacher = ModelAverage(orthogonal(), 0.5, 0), orthogonal()
    average.add_teacher(teacher)
    before = teacher(X)
    with pytest.raises(ValueError, match=r"2\.weight cannot take its average"):
        train(average, 1, after=average.update_average)
    torch.testing.assert_close(teacher(X), before)


def test_copy_t2s_needs_an_inverse():
    average = trained(parametrize.register_parametrization(nn.Linear(10, 3), "weight", nn.Tanh()))
    before = snapshot(average)
    with pytest.raises(TypeError, match="right_inverse"):
        average.copy_t2s()
    assert_same(snapshot(average), before)


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.drop, self.norm = (
            nn.Linear(10, 3),
            nn.Dropout(),
            nn.BatchNorm1d(3, momentum=0.3),
        )

    def forward(self, x, shift=0):
        return self.norm(self.drop(self.fc(x + shift)))


BATCHES = [batch(step)[0] for step in range(3)]


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (lambda: BATCHES, {}),
        (lambda: iter([(x, torch.ones(16)) for x in BATCHES]), {}),
        (lambda: [{"x": x - 1, "shift": 1, "label": 0} for x in BATCHES], {}),
        (lambda: iter(BATCHES * 2).__next__, {"num_batches": 3}),
        (lambda: [{"image": x} for x in BATCHES], {"forward": lambda m, b: m(b["image"])}),
    ],
    ids=["tensors", "tuples", "dicts", "callable", "forward"],
)
def test_recalibration(source, options, capsys):
    average = trained(Normed())
    live = snapshot(average.module)
    average.recalibrate_batch_norm(source(), **options)
    assert "Recalibrating" in capsys.readouterr().err
    restored = ModelAverage(Normed(), [0.5, 0.9])
    restored.load_state_dict(average.state_dict())
    for model in (*average.averaged_models, *restored.averaged_models):
        features = torch.stack([model.fc(x) for x in BATCHES])
        torch.testing.assert_close(model.norm.running_mean, features.mean(1).mean(0))
        torch.testing.assert_close(model.norm.running_var, features.var(1).mean(0))
        assert (model.norm.momentum, model.norm.training) == (0.3, False)
    assert_same(snapshot(average.module), live)


def test_recalibration_before_any_update_lasts_and_shows_progress(capsys):
    average = ModelAverage(Normed(), buffers="copy")
    average.recalibrate_batch_norm(BATCHES[0])
    assert "1/1" in capsys.readouterr().err
    expected = average.module.fc(BATCHES[0]).mean(0)
    torch.testing.assert_close(average.averaged_model.norm.running_mean, expected)
    average.update_average()
    assert not average.averaged_model.norm.running_mean.any()


@pytest.mark.parametrize("batches", [[], [BATCHES[0], torch.ones(2, 2)], [BATCHES[0] * torch.nan]])
def test_a_failed_recalibration_changes_nothing(batches):
    average = trained(Normed())
    held = average.averaged_model
    before = snapshot(held)
    with pytest.raises((ValueError, RuntimeError)):
        average.recalibrate_batch_norm(batches, progress=False)
    assert_same(snapshot(held), before)
    assert_same(average.averaged_state_dict(), before)


def test_soup_is_the_weighted_mean_of_applied_weights():
    models = [mlp(seed=0), plain_mlp(seed=1), torch.compile(mlp(seed=2, target=3.0))]
    expected = sum(
        w * wide(m.get_submodule("_orig_mod" * (w == 0.2))[2].weight)
        for w, m in zip((0.5, 0.3, 0.2), models, strict=True)
    )
    result = soup(models, [5, 3, 2])
    assert type(result[2]) is nn.Linear
    torch.testing.assert_close(wide(result[2].weight), expected, atol=1e-7, rtol=0)
    assert_same(snapshot(soup([models[1]] * 3)), snapshot(models[1]))


def test_soup_refuses_what_does_not_match():
    other, broken = plain_mlp(), mlp()
    other[3] = nn.ReLU()
    raw(broken[2]).data[0, 0] = torch.nan
    for models, weights, message in [
        ([mlp(), mlp(width=9)], None, r"Model 1.*0\.weight has shape"),
        ([mlp(), mlp(), mlp()[:3]], None, r"Model 2.*lacks 4\.weight"),
        ([mlp(), other], None, "3 is a ReLU"),
        ([mlp(), broken], None, r"2\.weight is not finite"),
        ([], None, "one or more"),
        ([other], [1, 2], "2 weights"),
        ([other, copy.deepcopy(other)], [1, -1], "0 or more"),
    ]:
        with pytest.raises(ValueError, match=message):
            soup(models, weights)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("Allocator: can't allocate memory")]
)
def test_ensemble_lets_out_of_memory_through(error):
    average, calls = trained(), []

    def fail(*_):
        calls.append(1)
        raise error

    with nn.modules.module.register_module_forward_hook(fail), pytest.raises(RuntimeError):
        average.ensemble(X)
    assert calls == [1]


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(10, 3)
        self.register_buffer("centre", torch.zeros(3))
        self.register_buffer("spread", torch.ones(3))

    def forward(self, x):
        return nn.functional.batch_norm(
            self.fc(x), self.centre, self.spread, None, None, self.training, 0.1
        )


def test_recalibrating_a_layer_that_calls_batch_norm_itself():
    average = trained(Functional())
    average.recalibrate_batch_norm(BATCHES, progress=False)
    for model in average.averaged_models:
        features = torch.stack([model.fc(x) for x in BATCHES])
        torch.testing.assert_close(model.centre, features.mean(1).mean(0))
        torch.testing.assert_close(model.spread, features.var(1).mean(0))


class Standardizing(nn.Module):
    def __init__(self, momentum):
        super().__init__()
        self.momentum = momentum
        self.register_buffer("stored_mean", torch.zeros(1, 10))
        self.register_buffer("stored_var", torch.ones(1, 10))

    def forward(self, x):
        if self.training:
            self.stored_mean.lerp_(x.mean(0), self.momentum)
        return (x - self.stored_mean) / self.stored_var


def test_statistics_that_cannot_be_recalibrated_are_refused_and_constants_are_not():
    moving, constant = (trained(nn.Sequential(Standardizing(m), Normed())) for m in (0.1, 0.0))
    before = snapshot(moving)
    with pytest.raises(ValueError, match=r"0 \(Standardizing\) keeps statistics.*editing"):
        moving.recalibrate_batch_norm(BATCHES, progress=False)
    assert_same(snapshot(moving), before)
    constant.recalibrate_batch_norm(BATCHES, progress=False)
    model = constant.averaged_model[1]
    torch.testing.assert_close(model.norm.running_mean, model.fc(torch.cat(BATCHES)).mean(0))


@pytest.mark.parametrize("wrap", [WRAPS["old weight norm"], WRAPS["hook"]])
def test_a_layer_under_torchs_hooks_is_not_saved_inside_swapped(wrap):
    average = trained(wrap(nn.Linear(10, 3), "weight"))
    with average.swapped(), pytest.raises(RuntimeError, match="averaged_state_dict"):
        average.module.state_dict()
    assert "bias" in average.module.state_dict()
