"""Weights that no optimizer or backward pass moves are followed in every use, or refused."""

import copy

import pytest
import torch
from ema_pytorch import EMA
from oracles import (
    assert_same,
    batch,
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
from normparam import SN, advance, fold, norms
from normparam.checkpoints import fold_state_dict

pytestmark = pytest.mark.usefixtures("alone")


def applied_worst(model):
    """The largest norm that a layer applies when it is called, read from its outputs."""
    with torch.no_grad():
        layers = [each for each in model.modules() if isinstance(each, nn.Linear)]
        return max(sigma(each(torch.eye(each.in_features)) - each.bias) for each in layers)


def stored_worst(model):
    """The same, with the state as it stands."""
    frozen = copy.deepcopy(model)
    for each in frozen.modules():
        if isinstance(each, SN):
            each.auto_advance = False
    return worst(frozen)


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
            peak = max(peak, (stored_worst if run == "compiled" else applied_worst)(target))
    assert (peak < 1.02) == follow


def test_the_first_use_after_a_hard_copy_is_on_target():
    model, target = mlp(100), mlp(100, seed=1)
    train(model, 200, after=lambda: target(batch(0)[0]))
    for mine, theirs in pairs(target, model):
        mine.data.copy_(theirs.data)
    assert stored_worst(target) > 1.2
    assert applied_worst(target) < 1.01


def hard_copy(target, model):
    for mine, theirs in pairs(target, model):
        mine.data.copy_(theirs.data)


def nudge(target, model):
    for mine, theirs in pairs(target, model):
        mine.data.lerp_(theirs.data, 0.08)


@pytest.fixture(scope="module")
def flat():
    """A model whose spectra training has flattened, which is the hard case."""
    model = mlp(150)
    train(model, 150)
    return snapshot(model)


@pytest.mark.parametrize("jump", [hard_copy, nudge])
@pytest.mark.parametrize(
    "way", ["used", "idle", "listed", "rate 0", "gradients", "advance", "eval", "advance, eval"]
)
def test_after_a_jump_the_norm_returns_to_its_target(flat, jump, way):
    source, target, model = mlp(150), mlp(150, seed=1), plain_mlp()
    source.load_state_dict(flat)
    target.requires_grad_(way in ("rate 0", "gradients"))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    if way in ("listed", "rate 0"):
        optimizer.add_param_group({"params": target.parameters(), "lr": 0.0})

    def use():
        if way in ("used", "rate 0", "gradients"):
            loss = loss_of(target, 0)
            loss.backward() if loss.requires_grad else None

    train(model, 2, optimizer, after=use)
    jump(target, source)
    for _ in range(40 if way == "advance" else way == "advance, eval"):
        advance(target)
    for _ in range(0 if "advance" in way or way == "eval" else 60):
        use()
        optimizer.step()
    assert worst(target.eval() if "eval" in way else target) < 1.001


def test_advance_goes_on_stepping_after_a_jump_until_it_has_caught_up():
    target = mlp(300)
    raw(target[2]).data.normal_()
    advance(target)
    assert stored_worst(target) > 1.01
    for _ in range(100):
        advance(target)
    assert stored_worst(target) < 1.001
    before = snapshot(target)
    advance(target)
    assert_same(snapshot(target), before)


@pytest.mark.parametrize("change", ["resume", "another optimizer", "logging"])
@pytest.mark.parametrize("update", [hard_copy, nudge])
@pytest.mark.parametrize("rate", [3e-3, 0.1])
def test_a_run_with_a_target_depends_on_its_own_state_alone(change, update, rate):
    def start(seed):
        model, target = mlp(80, seed), mlp(80, seed + 1).requires_grad_(False)
        return model, target, torch.optim.Adam(model.parameters(), rate)

    def run(parts, steps, changed=False):
        model, target, optimizer = parts
        for step in steps:
            optimizer.zero_grad()
            (loss_of(model, step) * target(batch(step)[0]).square().mean().add(1)).backward()
            optimizer.step()
            if step % 3 == 0:
                update(target, model)
            if changed and change == "another optimizer":
                torch.optim.SGD([torch.ones(1)], 1).step()
            if changed and change == "logging":
                worst(target), norms(target)
                torch.optim.SGD([torch.ones(1)], 1).step()
        return parts

    expected = [snapshot(each) for each in run(start(0), range(14))[:2]]
    parts = run(start(0), range(5), changed=True)
    if change == "resume":
        saved, parts = [snapshot(each) for each in parts], start(7)
        for each, state in zip(parts, saved, strict=True):
            each.load_state_dict(state)
    assert_same([snapshot(each) for each in run(parts, range(5, 14), True)[:2]], expected)


def free(weight):
    weight.untyped_storage().resize_(0)


def empty(weight):
    weight.data = torch.empty(0)


def cut(weight):
    weight.data = weight.data[:50].clone()


@pytest.mark.parametrize("spoil", [free, empty, cut])
@pytest.mark.parametrize("used", [False, True])
def test_a_spoilt_layer_is_no_concern_of_another_models_step(spoil, used):
    other, model = mlp(100), mlp()
    if used:
        other(batch(0)[0])
    spoil(raw(other[2]))
    raw(other[0]).data.normal_()
    train(model, 20)
    assert sigma(other[0].weight) == pytest.approx(1, abs=1e-4)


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
    assert worst(averaged.eval() if call_eval else averaged) < 1.005


def test_an_average_that_is_lent_to_the_model_and_taken_back():
    model = mlp(100)
    ema = ExponentialMovingAverage(model.parameters(), 0.995, use_num_updates=False)
    train(model, 150, after=ema.update)
    with ema.average_parameters():
        assert stored_worst(model) > 1.01
        assert worst(model.eval()) < 1.001
    assert worst(model.train()) < 1.001


def test_eval_changes_nothing_in_a_model_that_an_optimizer_trains():
    model = mlp(100)
    train(model, 20)
    before = snapshot(model)
    assert_same(snapshot(model.eval().train()), before)


@pytest.mark.parametrize("used", [False, True])
def test_a_model_that_nobody_changes_adds_one_masked_step_if_used_and_little_if_idle(used):
    model = mlp(100)
    optimizer = train(model, 2)
    with Count() as alone:
        train(model, 1, optimizer)
    other, beside = mlp(100), Count()
    with Count() as masked:
        advance(copy.deepcopy(other))
    before = snapshot(other)
    for step in range(128):
        if used:
            other(batch(0)[0])
        with beside:
            train(model, 1, optimizer, step)
    assert_same(snapshot(other), before)
    assert beside.kernels / 128 <= (
        alone.kernels + masked.kernels if used else 1.05 * alone.kernels
    )


@pytest.mark.parametrize("converge", [False, True])
def test_stale_tensors_under_vmap_are_refused_and_the_advised_call_works(converge):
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
        model, found = mlp(160, auto_advance=False), []
        for at in range(2):
            model.load_state_dict(
                {
                    **model.state_dict(),
                    **{k: v[at] for k, v in {**params, **buffers}.items() if "extra" not in k},
                }
            )
            found.append(worst(model))
        return max(found)

    def advised():
        advance(base, tensors={**params, **buffers}, converge=converge)

    with pytest.raises(RuntimeError, match=r"0\.weight runs under vmap.*tensors=those"):
        steps(2, lambda: None)
    advised()
    steps(40, advised)
    assert worst_outside() < 1.02


@pytest.mark.parametrize("use_buffers", [False, True])
def test_torchs_averaged_model_is_on_target_in_every_use_as_a_teacher(use_buffers):
    model, seen = mlp(100), []
    teacher = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.99), use_buffers=use_buffers)

    def teach():
        teacher.update_parameters(model)
        seen.append(applied_worst(teacher))

    train(model, 100, after=teach)
    assert max(seen) < 1.02


@pytest.mark.parametrize("with_buffers", [False, True])
def test_functional_call_follows_the_tensors_that_it_is_given(flat, with_buffers):
    layer, source = mlp(150, seed=1)[2], mlp(150)
    source.load_state_dict(flat)
    before, given = snapshot(layer), dict(source[2].named_parameters())
    if with_buffers:
        given |= {name: value.clone() for name, value in layer.named_buffers()}
    applied = functional_call(layer, given, torch.eye(150)) - source[2].bias
    assert sigma(applied) == pytest.approx(1, abs=0.02)
    assert_same(snapshot(layer), before)


def reloaded(model, before_eval):
    fresh = mlp(100, seed=2).train(before_eval)
    fresh.load_state_dict(model.state_dict())
    return fresh.eval()


def through_a_dict(model):
    plain = plain_mlp(100)
    plain.load_state_dict(fold_state_dict(model.state_dict()))
    return plain


SHIPPED = {
    "itself": lambda model: model[2],
    "fold": lambda model: fold(model)[2],
    "fold_state_dict": lambda model: through_a_dict(model)[2],
    "load, eval": lambda model: torch.compile(reloaded(model, True)[2], backend="eager"),
    "eval, load": lambda model: torch.compile(reloaded(model, False)[2], backend="eager"),
    "export": lambda model: torch.export.export(model[2], (torch.eye(100),)).module(),
}


@pytest.mark.parametrize("ship", SHIPPED.values(), ids=SHIPPED)
def test_an_average_that_is_copied_in_after_eval_ships_on_target(ship):
    model = mlp(100)
    ema = ExponentialMovingAverage(model.parameters(), 0.995, use_num_updates=False)
    train(model, 150, after=ema.update)
    model.eval()
    ema.copy_to()
    assert stored_worst(model) > 1.01
    assert sigma(ship(model)(torch.eye(100)) - model[2].bias) == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("stop", [3, 4, 5])
@pytest.mark.parametrize("update", [hard_copy, nudge])
def test_a_run_with_a_compiled_target_resumes_bit_for_bit(stop, update):
    def start(seed):
        model, target = mlp(80, seed), mlp(80, seed + 1).requires_grad_(False)
        return model, target, torch.optim.Adam(model.parameters(), 3e-3)

    def run(parts, steps):
        model, target, optimizer = parts
        compiled = torch.compile(target, backend="eager")
        for step in steps:
            optimizer.zero_grad()
            (loss_of(model, step) * compiled(batch(step)[0]).square().mean().add(1)).backward()
            optimizer.step()
            update(target, model)
        return [snapshot(each) for each in parts]

    expected, parts = run(start(0), range(9))[:2], start(7)
    for each, state in zip(parts, run(start(0), range(stop)), strict=True):
        each.load_state_dict(state)
    assert_same(run(parts, range(stop, 9))[:2], expected)


@pytest.mark.parametrize("before", ["nothing", "eval", "advance"])
@pytest.mark.parametrize("decay", [0.95, 0.995])
def test_an_average_of_the_buffers_too_is_on_target_whenever_it_is_first_used(before, decay):
    model = mlp(160)
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(decay), use_buffers=True)
    train(model, 100, after=lambda: ema.update_parameters(model))
    {"nothing": len, "eval": nn.Module.eval, "advance": advance}[before](ema.module)
    assert worst(fold(ema.module)) < 1.02
    assert max(applied_worst(ema.module) for _ in range(3)) < 1.02


def test_a_target_that_is_not_detached_is_followed():
    model, target = mlp(100), mlp(100, seed=1)
    train(model, 60, after=lambda: loss_of(target, 0).backward())
    hard_copy(target, model)
    assert applied_worst(target) < 1.02


def test_a_copy_into_a_trained_model_is_seen_by_its_version(flat):
    model, source = mlp(150, seed=1), mlp(150)
    source.load_state_dict(flat)
    train(model, 3)
    with torch.no_grad():
        for own, theirs in pairs(model, source):
            own.copy_(theirs)
    assert applied_worst(model) < 1.02


def test_an_average_that_is_exported_and_taken_back():
    model = mlp(100)
    ema = ExponentialMovingAverage(model.parameters(), 0.995, use_num_updates=False)
    train(model, 150, after=ema.update)
    with ema.average_parameters():
        torch.export.export(model, (batch(0)[0],))
    assert applied_worst(model) < 1.001


def test_the_state_advances_between_the_calls_of_a_closure():
    class Twice(torch.optim.SGD):
        def step(self, closure):
            closure()
            raw(model[2]).data.normal_()
            return closure()

    model = mlp(40)  # so narrow that one step is exact
    train(model, 1)
    assert Twice(model.parameters(), 0.1).step(lambda: applied_worst(model)) < 1.001
