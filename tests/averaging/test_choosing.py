"""`choose` scores the live model and the averages, and keeps the best."""

import copy
import math
import pickle
import random
import weakref

import numpy as np
import pytest
import torch
from kinds import WIDTHS, record
from oracles import assert_same, batch, loss_of, mlp, plain_mlp, snapshot, train, wide
from torch import nn

from benchmarks.harness import Setup, peak_bytes
from normparam import ModelAverage, fold, posthoc

X = batch(99)[0]


def held_out(model):
    return loss_of(model, 99)


def trained(model=None, beta=(0.5, 0.9), **options):
    average = ModelAverage(model or mlp(), list(beta), 0, **options)
    train(average, 6, after=average.update_average)
    return average


@pytest.mark.parametrize("lower", [True, False])
def test_the_scores_are_those_of_means_made_by_hand(lower, capsys):
    model = mlp()
    average, means = ModelAverage(model, [0.5, 0.9], 0), [fold(model).double() for _ in range(2)]

    def after():
        average.update_average()
        for beta, mean in zip((0.5, 0.9), means, strict=True):
            for own, live in zip(mean.parameters(), fold(model).parameters(), strict=True):
                own.data = beta * own.data + (1 - beta) * wide(live)

    train(model, 20, after=after)
    models = dict(
        zip(["live", "average", "average-1"], [model, *map(nn.Module.float, means)], strict=True)
    )
    expected = {name: held_out(each).item() for name, each in models.items()}
    choice = average.choose(held_out, lower_is_better=lower)
    assert choice.scores == pytest.approx(expected)
    assert choice.best == (min if lower else max)(expected, key=expected.get)
    torch.testing.assert_close(choice.model(X), models[choice.best](X))
    assert "average-1 (3 of 3)" in capsys.readouterr().err
    header, *rows = map(str.split, str(choice).splitlines())
    assert header == ["model", "score"]
    assert {row[0]: float(row[1]) for row in rows} == pytest.approx(expected, rel=1e-5)
    assert [row[0] for row in rows if row[-1] == "best"] == [choice.best]


def test_the_default_average_beats_the_live_model_on_a_noisy_regression():
    def draw(size):
        x = torch.randn(size, 10)
        return x, x[:, :3].sin() + 0.3 * torch.randn(size, 3)

    model, (x, y) = plain_mlp(), draw(4000)
    optimizer, average = torch.optim.Adam(model.parameters(), 0.01), ModelAverage(model)
    average.attach(optimizer)
    for inputs, targets in map(draw, [16] * 600):
        optimizer.zero_grad()
        (model(inputs) - targets).square().mean().backward()
        optimizer.step()
    assert average.choose(lambda each: (each(x) - y).square().mean()).best == "average"


@pytest.mark.parametrize("folded", [True, False])
@pytest.mark.parametrize("winner", [0, 1])
def test_each_model_is_plain_and_the_best_is_independent(folded, winner):
    average = trained(torch.compile(mlp(), backend="eager"), [0.5], remove_wn_wrapper=folded)
    scores = iter([1 - 2 * (at == winner) for at in range(2)])

    def score(model):
        assert [type(layer) for layer in model] == [type(layer) for layer in plain_mlp()]
        assert not any([torch.is_grad_enabled(), *(layer.training for layer in model.modules())])
        return next(scores)

    with torch.inference_mode():
        best = average.choose(score).model
    before = snapshot(best)
    train(average, 2, after=average.update_average)
    assert_same(snapshot(best), before)
    before = snapshot(average)
    train(best, 2)
    assert_same(snapshot(average), before)
    assert b"normparam" not in pickle.dumps(best)


@pytest.mark.parametrize("lower", [True, False])
@pytest.mark.parametrize(
    ("scores", "best"),
    [([math.nan, math.inf, math.nan], "average"), ([2, math.nan, 2], "live")],
)
def test_a_nan_never_wins_and_the_first_of_equals_does(scores, best, lower):
    given = iter(scores)
    assert trained().choose(lambda _: next(given), lower_is_better=lower).best == best


class Noisy(nn.Sequential):
    def __init__(self):
        super().__init__(mlp(), nn.BatchNorm1d(3), nn.Dropout())
        self.noise, self.other = torch.Generator().manual_seed(1), np.random.default_rng(1)

    def forward(self, x):
        return super().forward(x) + torch.rand((), generator=self.noise) * self.other.random()


@pytest.mark.parametrize("fails", [False, True])
def test_the_run_goes_on_bit_for_bit_and_all_get_the_same_random_numbers(fails):
    def draws():
        return torch.rand(()).item(), random.random(), np.random.rand()

    def score(model):
        seen.append(draws())
        model.train()(X)
        model[0][0].weight.zero_()
        return "oops" if fails else 0

    runs, seen = [], []
    for chooses in (False, True):
        random.seed(0), np.random.seed(0)
        average = trained(Noisy())
        if chooses and fails:
            with pytest.raises(TypeError, match="one number"):
                average.choose(score)
        elif chooses:
            average.choose(score)
        train(average, 2, after=average.update_average)
        runs.append((snapshot(average), draws(), [m.training for m in average.modules()]))
    assert_same(*runs)
    assert len(set(seen)) == 1


def test_what_the_score_does_to_the_best_model_stays_with_it():
    def score(model):
        torch.optim.swa_utils.update_bn([X], model)
        return 0

    best = trained(mlp().append(nn.BatchNorm1d(3))).choose(score).model
    torch.testing.assert_close(best[5].running_mean, best[:5](X).mean(0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_post_hoc_widths_are_those_that_the_snapshots_can_give(tmp_path, dtype):
    average = record(tmp_path).to(dtype)
    expected = {}
    for width in (0.025, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25):
        model = fold(average.module).eval()
        try:
            model.load_state_dict(posthoc.reconstruct(tmp_path, width))
        except ValueError:
            continue
        expected[f"width {width}"] = loss_of(model, 99, dtype).item()
    scores = average.choose(lambda each: loss_of(each, 99, dtype), snapshots=tmp_path).scores
    assert list(scores) == ["live", "average", "average-1", "average-2", *expected]
    assert {name: scores[name] for name in expected} == expected
    assert 3 < len(expected) < 8


def test_a_resumed_run_is_not_offered_the_steps_that_it_lost(tmp_path):
    record(tmp_path / "run")
    resumed = copy.deepcopy(record(tmp_path / "part", steps=(5, 10)))
    scores = resumed.choose(held_out, snapshots=tmp_path / "run").scores
    assert scores["width 0.05"] == pytest.approx(scores["average-1"], rel=1e-6)


def test_post_hoc_widths_of_an_adapter(tmp_path):
    average = ModelAverage(mlp(), include="2")
    train(
        average,
        10,
        after=lambda: (average.update_average(), posthoc.save_snapshot(average, tmp_path)),
    )
    scores = average.choose(held_out, snapshots=str(tmp_path)).scores
    assert scores["width 0.05"] == pytest.approx(scores["average"], rel=1e-6)


def test_memory_stays_at_two_copies(tmp_path):
    model = nn.Sequential(*(nn.Linear(100, 100) for _ in range(20)))
    model.itself = [model]
    average, alive = ModelAverage(model, WIDTHS, 0), weakref.WeakSet()
    average.update_average()

    def score(each):
        alive.add(each)
        return len(alive)

    size = sum(parameter.nbytes for parameter in model.parameters())
    setup = Setup(torch.device("cpu"), True, tmp_path)
    assert peak_bytes(setup, lambda: average.choose(score)) < 2.1 * size
    posthoc.save_snapshot(average, tmp_path)
    # safetensors maps the one snapshot that is being read, which the profiler may count.
    assert peak_bytes(setup, lambda: average.choose(score, snapshots=tmp_path)) < 3.1 * size


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda _: math.nan, "Every score is NaN"),
        (lambda _: None, "returned None"),
        (lambda _: {"loss": 1}, "one number"),
        (lambda model: model(X), "one number"),
        (0.5, "Pass a function"),
        (nn.MSELoss(), "Pass a function"),
    ],
)
def test_a_bad_score(score, message):
    with pytest.raises((TypeError, ValueError), match=message):
        trained().choose(score)


def test_a_bad_folder_is_refused_before_any_scoring(tmp_path):
    restarted = record(tmp_path / "other")
    restarted.restart()
    for average, message in [
        (record(tmp_path / "own", seed=1), "no snapshot of this run"),
        (restarted, "no snapshot of this run"),
        (copy.deepcopy(trained()), "not of this model"),
    ]:
        with pytest.raises(ValueError, match=message):
            average.choose(pytest.fail, snapshots=tmp_path / "other")
    with pytest.raises(FileNotFoundError, match="not a folder"):
        trained().choose(pytest.fail, snapshots=tmp_path / "none")
