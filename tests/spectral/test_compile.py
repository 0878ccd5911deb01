"""Compiled training, with inductor, and export."""

import contextlib
import copy
import io

import pytest
import torch
from kinds import KINDS, build, fit, images, objective
from oracles import (
    assert_same_layers,
    batch,
    by_svd,
    link,
    loss_of,
    mlp,
    normed,
    plain_mlp,
    raw,
    train,
    worst,
)
from torch import nn
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.func import functional_call
from versions import needs_torchscript

from normparam import ModelAverage, NormMonitor, advance, fold, norms
from normparam.functional import advance_buffers


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(kind, marks=[pytest.mark.slow] * ("conv" in kind or kind == "chunks"))
        for kind in KINDS
    ],
)
def test_fullgraph_training_matches_eager_and_compiles_once(kind):
    eager, model, counter = build(kind), build(kind), CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    fit(eager)
    fit(model, compiled)
    assert_same_layers(model, eager)
    assert counter.frame_count == 1


@pytest.mark.parametrize("whole", [False, True], ids=["optimizer.step", "whole step"])
def test_compiled_steps_advance_and_average_without_recompiling(whole):
    results = []
    for compiling in (False, True):
        model = mlp(80)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        attached, called = ModelAverage(model, 0.8, 2), ModelAverage(model, 0.8, 2)
        attached.attach(optimizer)
        update = torch.compile(optimizer.step) if compiling and not whole else optimizer.step

        def step(x, y, model=model, optimizer=optimizer, update=update, called=called):
            optimizer.zero_grad()
            (model(x) - y).square().mean().backward()
            update()
            called.update_average()

        run = torch.compile(step) if compiling and whole else step
        for number in range(12):
            with torch.compiler.set_stance("fail_on_recompile" if number > 2 else "default"):
                run(*batch(number))
        assert attached.num_updates_tracked == called.num_updates_tracked == 12
        results.append((model, attached.averaged_model, called.averaged_model))
    for compiled, eager in zip(*results, strict=True):
        assert_same_layers(compiled, eager, atol=1e-4)
    assert worst(results[1][0]) < 1.001


def test_hand_written_sgd_on_a_compiled_model_advances():
    model = mlp()
    compiled, before = torch.compile(model, backend="aot_eager"), link(model[2]).vectors.clone()
    for step in range(3):
        (loss_of(compiled, step) + loss_of(compiled, step + 9)).backward()
        raw(model[2]).data.sub_(0.1 * raw(model[2]).grad)
    assert not torch.equal(link(model[2]).vectors, before)


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize("conv", [False, True], ids=["Linear", "Conv"])
def test_a_compiled_layer_scales_a_small_input_and_matches_the_svd(conv, scale):
    plain = nn.Conv1d(6, 8, 3, padding=1, padding_mode="reflect") if conv else nn.Linear(5, 24)
    plain.weight.data.mul_(scale)
    layer, counter = normed(copy.deepcopy(plain), target=3), CompileCounterWithBackend("aot_eager")
    x = torch.randn(2, 6, 5, requires_grad=True)
    got = torch.compile(layer, backend=counter, fullgraph=True)(x)
    kinds = (nn.functional.linear, torch.conv1d)
    (call,) = [node for node in counter.graphs[0].graph.nodes if node.target in kinds]
    raw_weight = call.args[1].op in ("placeholder", "get_attr")
    assert raw_weight == (scale == 1)  # an extreme factor could take the input out of range

    weight = plain.double().weight
    expected = functional_call(plain, {"weight": 3 * by_svd(weight)}, x.double()).float()
    grads = torch.autograd.grad(got.sin().sum(), (x, raw(layer)))
    wanted = torch.autograd.grad(expected.sin().sum(), (x, weight))
    torch.testing.assert_close(
        (got, grads[0], grads[1] * scale),
        (expected, wanted[0], (wanted[1] * scale).float()),
        atol=1e-3,
        rtol=1e-4,
    )


def test_a_dynamic_batch_may_outgrow_the_weight_without_recompiling():
    model, counter = mlp(), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for size in (2, 7, 500):
        x = torch.randn(size, 10)
        torch.testing.assert_close(compiled(x), model(x))
    assert counter.frame_count == 1


def test_compiled_autocast_takes_a_raw_weight_beyond_half_precision():
    plain, x = nn.Linear(16, 16), torch.randn(2, 16, requires_grad=True)
    plain.weight.data.mul_(1e8)
    layer = torch.compile(normed(copy.deepcopy(plain)), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.float16):
        got = layer(x)
    expected = x @ by_svd(plain.weight).T + plain.bias
    torch.testing.assert_close(got.float(), expected, atol=1e-2, rtol=0)


def test_like_blocks_share_one_graph():
    counter, x = CompileCounter(), torch.randn(2, 8)
    for _ in range(12):
        block = nn.Sequential(normed(nn.Linear(8, 8), target="current"), nn.ReLU())
        torch.testing.assert_close(
            torch.compile(block, backend=counter, fullgraph=True)(x), block(x)
        )
    assert counter.frame_count == 1


def test_a_model_with_an_rnn_compiles_around_it():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = normed(nn.LSTM(50, 8), "weight_hh_l0"), normed(nn.Linear(8, 2))

        def forward(self, x):
            return self.head(self.rnn(x.flatten(1))[0])

    eager = Model()
    model = copy.deepcopy(eager)
    fit(eager)
    fit(model, torch.compile(model))
    assert_same_layers(model, eager)


@pytest.mark.slow
def test_a_functional_step_compiles_whole():
    model, expected = mlp(80), mlp(80)

    def step(params, buffers, x, y):
        loss = lambda p: (functional_call(model, (p, buffers), x) - y).square().mean()  # noqa: E731
        grads = torch.func.grad(loss)(params)
        params = {name: value - 0.1 * grads[name] for name, value in params.items()}
        return params, advance_buffers(model, params, buffers)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    state = {k: v.detach() for k, v in model.named_parameters()}, dict(model.named_buffers())
    for number in range(3):
        state = compiled(*state, *batch(number))
    train(expected, 3, torch.optim.SGD(expected.parameters(), 0.1))
    torch.testing.assert_close(functional_call(model, state, batch(9)[0]), expected(batch(9)[0]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("strict", [False, True])
def test_export(kind, strict):
    model = build(kind)
    program = torch.export.export(model, (images(0),), strict=strict)
    torch.testing.assert_close(program.module()(images(1)), model(images(1)))


def test_export_of_an_rnn():
    rnn, x = normed(nn.GRU(4, 8), "weight_hh_l0"), torch.randn(3, 2, 4)
    torch.testing.assert_close(torch.export.export(rnn, (x,)).module()(-x), rnn(-x))


@pytest.mark.parametrize("kind", KINDS)
def test_onnx(kind, tmp_path):
    import onnxruntime

    model = build(kind).eval()
    exported = fold(model) if kind in ("conv certified", "conv slack") else model
    torch.onnx.export(exported, (images(0),), tmp_path / "model.onnx", dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (output,) = session.run(None, {session.get_inputs()[0].name: images(1).numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(images(1)))


def test_a_folded_model_exports_with_no_trace():
    model = build("conv certified")
    plain = fold(model)
    program = torch.export.export(plain, (images(0),))
    assert len(program.graph.nodes) == 10  # five placeholders, four layers, the output


@needs_torchscript
def test_a_folded_model_scripts():
    model, file = build("conv certified"), io.BytesIO()
    plain = fold(model)
    torch.jit.save(torch.jit.script(plain), file)
    assert b"normparam" not in file.getvalue()
    torch.testing.assert_close(torch.jit.script(plain)(images(1)), model(images(1)))


def test_compiled_autograd_by_its_public_setting():
    results = []
    for compiling in (False, True):
        model = mlp(80)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(x, y, model=model):
            (model(x) - y).square().mean().backward()

        with torch._dynamo.config.patch(compiled_autograd=compiling):
            run = torch.compile(step, backend="aot_eager") if compiling else step
            for number in range(4):
                optimizer.zero_grad()
                run(*batch(number))
                optimizer.step()
        results.append(model)
    assert_same_layers(*results)


def whole_step(model):
    monitor, parameters = NormMonitor(model), dict(model.named_parameters())

    def step(x):
        loss = objective(model(x)) + 0.1 * sum(each.sum() for each in monitor().values())
        gradients = torch.autograd.grad(loss, list(parameters.values()))
        with torch.no_grad():
            for parameter, gradient in zip(parameters.values(), gradients, strict=True):
                parameter.sub_(0.1 * gradient)
        advance(model)
        return loss.detach(), norms(model)

    return step


def update_only(model):
    """All of a step but its backward pass, which torch 2.9 cannot put in a graph."""
    monitor = NormMonitor(model)

    @torch.no_grad()
    def step(x):
        loss = objective(model(x)) + sum(each.sum() for each in monitor().values())
        for parameter in model.parameters():
            parameter.sub_(0.01 * loss * parameter.sin())
        advance(model)
        return loss, norms(model)

    return step


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("power", "inductor"),
        *(pytest.param(k, "aot_eager", marks=pytest.mark.slow) for k in KINDS if k != "power"),
    ],
)
def test_a_whole_step_compiles_once_and_agrees_with_the_eager_one(kind, backend):
    can_trace = hasattr(torch._dynamo.config, "trace_autograd_ops")
    make, settings = (whole_step, {"trace_autograd_ops": True}) if can_trace else (update_only, {})
    eager, model, counter = build(kind), build(kind), CompileCounterWithBackend(backend)
    expected = make(eager)
    with torch._dynamo.config.patch(settings):
        step = torch.compile(make(model), backend=counter, fullgraph=True)
        for number in range(4):
            x = images(number)
            with torch.profiler.profile() if number == 3 else contextlib.nullcontext() as profile:
                found = step(x)
            torch.testing.assert_close(found, expected(x), atol=1e-4, rtol=1e-4)
    assert "aten::_local_scalar_dense" not in {event.name for event in profile.events()}
    assert counter.frame_count == 1
    assert_same_layers(model, eager, atol=1e-4)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("kind", KINDS)
def test_onnx_by_torchscript(kind, tmp_path):
    import onnxruntime

    model = build(kind).eval()
    torch.onnx.export(model, (images(0),), tmp_path / "model.onnx", dynamo=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (output,) = session.run(None, {session.get_inputs()[0].name: images(1).numpy()})
    torch.testing.assert_close(torch.from_numpy(output), model(images(1)))


def test_compiled_autograd_in_one_graph_under_a_hand_written_update():
    model = mlp(100)
    for number in range(12):
        model.zero_grad()
        loss = loss_of(model, number)
        with torch._dynamo.compiled_autograd._enable(
            torch.compile(backend="eager", fullgraph=True)
        ):
            loss.backward()
        for parameter in model.parameters():
            parameter.data.sub_(0.003 * parameter.grad.sign())
    assert worst(model) < 1.02


def test_compiled_autograd():
    eager, model = build("power"), build("power")
    fit(eager)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number in range(5):
        optimizer.zero_grad()
        loss = objective(model(images(number)))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            loss.backward()
        optimizer.step()
    assert_same_layers(model, eager)


@pytest.mark.parametrize("make", [lambda: nn.Linear(5, 7), lambda: nn.Conv1d(2, 7, 3)])
@pytest.mark.parametrize("nested", [False, True])
def test_fx_traces_and_follows_the_weight(make, nested):
    layer, x = normed(make()), torch.randn(3, 2, 5)
    traced = torch.fx.symbolic_trace(nn.Sequential(layer) if nested else layer)
    layer.weight = torch.randn_like(raw(layer))
    torch.testing.assert_close(traced(x), layer(x))


class Unrolled(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.cell, self.steps = normed(nn.Linear(6, 6)), steps

    def forward(self, x):
        with nn.utils.parametrize.cached():
            for _ in range(self.steps):
                x = self.cell(x)
        return x


def test_an_export_inside_cached_normalizes_once():
    x, sizes = torch.randn(2, 6), []
    for model in (Unrolled(1), Unrolled(64)):
        exported = torch.export.export(model, (x,))
        torch.testing.assert_close(exported.module()(x), model(x))
        sizes.append(len(exported.graph.nodes))
    assert sizes[1] - sizes[0] == 63


def test_a_compiled_optimizer_step_advances_after_one_break():
    def run(model, compiled):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        if compiled:
            optimizer.step = torch.compile(optimizer.step, backend="eager")
        train(model, 3, optimizer)
        return sum(torch._dynamo.utils.counters["graph_break"].values())

    expected, model = mlp(80), mlp(80)
    run(expected, False)
    assert run(model, True) <= run(plain_mlp(80), True) + 1
    assert_same_layers(model, expected)
    torch.testing.assert_close(link(model[2]).fingerprint, link(expected[2]).fingerprint)
