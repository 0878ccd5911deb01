"""A norm for each gate, head or expert. Every block is checked by its own SVD."""

import copy
import json
import pickle
from unittest import mock

import pytest
import torch
from commanding import run
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same, by_svd, data_parallel, link, normed, raw, sigma, snapshot
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

import normparam
from benchmarks.counting import Count
from normparam import SN, ModelAverage, ScaledLR, advance, audit, checkpoints, fold, norms
from normparam.linalg import batched

pytestmark = pytest.mark.usefixtures("alone")


class Holder(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x):
        return self.weight * x


def blocks(weight, chunks, dim=0):
    """(block, its dim) as the manual defines them."""
    if weight.ndim == 3 and weight.shape[dim] == chunks > 1:
        return [(weight.select(dim, at), 0) for at in range(chunks)]
    return [(block, dim) for block in weight.split(weight.shape[dim] // chunks, dim)]


def sigmas(weight, chunks, dim=0):
    return [sigma(*block) for block in blocks(weight, chunks, dim)]


@st.composite
def weights(draw, dtypes=(torch.float32, torch.float64, torch.complex64)):
    chunks, shape = (
        draw(st.integers(2, 9)),
        draw(st.lists(st.integers(1, 5), min_size=1, max_size=4)),
    )
    dim = draw(st.integers(-len(shape), len(shape) - 1))
    shape[dim] *= chunks
    torch.manual_seed(draw(st.integers(0, 99)))
    weight = torch.randn(shape, dtype=draw(st.sampled_from(dtypes)))
    for block, _ in blocks(weight, chunks, dim):
        block *= draw(st.sampled_from([1e-12, 0.01, 1, 1, 30, 1e25]))
    return weight, chunks, dim


@given(weights(), st.sampled_from(["power", "certified"]), st.booleans(), st.booleans())
def test_each_block_meets_its_target(case, method, clip, learnable):
    weight, chunks, dim = case
    before = sigmas(weight, chunks, dim)
    options = {"method": method, "clip": clip, "learnable": learnable, "dim": dim}
    layer = normed(Holder(weight), chunks=chunks, target=0.7, **options)
    found = sigmas(layer.weight, chunks, dim)
    expected = [min(each, 0.7) if clip else 0.7 for each in before]
    assert found == pytest.approx(expected, rel=1e-4 if method == "power" else 0.01, abs=0)
    assert method == "power" or max(found) <= 0.7
    assert norms(layer)["weight"].tolist() == pytest.approx(before, rel=0.01, abs=0)
    folded = checkpoints.fold_state_dict(layer.state_dict())["weight"]
    torch.testing.assert_close(folded, layer.weight, atol=0, rtol=1e-5)


@given(weights(), st.sampled_from(["power", "certified"]))
def test_current_keeps_every_block(case, method):
    weight, chunks, dim = case
    layer = normed(Holder(weight.clone()), chunks=chunks, dim=dim, target="current", method=method)
    torch.testing.assert_close(layer.weight, weight, atol=0, rtol=1e-5)


@given(weights([torch.float64]))
def test_the_gradient_is_that_of_each_blocks_svd(case):
    weight, chunks, dim = case
    layer, slope = normed(Holder(weight.clone()), chunks=chunks, dim=dim), torch.randn_like(weight)
    layer.weight.backward(slope)
    parts = (blocks(tensor, chunks, dim) for tensor in (weight, slope, raw(layer).grad))
    for (block, axis), (own, _), (found, _) in zip(*parts, strict=True):
        block, size = block.clone().requires_grad_(), block.norm()
        by_svd(block[:, None] if block.ndim == 1 else block, axis % block.ndim).view_as(
            own
        ).backward(own)
        torch.testing.assert_close(found * size, block.grad * size, atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("method", ["power", "certified"])
def test_second_derivatives_and_a_zero_block(method):
    layer = normed(nn.Linear(3, 4).double(), chunks=2, method=method)
    weight = raw(layer).detach().clone().requires_grad_()
    assert torch.autograd.gradcheck(link(layer), weight, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(link(layer), weight)
    layer.weight = torch.cat([weight[:2], 0 * weight[2:]]).detach()
    layer.weight.sum().backward()
    assert sigmas(layer.weight, 2) == pytest.approx([1, 0], abs=0.01)
    assert 0 < raw(layer).grad[2:].abs().max() < 10


def gru(seed=0, **options):
    torch.manual_seed(seed)
    return normed(nn.GRU(4, 80, batch_first=True), "weight_hh_l0", chunks=3, **options)


def fit(model, forward, steps=20, after=lambda: None):
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        (forward(torch.randn(8, 5, 4)) - 0.5).square().mean().backward()
        optimizer.step()
        after()


def test_gates_heads_and_experts_follow_training_in_one_batch():
    model = nn.ModuleDict({"rnn": gru(), "attention": nn.MultiheadAttention(80, 2)})
    model["experts"] = normed(Holder(torch.randn(4, 80, 80)), chunks=4)
    normed(model.attention, "in_proj_weight", chunks=6, block_size=4, n_power_iterations=2)

    def forward(x):
        x = model.rnn(x)[0]
        return model.attention(x, x, x)[0].flatten(0, 1) @ model.experts.weight

    with mock.patch.object(batched, "_step", wraps=batched._step) as step:
        fit(model, forward)
    assert {len(call.args[0]) for call in step.call_args_list} == {3 + 4, 6}
    found = sigmas(model.rnn.weight_hh_l0, 3) + sigmas(model.attention.in_proj_weight, 6)
    assert found + sigmas(model.experts.weight, 4) == pytest.approx([1] * 13, abs=2e-3)


def test_compiled_and_replicated():
    torch.compiler.reset()
    layer, x = normed(nn.Linear(4, 90), chunks=3), torch.randn(6, 4)
    fit(layer, torch.compile(layer, fullgraph=True, backend="aot_eager"))
    assert sigmas(layer.weight, 3) == pytest.approx([1] * 3, abs=1e-4)
    torch.testing.assert_close(data_parallel(layer, x), layer(x))


def test_a_kernel_is_never_a_stack():
    conv = normed(nn.Conv1d(3, 4, 2), chunks=4)
    torch.testing.assert_close(conv.weight.flatten(1).norm(dim=1), torch.ones(4))


@pytest.mark.parametrize("options", [{}, {"learnable": True}, {"method": "certified"}])
def test_saving_folding_and_averaging(options):
    model, seen = gru(**options), []
    average = ModelAverage(model, normparam.schedules.equal(), 0)

    def note():
        seen.append(model.weight_hh_l0.detach().clone())
        average.update_average()

    fit(model, lambda x: model(x)[0], 5, note)
    loaded = gru(1, block_size=3, **options)
    loaded.load_state_dict(model.state_dict())
    for each in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), fold(model)):
        assert_same(each.weight_hh_l0, model.weight_hh_l0)
    stock = nn.utils.parametrizations.spectral_norm(nn.GRU(4, 80), "weight_hh_l0").eval()
    stock.load_state_dict(checkpoints.to_torch_layout(model.state_dict()))
    torch.testing.assert_close(stock.weight_hh_l0, model.weight_hh_l0)
    mean = torch.stack(seen).mean(0)
    loaded.load_state_dict(average.averaged_state_dict(layout="live"))
    for each in (average.averaged_model, loaded):
        torch.testing.assert_close(each.weight_hh_l0, mean)
    with average.swapped():
        torch.testing.assert_close(model.weight_hh_l0, mean)


def test_torchs_checkpoint_needs_a_target_for_each_chunk():
    stock = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 30)).eval()
    with pytest.raises(RuntimeError, match='target="current"'):
        normed(nn.Linear(8, 30), chunks=6).load_state_dict(stock.state_dict())
    layer = normed(nn.Linear(8, 30), chunks=6, target="current")
    layer.load_state_dict(stock.state_dict())
    advance(layer, converge=True)
    torch.testing.assert_close(layer.weight, stock.weight)


def test_writes_and_state_held_outside():
    layer = normed(nn.Linear(8, 30), chunks=3)
    nn.init.normal_(layer.weight)
    assert sigmas(layer.weight, 3) == pytest.approx([1] * 3, abs=1e-5)
    params = {name: torch.randn_like(p) for name, p in layer.named_parameters()}
    buffers = normparam.functional.advance_buffers(layer, params, dict(layer.named_buffers()))
    weight = torch.func.functional_call(
        layer, ({**params, "bias": torch.zeros(30)}, buffers), torch.eye(8)
    ).T
    assert sigmas(weight, 3) == pytest.approx([1] * 3, abs=1e-4)


@pytest.mark.usefixtures("scratch")
def test_inspect_and_audit_show_each_block():
    layer = register_parametrization(nn.Linear(8, 30), "weight", ScaledLR())
    normed(layer, chunks=3, target=2.0)
    torch.save(layer.state_dict(), "in.pt")
    rows, report = (
        json.loads(run("inspect", "in.pt", "--json"))["layers"],
        audit(layer, torch.ones(2, 8)),
    )
    names = [f"weight[{at}]" for at in range(3)]
    assert [row["name"] for row in rows] == [each.path for each in report.layers] == names
    for column in ("true_norm", "stored_estimate"):
        assert [row[column] for row in rows] == pytest.approx(sigmas(raw(layer), 3), rel=1e-5)
    applied = [row["applied_norm"] for row in rows] + [each.norm for each in report.layers]
    assert applied == pytest.approx([2] * 6, rel=1e-5)


def test_bad_input_changes_nothing():
    layer = nn.Linear(4, 10)
    before = snapshot(layer)
    for chunks, message in ((3, "does not divide the 10 rows"), (0, "chunks"), (2.5, "chunks")):
        with pytest.raises((ValueError, TypeError), match=message):
            normed(layer, chunks=chunks)
    assert_same(snapshot(layer), before)
    with pytest.raises(AttributeError, match="cannot change"):
        link(normed(layer, chunks=2)).chunks = 5
    with pytest.raises(RuntimeError, match=r"chunks=2.*chunks=5"):
        normed(nn.Linear(4, 10), chunks=5).load_state_dict(layer.state_dict())
    assert sigmas(SN(chunks=2)(before["weight"]), 2) == pytest.approx([1, 1])


def sharded(rank, shape, options):
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    plain = normed(Holder(torch.randn(shape)), **options)
    model = fully_shard(copy.deepcopy(plain))
    results = []
    for each in (plain, model):
        optimizer, average = torch.optim.SGD(each.parameters(), 0.5), ModelAverage(each, 0.5, 0)
        average.attach(optimizer)
        torch.manual_seed(1)
        for _ in range(4):
            optimizer.zero_grad()
            each(torch.randn(shape)).sum().backward()
            optimizer.step()
        mean = average.averaged_state_dict()["weight"]
        results.append([norms(each), mean.full_tensor() if each is model else mean])
        if options.get("method") == "certified":  # which copy_to_model would rescale
            each.load_state_dict(average.averaged_state_dict(layout="live"))
        else:
            average.copy_to_model()
        results[-1].append(each(torch.ones(shape)).detach())
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_fsdp2(ranks):
    for shape, options in [
        ((9, 5), {"chunks": 3}),
        ((9, 5), {"chunks": 3, "learnable": True, "target": "current"}),
        ((5, 9), {"chunks": 3, "dim": 1}),
        ((3, 4, 5), {"chunks": 3}),
        ((5, 4, 3), {"chunks": 3, "dim": 2}),
        ((9, 5), {"chunks": 3, "method": "certified"}),
    ]:
        ranks.run(sharded, shape, options)


def test_norms_are_the_raw_weights_and_cost_a_product_each():
    model = nn.Sequential(*(normed(nn.Linear(30 + n, 31 + n)) for n in range(12)), nn.Linear(42, 1))
    model.add_module("conv", nn.Conv1d(2, 3, 1))
    normparam.apply_spectral_norm(model.conv, conv="operator")
    found = norms(nn.DataParallel(model))
    layers = {f"{name}.weight": layer for name, layer in model.named_children() if name != "12"}
    assert list(found) == list(layers)
    for path, layer in layers.items():
        assert (found[path].shape, found[path].requires_grad) == ((), False)
        assert found[path].item() == pytest.approx(
            sigma(raw(layer)), rel=1e-5 if path[0] != "c" else 0.01
        )
    with Count() as counted:
        norms(model[:12])
    assert counted.host_reads == 0
    assert counted.kernels <= 12 + 10
