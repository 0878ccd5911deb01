"""One harness: each parametrization through each way of running a model."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kinds import KINDS, build, fit, images, objective
from oracles import assert_same, assert_same_layers, by_svd, data_parallel, mlp, raw, snapshot, wide
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.utils.checkpoint import checkpoint

from normparam import ModelAverage, advance, apply_spectral_norm, fold
from normparam.functional import advance_buffers


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def model(kind):
    return build(kind)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [parameter.grad.clone() for parameter in model.parameters()]


def detached(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def test_replicas(model):
    twin = copy.deepcopy(model)
    fit(model)
    fit(twin, lambda x: data_parallel(twin, x))
    assert_same_layers(twin, model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(model, reentrant):
    fit(model)
    x = images(0).requires_grad_()
    expected = gradients(model, objective(model(x)))
    assert_same(
        gradients(model, objective(checkpoint(model, x, use_reentrant=reentrant))), expected
    )


def test_accumulation(model):
    fit(model)
    x = images(0)
    expected = gradients(model, objective(model(x)))
    model.zero_grad()
    for part in x.chunk(4):
        (objective(model(part)) / 4).backward()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected)


def test_gradient_penalty_against_finite_differences(model):
    model, x = model.double(), images(0).double()

    def penalty():
        (slope,) = torch.autograd.grad(
            model(x.requires_grad_()).square().sum(), x, create_graph=True
        )
        return slope.square().sum()

    for parameter, gradient in zip(model.parameters(), gradients(model, penalty()), strict=True):
        direction = 1e-6 * torch.randn_like(parameter)
        ends = []
        for sign in (1, -2, 1):
            parameter.data.add_(sign * direction)
            ends.append(penalty().item())
        assert (gradient * direction).sum().item() == pytest.approx(
            (ends[0] - ends[1]) / 2, rel=1e-4
        )


def test_autocast_does_not_reach_the_norm(model):
    expected = model[0].weight
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model[0].weight, expected)
        output = model(images(0))
        assert output.dtype == torch.bfloat16
        ours = gradients(model, objective(output.float()))
    torch.testing.assert_close(
        ours, gradients(model, objective(model(images(0)))), atol=0.05, rtol=0.05
    )


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_changes_nothing(model, fused):
    optimizer, scaler = (
        torch.optim.Adam(model.parameters(), fused=fused),
        torch.amp.GradScaler("cpu"),
    )
    states = []
    for factor in (1.0, torch.inf):
        optimizer.zero_grad()
        scaler.scale(objective(model(images(0))) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        states.append(snapshot(model))
    assert_same(*states)


def test_channels_last(model):
    twin = copy.deepcopy(model).to(memory_format=torch.channels_last)
    fit(model)
    fit(twin, lambda x: twin(x.contiguous(memory_format=torch.channels_last)))
    assert_same_layers(twin, model)


def test_inference_mode_and_threads(model):
    expected = model(images(0)).detach()
    with ThreadPoolExecutor(4) as pool:
        for output in pool.map(torch.inference_mode()(model), [images(0)] * 8):
            assert torch.equal(output, expected)
    with torch.inference_mode():
        assert torch.equal(copy.deepcopy(model)(images(0)), expected)
    fit(model)


def test_ensemble_equals_a_loop(kind):
    models, x = [build(kind, seed) for seed in range(3)], images(0)
    stacked = stack_module_state(models)
    outputs = torch.vmap(lambda p, b: functional_call(models[0], (p, b), x))(*stacked)
    torch.testing.assert_close(outputs, torch.stack([model(x) for model in models]))
    bare = [model[0] for model in models]
    outputs = torch.vmap(lambda p, b: functional_call(bare[0], (p, b), x))(
        *stack_module_state(bare)
    )
    torch.testing.assert_close(outputs, torch.stack([layer(x) for layer in bare]))


def test_per_sample_gradients(model):
    def loss(params, x):
        return objective(functional_call(model, params, x[None]))

    x = images(0)[:3]
    each = torch.vmap(torch.func.grad(loss), (None, 0))(detached(model), x)
    for index in range(3):
        expected = gradients(model, objective(model(x[index : index + 1])))
        torch.testing.assert_close([value[index] for value in each.values()], expected)


def test_jvp_jacrev_and_hessian_against_finite_differences(model):
    model, x = model.double(), images(0).double()
    name = "0.parametrizations.weight.original"
    weight = raw(model[0]).detach()
    tangent = torch.randn_like(weight)

    def loss(weight):
        return objective(functional_call(model, {name: weight}, x))

    def slope(function):
        return (function(weight + 1e-6 * tangent) - function(weight - 1e-6 * tangent)) / 2e-6

    close = functools.partial(torch.testing.assert_close, atol=1e-6, rtol=1e-5)
    close(torch.func.jvp(loss, (weight,), (tangent,))[1], slope(loss))
    close((torch.func.jacrev(loss)(weight) * tangent).sum(), slope(loss))
    curvature = torch.tensordot(torch.func.hessian(loss)(weight), tangent, weight.ndim)
    close(curvature, slope(torch.func.grad(loss)))


def functional_step(model, params, buffers, x):
    grads = torch.func.grad(lambda p: objective(functional_call(model, (p, buffers), x)))(params)
    params = {name: value - 0.1 * grads[name] for name, value in params.items()}
    return params, advance_buffers(model, params, buffers)


def test_a_functional_loop_trains_an_ensemble_as_optimizers_do(kind):
    models = [build(kind, seed) for seed in range(2)]
    before = snapshot(models[0])
    params, buffers = stack_module_state(models)
    for step in range(5):
        run = functools.partial(functional_step, models[0], x=images(step))
        params, buffers = torch.vmap(run)(params, buffers)
    assert_same(snapshot(models[0]), before)
    for index, model in enumerate(models):
        fit(model)
        own = {name: value[index] for name, value in (params | buffers).items()}
        torch.testing.assert_close(functional_call(model, own, images(9)), model(images(9)))


def test_advance_buffers_follows_chains_and_ties():
    model = mlp(include="0")
    model.append(nn.Linear(10, 24))
    model[5].weight = raw(model[0])
    nn.utils.parametrizations.weight_norm(model[2])

    apply_spectral_norm(model, include=["2", "5"])
    params = {
        name: value + 0.02 * torch.randn_like(value) for name, value in detached(model).items()
    }
    buffers = advance_buffers(model, params, dict(model.named_buffers()))
    for name, parameter in model.named_parameters():
        parameter.data.copy_(params[name])
    advance(model)
    torch.testing.assert_close(buffers, dict(model.named_buffers()), atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="lacks the state"):
        advance_buffers(model, params, {})
    with pytest.raises(ValueError, match="no tensor named"):
        advance_buffers(model, {"weight": torch.ones(1)}, buffers)


def test_the_functorch_names():
    import functorch

    models, x = [mlp(seed=seed).double() for seed in range(2)], torch.randn(3, 10).double()
    run, params, buffers = functorch.combine_state_for_ensemble(models)
    outputs = functorch.vmap(run, (0, 0, None))(params, buffers, x)
    torch.testing.assert_close(outputs, torch.stack([model(x) for model in models]))
    layer = models[0][0]
    advance(layer, converge=True)
    run, params, buffers = functorch.make_functional_with_buffers(layer)
    ours = functorch.grad(lambda p: run(p, buffers, x).square().sum())(params)
    loss = nn.functional.linear(x, by_svd(raw(layer)), layer.bias).square().sum()
    torch.testing.assert_close(ours, torch.autograd.grad(loss, list(layer.parameters())))


def test_folding_and_averaging(model):
    average = ModelAverage(model, 0.5, 0)
    expected = [wide(layer.weight) for layer in (model[0], model[3])]
    for _ in range(3):
        fit(model, steps=1)
        average.update_average()
        expected = [
            (old + wide(new.weight)) / 2
            for old, new in zip(expected, (model[0], model[3]), strict=True)
        ]
    averaged = average.averaged_model
    torch.testing.assert_close(
        [wide(averaged[0].weight), wide(averaged[3].weight)], expected, atol=1e-6, rtol=0
    )
    torch.testing.assert_close(fold(model)(images(0)), model(images(0)))
