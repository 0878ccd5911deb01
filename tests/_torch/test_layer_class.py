"""The repairs to the class that `register_parametrization` generates."""

import copy
import pickle

import pytest
import torch
from oracles import mlp, normed, raw, replicate, sigma, train, worst
from torch import nn
from torch.nn.utils import parametrize

from normparam import remove_spectral_norm


def test_like_layers_share_one_class():
    first, second = normed(nn.Linear(3, 3)), normed(nn.Linear(5, 5))
    assert type(first) is type(second)
    assert parametrize.type_before_parametrizations(first) is nn.Linear


@pytest.mark.parametrize(
    "edit",
    [
        remove_spectral_norm,
        lambda layer: parametrize.remove_parametrizations(layer, "weight", False),
        lambda layer: normed(layer, "bias"),
        lambda layer: parametrize.register_parametrization(layer, "bias", nn.Tanh()),
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
        lambda layer: remove_spectral_norm(normed(layer, "bias")),
    ],
)
def test_editing_a_copy_leaves_every_other_layer_alone(edit):
    layer, x = normed(nn.Linear(5, 5)), torch.randn(2, 5)
    expected, twin = layer(x), copy.deepcopy(layer)
    edit(twin)
    assert torch.equal(layer(x), expected)
    assert not hasattr(type(layer), "bias")
    torch.testing.assert_close(pickle.loads(pickle.dumps(twin))(x), x @ twin.weight.T + twin.bias)
    assert sigma(normed(nn.Linear(5, 5)).weight) == pytest.approx(1)


def test_adding_ours_to_a_copy_of_a_stock_parametrized_layer():
    layer = parametrize.register_parametrization(nn.Linear(5, 5), "bias", nn.Tanh())
    twin = normed(copy.deepcopy(layer))
    assert isinstance(layer.weight, nn.Parameter)
    assert not hasattr(type(layer), "weight")
    assert sigma(twin.weight) == pytest.approx(1)


def test_cached_gives_each_copy_replica_and_functional_call_its_own_weight():
    layer, x = normed(nn.Linear(5, 5, bias=False)), torch.eye(5)
    twin, other = copy.deepcopy(layer), normed(nn.Linear(5, 5, bias=False))
    twin.weight = -raw(layer).detach()
    expected = other.weight.T
    with parametrize.cached():
        with torch.no_grad():
            assert not layer.weight.requires_grad
        own = layer.weight
        assert own.requires_grad
        assert layer.weight is own
        torch.testing.assert_close(twin.weight, -own)
        tensors = dict([*other.named_parameters(), *other.named_buffers()])
        torch.testing.assert_close(torch.func.functional_call(layer, tensors, x), expected)
        for _ in range(5):  # a dead replica's id is soon reused
            raw(layer).data.neg_()
            torch.testing.assert_close(replicate(layer)[1].weight, raw(layer) / sigma(raw(layer)))


def test_a_copy_of_a_compiled_layer_is_independent():
    for layer, name in ((nn.Linear(4, 4), "weight"), (nn.RNN(4, 4), "weight_ih_l0")):
        x = torch.randn(2, 4)
        normed(layer, name).compile(backend="eager")
        twin = copy.deepcopy(layer)
        setattr(twin, name, torch.eye(4))
        assert not torch.allclose(twin(x)[0], layer.forward(x)[0])


def test_hooks_on_the_parametrization_still_run():
    layer, calls = normed(nn.Linear(3, 3)), []
    layer.parametrizations.weight[0].register_forward_hook(lambda *_: calls.append(1))
    layer(torch.ones(1, 3))
    assert calls == [1]


def train_in_worker(model, queue):
    train(model, 30)
    queue.put(worst(model))


def test_a_spawned_worker_can_train_the_model():
    context = torch.multiprocessing.get_context("spawn")
    queue = context.Queue()
    worker = context.Process(target=train_in_worker, args=(mlp(), queue))
    worker.start()
    assert queue.get(timeout=120) < 1.001
    worker.join()


def test_a_layer_that_was_parametrized_and_then_subclassed_is_refused():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))
    layer.__class__ = type("Wrapped", (type(layer),), {})
    with pytest.raises(TypeError, match="subclassed, by Wrapped"):
        normed(layer)
    assert len(layer.parametrizations.weight) == 1
