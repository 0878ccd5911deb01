"""Weights that no optimizer or backward pass moves are followed, or the user is told."""

import copy

import pytest
import torch
from ema_pytorch import EMA
from oracles import (
    assert_same,
    batch,
    link,
    loss_of,
    mlp,
    plain_mlp,
    raw,
    sigma,
    snapshot,
    train,
    worst,
)
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_ema import ExponentialMovingAverage

from benchmarks.counting import Count
from normparam import advance

pytestmark = pytest.mark.usefixtures("alone")


def applied_worst(model):
    """Without a forward, which would tell the norms that they are in use."""
    return worst(copy.deepcopy(model))


def pairs(target, model):
    return zip(target.parameters(), model.parameters(), strict=True)


@pytest.mark.parametrize("run", ["eager", "never", "compiled"])
@pytest.mark.parametrize("follow", [True, False])
def test_a_polyak_target(run, follow):
    model, peak = mlp(100), 0
    target = mlp(100, auto_advance=follow)
    forward = {"eager": target, "never": len, "compiled": torch.compile(target, backend="eager")}[
        run
    ]
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(300):
        with torch.no_grad():
            forward(batch(step)[0])
        train(model, 1, optimizer, step)
        for mine, theirs in pairs(target, model):
            mine.data.lerp_(theirs.data, 0.005)
        if step % 10 == 0:
            peak = max(peak, applied_worst(target))
    assert (peak < 1.05) == follow


def test_a_hard_copy_is_caught_up_with_in_four_steps():
    model, target = mlp(100), mlp(100, seed=1)
    optimizer = train(model, 200, after=lambda: target(batch(0)[0]))
    for mine, theirs in pairs(target, model):
        mine.data.copy_(theirs.data)
    assert applied_worst(target) > 1.2
    train(model, 4, optimizer, after=lambda: target(batch(0)[0]))
    assert worst(target) < 1.01


def test_a_target_beside_hand_written_sgd():
    model, target = mlp(100), mlp(100, seed=1)
    for step in range(60):
        target(batch(step)[0])
        model.zero_grad()
        loss_of(model, step).backward()
        for mine, theirs in pairs(target, model):
            theirs.data.sub_(0.05 * theirs.grad)
            mine.data.lerp_(theirs.data, 0.02)
    assert worst(target) < 1.01


@pytest.mark.parametrize("kind", ["torch", "torch with buffers", "ema-pytorch"])
@pytest.mark.parametrize("call_eval", [False, True])
def test_other_libraries_averages(kind, call_eval):
    model = mlp(100)
    if kind == "ema-pytorch":
        ema = EMA(model, beta=0.98, update_after_step=0, update_every=1)
        update, averaged = ema.update, ema.ema_model
    else:
        ema = AveragedModel(
            model, multi_avg_fn=get_ema_multi_avg_fn(0.98), use_buffers=kind != "torch"
        )
        update, averaged = lambda: ema.update_parameters(model), ema.module
    train(model, 150, after=update)
    assert worst(averaged.eval() if call_eval else averaged) < (1.005 if call_eval else 1.05)


def test_an_average_that_is_lent_to_the_model_and_taken_back():
    model = mlp(100)
    ema = ExponentialMovingAverage(model.parameters(), 0.995, use_num_updates=False)
    train(model, 150, after=ema.update)
    with ema.average_parameters():
        assert applied_worst(model) > 1.01
        assert worst(model.eval()) < 1.001
    assert worst(model.train()) < 1.001


def test_eval_changes_nothing_in_a_model_that_an_optimizer_trains():
    model = mlp(100)
    train(model, 20)
    before = snapshot(model)
    assert_same(snapshot(model.eval().train()), before)


@pytest.mark.parametrize("used", [False, True])
def test_a_model_that_nobody_changes_adds_little(used):
    model = mlp(100)
    optimizer = train(model, 2)
    with Count() as alone:
        train(model, 1, optimizer)
    other, beside = mlp(100), Count()
    before = snapshot(other)
    for step in range(128):
        if used:
            other(batch(0)[0])
        with beside:
            train(model, 1, optimizer, step)
    assert_same(snapshot(other), before)
    assert beside.kernels / 128 < 1.05 * alone.kernels


@pytest.mark.parametrize("converge", [False, True])
def test_tensors_held_outside_are_told_once_and_the_advised_call_works(converge):
    base = mlp(160).to("meta")
    params, buffers = stack_module_state([mlp(160, seed) for seed in range(2)])
    optimizer = torch.optim.Adam(params.values(), 3e-2)

    def steps(count, after):
        for step in range(count):
            x, y = batch(step)
            optimizer.zero_grad()
            outputs = torch.vmap(lambda *both, x=x: functional_call(base, both, x))(params, buffers)
            (outputs - y).square().mean().backward()
            optimizer.step()
            after()

    def worst_outside():
        model, found = mlp(160), []
        for at in range(2):
            model.load_state_dict(
                {
                    **model.state_dict(),
                    **{k: v[at] for k, v in {**params, **buffers}.items() if "extra" not in k},
                }
            )
            found.append(worst(model))
        return max(found)

    with pytest.warns(UserWarning, match=r"weight runs on tensors.*tensors=those") as caught:
        steps(150, lambda: None)
    assert [str(each.message)[:8] for each in caught] == ["0.weight"]
    assert worst_outside() > 1.05
    steps(5, lambda: advance(base, tensors={**params, **buffers}, converge=converge))
    assert worst_outside() < 1.002


def test_a_layer_that_does_not_advance_by_itself_is_named_by_its_path():
    model = nn.Sequential(plain_mlp(), nn.ModuleDict({"critic": mlp(auto_advance=False)}))
    layer = model[1].critic[2]
    raw(layer).data.normal_()
    before = link(layer).vectors.clone()
    with pytest.warns(UserWarning, match=r"^1\.critic\.2\.weight has changed") as caught:
        model.eval().eval()
    assert len(caught) == 1
    assert_same(link(layer).vectors, before)
    advance(model, converge=True)
    assert sigma(layer.weight) == pytest.approx(1, abs=1e-4)
