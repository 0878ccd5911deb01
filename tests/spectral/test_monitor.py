import copy

import pytest
import torch
from oracles import assert_same, loss_of, normed, plain_mlp, sigma, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import parametrizations, prune
from transformers import GPT2Config, GPT2LMHeadModel

from benchmarks.counting import Count
from normparam import NormMonitor, NormparamWarning, norms


def exact(weight):
    return torch.linalg.svdvals(weight.flatten(1).double())[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("penalty", [0, 0.05])
def test_it_is_within_a_percent_through_training(dtype, penalty):
    model = plain_mlp(96)
    watched = copy.deepcopy(model).to(dtype)
    monitor, optimizer = NormMonitor(watched), torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(100):
        with torch.no_grad():
            found = monitor()
        expected = {name: exact(watched.get_parameter(name)).item() for name in found}
        assert {k: v.item() for k, v in found.items()} == pytest.approx(expected, rel=0.01)
        optimizer.zero_grad()
        (loss_of(model, step) + penalty * sum(exact(m.weight) for m in model[::2])).backward()
        optimizer.step()
        watched.load_state_dict(model.state_dict())
    assert list(found) == ["0.weight", "2.weight", "4.weight"]
    assert not any(value.requires_grad for value in found.values())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: layer,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        lambda layer: normed(layer, target=0.1, learnable=True),
        lambda layer: prune.random_unstructured(layer, "weight", 0.5),
    ],
)
def test_its_gradient_is_the_svds_and_the_model_is_unchanged(wrap):
    layer = wrap(nn.Linear(30, 20, bias=False).double())
    before, hooks = copy.deepcopy(layer.state_dict()), len(layer._forward_pre_hooks)
    monitor, parameters = NormMonitor(layer), list(layer.parameters())
    with Count() as count, torch.autocast("cpu"):
        value = monitor()["weight"]
    found = torch.autograd.grad(value, parameters)
    assert (count.host_reads, len(layer._forward_pre_hooks)) == (0, hooks)
    assert_same(layer.state_dict(), before)
    applied = layer.eval()(torch.eye(30).double())
    torch.testing.assert_close(
        found, torch.autograd.grad(exact(applied), parameters), atol=2e-3, rtol=0
    )


def test_what_it_watches():
    model = GPT2LMHeadModel(GPT2Config(vocab_size=9, n_embd=6, n_layer=1, n_head=1))
    matrices = {name: p for name, p in model.named_parameters() if p.ndim == 2}
    torch.testing.assert_close(
        NormMonitor(model)(), {k: exact(p).float() for k, p in matrices.items()}
    )
    gru = nn.GRU(4, 30)
    (found,) = NormMonitor(gru, exclude="*_ih_*", chunks=3)().values()
    assert found.tolist() == pytest.approx(list(map(sigma, gru.weight_hh_l0.chunk(3))), rel=1e-4)
    with pytest.raises(ValueError, match="NormMonitor matched no layer"):
        NormMonitor(gru, include=nn.Conv2d)
    with pytest.raises(ValueError, match="no values yet"):
        NormMonitor(nn.Linear(2, 2, device="meta"))


def test_a_resume_and_a_cast():
    model = plain_mlp(96)
    monitor = NormMonitor(model)
    train(model, 5, after=monitor)
    resumed = NormMonitor(model)
    resumed.load_state_dict(monitor.state_dict())
    train(model, 1)
    assert_same(resumed(), monitor())
    with pytest.raises(ValueError, match="does not fit"):
        NormMonitor(model, block_size=2).load_state_dict(monitor.state_dict())
    model.double()
    torch.testing.assert_close(monitor()["2.weight"], exact(model[2].weight), rtol=1e-3, atol=0)


def on_two_ranks(rank):
    mesh, plain, model = init_device_mesh("cpu", (2,)), plain_mlp(45), plain_mlp(45)
    fully_shard(model[0], mesh=mesh)
    fully_shard(model[2], mesh=mesh, reshard_after_forward=False)
    fully_shard(model, mesh=mesh)
    for each in (plain, model):
        monitor, optimizer = NormMonitor(each), torch.optim.SGD(each.parameters(), 0.1)
        for step in range(4):
            optimizer.zero_grad()
            early = monitor()["4.weight"]
            (loss_of(each, step) + early + sum(monitor().values())).backward()
            optimizer.step()
    whole = {name: p.full_tensor() for name, p in model.named_parameters()}
    torch.testing.assert_close(whole, dict(plain.named_parameters()), atol=1e-3, rtol=0)
    with torch.profiler.profile() as profile:
        found = monitor()
    assert not [event.name for event in profile.events() if "gather" in event.name]
    assert found["2.weight"].item() == pytest.approx(sigma(whole["2.weight"]), rel=0.01)


def test_fsdp2(ranks):
    ranks.run(on_two_ranks)


def test_norms_of_a_plain_model_points_to_it():
    with pytest.warns(NormparamWarning, match="NormMonitor"):
        assert norms(plain_mlp()) == {}


def test_a_replaced_layer_is_refused():
    model = nn.Sequential(nn.Sequential(nn.Linear(3, 3)))
    monitor = NormMonitor(model)
    model[0][0] = nn.Linear(3, 3)
    with pytest.raises(ValueError, match=r"replaced\. Build a new NormMonitor"):
        monitor()
