import copy
import io

import pytest
import torch
import torch.distributed as dist
from oracles import assert_same, batch, loss_of, mlp, plain_mlp, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations

from normparam import ModelAverage, fold

BETA = 0.8


def weights(model):
    def whole(tensor):
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach()

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    return [whole(tensor).double() for layer in layers for tensor in (layer.weight, layer.bias)]


def follow(student, teacher, steps=12, runs=None, **tolerances):
    """Train with the teacher in use, and compare it with a float64 average before each step."""
    optimizer = torch.optim.Adam(student.parameters(), 0.02)
    average = ModelAverage(student, [0.1, BETA], 0)
    average.attach(optimizer)
    handle, mean = average.add_teacher(teacher, 1), weights(student)
    for step in range(steps):
        own = weights(teacher)
        torch.testing.assert_close(
            own, mean[: len(own)], **{"atol": 1e-6, "rtol": 1e-5} | tolerances
        )
        with torch.no_grad():
            (runs or teacher)(batch(step)[0].to(next(teacher.parameters()).dtype))
        optimizer.zero_grad()
        loss_of(student, step).backward()
        optimizer.step()
        mean = [BETA * a + (1 - BETA) * b for a, b in zip(mean, weights(student), strict=True)]
    return average, handle


def each_layer(wrap):
    return nn.Sequential(*(wrap(m) if isinstance(m, nn.Linear) else m for m in plain_mlp(seed=1)))


TEACHERS = {
    "plain": lambda student: plain_mlp(seed=1),
    "folded": fold,
    "copied": copy.deepcopy,
    "certified": lambda student: mlp(seed=1, method="certified"),
    "weight norm": lambda student: each_layer(parametrizations.weight_norm),
    "torch's, in eval mode": lambda student: each_layer(nn.utils.spectral_norm).eval(),
    "shorter": lambda student: plain_mlp(seed=1)[:3],
    "float64": lambda student: plain_mlp(seed=1).double(),
}


@pytest.mark.parametrize("make", TEACHERS.values(), ids=TEACHERS)
def test_a_teacher_applies_the_average(make):
    student = mlp()
    teacher = make(student)
    follow(student, teacher, 45)
    before = weights(teacher)
    torch.testing.assert_close(weights(teacher.eval()), before)


def test_a_teacher_is_current_inside_one_autocast_block():
    student, teacher, x = plain_mlp(), plain_mlp(seed=1), batch(0)[0]
    average = ModelAverage(student, 0.0, 0)
    average.add_teacher(teacher)
    with torch.autocast("cpu"):
        teacher(x)  # which caches casts of its weights
        student[0].weight.data.neg_()
        average.update_average()
        assert_same(teacher(x), student(x))


def test_sixteen_bits_and_compiled():
    follow(mlp(), plain_mlp(seed=1).bfloat16(), rtol=2**-8)
    torch.compiler.reset()
    teacher, graphs = plain_mlp(seed=1), []
    compiled = torch.compile(teacher, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    average, _ = follow(mlp(), compiled)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x := batch(0)[0]), average.averaged_models[1](x))
    assert len(graphs) == 1


@pytest.mark.parametrize("buffers", [False, True])
def test_its_modes_and_statistics_are_its_own(buffers):
    student = nn.Sequential(nn.BatchNorm1d(10), plain_mlp())
    teacher, alone = copy.deepcopy(student), nn.BatchNorm1d(10)
    average = ModelAverage(student, BETA, 0)
    average.add_teacher(teacher, buffers=buffers)

    def after():
        for model in (teacher, alone):
            model(batch(9)[0] + 5)
        average.update_average()

    train(student, 3, after=after)
    expected = average.averaged_model[0] if buffers else alone
    assert_same(teacher[0].running_mean, expected.running_mean)
    assert teacher.training


def test_a_shared_base_is_left_alone_and_an_update_allocates_nothing():
    base = nn.Linear(10, 10).requires_grad_(False)
    student, teacher = nn.Sequential(base, plain_mlp(200)), nn.Sequential(base, plain_mlp(200, 1))
    teacher.add_module("again", base)
    average = ModelAverage(student, BETA, 0, exclude="0")
    version = base.weight._version
    average.add_teacher(teacher)
    train(student, 3, after=average.update_average)
    assert_same(teacher[1].state_dict(), average.averaged_model[1].state_dict())
    assert base.weight._version == version

    def allocated(each):
        with torch.profiler.profile(profile_memory=True) as profile:
            each.update_average()
        # Single allocations are exact. In torch 2.9, the totals by operation vary from run to run.
        return sum(max(event.nbytes(), 0) for event in profile.profiler.kineto_results.events())

    with_teacher, without = (ModelAverage(student, BETA, 0) for _ in "ab")
    with_teacher.add_teacher(teacher)
    assert allocated(with_teacher) == allocated(without) > 0


def test_it_is_right_after_a_load_a_resume_a_restart_and_a_cast():
    student, teacher = mlp(), plain_mlp(seed=1)
    average = ModelAverage(student, BETA, 0)
    handle = average.add_teacher(teacher)
    student.load_state_dict(mlp(seed=2).state_dict())
    torch.testing.assert_close(weights(teacher), weights(student))
    train(student, 3, after=average.update_average)
    saved, expected = copy.deepcopy(average.state_dict()), weights(teacher)
    average.restart()
    torch.testing.assert_close(weights(teacher), weights(student))
    average.load_state_dict(saved)
    assert_same(weights(teacher), expected)
    average.load_average(plain_mlp(seed=3).state_dict())
    assert_same(weights(teacher), weights(plain_mlp(seed=3)))
    teacher.double()[2] = nn.Linear(24, 24)
    average.update_average()
    assert_same(weights(teacher), expected := weights(average.averaged_model))
    handle.remove()
    average.update_average()
    assert_same(weights(teacher), expected)


def test_a_pickle_keeps_its_teacher():
    average, file = ModelAverage(mlp(), BETA, 0), io.BytesIO()
    average.add_teacher(teacher := plain_mlp())
    torch.save([average, teacher], file)
    average, teacher = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    train(average.module, 3, after=average.update_average)
    assert_same(weights(teacher), weights(average.averaged_model))


def tied(model):
    model[2].bias = model[0].bias
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda student: plain_mlp().append(nn.Linear(3, 3)), "has 5.weight, 5.bias"),
        (lambda student: plain_mlp(9), "0.weight has shape"),
        (lambda student: tied(plain_mlp()), "ties 0.bias to 2.bias"),
        (lambda student: student, "no weight of its own"),
    ],
)
def test_what_has_no_match_is_told_at_once(make, message):
    student = plain_mlp(seed=1)
    teacher = make(student)
    before = weights(teacher)
    average = ModelAverage(student, BETA, 0)
    with pytest.raises(ValueError, match=message):
        average.add_teacher(teacher)
    average.update_average()
    assert_same(weights(teacher), before)


def test_a_graph_belongs_to_one_side_of_a_swap():
    student, x = plain_mlp(), batch(0)[0]
    average = ModelAverage(student, BETA, 0)
    train(student, 3, after=average.update_average)
    (expected,) = torch.autograd.grad(student(x).sum(), student[0].weight)
    before = student(x).sum()
    with average.swapped():
        inside = student(x).sum()
        student(x).sum().backward()
    assert_same(torch.autograd.grad(before, student[0].weight)[0], expected)
    train(student, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        inside.backward()


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model[:3:2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def on_two_ranks(rank, kind):
    if kind == "ddp":
        follow(nn.parallel.DistributedDataParallel(mlp()), plain_mlp(seed=rank))
        return
    build = mlp if kind == "normalized" else plain_mlp
    student, teacher, x = sharded(build()), sharded(build(seed=1)), batch(0)[0]
    average, _ = follow(student, teacher, 4)
    plain = plain_mlp()
    plain.load_state_dict({k: v.full_tensor() for k, v in average.averaged_state_dict(1).items()})
    with torch.no_grad():
        torch.testing.assert_close(teacher(x), plain(x))
    with torch.profiler.profile() as profile:
        average.update_average()
    assert not [event.name for event in profile.events() if "gather" in event.name]
    with pytest.raises(ValueError, match="not sharded as"):
        average.add_teacher(plain)
    with average.swapped():
        loss = student(x).sum()
    with pytest.raises(RuntimeError, match="inside swapped"):
        loss.backward()
    dist.barrier()


@pytest.mark.parametrize("kind", ["ddp", "plain", "normalized"])
def test_ddp_and_fsdp2(ranks, kind):
    ranks.run(on_two_ranks, kind)
