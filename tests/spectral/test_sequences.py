"""After each operation of a random sequence, the bound holds, or it raised and changed nothing."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_same, normed, sigma, snapshot
from torch import nn

from normparam import advance, fold, raw_weights

WIDTH = 72  # wider than a step solves outright


def applied(layer):
    with torch.no_grad():
        return layer(torch.eye(WIDTH))


def plain(norm):
    layer = nn.Linear(WIDTH, WIDTH, bias=False)
    layer.weight.data *= norm / sigma(layer.weight)
    return layer


class Run:
    """A trained layer, and a follower that no optimizer moves."""

    def __init__(self, options):
        torch.manual_seed(0)
        self.trained = normed(plain(2), **options)
        self.follower = normed(plain(3), **options).requires_grad_(False)
        self.optimizer = torch.optim.Adam(self.trained.parameters(), 1e-4)
        self.saved = snapshot(self.trained)
        self.step(None)

    def step(self, _):
        x = torch.randn(8, WIDTH)
        self.optimizer.zero_grad()
        (self.trained(x) - self.follower(x).roll(1, 1)).square().mean().backward()
        self.optimizer.step()

    def follow(self, share):
        for own, theirs in zip(self.follower.parameters(), self.trained.parameters(), strict=True):
            own.data.lerp_(theirs.data, share)

    def save(self, layer):
        self.saved = snapshot(layer)


def raw_write(_, layer):
    with raw_weights(layer):
        layer.weight.data[:3] = torch.randn(3, WIDTH)


def torchs(off):
    source = nn.utils.parametrizations.spectral_norm(plain(5)).eval()
    for _ in range(20):
        source.train()(torch.ones(WIDTH))
    source.parametrizations.weight[0]._u *= off
    return source.state_dict()


OPERATIONS = {
    "step": Run.step,
    "save": Run.save,
    "polyak": lambda run, _: run.follow(0.01),
    "hard copy": lambda run, _: run.follow(1.0),
    "load own": lambda run, layer: layer.load_state_dict(run.saved),
    "load small": lambda _, layer: layer.load_state_dict(plain(0.5).state_dict()),
    "load large": lambda _, layer: layer.load_state_dict(plain(4).state_dict()),
    "load torch's": lambda _, layer: layer.load_state_dict(torchs(1)),
    "load torch's, far off": lambda _, layer: layer.load_state_dict(torchs(0.3)),
    "initialise": lambda _, layer: nn.init.normal_(layer.weight),
    "initialise a part": lambda _, layer: nn.init.orthogonal_(layer.weight.data[:9], 5),
    "scale a part": lambda _, layer: layer.weight.data[:, 3].mul_(9),
    "add": lambda _, layer: layer.weight.data.add_(0.3),
    "copy a part": lambda _, layer: layer.weight.data[0].copy_(torch.ones(WIDTH)),
    "assign": lambda _, layer: setattr(layer, "weight", torch.randn(WIDTH, WIDTH)),
    "raw write": raw_write,
    "reset": lambda _, layer: layer.reset_parameters(),
    "eval": lambda _, layer: layer.eval(),
    "train": lambda _, layer: layer.train(),
    "advance": lambda _, layer: advance(layer),
    "use": lambda _, layer: applied(layer),
}


@pytest.mark.parametrize("options", [{}, {"clip": True}, {"method": "certified"}], ids=str)
@settings(max_examples=settings().max_examples // 3)
@given(st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), st.booleans()), max_size=12))
def test_the_bound_holds_or_nothing_changed(options, sequence):
    run, bound = Run(options), 1 if "method" in options else 1.02
    for name, is_trained in sequence:
        layer = run.trained if is_trained else run.follower
        before = copy.deepcopy([*layer.parameters(), layer.weight.detach()])
        try:
            OPERATIONS[name](run, layer)
        except RuntimeError:
            assert name.startswith(("load", "add", "copy a part"))
            assert name != "load own"
            assert_same([*layer.parameters(), layer.weight], before)
        for each in (run.trained, run.follower):
            # All but the last are reads, which leave the next operation any state that is stale.
            for weight in (each.weight, fold(each).weight, applied(copy.deepcopy(each))):
                assert sigma(weight) <= bound
