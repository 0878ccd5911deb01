import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import assert_same_layers, by_svd, data_parallel, link, normed, raw, sigma
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from normparam import apply_spectral_norm, remove_spectral_norm
from normparam._torch import rnn as rnn_support

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

KINDS = {
    "RNN": lambda: nn.RNN(4, 12, batch_first=True),
    "GRU, stacked": lambda: nn.GRU(4, 12, 2, batch_first=True, bias=False),
    "LSTM, bidirectional": lambda: nn.LSTM(4, 12, 2, batch_first=True, bidirectional=True),
    "LSTM, projected": lambda: nn.LSTM(4, 12, batch_first=True, proj_size=5),
}


@pytest.fixture(params=KINDS.values(), ids=KINDS)
def make(request):
    return request.param


@pytest.fixture
def flattened(monkeypatch):
    """Stand in for cuDNN: repoint each listed tensor into one new buffer, as its flatten does."""
    calls = []

    def flatten(layer):
        weights = layer._flat_weights
        with torch.no_grad():
            parts = torch.cat([w.flatten() for w in weights]).split([w.numel() for w in weights])
            for weight, part in zip(weights, parts, strict=True):
                weight.set_(part.view_as(weight))
        calls.append(layer)

    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", flatten)
    monkeypatch.setattr(rnn_support, "needs_flatten", lambda weight: True)
    return calls


def compare_with_svd(rnn, plain, names, x):
    weights = {name: by_svd(raw(rnn, name)) for name in names}
    weights |= dict(rnn.named_parameters(recurse=False))
    outputs = [rnn(x)[0], torch.func.functional_call(plain, weights, (x,))[0]]
    outputs = [y if isinstance(y, torch.Tensor) else y.data for y in outputs]
    torch.testing.assert_close(*outputs)
    grads = [torch.autograd.grad(y.square().sum(), list(rnn.parameters())) for y in outputs]
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("move_first", [False, True])
def test_outputs_and_gradients(make, packed, move_first):
    rnn = make().double() if move_first else make()
    names = apply_spectral_norm(rnn)
    x = torch.randn(3, 5, 4).double()
    x = pack_padded_sequence(x, [5, 3, 2], batch_first=True) if packed else x
    compare_with_svd(rnn.double(), make().double(), names, x)


def test_one_evaluation_per_forward(make):
    rnn, calls = normed(make(), "weight_hh_l0"), []
    link(rnn, "weight_hh_l0").register_forward_hook(lambda *_: calls.append(1))
    rnn.flatten_parameters()
    rnn.float()
    rnn(torch.randn(3, 5, 4))
    assert calls == [1]


def test_the_flatten_runs_on_temporaries(make, flattened):
    rnn, plain = normed(make(), "weight_hh_l0"), make()
    addresses = [parameter.data_ptr() for parameter in rnn.parameters()]
    flattened.clear()
    x = torch.randn(3, 5, 4)
    first = rnn(x)[0]
    rnn.flatten_parameters()
    (first + rnn(x)[0]).sum().backward()
    assert flattened == [rnn, rnn]
    assert [parameter.data_ptr() for parameter in rnn.parameters()] == addresses
    rnn.zero_grad()
    gradients = torch.autograd.grad(rnn(x)[0].square().sum(), list(rnn.parameters()))
    plain.load_state_dict({name: getattr(rnn, name) for name in plain.state_dict()})
    plain(x)[0].square().sum().backward()
    torch.testing.assert_close(gradients[0], plain.weight_ih_l0.grad)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copying_after_a_forward_and_a_move(make, duplicate):
    rnn, x = normed(make(), "weight_hh_l0"), torch.randn(3, 5, 4).double()
    expected = rnn.double()(x)[0]
    twin = duplicate(rnn)
    assert torch.equal(twin(x)[0], expected)
    remove_spectral_norm(twin, "weight_hh_l0")
    assert type(twin) is type(make())
    torch.testing.assert_close(duplicate(twin)(x)[0], expected)
    assert torch.equal(rnn(x)[0], expected)


def test_training_through_replicas(make, flattened):
    one = normed(make(), "weight_hh_l0")
    many = copy.deepcopy(one)
    runs = [
        (one, lambda x: one(x)[0]),
        (many, lambda x: data_parallel(many, x, pick=lambda y: y[0])),
    ]
    for model, run in runs:
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        torch.manual_seed(1)
        for _ in range(5):
            optimizer.zero_grad()
            (run(torch.randn(4, 5, 4)) - 1).square().mean().backward()
            optimizer.step()
    assert_same_layers(many, one)
    assert sigma(many.weight_hh_l0) < 1.001


def test_threads_with_and_without_gradients_do_not_share_weights():
    rnn, x = normed(nn.GRU(4, 12), "weight_hh_l0"), torch.randn(5, 3, 4)

    def run(wanted):
        with torch.set_grad_enabled(wanted):
            loss = rnn(x)[0].sum()
        return torch.autograd.grad(loss, raw(rnn, "weight_hh_l0"))[0] if wanted else None

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(run, [True, False] * 100))[::2]
    assert all(torch.equal(result, results[0]) for result in results)


def test_a_subclass_that_runs_the_rnn_from_another_method():
    class Encoder(nn.LSTM):
        def encode(self, x):
            self.flatten_parameters()
            return super().forward(x)[0]

    rnn, x = normed(Encoder(4, 12), "weight_hh_l0"), torch.randn(5, 3, 4)
    rnn.weight_hh_l0 = torch.randn(48, 12)
    assert torch.equal(rnn.encode(x), rnn(x)[0])
