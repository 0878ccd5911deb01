"""Each private behaviour of torch that `normparam._torch` leans on, and the layout's own rules."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.utils import parametrize

import normparam
from normparam._torch import chains, layer_class, runtime

PACKAGE = Path(normparam.__file__).parent


def test_registration_calls_train_first_and_adds_the_chain_last():
    layer, events = nn.Linear(2, 2), []

    class Spy(nn.Identity):
        def train(self, mode=True):
            events.append((chains.registration(1), type(layer)))

    def hook(parent, name, child):
        if isinstance(child, parametrize.ParametrizationList):
            events.append((chains.registration(6), "weight" in vars(type(layer))))

    spy = Spy()
    with register_module_module_registration_hook(hook):
        parametrize.register_parametrization(layer, "weight", spy)
    assert events == [((layer, "weight", spy), nn.Linear), ((layer, "weight", spy), True)]


def test_removal_deletes_the_property_then_registers_the_tensor():
    assert layer_class.supported()


def test_cached_is_visible_and_is_emptied():
    with parametrize.cached():
        assert chains.caching()
        parametrize._cache["key"] = 1
    assert not chains.caching()
    assert not parametrize._cache


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_an_rnn_computes_with_its_flat_weight_list(kind):
    rnn = kind(2, 2)
    rnn._update_flat_weights = lambda: None
    rnn._flat_weights = [torch.zeros_like(weight) for weight in rnn._flat_weights]
    assert not rnn(torch.ones(3, 2))[0].any()


def test_an_optimizers_own_hooks_run_before_the_global_ones():
    optimizer, order = torch.optim.SGD([torch.ones(1)], 1), []
    optimizer.register_step_post_hook(lambda *_: order.append("own"))
    from torch.optim.optimizer import register_optimizer_step_post_hook

    with register_optimizer_step_post_hook(lambda *_: order.append("global")):
        optimizer.step()
    assert order == ["own", "global"]


def test_after_backward_waits_for_every_gradient():
    first, second = (torch.ones(1, requires_grad=True) for _ in range(2))
    seen = []
    for tensor in (first, second):
        check = lambda: seen.append(first.grad is not None and second.grad is not None)  # noqa: E731
        runtime.on_accumulate(tensor, lambda _, check=check: runtime.after_backward(check))
    (first * second).sum().backward()
    assert seen == [True, True]


def under_forward_ad(function, x):
    with forward_ad.dual_level():
        function(x)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (lambda f, x: f(x), True),
        (lambda f, x: torch.vmap(f)(x), False),
        (lambda f, x: torch.func.grad(f)(x), False),
        (lambda f, x: make_fx(f)(x), False),
        (lambda f, x: torch.jit.trace(f, x, check_trace=False), False),
        (under_forward_ad, False),
    ],
)
def test_is_concrete_sees_every_observer(run, expected):
    seen = []

    def function(x):
        seen.append(runtime.is_concrete(x))
        return x.sum()

    run(function, torch.ones(2))
    assert seen == [expected]


LEVELS = [
    "_torch",
    "functional",
    "layers",
    "checkpoints",
    "spectral",
    "averaging",
    "diagnostics",
    "cli",
]


@pytest.mark.parametrize("folder", LEVELS)
def test_imports_run_downwards(folder):
    allowed = {folder} if folder in ("functional", "layers") else LEVELS[: LEVELS.index(folder) + 1]
    for path in (PACKAGE / folder).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("normparam."):
                assert node.module.split(".")[1] in allowed, path


def test_torchs_private_names_stay_in_one_package():
    private = re.compile(r"torch(\.\w+)*\._[a-zA-Z]|_flat_weight|\._(modules|parameters|buffers)\b")
    outside = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "_torch"]
    assert [path.name for path in outside if private.search(path.read_text())] == []
