"""Each private behaviour of torch that `normparam._torch` leans on."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.utils import parametrize

from normparam._torch import layer_class, lists, runtime


def test_registration_calls_train_first_and_adds_the_list_last():
    layer, events = nn.Linear(2, 2), []

    class Spy(nn.Identity):
        def train(self, mode=True):
            events.append((lists.registration(), type(layer)))

    def hook(parent, name, child):
        if isinstance(child, parametrize.ParametrizationList):
            events.append((lists.registration(), "weight" in vars(type(layer))))

    spy = Spy()
    with register_module_module_registration_hook(hook):
        parametrize.register_parametrization(layer, "weight", spy)
    assert events == [((layer, "weight", spy), nn.Linear), ((layer, "weight", spy), True)]


def test_removal_deletes_the_property_then_registers_the_tensor():
    assert layer_class.supported()


def test_cached_is_visible_and_is_emptied():
    with parametrize.cached():
        assert lists.caching()
        parametrize._cache["key"] = 1
    assert not lists.caching()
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
def test_is_eager_sees_every_observer(run, expected):
    seen = []

    def function(x):
        seen.append(runtime.is_eager(x))
        return x.sum()

    run(function, torch.ones(2))
    assert seen == [expected]
