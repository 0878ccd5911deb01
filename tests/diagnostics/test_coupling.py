"""Linear layers bounded together, against the slopes that a search finds."""

import itertools
import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import sigma
from standins import Tape
from torch import nn

from normparam import lipschitz_bound


class Lambda(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x):
        return self.function(x) if self.inner is None else self.function(x, self.inner)


def batch_norm(width):
    norm = nn.BatchNorm1d(width)
    norm.weight.data.normal_()
    return norm


RISING = [nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.LeakyReLU(2.0), nn.ELU(), nn.SELU(), nn.Softplus()]
OTHERS = [Lambda(torch.abs), Lambda(lambda x: x.sort().values), nn.GELU(), nn.LeakyReLU(-1.0)]
OTHERS += [nn.PReLU(init=-1.0), nn.ELU(-1.0), Lambda(lambda x: x.flip(-1)), Lambda(torch.sin)]
OTHERS += [Lambda(lambda x: x.T.reshape(x.shape)), Lambda(lambda x: (x + 1).clone()), nn.Dropout()]


@st.composite
def chains(draw, width, nested=False):
    layers, now = [], width
    for _ in range(draw(st.integers(1, 3))):
        after = draw(st.integers(1, 4))
        layers += [nn.Linear(now, after), *[batch_norm(after)] * (draw(st.integers(0, 3)) == 0)]
        layers += draw(st.lists(st.sampled_from(RISING + OTHERS), min_size=1, max_size=2))
        if not nested and draw(st.integers(0, 2)) == 0:
            layers.append(Lambda(lambda x, inner: x + inner(x), draw(chains(after, True))))
        now = after
    return nn.Sequential(*layers, nn.Linear(now, width))


def steepest(model, shape):
    """The largest Jacobian norm at many points, at several scales."""
    points = torch.randn(1500, *shape) * torch.logspace(-1, 1.5, 1500)[:, None, None]
    jacobians = torch.vmap(torch.func.jacfwd(model))(points.double())
    return float(torch.linalg.svdvals(jacobians.flatten(3).flatten(1, 2)).max().detach())


@settings(max_examples=settings().max_examples // 2)
@given(st.data(), st.integers(0, 999))
def test_the_bound_is_never_under_a_slope(data, seed):
    torch.manual_seed(seed)
    width = data.draw(st.integers(1, 3))
    model = data.draw(chains(width)).double().eval()
    assert steepest(model, (2, width)) <= lipschitz_bound(model, torch.ones(2, width).double())


@pytest.mark.parametrize("activation", RISING + OTHERS)
def test_two_paths_that_cancel_only_while_the_slopes_agree(activation):
    """f(x) - f(x + 1), which a wrong rule would bound by 1 where f's slope is -1 and then 1."""
    first, last = nn.Linear(1, 2), nn.Linear(2, 1)
    first.weight.data[:], first.bias.data[:] = 1, torch.tensor([-1.0, 1.0])
    last.weight.data[:] = torch.tensor([1.0, -1.0])
    model = nn.Sequential(first, activation, last).double().eval()
    bound = lipschitz_bound(model, torch.ones(2, 1).double())
    assert steepest(model, (2, 1)) <= bound
    if isinstance(activation, nn.ReLU):
        assert bound == pytest.approx(math.sqrt(2))  # the product of norms is 2


@pytest.mark.parametrize("sizes", [[2, 10, 30, 20, 2], [20] * 11])
def test_it_is_the_papers_bound(sizes):
    """The first sizes, and the positive weights, are those of LipSDP's sample network."""
    layers = [nn.Linear(*pair).double() for pair in itertools.pairwise(sizes)]
    for layer in layers * (sizes[0] == 2):
        nn.init.uniform_(layer.weight, 0, 0.5)
    metric = np.eye(sizes[0])
    for weight in (layer.weight.detach().numpy() for layer in layers):
        image = weight @ np.linalg.solve(metric, weight.T)
        top = np.linalg.eigvalsh(image)[-1]
        metric = 2 / top * np.eye(len(image)) - image / top**2
    model = nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])
    bound = lipschitz_bound(model, torch.ones(1, sizes[0]).double())
    assert bound == pytest.approx(math.sqrt(top), rel=1e-7)
    assert bound < math.prod(sigma(layer.weight) for layer in layers)


@pytest.mark.parametrize("width", [300, 4100])
@pytest.mark.parametrize("between", [nn.Identity, nn.Tanh, batch_norm])
def test_the_cost_follows_the_rank_and_not_the_width(width, between):
    layers = nn.Linear(6, width), nn.ReLU(), between(*[width] * (between is not nn.Tanh))
    model = nn.Sequential(*layers, nn.Linear(width, 3)).eval()
    with Tape() as graph:
        bound = lipschitz_bound(model, torch.ones(2, 6))
    solved = [args[0] for func, args, *_ in graph.tape if re.search("_(eigh|svd|qr)", func.name())]
    assert max(min(matrix.shape) for matrix in solved) == 6
    halves = (model[0], torch.ones(2, 6)), (model[1:], torch.ones(2, width))
    assert bound < 0.9 * math.prod(lipschitz_bound(*half) for half in halves)
