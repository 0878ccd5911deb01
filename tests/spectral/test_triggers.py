"""State advances once for each move of the weight, however the weight is moved."""

import copy
import gc
import io
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from oracles import assert_same, batch, link, loss_of, mlp, raw, sigma, snapshot, train, worst
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.parametrize import register_parametrization

from benchmarks.loops import LOOPS, peak_norm
from normparam import SN, ScaledLR, advance, apply_spectral_norm, remove_spectral_norm
from normparam.functional import power_step


def by_hand(model, steps, start=0):
    for step in range(start, start + steps):
        model.zero_grad()
        loss_of(model, step).backward()
        for parameter in model.parameters():
            parameter.data.sub_(0.05 * parameter.grad)


def reloaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def torchs(model):
    for layer in model[::2]:
        parametrizations.spectral_norm(layer)


@pytest.mark.parametrize(
    ("loop", "bound"), [("hand-written SGD", 1.10), ("LBFGS", 1.001), ("master weights", 1.045)]
)
def test_the_true_norm_stays_within_a_bound_that_torchs_exceeds(loop, bound):
    assert peak_norm(LOOPS[loop], apply_spectral_norm) < bound < peak_norm(LOOPS[loop], torchs)


@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_and_would_not_without_the_triggers(loop):
    assert peak_norm(loop, lambda model: apply_spectral_norm(model, auto_advance=False)) > 1.5


class Nested(torch.optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.SGD(p, 0.1),
        lambda p: torch.optim.Adam(p, 0.01, fused=True),
        lambda p: torch.optim.SGD([torch.ones(1)], 1) and Nested(p, 0.1),
    ],
    ids=["plain", "fused", "nested"],
)
@pytest.mark.parametrize("iterations", [1, 3])
def test_one_optimizer_step_is_one_advance(make, iterations):
    model = mlp(80, n_power_iterations=iterations)
    expected = link(model[2]).vectors.clone()
    train(model, 1, make(model.parameters()))
    for _ in range(iterations):
        expected = power_step(raw(model[2]), expected)
    torch.testing.assert_close(link(model[2]).vectors, expected, atol=1e-4, rtol=0)


def test_layers_of_many_shapes_advance_together_as_they_would_alone():
    shapes = [(70, 90), (70, 90), (300, 200), (9, 30), (50, 20), (900, 40), (1, 5), (3, 3)]
    layers = nn.ModuleList(nn.Linear(*shape) for shape in shapes)
    apply_spectral_norm(layers)
    expected = [link(layers[0]).vectors.clone()]  # this one does not move
    for layer in layers[1:]:
        raw(layer).data.add_(0.01 * torch.randn_like(raw(layer)))
        expected.append(power_step(raw(layer), link(layer).vectors))
    advance(layers)
    torch.testing.assert_close([link(m).vectors for m in layers], expected, atol=1e-3, rtol=0)


def test_nothing_advances_while_the_weight_is_still():
    model = mlp()
    train(model, 3)
    before = snapshot(model)
    train(model, 2, torch.optim.SGD(model.parameters(), 0.0))
    for step in range(3):
        loss_of(model, step).backward()
    advance(model)
    assert_same(snapshot(model), before)


def test_a_move_that_keeps_both_norms_is_seen():
    layer = register_parametrization(nn.Linear(6, 6), "weight", SN())
    layer.weight = torch.diag(torch.tensor([1.0, 0.6, 0.6, 0.6, 0.6, 0.0]))
    raw(layer).data[1:5, 1:5] = 0.3
    advance(layer)
    assert sigma(layer.weight) == pytest.approx(1, abs=1e-4)


def test_an_optimizer_advances_only_its_own_layers_as_they_are_added():
    model = mlp()
    optimizer = train(model, 1, torch.optim.SGD(model[0].parameters(), 0.1))
    raw(model[2]).data.normal_()
    before = link(model[2]).vectors.clone()
    optimizer.step()
    assert torch.equal(link(model[2]).vectors, before)
    optimizer.add_param_group({"params": model[2].parameters()})
    optimizer.step()
    assert not torch.equal(link(model[2]).vectors, before)


def assigned(model):
    model.load_state_dict(snapshot(model), assign=True)
    return model


def from_meta(model):
    with torch.device("meta"):
        empty = mlp()
    empty.to_empty(device="cpu").load_state_dict(model.state_dict())
    return empty


def swapped_tensors(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return model.double().float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize(
    "remake",
    [
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: copy.deepcopy(model.requires_grad_(False)).requires_grad_(),
        lambda model: model.double().float(),
        assigned,
        from_meta,
        swapped_tensors,
    ],
)
@pytest.mark.parametrize("run", [by_hand, train])
def test_triggers_survive_new_parameter_objects(remake, run):
    expected, model = mlp(), remake(mlp())
    run(expected, 5)
    run(model, 5)
    assert not torch.equal(link(model[2]).vectors, link(mlp()[2]).vectors)
    assert_same(snapshot(model), snapshot(expected))


def test_resuming_is_bit_exact():
    whole, first, second = mlp(), mlp(), mlp(seed=1)
    train(whole, 12)
    saved = reloaded([train(first, 6).state_dict(), first.state_dict()])
    optimizer = train(second, 2)
    optimizer.load_state_dict(saved[0])
    second.load_state_dict(saved[1])
    train(second, 6, optimizer, start=6)
    assert_same(snapshot(second), snapshot(whole))


def test_resuming_hand_written_sgd_is_bit_exact():
    whole, first, second = mlp(), mlp(), mlp(seed=1)
    by_hand(whole, 12)
    by_hand(first, 6)
    train(second, 1)
    second.load_state_dict(reloaded(first.state_dict()))
    by_hand(second, 6, start=6)
    assert_same(snapshot(second), snapshot(whole))


@pytest.mark.parametrize("traceless", [False, True])
def test_moves_by_hand_are_noticed_after_an_optimizer_has_been_dropped(traceless):
    model = mlp()
    train(model, 3)
    for step in range(40):
        model.zero_grad()
        loss_of(model, step).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                (parameter.data if traceless else parameter).sub_(0.05 * parameter.grad)
    loss_of(model, 0).backward()
    assert worst(model) < 1.001


def test_a_write_between_two_accumulated_passes_is_noticed():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(3):
        loss_of(model, 0).backward()
        if step == 2:
            nn.init.normal_(raw(model[2]))
        loss_of(model, 1).backward()
        assert worst(model) < 1.001
        optimizer.step()


def test_a_loop_of_autograd_grad_is_followed():
    def peak(model):
        found = 0
        for step in range(60):
            parameters = list(model.parameters())
            gradients = torch.autograd.grad(loss_of(model, step), parameters)
            found = max(found, worst(model))
            with torch.no_grad():
                for parameter, gradient in zip(parameters, gradients, strict=True):
                    parameter -= 0.05 * gradient
        return found

    assert peak(mlp()) < 1.001 < 1.02 < peak(mlp(auto_advance=False))


@pytest.mark.parametrize("name", ["train", "step", "from_pretrained", "forward", "wrapper"])
def test_a_users_function_is_not_taken_for_one_of_torchs(name):
    model = mlp(learnable=True)
    optimizer, before = train(model, 3), snapshot(model)
    scope = {"torch": torch, "weakref": weakref}
    code = f"""
def {name}(self, optimizer, mode=True):
    logits = torch.ones(3)
    ref = weakref.ref(logits)
    self.eval()
    optimizer.step()
    del logits
    return ref() is None
"""
    exec(code, scope)
    optimizer.zero_grad()
    assert scope[name](model, optimizer)
    assert_same(snapshot(model), before)


def test_a_replaced_list_of_parameters_is_followed():
    model = mlp()
    optimizer = train(model, 1, torch.optim.SGD(model[0].parameters(), 0.1))
    optimizer.param_groups[0]["params"] = list(model[2].parameters())
    raw(model[2]).data.normal_()
    optimizer.step()
    assert sigma(model[2].weight) == pytest.approx(1, abs=1e-3)


def test_an_advance_between_two_backward_passes_leaves_the_second_graph_valid():
    model = mlp()
    by_hand(model, 2)
    first, second = loss_of(model, 0), loss_of(model, 0)
    before = link(model[2]).vectors.clone()
    expected = torch.autograd.grad(first, raw(model[2]))
    assert not torch.equal(link(model[2]).vectors, before)
    assert_same(torch.autograd.grad(second, raw(model[2])), expected)


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.mT


OTHERS = {
    "user's": lambda layer: register_parametrization(layer, "weight", Symmetric()),
    "weight norm": parametrizations.weight_norm,
    "scaled": lambda layer: register_parametrization(layer, "weight", ScaledLR(3.0)),
}


@pytest.mark.parametrize("other", OTHERS.values(), ids=OTHERS)
@pytest.mark.parametrize("unsafe", [False, True])
@pytest.mark.parametrize("run", [by_hand, train])
def test_second_in_a_list(other, unsafe, run):
    model = mlp(exclude="2")
    other(model[2])
    register_parametrization(model[2], "weight", SN(), unsafe=unsafe)
    assert sigma(model[2].weight) == pytest.approx(1, abs=1e-4)
    run(model, 40)
    if run is by_hand:
        loss_of(model, 0).backward()  # which is where the last move is noticed
    assert worst(model) < 1.01


def test_first_in_a_list():
    model = mlp()
    register_parametrization(model[2], "weight", Symmetric())
    train(model, 40)
    torch.testing.assert_close(
        model[2].weight, Symmetric()(raw(model[2])) / sigma(raw(model[2])), atol=1e-4, rtol=0
    )


def test_removal_takes_the_gradient_hook_away():
    layer = mlp()[0]
    assert raw(layer)._backward_hooks
    assert not remove_spectral_norm(layer).weight._backward_hooks


def test_another_optimizers_arguments_are_left_alone():
    class Echo(torch.optim.SGD):
        def step(self, argument):
            return argument

    model = mlp()
    assert Echo(model.parameters(), 1).step(model) is model
    assert Echo([torch.ones(1)], 1).step(print) is print


def test_a_dropped_model_is_freed_without_the_collector():
    train(mlp(), 1)  # the first optimizer imports the compiler, and that import keeps its frames
    gc.disable()
    try:
        model = mlp()
        optimizer = train(model, 2)
        by_hand(model, 2)
        model(batch(0)[0])
        refs = [weakref.ref(thing) for thing in (*model.modules(), raw(model[0]), optimizer)]
        del model, optimizer
        assert [ref() for ref in refs] == [None] * len(refs)
    finally:
        gc.enable()


def test_importing_installs_no_hook_and_needs_only_torch(tmp_path):
    """In a fresh process; where unpickling then has to install the hooks itself."""
    torch.save(mlp(), tmp_path / "model.pt")
    code = """
import sys, torch
before = set(sys.modules)
import normparam
added = {name.split(".")[0] for name in set(sys.modules) - before}
assert added - set(sys.stdlib_module_names) <= {"normparam", "torch"}, added
tables = [t for m in ("torch.optim.optimizer", "torch.nn.modules.module")
          for n, t in vars(sys.modules[m]).items() if n.startswith("_global") and "hooks" in n]
assert len(tables) > 5 and not any(tables)
model = torch.load(sys.argv[1], weights_only=False)
vectors = model[2].parametrizations.weight[0].vectors.clone()
model(torch.ones(1, 10)).sum().backward()
torch.optim.SGD(model.parameters(), 1).step()
assert not torch.equal(model[2].parametrizations.weight[0].vectors, vectors)
"""
    result = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "model.pt"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
