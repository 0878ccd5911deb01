"""What only a GPU can show. Warnings are errors, so cuDNN's flatten warning fails a test."""

import contextlib
import copy
import math

import pytest
import torch
from kinds import KINDS, build, fit, images, objective
from oracles import (
    assert_same_layers,
    link,
    mlp,
    normed,
    operator_norm,
    plain_mlp,
    raw,
    sigma,
    worst,
)
from torch import nn

from normparam import ConvSpectralNorm, ModelAverage, NormparamWarning, advance, fold, schedules

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.usefixtures("alone"),
    pytest.mark.filterwarnings("ignore:.*(cuBLAS|prototype feature|TensorFloat32)"),
    # torch's compiler captures one to hold its memory pool, and hides this unless it is an error.
    pytest.mark.filterwarnings("ignore:The CUDA Graph is empty"),
]


@pytest.fixture(autouse=True, params=[False, True], ids=["float32", "TF32"])
def atol(request):
    """Switches TF32 for matrix products and cuDNN alike, and gives the error that suits it."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if request.param else "highest")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=request.param):
        yield 2e-3 if request.param else 1e-4
    torch.set_float32_matmul_precision(before)


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("make", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("move_first", [False, True])
def test_cudnn_rnn(make, move_first, atol):
    rnn = make(4, 32, 2, bidirectional=True)
    rnn = normed(rnn.cuda() if move_first else rnn, "weight_hh_l0").cuda()
    addresses, x = [p.data_ptr() for p in rnn.parameters()], torch.randn(6, 3, 4, device="cuda")
    optimizer = torch.optim.Adam(rnn.parameters())
    for _ in range(5):
        optimizer.zero_grad()
        rnn.flatten_parameters()
        objective(rnn(x)[0]).backward()
        optimizer.step()
    assert [p.data_ptr() for p in rnn.parameters()] == addresses
    assert sigma(rnn.weight_hh_l0) == pytest.approx(1, abs=max(1e-3, atol))
    torch.testing.assert_close(fold(rnn)(x)[0], rnn(x)[0], atol=atol / 10, rtol=0)
    torch.testing.assert_close(
        copy.deepcopy(rnn).cpu()(x.cpu())[0], rnn(x)[0].cpu(), atol=atol, rtol=0
    )


@pytest.mark.parametrize("size", [64, 256, 1024])
def test_wrapping_and_training_reach_the_target(size, atol):
    layer = normed(nn.Linear(size, size, device="cuda"))
    assert sigma(layer.weight) == pytest.approx(1, abs=atol)
    optimizer = torch.optim.Adam(layer.parameters(), 1e-4)
    for _ in range(20):
        optimizer.zero_grad()
        objective(layer(torch.randn(8, size, device="cuda"))).backward()
        optimizer.step()
    assert sigma(layer.weight) == pytest.approx(1, abs=1e-2)


def test_a_convolution_converges_quietly(atol):
    conv = nn.Conv2d(16, 16, 3, padding=1, device="cuda")
    nn.utils.parametrize.register_parametrization(
        conv, "weight", ConvSpectralNorm(8, method="power")
    )
    assert operator_norm(conv, (8, 8)) == pytest.approx(1, abs=atol)


def test_cudnn_rnn_under_data_parallel(atol):
    expected = normed(nn.LSTM(4, 32, batch_first=True), "weight_hh_l0")
    model, x = copy.deepcopy(expected).cuda(), torch.randn(4, 6, 4)
    parallel = nn.DataParallel(model, [0, torch.cuda.device_count() - 1])
    for rnn, run, inputs in ((expected, expected, x), (model, parallel, x.cuda())):
        optimizer = torch.optim.SGD(rnn.parameters(), 0.1)
        for _ in range(5):
            optimizer.zero_grad()
            objective(run(inputs)[0]).backward()
            optimizer.step()
    assert_same_layers(model.cpu(), expected, atol=atol)


def test_state_on_the_gpu_follows_a_weight_on_the_cpu():
    layer = normed(nn.Linear(20, 20, device="cuda"))
    raw(layer).data = torch.randn(20, 20)
    advance(layer)
    assert link(layer).vectors.is_cuda
    assert sigma(layer.weight) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_data_parallel_matches_the_cpu(kind, atol):
    expected, model = build(kind), build(kind).cuda()
    parallel = nn.DataParallel(model, [0, torch.cuda.device_count() - 1])
    fit(expected)
    fit(model, lambda x: parallel(x.cuda()))
    assert_same_layers(model.cpu(), expected, atol=atol)


def test_autocast_with_a_scaler_and_a_fused_optimizer(atol):
    model = mlp(80).cuda()
    optimizer, scaler = (
        torch.optim.Adam(model.parameters(), fused=True),
        torch.amp.GradScaler(init_scale=8),
    )
    average = ModelAverage(model, 0.5, 0)
    average.attach(optimizer)
    for factor in (1, math.inf, 1):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = objective(model(torch.randn(8, 10, device="cuda")))
        scaler.scale(loss * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert average.num_updates_tracked == 2
    assert worst(model) < 1 + max(1e-3, atol)


def test_a_captured_forward_sees_later_weights_and_state():
    model, x = mlp(80).cuda(), torch.randn(8, 10, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            output = model(x)
        for parameter in model.parameters():
            parameter.normal_()
        advance(model, converge=True)
        graph.replay()
        torch.testing.assert_close(output, model(x))


def test_training_with_cuda_graphs(atol):
    expected, model = build("power"), build("power").cuda()
    compiled = torch.compile(model, mode="reduce-overhead", fullgraph=True)
    fit(expected)
    fit(model, lambda x: compiled(x.cuda()))
    assert_same_layers(model.cpu(), expected, atol=atol)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "conv slack"])
def test_no_host_sync_in_forward_advance_or_update(kind):
    model, x = build(kind).cuda(), images(0).cuda()
    optimizer, average = (
        torch.optim.SGD(model.parameters(), 0.1),
        ModelAverage(model, [0.5, 0.9], 0),
    )
    average.attach(optimizer)
    for guard in (contextlib.nullcontext, no_host_sync, no_host_sync):
        with guard():
            objective(model(x)).backward()
            optimizer.step()
    assert average.num_updates_tracked == 3


def test_the_stack_can_stay_on_the_cpu():
    model = mlp().cuda()
    average = ModelAverage(model, [0.5, 0.9], 0, device="cpu")
    average.update_average()
    assert all(v.is_cpu for k, v in average.state_dict().items() if k.startswith("averages."))
    assert average.averaged_model[0].weight.is_cuda


def test_a_captured_step_with_an_attached_average():
    model, x = mlp(200).cuda(), torch.randn(8, 10, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    average = ModelAverage(model, [0.9, schedules.equal()], 2, capturable=True)
    expected, graph = ModelAverage(model, [0.9, schedules.equal()], 2), torch.cuda.CUDAGraph()
    average.attach(optimizer)
    objective(model(x)).backward()
    optimizer.step()
    expected.update_average()
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(5):
        graph.replay()
        expected.update_average()
    torch.testing.assert_close(average.state_dict(), expected.state_dict())


@pytest.mark.parametrize("dtype", [None, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_the_guarded_update_is_the_cpus(dtype, bad):
    averages = [
        ModelAverage(plain_mlp(200).to(device), 0.9, 0, dtype=dtype) for device in ("cpu", "cuda")
    ]
    for average in averages:
        average.module[2].weight.data.add_(1)
        average.update_average()
        average.module[2].weight.data[-1, -1] = bad
        with pytest.warns(NormparamWarning, match="not finite"):
            assert (average.update_average(), average.num_updates_tracked) == (None, 1)
    states = [average.averaged_state_dict() for average in averages]
    close = {"rtol": 2**-7 if dtype is torch.bfloat16 else 1e-6, "atol": 1e-7}
    torch.testing.assert_close(*states, check_device=False, **close)


def test_a_frozen_network_keeps_the_estimate_from_its_checkpoint():
    theirs, frozen = plain_mlp(200), mlp(200)
    for layer in theirs[::2]:
        nn.utils.parametrizations.spectral_norm(layer)
    frozen.load_state_dict(theirs.state_dict())
    before = copy.deepcopy(frozen.cuda().state_dict())
    advance(frozen)
    torch.testing.assert_close(frozen.state_dict(), before, rtol=0, atol=0)
