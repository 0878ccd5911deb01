import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kinds import build, images
from oracles import assert_same, operator_norm, sigma, snapshot
from torch import nn
from torch.nn import functional as F

from normparam import lipschitz_bound

SHAPE = (1, 2, 4, 4)


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def batch_norm():
    norm = nn.BatchNorm2d(2)
    norm.weight.data.normal_()
    norm.running_var.uniform_(0.1, 2)
    return norm


def aliased(x):
    y = x.clone()
    y.view(-1).mul_(3)
    return y


ACTIVATIONS = [
    *(
        nn.ReLU(),
        nn.ReLU(True),
        nn.ReLU6(),
        nn.LeakyReLU(-2),
        nn.PReLU(2, 1.5),
        nn.ELU(2),
        nn.CELU(2),
    ),
    *(nn.SELU(), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Tanh(), nn.Sigmoid()),
    *(
        nn.Hardtanh(),
        nn.Hardsigmoid(),
        nn.Hardswish(),
        nn.Softplus(3),
        nn.LogSigmoid(),
    ),
    *(nn.Dropout(), nn.Dropout2d(), nn.Identity()),
]
# Each keeps SHAPE, and its bound should be its true constant.
EXACT = {
    "linear": lambda: nn.Linear(4, 4),
    "matmul": lambda: Apply(lambda x, fc: fc.weight @ x, nn.Linear(4, 4)),
    "addmm": lambda: Apply(
        lambda x, fc: torch.addmm(fc.bias, x.view(8, 4), fc.weight, alpha=2).view(SHAPE),
        nn.Linear(4, 4),
    ),
    "batch norm": batch_norm,
    "affine": lambda: Apply(lambda x: 1 - (x * torch.arange(4.0) + 2) / -5),
    "reshape": lambda: Apply(
        lambda x: x.permute(0, 3, 1, 2).flatten().flip(0).roll(1).reshape(SHAPE)
    ),
    "shuffle": lambda: nn.Sequential(nn.PixelUnshuffle(2), nn.PixelShuffle(2)),
    "pool": lambda: nn.Sequential(nn.AvgPool2d(2), nn.Upsample(scale_factor=2)),
    "mean": lambda: Apply(lambda x: x.mean((2, 3), keepdim=True).expand(SHAPE)),
    "broadcast": lambda: Apply(lambda x: x[:, :1, :1] + torch.zeros_like(x)),
    "sort": lambda: Apply(lambda x: x.sort(1).values),
    "in place": lambda: Apply(aliased),
}
LOOSE = {
    **{
        mode: lambda mode=mode: nn.Conv2d(2, 2, 3, padding=1, padding_mode=mode)
        for mode in ("zeros", "circular", "reflect", "replicate")
    },
    "same": lambda: nn.Conv2d(2, 2, 3, padding="same", dilation=2, groups=2),
    "down and up": lambda: nn.Sequential(
        nn.Conv2d(2, 3, 3, 2, 1), nn.ConvTranspose2d(3, 2, 3, 2, 1, 1)
    ),
    "max pool": lambda: nn.MaxPool2d(3, 1, 1),
    "dilated max pool": lambda: nn.MaxPool2d(2, 1, 1, 2),
    "adaptive": lambda: nn.Sequential(nn.AdaptiveMaxPool2d(3), nn.AdaptiveAvgPool2d(4)),
    "edge pool": lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
    "bilinear": lambda: nn.Sequential(nn.MaxPool2d(2), nn.Upsample(4, mode="bilinear")),
    "pad": lambda: Apply(
        lambda x: F.pad(F.pad(x, (2, 0, 0, 0), "replicate"), (0, -2, 1, -1), value=9)
    ),
    "index": lambda: Apply(lambda x: x[..., [0, 0, 0, 1]]),
    "softmax": lambda: nn.Softmax(1),
    "log softmax": lambda: nn.LogSoftmax(3),
    "max-min": lambda: Apply(
        lambda x: torch.cat([torch.maximum(*x.chunk(2, 1)), x.amin(1, True)], 1)
    ),
}


def steepest(model, scale=1.0, tries=6):
    """The largest Jacobian norm, and difference quotient, at some random points."""
    model = model.double().eval()
    run = lambda x: model(x.clone())  # noqa: E731
    points = scale * torch.randn(tries, *SHAPE, dtype=torch.float64)
    slopes = [
        sigma(torch.autograd.functional.jacobian(run, x, vectorize=True).reshape(-1, 32))
        for x in points
    ]
    return max(
        *slopes, ((run(points[0]) - run(points[1])).norm() / (points[0] - points[1]).norm()).item()
    )


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
def test_an_activations_bound_is_its_steepest_slope(activation):
    x = torch.linspace(-9, 9, 240_000, dtype=torch.float64).view(1, 2, -1, 1).requires_grad_()
    (slopes,) = torch.autograd.grad(activation.double().eval()(x.clone()).sum(), x)
    bound = lipschitz_bound(activation, torch.ones(SHAPE, dtype=torch.float64))
    assert bound * 0.999 <= slopes.abs().max() <= bound * (1 + 1e-7)


@pytest.mark.parametrize("name", [*EXACT, *LOOSE])
def test_each_operation(name):
    model = (EXACT | LOOSE)[name]()
    bound, found = lipschitz_bound(model, torch.ones(SHAPE)), steepest(model, 2, 20)
    assert found <= bound * (1 + 1e-12)
    assert found >= bound * (0.99999 if name in EXACT else 0.3)


def networks():
    leaves = st.sampled_from(
        [*EXACT.values(), *LOOSE.values(), *[lambda a=a: a for a in ACTIVATIONS]]
    )
    joins = st.sampled_from(
        [
            nn.Sequential,
            lambda f, g: Apply(lambda x, f, g: f(x.clone()) - 2 * g(x.clone()), f, g),
            lambda f, g: Apply(lambda x, f, g: g(x + f(x.clone())), f, g),
            lambda f, g: Apply(
                lambda x, f, g, h: h(torch.cat([f(x.clone()), g(x.clone())], 1)),
                f,
                g,
                nn.Conv2d(4, 2, 1),
            ),
        ]
    )

    def joined(parts):
        return st.builds(lambda join, f, g: lambda: join(f(), g()), joins, parts, parts)

    return st.recursive(leaves, joined, max_leaves=6)


@settings(max_examples=settings().max_examples // 2)
@given(networks(), st.integers(0, 99), st.sampled_from([0.1, 1, 5]))
def test_no_network_is_steeper_than_its_bound(make, seed, scale):
    torch.manual_seed(seed)
    model = make().float()
    assert steepest(model, scale) <= lipschitz_bound(model, torch.ones(SHAPE).double()) * (
        1 + 1e-12
    )


def test_a_certified_network_is_bounded_by_one_and_left_untouched():
    model = build("conv certified")
    model[3].parametrizations.weight.original.data.mul_(3)
    before = snapshot(model)
    bound = lipschitz_bound(model, images(0))
    assert bound < 1 + 1e-5
    assert bound == pytest.approx(operator_norm(model[0], (5, 5)) * sigma(model[3].weight), 1e-5)
    assert_same(snapshot(model), before)
    assert model.training


@pytest.mark.filterwarnings("error::FutureWarning")
def test_tracing_passes_on_none_of_torchs_own_deprecations():
    assert lipschitz_bound(nn.ReLU(), torch.ones(2)) == 1


def test_several_outputs_count_together():
    assert lipschitz_bound(Apply(lambda x: {"a": 3 * x, "b": (4 * x, None)}), torch.ones(2)) == 5


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.LayerNorm(4), "layer_norm"),
        (nn.BatchNorm2d(2, track_running_stats=False), "batch_norm"),
        (nn.Softplus(threshold=1), "softplus"),
        (nn.Hardshrink(), "(le|hardshrink)"),
        (Apply(lambda x: x * x), "mul"),
        (Apply(lambda x: x @ x), "matmul"),
        (Apply(lambda x: torch.ones(4) / x), "div"),
        (Apply(lambda x: x / 0), "div"),
        (Apply(lambda x: x.exp()), "exp"),
        (Apply(lambda x: x.long().float()), "to"),
        (Apply(lambda x: x.sort().indices.float()), "getitem"),
        (Apply(lambda x: x.view(torch.float16)), "view"),
        (Apply(lambda x: x.clamp(min=5 * x)), "clamp"),
        (Apply(F.dropout), "dropout"),
        (Apply(lambda x: x * torch.rand(4)), "rand"),
    ],
)
def test_an_operation_without_a_bound_is_named(layer, name):
    with pytest.raises(ValueError, match=rf"known for \w*{name}\w*, as it is used in 1\b"):
        lipschitz_bound(nn.Sequential(nn.Tanh(), layer), torch.ones(SHAPE))


def test_a_branch_on_values_and_an_integer_input_raise():
    with pytest.raises(ValueError, match="cannot be traced"):
        lipschitz_bound(Apply(lambda x: x if x.sum() > 0 else 9 * x), torch.ones(2))
    with pytest.raises(TypeError, match="floating-point"):
        lipschitz_bound(nn.Embedding(3, 3), torch.ones(2).long())


@pytest.mark.parametrize("joined", [False, True])
def test_a_critic_of_two_inputs(joined):
    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.both = nn.Linear(3, 1), nn.Linear(2, 1), nn.Linear(5, 1)

        def forward(self, state, action):
            if joined:
                return self.both(torch.cat([state, action], -1))
            return self.first(state) + self.second(action)

    critic, inputs = Critic(), (torch.randn(1, 3), torch.randn(1, 2))
    slope = torch.cat(torch.autograd.functional.jacobian(critic, inputs), -1).double().norm()
    assert slope <= lipschitz_bound(critic, inputs) <= (1.01 if joined else 2**0.5) * slope
