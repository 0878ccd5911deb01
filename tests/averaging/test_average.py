"""The arithmetic of `ModelAverage`, against float64 references."""

import copy
import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from kinds import WIDTHS
from oracles import (
    assert_same,
    batch,
    loss_of,
    mlp,
    plain_mlp,
    raw,
    snapshot,
    through_safetensors,
    through_torch,
    train,
    wide,
    worst,
)
from torch import nn

from normparam import ModelAverage, NormparamWarning, apply_spectral_norm, schedules
from normparam.averaging.clock import PendingFlags


def halves(n):
    return 0.5 if n % 2 else 0.75


SCHEDULES = [
    (0.9, lambda n: 0.9),
    (schedules.equal(), lambda n: (n - 1) / n),
    (schedules.ramp(0.6), lambda n: min(0.6, (1 + n) / (10 + n))),
    (schedules.warmup(0.8), lambda n: min(0.8, 1 - (1 + n) ** (-2 / 3))),
    (schedules.half_life(3), lambda n: 0.5 ** (1 / 3)),
    (schedules.bias_corrected(0.9), lambda n: 0.9 * (1 - 0.9 ** (n - 1)) / (1 - 0.9**n)),
    (schedules.power_function(math.sqrt(5 / 252)), lambda n: (1 - 1 / n) ** 5),
    (halves, halves),
]


def scalar(value=1.0, dtype=torch.float32):
    layer = nn.Linear(1, 1, bias=False, dtype=dtype)
    layer.weight.data.fill_(value)
    return layer


def jitter(model, seed):
    torch.manual_seed(seed)
    for parameter in model.parameters():
        parameter.data.normal_()


@pytest.fixture(params=["at once", "deferred"])
def _either_verdict(request, monkeypatch):
    """Also as on an accelerator, where flags come late and the guard is one kernel."""
    if request.param == "deferred":
        monkeypatch.setattr(PendingFlags, "is_in", lambda self: False)
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda self: False), raising=False)


@given(
    st.lists(st.sampled_from(SCHEDULES), min_size=1, max_size=3),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64]),
    st.integers(1, 25),
    st.integers(0, 4),
    st.integers(0, 24),
    st.sampled_from([through_torch, through_safetensors]),
)
def test_schedules_match_float64_and_resume_exactly(chosen, dtype, steps, start, save_at, store):
    def make():
        return ModelAverage(nn.Linear(130, 130, dtype=dtype), [ours for ours, _ in chosen], start)

    whole = make()
    resumed = copy.deepcopy(whole)
    expected = [{k: wide(v).clone() for k, v in whole.module.state_dict().items()} for _ in chosen]
    for n in range(1, steps + 1):
        if n == save_at % steps + 1:
            state, resumed = store(resumed.state_dict()), make()
            resumed.load_state_dict(state)
        for average in (whole, resumed):
            jitter(average, n)
            average.update_average()
        for reference, (_, formula) in zip(expected, chosen, strict=True):
            beta = 0 if n <= start else formula(n - start)
            for key, live in whole.module.state_dict().items():
                reference[key] = beta * reference[key] + (1 - beta) * wide(live)
    state = whole.state_dict()
    assert_same(resumed.state_dict(), state)
    for index, reference in enumerate(expected):
        got = {key: wide(state[f"averages.{key}"][index]) for key in reference}
        torch.testing.assert_close(
            got, reference, rtol=0, atol=1e-12 if dtype == torch.float64 else 2e-6
        )
        assert whole.averaged_models[index].weight.dtype == dtype


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("betas", [[0.5], [0.5, 0.75]])
def test_a_weight_that_is_blended_in_pieces(dtype, betas):
    model = nn.Sequential(nn.Conv2d(300, 300, 3), nn.Linear(600_000, 1), nn.Linear(900, 700)).to(
        dtype
    )
    apply_spectral_norm(model, include="2")
    model[0].to(memory_format=torch.channels_last)
    average, old = ModelAverage(model, betas, 0), [wide(layer.weight) for layer in model]
    for layer in model[:2]:
        layer.weight.data.normal_(std=0.01)
    raw(model[2]).data.neg_()
    average.update_average()
    got = [wide(average.state_dict()[f"averages.{at}.weight"][-1]) for at in range(3)]
    expected = [
        betas[-1] * a + (1 - betas[-1]) * wide(b.weight) for a, b in zip(old, model, strict=True)
    ]
    torch.testing.assert_close(got, expected, atol=1e-8, rtol=torch.finfo(dtype).eps * 2)


def test_bfloat16_keeps_moving():
    average = ModelAverage(scalar(), 0.9999, 0).bfloat16()
    average.module.weight.data.fill_(2)
    for _ in range(2000):
        average.update_average()
    assert average.state_dict()["averages.weight"].item() == pytest.approx(1.181, abs=5e-4)


def test_the_average_of_a_normalized_net_stays_within_its_norm():
    model = mlp()
    average, norms = ModelAverage(model, 0.99, 0), []
    train(model, 300, after=lambda: (average.update_average(), norms.append(worst(model))))
    assert 0.9 < worst(average.averaged_model) <= max(norms) + 1e-6


def test_every_keeps_the_half_life():
    average = ModelAverage(scalar(0), schedules.half_life(100), 3, every=10)
    for n in range(103):
        average.module.weight.data.fill_(n >= 3)
        average.update_average()
    assert average.num_updates_tracked == 103
    assert average.averaged_model.weight.item() == pytest.approx(0.5)


def test_before_the_start_the_average_is_the_live_model():
    average = ModelAverage(scalar(1), 0.5, 2, every=5)
    for value in (2, 3):
        average.module.weight.data.fill_(value)
        assert average.averaged_model.weight.item() == 2  # live, then as at the last update
        average.update_average()
    assert average.averaged_model.weight.item() == 3


def with_buffers():
    model = nn.Sequential(nn.BatchNorm1d(2))
    model.register_buffer("flags", torch.tensor([True, False]))
    model.register_buffer("big", torch.tensor([2**60 + 1]))
    model.register_buffer("constant", torch.rand(99))
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    model.register_buffer("scratch", torch.zeros(1), persistent=False)
    return model


@pytest.mark.parametrize(
    ("policy", "mean", "variance"),
    [
        ("average", 2, 3),
        ("copy", 4, 5),
        ("keep", 0, 1),
        ({"*_mean": "copy", "0.running*": "keep"}, 4, 1),
    ],
)
def test_buffer_policies(policy, mean, variance):
    model = with_buffers()
    average = ModelAverage(model, [0.5, 0.37], 0, buffers=policy)
    before = snapshot(model)
    model[0].running_mean.fill_(4)
    model[0].running_var = torch.full((2,), 5.0)
    model.flags.logical_not_()
    model.big += 2
    model.scratch += 7
    average.update_average()
    result = average.averaged_model
    assert (result[0].running_mean[0], result[0].running_var[0], result.scratch) == (
        mean,
        variance,
        7,
    )
    expected = before if policy == "keep" else model.state_dict()
    for name in ("flags", "big", "constant", "mask"):
        assert_same(average.averaged_models[1].get_buffer(name), expected[name])


def test_tied_and_frozen_weights_are_stored_once_and_stay_right():
    model = nn.Sequential(*[nn.Linear(3, 3, bias=False) for _ in range(3)])
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    average, frozen = ModelAverage(model, [0.5, 0.25], 0), model[2].weight.clone()
    average.update_average()
    sizes = {k: len(v) for k, v in average.state_dict().items() if k.startswith("averages.")}
    assert sizes == {"averages.0.weight": 2, "averages.2.weight": 1}
    resumed, held = copy.deepcopy(average), average.averaged_models[1]
    assert held[0].weight is held[1].weight
    assert_same(held[2].weight, frozen)
    model[2].weight.data.add_(4)
    average.update_average()
    resumed.load_state_dict(average.state_dict())
    for each in (average, resumed):
        torch.testing.assert_close(
            [m[2].weight for m in each.averaged_models], [frozen + 2, frozen + 3]
        )
    assert list(average.averaged_state_dict()) == list(model.state_dict())


@pytest.mark.usefixtures("_either_verdict")
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["0.bias", "2.parametrizations.weight.original", "4.weight"])
def test_one_bad_entry_is_skipped_and_reported(bad, name):
    model = mlp(200, exclude="4")
    average = ModelAverage(model, schedules.equal(), 0)
    train(model, 2, after=average.update_average)
    before = average.averaged_state_dict()
    train(model, 1)
    model.get_parameter(name).data.view(-1)[-1] = bad
    with pytest.warns(NormparamWarning, match=rf"{name[0]}\.\w+ is not finite"):
        assert (average.update_average(), average.num_updates_tracked) == (None, 2)
    assert average.num_updates_skipped == 1
    assert_same(average.averaged_state_dict(), before)
    with pytest.raises(ValueError, match="not finite"):
        average.restart()
    average.copy_to_model()
    average.update_average()
    torch.testing.assert_close(average.averaged_state_dict(), before)


def test_huge_finite_weights_pass_and_the_guard_can_be_switched_off():
    model = nn.Linear(9, 9)
    average, unguarded = (
        ModelAverage(model, 0.0, 0),
        ModelAverage(model, 0.5, 0, check_finite=False),
    )
    model.weight.data.fill_(3e38)
    average.update_average()
    assert_same(average.averaged_model.weight, model.weight)
    model.bias.data.fill_(math.nan)
    unguarded.update_average()
    assert unguarded.averaged_model.bias.isnan().all()


class Nested(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.usefixtures("_either_verdict")
@pytest.mark.parametrize("every", [1, 2])
@pytest.mark.parametrize(
    ("kind", "fused"), [(torch.optim.Adam, False), (torch.optim.Adam, True), (Nested, False)]
)
def test_attach_updates_once_per_real_step_after_the_advance(kind, fused, every):
    model = mlp(80)
    torch.optim.Adam(model.parameters())  # from now on the parent class's step fires hooks too
    optimizer, scaler = kind(model.parameters(), 0.05, fused=fused), torch.amp.GradScaler("cpu")
    attached, manual = (ModelAverage(model, 0.5, 0, every=every) for _ in range(2))
    handle = attached.attach(optimizer)
    for step, factor in enumerate([math.inf, 1, 1, math.inf, 1, math.inf, 1]):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor == 1:
            manual.update_average()
    assert attached.num_updates_tracked == 4
    assert_same(attached.state_dict(), manual.state_dict())
    with pytest.raises(ValueError, match="already attached"):
        attached.attach(optimizer)
    handle.remove()
    optimizer.step()
    assert attached.num_updates_tracked == 4
    attached.attach(optimizer)


@pytest.mark.parametrize(
    "remake", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a)), lambda a: a.double().float()]
)
@pytest.mark.parametrize("folded", [True, False])
def test_it_keeps_working_after_a_copy_or_a_cast(remake, folded):
    results = []
    for change in (lambda average: average, remake):
        average = ModelAverage(mlp(), [0.5, schedules.ramp()], 1, folded)
        train(average, 3, after=average.update_average)
        average.averaged_model(batch(0)[0])
        average = change(average)
        train(average, 3, after=average.update_average)
        results.append(average.ensemble(batch(0)[0]))
    torch.testing.assert_close(*results)


def holding_its_average(holder):
    model = mlp()
    model.get_submodule(holder).held = [average := ModelAverage(model, [0.5, 0.8], 1)]
    train(model, 3, after=average.update_average)
    return model


@pytest.mark.parametrize("remake", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("holder", ["", "0"])
def test_a_model_that_holds_its_own_average_is_copied_with_it(remake, holder):
    model = holding_its_average(holder)
    results = []
    for each in (remake(remake(model)), model):
        (average,) = each.get_submodule(holder).held
        assert average.module is each
        train(each, 2, start=3)  # which the average must not take for its own values
        average.beta = [0.6, 0.9]
        train(each, 3, after=average.update_average)
        results.append([average.averaged_state_dict(index) for index in range(2)])
    assert_same(*results)


def test_such_a_copy_is_not_fitted_to_a_model_that_has_changed():
    model = copy.deepcopy(holding_its_average(""))
    model[0] = nn.Linear(10, 5)
    with pytest.raises(RuntimeError, match=r"0\.\w+ was removed or resized"):
        model.held[0].update_average()


def test_the_stack_is_outside_parameters_and_buffers():
    model = mlp()
    average = ModelAverage(model)
    assert [*map(id, average.parameters()), *map(id, average.buffers())] == [
        *map(id, model.parameters()),
        *map(id, model.buffers()),
    ]


def test_normalizing_or_compiling_later_is_followed():
    model = plain_mlp()
    average = ModelAverage(torch.compile(model, backend="eager"), 0.0, 0)
    apply_spectral_norm(model)
    model[2] = torch.compile(model[2], backend="eager")
    average.update_average()
    assert list(average.averaged_state_dict()) == list(plain_mlp().state_dict())
    assert worst(average.averaged_model) == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.pop(4), "lacks 4.weight"),
        (lambda m: m.__setitem__(4, nn.Linear(24, 1)), r"4.weight has shape \(1, 24\)"),
        (lambda m: setattr(m[2], "bias", m[0].bias), "2.bias"),
    ],
)
def test_a_lost_parameter_is_told_and_its_average_can_still_be_had(change, message):
    average = ModelAverage(plain_mlp(), 0.5, 0)
    train(average, 2, after=average.update_average)
    before = average.averaged_state_dict()
    change(average.module)
    for use in (average.update_average, lambda: average.averaged_model):
        with pytest.raises(RuntimeError, match=rf"{message}.*restart\(\)"):
            use()
    assert_same(average.averaged_state_dict(), before)
    assert_same(average.state_dict()["averages.4.weight"][0], before["4.weight"])
    average.restart()
    average.update_average()
    assert_same(average.averaged_model.state_dict(), average.module.state_dict())


def test_a_new_layer_is_told_and_averaged_from_then_on():
    average = ModelAverage(nn.Sequential(scalar(0)), 0.5, 0)
    average.module[0].weight.data.fill_(8)
    average.update_average()
    held = average.averaged_model
    average.module.append(scalar(2))
    with pytest.warns(NormparamWarning, match="gained 1.weight"):
        average.update_average()
    average.module[1].weight.data.fill_(4)
    average.update_average()
    assert [layer.weight.item() for layer in held] == [7, 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *[({"beta": bad}, r"beta is .*\[0, 1\]") for bad in (-0.1, 1.1, math.nan, "0.9", [0.5, 2])],
        ({"beta": []}, "empty"),
        ({"beta": lambda n: 7}, "outside"),
        ({"every": 0}, "every"),
        ({"dtype": torch.float16}, "cannot hold"),
        ({"include": ["0.weight", "0.wieght"]}, "wieght.*matches no tensor"),
        ({"exclude": "*"}, "nothing to average"),
        ({"beta": halves, "capturable": True}, "cannot replay"),
        ({"start_iteration": -1}, "start_iteration"),
        ({"buffers": "blend"}, "keep"),
        ({"buffers": {"runing_mean": "copy"}}, "matches no buffer"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        ModelAverage(with_buffers(), **arguments)


def test_a_schedule_that_goes_wrong_later_changes_nothing():
    average = ModelAverage(scalar(), [0.5, lambda n: n / 1.5], 0)
    average.update_average()
    average.module.weight.data.fill_(9)
    before = snapshot(average)
    with pytest.raises(ValueError, match="outside"):
        average.update_average()
    assert_same(snapshot(average), before)


def test_a_model_without_values_or_another_number_of_schedules_is_refused():
    with pytest.raises(ValueError, match="no values yet"):
        ModelAverage(nn.LazyLinear(2))
    with pytest.raises(RuntimeError, match="averages, not 2"):
        ModelAverage(scalar(), [0.5, 0.6]).load_state_dict(
            ModelAverage(scalar(), [0.5] * 3).state_dict()
        )
    with pytest.raises(RuntimeError, match="averages, not 2"):
        ModelAverage(scalar(), [0.5, 0.6]).load_state_dict(ModelAverage(scalar(), 0.5).state_dict())


def test_the_default_weighs_step_t_by_t_to_the_power_17_from_the_first_update():
    average, values = ModelAverage(scalar(1e6)), torch.randn(200, dtype=torch.float64)
    for value in values:
        average.module.weight.data.fill_(value)
        average.update_average()
    shares = torch.linspace(0, 1, 201, dtype=torch.float64).pow(17.9722).diff()  # EDM2's profile
    assert average.averaged_model.weight.item() == pytest.approx(float(shares @ values), abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "start"),
    [({}, 0), ({"beta": 0.9}, 1000), ({"beta": WIDTHS[0]}, 1000), ({"start_iteration": 7}, 7)],
)
def test_only_a_given_beta_waits_for_1000_updates(arguments, start):
    average, differs = ModelAverage(scalar(0), **arguments), []
    for step in range(start + 5):
        average.module.weight.data.fill_(step % 2)
        average.update_average()
        differs.append(bool(average.state_dict()["averages.weight"] != step % 2))
    assert (average.start_iteration, any(differs[:start]), differs[-1]) == (start, False, True)


@pytest.mark.parametrize("name", schedules.__all__)
def test_a_schedule_that_was_not_called_is_told_to_be(name):
    with pytest.raises(ValueError, match=rf"Call it: beta=schedules\.{name}\("):
        ModelAverage(scalar(), [0.5, getattr(schedules, name)])
