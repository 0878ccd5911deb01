"""What an update costs in kernels, traffic and memory, and updates inside a CUDA graph."""

import copy
import math
from unittest import mock

import pytest
import torch
from kinds import KINDS, WRAPS, build, images
from oracles import assert_same, batch, loss_of, mlp, normed, plain_mlp, raw, snapshot, train, wide
from standins import Tape
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from benchmarks.counts import AVERAGED, count_update
from normparam import ModelAverage, NormparamWarning, advance, schedules
from normparam._torch.fused import lerp_unless


def stored_bytes(average):
    return sum(v.nbytes for k, v in average.state_dict().items() if k.startswith("averages."))


@pytest.mark.parametrize(("name", "limit"), zip(AVERAGED, [30, 30, 40, 120], strict=True))
def test_kernels(name, limit):
    count = count_update(ModelAverage(AVERAGED[name](), 0.999, 0).update_average)
    assert count.kernels <= limit
    assert count.host_reads == 0


@pytest.mark.parametrize("layers", [1, 2, 3, 4, 20])
@pytest.mark.parametrize("width", [8, 64])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_of_normalized_layers(layers, width, dtype):
    model = nn.Sequential(*[normed(nn.Conv2d(width, width, 3)) for _ in range(layers)])
    model.to(dtype, memory_format=torch.channels_last)
    assert count_update(ModelAverage(model, 0.999, 0).update_average).kernels <= 30 + 5 * layers


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_traffic_against_torchs(layout):
    model = nn.Sequential(*[nn.Conv2d(99, 99, 3) for _ in range(8)])
    average = ModelAverage(model, 0.999, 0)
    model.to(memory_format=layout)
    peer = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    theirs = count_update(lambda: peer.update_parameters(model))
    assert count_update(average.update_average).bytes <= 1.4 * theirs.bytes


@pytest.mark.parametrize("options", [{}, {"clip": True, "target": 0.9}, {"learnable": True}])
def test_batched_factors_are_those_of_forward(options):
    layers = [nn.Linear(200, 100), nn.Linear(3, 7), nn.ConvTranspose2d(9, 5, 3), nn.Linear(4, 4)]
    model = nn.ModuleList([normed(layer, auto_advance=False, **options) for layer in layers])
    average = ModelAverage(model, 0.0, 0)
    raw(model[0]).data.normal_()  # stale
    raw(model[1]).data.mul_(0.1)
    raw(model[3]).data.zero_()
    average.update_average()
    torch.testing.assert_close(
        *([m.weight for m in each] for each in (average.averaged_model, model))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_fused_step_is_lerp_and_can_be_switched_off(dtype):
    start, end = torch.randn(2, 1003, dtype=dtype)
    moved, kept = start.clone(), start.clone()
    lerp_unless([moved], [end], 0.01, torch.tensor(0.0))
    lerp_unless([kept], [end * math.nan], 0.01, torch.tensor(1.0))
    torch.testing.assert_close(moved, start.lerp(end, 0.01), atol=0, rtol=torch.finfo(dtype).eps)
    assert_same(kept, start)


def test_the_stack_comes_from_the_models_own_layers():
    with mock.patch("torch.func.stack_module_state", wraps=torch.func.stack_module_state) as spy:
        ModelAverage(nn.Sequential(normed(nn.Linear(2, 2)), nn.GRU(2, 2)), [0.5, 0.9])
    given = [call.args[0] for call in spy.call_args_list]
    assert [[type(layer) for layer in each] for each in given] == [[nn.Linear] * 2, [nn.GRU] * 2]


@pytest.mark.parametrize(
    "options",
    [
        {"include": "2"},
        {"include": ["2.w*", "2.bias"]},
        {"exclude": ["0", "4.*"]},
        {"include": nn.Linear, "exclude": lambda name, tensor: not tensor.requires_grad},
    ],
)
def test_what_is_left_out_costs_nothing_and_is_the_live_models(options):
    model = mlp().requires_grad_(False)
    model[2].requires_grad_(True)
    average, everything = ModelAverage(model, 0.8, 0, **options), ModelAverage(model, 0.8, 0)
    train(model, 3, after=lambda: (average.update_average(), everything.update_average()))
    assert stored_bytes(average) == 4 * (24 * 24 + 24)
    torch.testing.assert_close(average.averaged_state_dict(), everything.averaged_state_dict())
    held, x = average.averaged_model, batch(0)[0]
    model[4].bias.add_(5)
    expected = everything.averaged_model(x) + 5
    with average.swapped():
        swapped = model(x)
    for output in (average.averaged_model(x), held(x), swapped, average.ensemble(x)[0]):
        torch.testing.assert_close(output, expected)
    assert held[0].bias.data_ptr() != model[0].bias.data_ptr()


def constant(value, size=1):
    layer = nn.Linear(size, 1, bias=False)
    layer.weight.data.fill_(value)
    return layer


@pytest.mark.parametrize(("dtype", "moved"), [(None, 0), (torch.float64, 1e-6)])
def test_an_increment_under_half_an_ulp(dtype, moved):
    average = ModelAverage(constant(1), 1 - 1e-8, 0, dtype=dtype)
    average.module.weight.data.fill_(2)
    for _ in range(100):
        average.update_average()
    assert average.state_dict()["averages.weight"].item() - 1 == pytest.approx(moved, rel=1e-5)


@pytest.mark.parametrize("size", [5000, 20000])
@pytest.mark.parametrize("sign", [1, -1])
def test_bfloat16_is_half_the_size_unbiased_and_leaves_the_generator_alone(size, sign):
    model = constant(sign, size)
    average, state = ModelAverage(model, 0.9999, 0, dtype=torch.bfloat16), torch.get_rng_state()
    model.weight.data.fill_(2 * sign)
    for _ in range(500):
        average.update_average()
    assert_same(torch.get_rng_state(), state)
    assert stored_bytes(average) == 2 * size
    values = sign * wide(average.averaged_model.weight)
    assert values.mean() == pytest.approx(2 - 0.9999**500, abs=5e-4)
    # Each of 500 roundings goes up by 2**-7 with odds of about 1e-4 / 2**-7, independently.
    assert values.std() == pytest.approx(math.sqrt(500 * 1e-4 * 2**-7), rel=0.25)


def test_bfloat16_resumes_bit_for_bit_and_spares_buffers():
    def make(seed):
        model = mlp(150, seed).append(nn.BatchNorm1d(3))
        return ModelAverage(model, [0.9, 0.99], 1, dtype=torch.bfloat16)

    whole, resumed = make(0), make(1)
    train(whole, 3, after=whole.update_average)
    resumed.load_state_dict(whole.state_dict())
    for each in (whole, resumed):
        train(each, 3, after=each.update_average)
    assert_same(resumed.state_dict(), whole.state_dict())
    assert whole.state_dict()["averages.5.running_var"].dtype == torch.float32


def capturing():
    return mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True
    )


ALL = [0.9, schedules.equal(), schedules.ramp(0.7), schedules.warmup(), schedules.half_life(3)]
ALL += [schedules.bias_corrected(0.9), schedules.power_function(0.1)]


@pytest.mark.parametrize(("start", "every"), [(0, 1), (4, 1), (3, 2)])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_captured_step_averages_on_replay(start, every, dtype):
    model = plain_mlp(150).append(nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    average = ModelAverage(model, ALL, start, every=every, dtype=dtype, capturable=True)
    expected = ModelAverage(model, ALL, start, every=every, dtype=dtype)
    average.attach(optimizer)
    train(model, 1, optimizer, after=expected.update_average)
    with capturing(), Tape() as graph:
        optimizer.step()
    expected.update_average()
    held, tolerance = average.averaged_model, {"atol": 1e-6, "rtol": 2**-6 if dtype else 1e-6}
    for step in range(9):
        optimizer.zero_grad(set_to_none=False)
        loss_of(model, step).backward()
        graph.replay()
        expected.update_average()
    torch.testing.assert_close(average.state_dict(), expected.state_dict(), **tolerance)
    torch.testing.assert_close(held.state_dict(), expected.averaged_state_dict(), **tolerance)
    before = snapshot(average)
    model[0].bias.grad[0] = math.nan
    graph.replay(), graph.replay()
    with pytest.warns(NormparamWarning, match="0.bias is not finite"):
        assert average.num_updates_skipped > 0
    assert_same(average.state_dict()["averages.2.weight"], before["averages.2.weight"])
    with pytest.raises(RuntimeError, match="capture the step again"):
        average.every = 5
    assert average.every == every
    average.double()
    with pytest.raises(RuntimeError, match="changed since a CUDA graph"):
        average.update_average()


def test_a_captured_update_without_capturable_is_told():
    average = ModelAverage(plain_mlp(), 0.9, 0)
    with capturing(), pytest.raises(RuntimeError, match="capturable=True"):
        average.update_average()
    assert average.num_updates_tracked == 0


def torchs(wrap):
    model = build("power")
    model[3] = WRAPS[wrap](nn.Linear(75, 11), "weight")
    return model


@pytest.mark.parametrize("kind", [*KINDS, *sorted(set(WRAPS) - {"user's", "ours"})])
def test_a_captured_forward_replays_the_average_inside_swapped(kind):
    model, x = build(kind) if kind in KINDS else torchs(kind), images(0)
    model(x)
    average = ModelAverage(model.eval(), 0.5, 0)
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    advance(model, converge=True)
    average.update_average()
    with torch.no_grad(), mock.patch.object(torch.Tensor, "is_cpu", False, create=True):
        with Tape() as graph:
            output = model(x)
        live, before = output.clone(), snapshot(model)
        with average.swapped():
            graph.replay()
        torch.testing.assert_close(output, average.averaged_model(x))
        graph.replay()
    assert_same((output, snapshot(model)), (live, before))


def test_a_held_averages_caches_keep_their_addresses():
    model = plain_mlp()
    model.register_buffer("table", torch.zeros(3), persistent=False)
    model.plain = torch.zeros(3)
    average = ModelAverage(model, 0.5, 0)
    held = average.averaged_model
    tensors = [held.table, held.plain, *held.parameters()]
    model.table += 1
    model.plain = model.plain + 2
    train(model, 2, after=average.update_average)
    assert [*map(id, (held.table, held.plain, *held.parameters()))] == [*map(id, tensors)]
    assert (held.table[0], held.plain[0]) == (1, 2)


@pytest.mark.parametrize("folded", [True, False])
def test_a_copy_of_a_plain_lstm_is_flattened(folded):
    average = ModelAverage(nn.Sequential(nn.LSTM(3, 3)), 0.5, 0, folded)
    with mock.patch.object(nn.RNNBase, "flatten_parameters", autospec=True) as spy:
        held = average.averaged_model
    assert held[0] in [call.args[0] for call in spy.call_args_list]
    assert_same(held(torch.ones(2, 3)), copy.deepcopy(average.module)(torch.ones(2, 3)))
