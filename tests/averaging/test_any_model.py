"""`averaged_model` is the live model with averaged weights, whatever else that holds."""

import copy
import functools
import gc
import io
import pickle
import threading
import types
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same, batch, mlp, plain_mlp, sigma, train
from torch import nn
from torch.nn.utils import prune
from versions import needs_torchscript

from normparam import ModelAverage, fold, soup

X = batch(99)[0]


class Net(nn.Module):
    """With a cache that forward regrows, as dynamic RoPE does, and settings in several places."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.norm = nn.Linear(10, 6), nn.Linear(6, 3), nn.BatchNorm1d(6)
        self.alpha, self.config, self.gains = 0.5, types.SimpleNamespace(shift=0.0), [1.0]
        self.length, self.logs = 2, {}
        self.register_buffer("table", torch.arange(2.0) / 2, persistent=False)
        self.register_buffer("keep_mask", torch.ones(3))
        self.register_buffer("late", None)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x)) / len(x)
        hidden = self.logs["hidden"] = self.norm(self.a(x + self.table[: len(x), None]))
        y = self.b(hidden.tanh()) * self.alpha * self.gains[-1] + self.config.shift
        return y * self.keep_mask + (0 if self.late is None else self.late.sum())


def wrap_forward(layer, amount):
    inner = layer.forward
    layer.forward = lambda x: inner(x) + amount


def unprune(layer):
    if prune.is_pruned(layer):
        prune.remove(layer, "weight")


CHANGES = {
    "alpha": lambda m, n: setattr(m, "alpha", n / 7),
    "config": lambda m, n: setattr(m.config, "shift", float(n)),
    "list": lambda m, n: m.gains.append(1 + n / 9),
    "grow": lambda m, n: m.eval()(torch.ones(4 + n, 10)),
    "mask": lambda m, n: m.keep_mask[n % 3].neg_().add_(1),
    "buffer": lambda m, n: setattr(m, "late", torch.ones(1 + n % 3)),
    "wrap": lambda m, n: wrap_forward(m.b, n),
    "hook": lambda m, n: m.a.register_forward_hook(lambda _, __, y: y * 0.9),
    "prune": lambda m, n: prune.custom_from_mask(m.b, "weight", torch.arange(18).view(3, 6) != n),
    "cast": lambda m, n: m.double().float(),
    "freeze": lambda m, n: m.a.requires_grad_(n % 2 == 0),
}


def blended(model):
    names = ("running_mean", "running_var")
    found = {f"norm.{name}": getattr(model.norm, name) for name in names}
    return found | {k.removesuffix("_orig"): v for k, v in model.named_parameters()}


@given(
    st.lists(st.sampled_from(["step", "step", "look", "run", *CHANGES]), min_size=1, max_size=14),
    st.booleans(),
)
def test_a_model_that_changes_between_updates(actions, hold):
    """The oracle is a second model that is changed alike, and given means worked out by hand."""
    torch.manual_seed(0)
    model, oracle = Net(), Net()
    optimizer, average = torch.optim.SGD(model.parameters(), 0.1), ModelAverage(model, 0.75, 0)
    model.optimizer, model.lock = optimizer, threading.Lock()
    means = {name: tensor.detach().double() for name, tensor in blended(model).items()}
    held = average.averaged_model if hold else None

    def expected():
        for name, tensor in blended(oracle).items():
            tensor.data.copy_(means[name])
        return oracle.eval()(X[:3])

    for number, action in enumerate(["step", *actions, "step"]):
        if action == "step":
            optimizer.zero_grad()
            model.train()(batch(number, 3)[0]).square().mean().backward()
            optimizer.step()
            average.update_average()
            for name, tensor in blended(model).items():
                means[name] = 0.75 * means[name] + 0.25 * tensor.detach()
            if hold:
                torch.testing.assert_close(held(X[:3]), expected())
        elif action == "look":
            torch.testing.assert_close(average.averaged_model(X[:3]), expected())
        elif action == "run":  # regrows the copy's own cache, until the next update
            average.averaged_model(X)
            average.update_average()
            for name, tensor in blended(model).items():
                means[name] = 0.75 * means[name] + 0.25 * tensor.detach()
        else:
            for each in (model, oracle):
                CHANGES[action](each, number)
    live = model.eval()(X[:3])
    with average.swapped():
        swapped = model(X[:3])
        model(X)
    for output in (average.averaged_model(X[:3]), average.ensemble(X[:3])[0], swapped):
        torch.testing.assert_close(output, expected())
    torch.testing.assert_close([model(X[:3]), fold(model)(X[:3])], [live, live])
    assert average.averaged_model.optimizer is None


class Helper:
    def __init__(self, run):
        self.run = run

    def __call__(self, x):
        return self.run(x)


def by_global(model):
    scope = {"inner": model.forward}
    return eval("lambda x: inner(x)", scope)


def by_method(model):
    inner = model.forward
    return types.MethodType(lambda self, x: inner(x), model)


def by_weakref(model):
    ref = weakref.ref(model)
    return lambda x: nn.Sequential.forward(ref(), x)


FORWARDS = {
    "compiled": lambda m: torch.compile(m.forward, backend="eager"),
    "autocast": lambda m: torch.autocast("cpu", enabled=False)(m.forward),
    "no_grad of compiled": lambda m: torch.enable_grad()(torch.compile(m.forward, backend="eager")),
    "partial": lambda m: functools.partial(nn.Sequential.forward, m),
    "default": lambda m: lambda x, inner=m.forward: inner(x),
    "object": lambda m: Helper(m.forward),
    "global": by_global,
    "method": by_method,
    "weakref": by_weakref,
}


@pytest.mark.parametrize("wrap", FORWARDS.values(), ids=FORWARDS)
def test_a_replaced_forward_runs_the_copys_weights(wrap):
    model, plain = mlp(), mlp()
    model.forward = wrap(model)
    folded, first = fold(model), plain(X)
    averages = [ModelAverage(each, 0.9, 0) for each in (model, plain)]
    for average in averages:
        train(average, 3, after=average.update_average)
    torch.testing.assert_close(*(average.averaged_model(X) for average in averages))
    torch.testing.assert_close(folded(X), first)


class Opaque:
    """As a traced module's `forward`: nothing shows what it runs."""

    __slots__ = ("run",)

    def __init__(self, layer):
        self.run = iter([layer])

    def __call__(self, x):
        return next(self.run)(x)


def test_a_fold_of_a_compiled_forward_pickles_and_an_opaque_forward_is_told():
    model = mlp()
    model.forward = torch.compile(model.forward, backend="eager")
    assert b"normparam" not in pickle.dumps(fold(model))
    model = plain_mlp()
    model.forward = Opaque(model[0])
    with pytest.raises(TypeError, match=r"forward has been replaced.*live weights"):
        fold(model)


def test_what_a_user_sets_on_a_held_average_lasts():
    model = plain_mlp()
    model.truncation = 1.0
    average, calls = ModelAverage(model, 0.5, 0), []
    held = average.averaged_model
    held.truncation = 0.7
    held[0].register_forward_hook(lambda *_: calls.append(1))
    train(model, 2, after=average.update_average)
    assert average.averaged_model.truncation == 0.7
    prune.l1_unstructured(model[2], "weight", 0.5)
    average.averaged_model(X)
    assert (calls, model.truncation) == ([1], 1.0)


class Merging(nn.Linear):
    """As loralib's layers: eval mode adds the adapter to the weight."""

    def __init__(self):
        super().__init__(10, 3)
        self.delta, self.merged = nn.Parameter(torch.zeros(3, 10)), False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += self.delta.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.merged else x @ self.delta.T)


@pytest.mark.parametrize("include", [None, "delta"])
@pytest.mark.parametrize("training", [True, False])
def test_a_layer_that_merges_its_weights_in_eval_mode(include, training):
    model = Merging()
    average, base = ModelAverage(model, 0.5, 0, include=include), nn.Linear.forward(model, X)
    held = average.averaged_model
    model.delta.data.fill_(1)
    average.update_average()
    model.train(training)
    for output in (held(X), average.averaged_model(X), average.ensemble(X)[0]):
        torch.testing.assert_close(output, base + 0.5 * X.sum(1, True))


def test_a_soup_of_layers_that_merge_in_eval_mode():
    models = [Merging(), Merging()]
    nn.init.normal_(models[0].delta)
    torch.testing.assert_close(soup(models)(X), (models[0](X) + models[1](X)) / 2)
    with pytest.raises(ValueError, match="merged"):
        soup([models[0], models[1].eval()])


@pytest.mark.parametrize("frozen", [False, True])
def test_merging_and_unmerging_a_held_average_is_no_edit(frozen):
    model = Merging()
    nn.init.normal_(model.delta, std=0.1)
    model.weight.requires_grad_(not frozen)
    average = ModelAverage(model, 0.5, 0)
    average.update_average()
    held, before = average.averaged_model, copy.deepcopy(average.state_dict())
    for training in (True, False):
        held.train(training)
        assert_same(average.state_dict(), before)


@pytest.mark.parametrize("hold", [False, True])
def test_pruning_that_is_made_permanent(hold):
    model = plain_mlp()
    average = ModelAverage(model, 0.9, 0)
    train(model, 2, after=average.update_average)
    mean, held = average.averaged_state_dict()["2.weight"], hold and average.averaged_model
    prune.l1_unstructured(model[2], "weight", 0.5)
    mask = model[2].weight_mask
    assert_same(average.averaged_model[2].weight, mean * mask)
    prune.remove(model[2], "weight")
    assert_same(average.averaged_model[2].weight, mean * mask)
    assert not hold or held is average.averaged_model


def test_torchs_sparsifier():
    from torch.ao.pruning import WeightNormSparsifier

    model, sparsifier = plain_mlp(), WeightNormSparsifier(0.5, (1, 1))
    sparsifier.prepare(model, [{"tensor_fqn": "2.weight"}])
    average = ModelAverage(model, 0.9, 0)
    train(model, 2, after=average.update_average)
    mean = average.averaged_model[2].weight.clone()
    sparsifier.step()
    assert_same(average.averaged_model[2].weight, mean * (model[2].weight != 0))


@pytest.mark.filterwarnings("ignore::UserWarning:torch", "ignore::DeprecationWarning")
def test_quantization_aware_training():
    from torch.ao import quantization

    def prepared():
        model = plain_mlp()
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(model)

    average, resumed = ModelAverage(prepared(), 0.0, 0), ModelAverage(prepared(), 0.0, 0)
    held = average.averaged_model
    train(average, 3, after=lambda: (held(X), average.update_average()))
    resumed.load_state_dict(average.state_dict())
    assert_same([held(X), resumed.averaged_model(X)], [average.module.eval()(X)] * 2)


def test_extra_state_and_a_sparse_buffer():
    class Stateful(nn.Linear):
        def get_extra_state(self):
            return self.state

        def set_extra_state(self, state):
            self.state = state

    model = Stateful(10, 3)
    model.state = {"stage": 0}
    model.register_buffer("edges", torch.eye(3).to_sparse())
    average = ModelAverage(model, 0.5, 0)
    held = average.averaged_model
    model.state["stage"] = 1
    train(model, 1, after=average.update_average)
    assert held.state_dict()["_extra_state"] == {"stage": 1}
    assert_same(average.averaged_state_dict()["edges"].to_dense(), torch.eye(3))


def test_a_buffer_that_is_added_later():
    average = ModelAverage(plain_mlp(), 0.5, 0)
    train(average, 2, after=average.update_average)
    before = average.averaged_state_dict()
    average.module[0].register_buffer("seen", torch.zeros(1))
    assert_same(average.averaged_state_dict(), {**before, "0.seen": torch.zeros(1)})
    average.module[0].seen += 1
    average.update_average()
    assert average.averaged_model[0].seen == average.state_dict()["averages.0.seen"] == 0.5


def test_torchs_hook_before_it_has_run():
    model = plain_mlp(100)
    for layer in model[::2]:
        nn.utils.spectral_norm(layer)
    average = ModelAverage(model, 0.999, 0)
    train(model, 50, after=average.update_average)
    assert all(0.95 < sigma(layer.weight) < 1.02 for layer in average.averaged_model[::2])


class Scaling:
    """A hook that behaves as imaginaire's equalized learning rate."""

    weight_name = "weight"

    def __init__(self, layer, spectral):
        self.target = "weight_orig" if spectral else "weight"
        if spectral:
            nn.utils.spectral_norm(layer)
        for name, old, scale in (("weight", self.target, 0.5), ("bias", "bias", 2.0)):
            parameter = getattr(layer, old)
            delattr(layer, old)
            layer.register_parameter(f"{name}_ori", parameter)
            layer.register_buffer(f"{name}_scale", torch.tensor(scale))
        layer.register_forward_pre_hook(self, prepend=True)
        self(layer, ())

    def __call__(self, layer, _):
        setattr(layer, self.target, layer.weight_ori * layer.weight_scale)
        layer.bias = layer.bias_ori * layer.bias_scale


@pytest.mark.parametrize("spectral", [False, True])
def test_imaginaires_scaling_hook(spectral):
    layer = nn.Linear(10, 3)
    Scaling(layer, spectral)
    layer(X)
    average, outputs = ModelAverage(layer, 0.5, 0), [layer.eval()(X)]
    train(layer.train(), 1, after=average.update_average)
    outputs.append(layer.eval()(X))
    folded, mean = fold(layer), sum(outputs) / 2
    assert list(folded.state_dict()) == ["weight", "bias"]
    torch.testing.assert_close([folded(X), average.averaged_model(X)], [outputs[1], mean])
    with average.swapped():
        torch.testing.assert_close(layer(X), mean)
    theirs = {
        **folded.state_dict(),
        "weight_scale": layer.weight_scale,
        "bias_scale": layer.bias_scale,
    }
    state = nn.ModuleDict({"module": layer}).state_dict()
    state.update({f"averaged_model.{key}": value for key, value in theirs.items()})
    state["num_updates_tracked"] = torch.tensor(5)
    average.load_state_dict(state)
    torch.testing.assert_close(average.averaged_model(X), outputs[1])
    average.load_average({"weight": torch.eye(3, 10) / 2, "bias": torch.ones(3)})
    average.copy_to_model()
    torch.testing.assert_close(layer(X), X[:, :3] / 2 + 1)


@pytest.mark.parametrize("how", ["load", "load a part", "load the average", "initialise"])
@pytest.mark.parametrize("stepped", [False, True])
def test_the_average_starts_from_the_weights_that_training_starts_from(how, stepped):
    model, other = (mlp(seed=seed).append(nn.BatchNorm1d(3)) for seed in (0, 1))
    other(X)
    average = ModelAverage(model, 0.999, 0)
    if how == "load":
        model.load_state_dict(other.state_dict())
    elif how == "load a part":
        model[2].load_state_dict(other[2].state_dict())
    elif how == "load the average":
        average.load_state_dict(ModelAverage(other, 0.999, 0).state_dict())
    else:
        stepped = True  # without a step, a write cannot be told from training
        nn.init.orthogonal_(model[2].weight)
    expected = ModelAverage(model, 0.999, 0)
    train(model, int(stepped))
    average.update_average(), expected.update_average()
    torch.testing.assert_close(average.averaged_state_dict(), expected.averaged_state_dict())
    assert not any(layer._load_state_dict_post_hooks for layer in model[::2])


def test_a_model_that_waits_for_its_first_update_pickles_without_us():
    model = plain_mlp()
    average, file = ModelAverage(model), io.BytesIO()
    assert b"normparam" not in pickle.dumps(model)
    torch.save(average.averaged_model, file)
    for twin in (pickle.loads(pickle.dumps(model)), copy.deepcopy(average.averaged_model)):
        twin.load_state_dict(plain_mlp(seed=1).state_dict())
    assert_same(average.state_dict()["averages.0.bias"][0], model[0].bias)
    del average
    gc.collect()
    assert not model[0]._load_state_dict_post_hooks


@needs_torchscript
def test_a_scripted_model():
    average = ModelAverage(torch.jit.script(plain_mlp()), 0.5, 0)
    expected = ModelAverage(plain_mlp(), 0.5, 0)
    for each in (average, expected):
        train(each, 2, after=each.update_average)
    torch.testing.assert_close(average.averaged_model(X), expected.averaged_model(X))
    assert_same(torch.jit.script(expected.averaged_model)(X), expected.averaged_model(X))
