"""Two real ranks agree with each other, and with one process that sees the whole batch."""

import math
from unittest import mock

import kinds
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from oracles import assert_same, assert_same_layers, link, normed, raw, sigma
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel as DDP
from versions import needs

from normparam import (
    ModelAverage,
    NormparamWarning,
    advance,
    apply_spectral_norm,
    fold,
    posthoc,
    schedules,
    spectral_norm,
)


def uneven(seed=0, **options):
    """Wide, tall, transposed and one-row weights, none of which splits evenly."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.ConvTranspose2d(3, 5, 1), nn.Flatten()),
        *(nn.Linear(125, 71), nn.Tanh(), nn.Linear(71, 231), nn.Tanh(), nn.Linear(231, 1)),
    )
    apply_spectral_norm(model, **options)
    return model


LAYERS = (0, 2, 4, 6, 8)


def shard(model, **options):
    options["mesh"] = init_device_mesh("cpu", (2,))
    for index in (0, 4):
        fully_shard(model[index], **options)
    return fully_shard(model, **options)


def fit(model, rank=None, optimizer=None, average=None, steps=range(6)):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.02)
    handle = average and average.attach(optimizer)
    for step in steps:
        x = kinds.images(step)
        optimizer.zero_grad()
        first, second = (x if rank is None else x.chunk(2)[rank]).chunk(2)
        (kinds.objective(model(first).float()) + kinds.objective(model(second).float())).backward()
        optimizer.step()
    if handle:
        handle.remove()


def full(state):
    return {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}


def assert_ranks_agree(state):
    both = [None, None]
    dist.all_gather_object(both, state)
    assert_same(*both)


def gathered(model, **options):
    twin = uneven(99, **options)
    twin.load_state_dict(full(model.state_dict()))
    assert_ranks_agree(twin.state_dict())
    return twin


def _ddp(rank, kind, compiled):
    expected, model = kinds.build(kind), kinds.build(kind, seed=rank)
    wrapped = DDP(model)
    fit(expected)
    fit(torch.compile(wrapped) if compiled else wrapped, rank)
    assert_same_layers(model, expected)
    assert_ranks_agree(model.state_dict())


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_ddp(ranks, kind):
    ranks.run(_ddp, kind, False)


@pytest.mark.slow
def test_compile_under_ddp(ranks):
    ranks.run(_ddp, "power", True)


def _zero(rank):
    expected, model = uneven(), uneven(rank)
    wrapped = DDP(model)
    fit(expected)
    fit(wrapped, rank, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.02))
    assert_same_layers(model, expected)
    assert_ranks_agree(model.state_dict())


def test_zero_redundancy(ranks):
    ranks.run(_zero)


def _fsdp(rank, options):
    expected, model = uneven(**options), shard(uneven(**options))
    fit(expected)
    with mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError("gathered")):
        fit(model, rank)
    assert_same_layers(gathered(model, **options), expected)
    torch.testing.assert_close(model[4].weight.full_tensor(), expected[4].weight)
    if rank == 0:
        model.eval()
    with pytest.raises(ValueError, match="averaged_state_dict"):
        fold(model)
    with pytest.raises(ValueError, match="before calling fully_shard"):
        spectral_norm(model[0], "bias")


@pytest.mark.parametrize("options", [{}, {"learnable": True}, {"method": "certified"}])
def test_fsdp_never_gathers_a_weight_to_advance(ranks, options):
    ranks.run(_fsdp, options)


def _fsdp_other_placements(rank):
    options = {"conv": "operator", "method": "power", "example_input": kinds.images(0)}
    expected, model = uneven(**options), uneven(**options)
    shard(model, shard_placement_fn=lambda p: Shard(1) if p.ndim > 1 and p.shape[1] == 2 else None)
    fit(expected)
    fit(model, rank)
    assert_same_layers(gathered(model, **options), expected)


def test_fsdp_with_operator_norms_and_another_axis(ranks):
    ranks.run(_fsdp_other_placements)


def _fsdp_bfloat16(rank):
    model = shard(uneven(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    fit(model, rank, torch.optim.Adam(model.parameters(), 1e-3), steps=range(20))
    assert link(model[4]).vectors.dtype == torch.float32
    twin = gathered(model)
    assert [sigma(twin[at].weight, int(at == 2)) for at in LAYERS] == pytest.approx(
        [1] * 5, abs=5e-3
    )


def test_fsdp_with_a_bfloat16_policy(ranks):
    ranks.run(_fsdp_bfloat16)


def _fsdp_from_meta(rank):
    with torch.device("meta"):
        model = uneven(target=2.0)
    shard(model).to_empty(device="cpu")
    torch.manual_seed(rank)
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    twin = gathered(model)
    assert [sigma(twin[at].weight, int(at == 2)) for at in LAYERS] == pytest.approx(
        [2] * 5, abs=2e-4
    )
    fit(twin)
    fit(model, rank)
    assert_same_layers(gathered(model), twin)
    raw(model[6]).to_local().data.normal_()
    advance(model, converge=True)
    assert sigma(model[6].weight.full_tensor()) == pytest.approx(2, abs=2e-4)


def test_fsdp_from_the_meta_device(ranks):
    ranks.run(_fsdp_from_meta)


BETAS = [0.5, schedules.equal()]


def reference_average(steps=range(6), **options):
    average = ModelAverage(uneven(), BETAS, 1, **options)
    fit(average, average=average, steps=steps)
    return average


def _ddp_average(rank, inside):
    model = uneven()
    average = ModelAverage(DDP(model) if inside else model, BETAS, 1)
    fit(average if inside else DDP(average), rank, average=average)
    expected = reference_average()
    torch.testing.assert_close(average.averaged_state_dict(1), expected.averaged_state_dict(1))
    assert type(average.averaged_model) is nn.Sequential
    expected.load_state_dict(average.state_dict())
    average.load_state_dict(expected.state_dict())
    assert_ranks_agree(average.state_dict())


@pytest.mark.parametrize("inside", [False, True])
def test_averaging_with_ddp(ranks, inside):
    ranks.run(_ddp_average, inside)


def _fsdp_average(rank, folded):
    model, x = shard(uneven()), kinds.images(9)
    with torch.no_grad():
        model(x)
    average = ModelAverage(model, BETAS, 1, folded)
    with mock.patch.object(DTensor, "full_tensor", side_effect=AssertionError("gathered")):
        fit(average, rank, average=average)
    expected = reference_average(remove_wn_wrapper=folded)
    twin = fold(uneven()) if folded else uneven()
    twin.load_state_dict(full(average.averaged_state_dict(1)))
    torch.testing.assert_close(twin(x), expected.averaged_models[1](x))
    before = {key: value.clone() for key, value in full(average.state_dict()).items()}
    with average.swapped(1), torch.no_grad():
        torch.testing.assert_close(model(x), twin(x))
    assert_same(full(average.state_dict()), before)
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected(x))
    model.reshard()
    if rank == 1:
        model[4].bias.to_local().data[0] = math.nan
    with pytest.warns(NormparamWarning, match="not finite"):
        average.update_average()
    assert average.num_updates_tracked == 6
    average.copy_t2s(1)
    with torch.no_grad():
        torch.testing.assert_close(model(x), twin(x))


@pytest.mark.parametrize("folded", [True, False])
def test_averaging_shards(ranks, folded):
    ranks.run(_fsdp_average, folded)


def _fsdp_batch_norm_and_snapshots(rank, folder):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(*uneven()[:5], nn.BatchNorm1d(71))

    averages = [ModelAverage(m, schedules.power_function(0.1), 0) for m in (make(), shard(make()))]
    for average in averages:
        fit(average, average=average)
        average.recalibrate_batch_norm([kinds.images(7), kinds.images(8)], progress=False)
    posthoc.save_snapshot(averages[1], folder)
    dist.barrier()
    torch.testing.assert_close(posthoc.reconstruct(folder, 0.1), averages[0].averaged_state_dict())


def _fsdp_in_and_out(rank):
    average, x = ModelAverage(shard(uneven()), BETAS, 1), kinds.images(9)
    fit(average, rank, average=average)
    expected, fresh = reference_average(), uneven(1)
    fresh.load_state_dict(full(average.averaged_state_dict(1, layout="live")))
    torch.testing.assert_close(fresh(x), expected.averaged_models[1](x))
    for each in (average, expected):
        each.load_average(uneven(2).state_dict(), index=0)
        with each.editing(1) as model, torch.no_grad():
            model[4].bias.mul_(3)
    for index in range(2):
        ours, theirs = (each.averaged_state_dict(index) for each in (average, expected))
        torch.testing.assert_close(full(ours), theirs)


def _fsdp_without_model(rank, folder):
    def make():
        model = uneven()
        model[4].bias.requires_grad_(False)
        return ModelAverage(shard(model), [0.5, schedules.power_function(0.1)], 1)

    average, resumed = make(), make()
    fit(average, rank, average=average)
    state = average.without_model().state_dict()
    assert "frozen.4.bias" in state
    assert_ranks_agree(state)
    resumed.without_model().load_state_dict(state)
    assert_same(full(resumed.averaged_state_dict(1)), full(average.averaged_state_dict(1)))
    with pytest.raises(ValueError, match=r"swapped\(\)"):
        average.choose(pytest.fail)
    posthoc.save_snapshot(average, folder)
    fit(other := make(), rank, average=other, steps=range(3))
    with pytest.raises(FileExistsError):  # on both ranks, or one would hang
        posthoc.save_snapshot(other, folder)


def test_shards_are_saved_without_their_model_and_refused_on_every_rank(ranks, tmp_path):
    ranks.run(_fsdp_without_model, tmp_path)


def test_the_average_of_shards_goes_in_and_out(ranks):
    ranks.run(_fsdp_in_and_out)


def test_recalibrating_and_snapshotting_shards(ranks, tmp_path):
    ranks.run(_fsdp_batch_norm_and_snapshots, tmp_path)


def resume(average, folder):
    state = get_model_state_dict(average)
    dcp.load(state, checkpoint_id=folder)
    set_model_state_dict(average, state)


def _save_and_resume(rank, folder):
    first, second = (ModelAverage(shard(uneven(seed)), BETAS, 1) for seed in (0, 1))
    fit(first, rank, average=first, steps=range(3))
    dcp.save(get_model_state_dict(first), checkpoint_id=folder)
    resume(second, folder)
    for average in (first, second):
        fit(average, rank, average=average, steps=range(3, 6))
    assert_same(full(second.state_dict()), full(first.state_dict()))


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
def test_saved_on_two_ranks_resumes_on_two_and_on_one(ranks, tmp_path):
    ranks.run(_save_and_resume, tmp_path)
    average, expected = ModelAverage(uneven(1), BETAS, 1), reference_average()
    resume(average, tmp_path)
    fit(average, average=average, steps=range(3, 6))
    assert average.num_updates_tracked == 6
    assert_same_layers(average.module, expected.module)
    torch.testing.assert_close(average.averaged_state_dict(1), expected.averaged_state_dict(1))


def _fsdp1(rank, original, nested):
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    from torch.distributed.fsdp.wrap import ModuleWrapPolicy

    expected, model = uneven(), uneven()
    policy = ModuleWrapPolicy([nn.Linear]) if nested else None
    options = {"use_orig_params": original, "auto_wrap_policy": policy}
    early = ModelAverage(model)
    wrapped = FSDP(model, device_id=torch.device("cpu"), **options)
    for call in (
        early.update_average,
        lambda: ModelAverage(wrapped),
        lambda: ModelAverage(model[0]),
    ):
        with pytest.raises(ValueError, match=r"FSDP1.*Use FSDP2"):
            call()
    fit(expected)
    fit(wrapped, rank)
    x = kinds.images(9)
    with torch.no_grad():
        torch.testing.assert_close(wrapped.eval()(x), expected(x))
    state, loaded = wrapped.state_dict(), uneven(1)
    loaded.load_state_dict(state)
    assert_same_layers(loaded, expected)
    wrapped.load_state_dict(uneven(2).state_dict())
    torch.testing.assert_close(wrapped(x), uneven(2)(x))


@pytest.mark.parametrize("original", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_fsdp1_trains_and_advances(ranks, original, nested):
    ranks.run(_fsdp1, original, nested)


def _accelerate_fsdp2(rank):
    from accelerate.utils.fsdp_utils import fsdp2_load_full_state_dict

    expected = uneven()
    with torch.device("meta"):
        model = uneven()
    accelerator = mock.Mock(is_main_process=rank == 0, device=torch.device("cpu"))
    fsdp2_load_full_state_dict(accelerator, shard(model), {} if rank else expected.state_dict())
    fit(expected)
    fit(model, rank)
    assert_same_layers(gathered(model), expected)


@needs("accelerate", "1.16", "its loader fails on any model with a buffer")
def test_accelerates_fsdp2_loader(ranks):
    ranks.run(_accelerate_fsdp2)


def _sharded_target(rank):
    model, target = shard(uneven()), shard(uneven(1)).requires_grad_(False)
    model[4].weight.data.normal_()
    with pytest.raises(RuntimeError, match=r"4\.weight is computed.*raw_weights"):
        fit(model, rank, steps=[0])
    model, seen = shard(uneven()), []
    target[4].register_forward_hook(
        lambda layer, *_: seen.append(sigma(layer.weight)), prepend=True
    )

    def follow(*_):
        for mine, theirs in zip(target.parameters(), model.parameters(), strict=True):
            mine.data.lerp_(theirs.data, 1.0 if len(seen) % 5 == 4 else 0.05)

    @torch.no_grad()
    def use(*_):
        target(kinds.images(0))
        target.reshard()

    optimizer = torch.optim.SGD(model.parameters(), 0.02)
    optimizer.register_step_pre_hook(use)
    optimizer.register_step_post_hook(follow)
    fit(model, rank, optimizer, steps=range(12))
    assert seen == pytest.approx([1] * 12, abs=0.02)


def _tensor_parallel(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = init_device_mesh("cpu", (2,))
    with pytest.raises(ValueError, match="tensor parallelism"):
        parallelize_module(normed(nn.Linear(4, 4)), mesh, ColwiseParallel())
    with pytest.raises(ValueError, match="tensor parallelism"):
        normed(parallelize_module(nn.Linear(4, 4), mesh, ColwiseParallel()))


def test_tensor_parallelism_is_refused_by_its_name(ranks):
    ranks.run(_tensor_parallel)


def test_a_sharded_target_is_followed_and_a_write_to_a_shard_is_refused(ranks):
    ranks.run(_sharded_target)
