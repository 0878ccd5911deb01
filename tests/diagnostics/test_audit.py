import random
import types
import warnings
from unittest import mock

import pytest
import torch
from oracles import assert_same, mlp, normed, raw, sigma, snapshot
from torch import nn
from torch.nn.utils import parametrizations, prune
from versions import needs_torchscript

from normparam import apply_spectral_norm, audit

X = torch.ones(4, 3)
OUTSIDE = {}


class Net(nn.Module):
    """A layer whose construction and forward are given as functions."""

    def __init__(self, setup, run):
        super().__init__()
        self.fc, self.spare, self.run = nn.Linear(3, 3), nn.Linear(3, 3), run
        self.register_buffer("u", torch.ones(3))
        for name, value in setup(self).items():
            setattr(self, name, value)

    def inner(self, x):
        return self.fc(x)

    def forward(self, x):
        result = self.run(self, x)
        return result if isinstance(result, torch.Tensor) else x


def nothing(_):
    return {}


BROKEN = {
    "rebound buffer": (nothing, lambda m, x: setattr(m, "u", x.mean(0)), "u", "rebound"),
    "rebound data": (nothing, lambda m, x: setattr(m.u, "data", x.mean(0)), "u", "rebound"),
    "counter": (lambda m: {"n": 0}, lambda m, x: setattr(m, "n", m.n + 1), "n", "rebound"),
    "only in training": (
        nothing,
        lambda m, x: m.training and setattr(m, "u", x[0]),
        "u",
        "rebound",
    ),
    "plain tensor": (
        lambda m: {"t": torch.ones(3)},
        lambda m, x: x * m.t.exp(),
        "t",
        "register_buffer",
    ),
    "cast, not moved": (
        lambda m: {"t": torch.ones(3)},
        lambda m, x: x * m.t.to(x.dtype),
        "t",
        "device",
    ),
    "tensor in a list": (
        lambda m: {"t": [X[0], X[1]]},
        lambda m, x: x + m.t[1],
        "t[1]",
        "ParameterList",
    ),
    "tensor in a dict": (
        lambda m: {"t": {"a": X[0]}},
        lambda m, x: x + m.t["a"],
        "t['a']",
        "device",
    ),
    "plain list": (lambda m: {"a": [m.fc], "b": [m.fc]}, lambda m, x: m.b[0](x), "b", "ModuleList"),
    "unregistered": (
        lambda m: {"b": [nn.BatchNorm1d(3)]},
        lambda m, x: m.b[0](x),
        "b",
        "ModuleList",
    ),
    "helper": (
        lambda m: {"h": types.SimpleNamespace(f=m.fc)},
        lambda m, x: m.h.f(x),
        "h",
        "original block.fc",
    ),
    "closure": (lambda m: {"f": lambda x: m.fc(x)}, lambda m, x: m.f(x), "f", "original"),
    "bound method": (lambda m: {"f": m.inner}, lambda m, x: m.f(x), "f", "original"),
    "global": (
        lambda m: OUTSIDE.update(f=m.fc) or {},
        lambda m, x: OUTSIDE["f"](x),
        "fc",
        "original",
    ),
    "shared list": (lambda m: {"log": []}, lambda m, x: m.log.append(x), "log", "race"),
    "parameters()": (nothing, lambda m, x: x.to(next(m.parameters()).device), "", "parameters"),
}


@pytest.mark.parametrize(("setup", "run", "path", "fix"), BROKEN.values(), ids=BROKEN)
@pytest.mark.parametrize("training", [True, False])
def test_each_pattern_is_named_with_its_fix(setup, run, path, fix, training):
    model = nn.Sequential()
    model.block = Net(setup, run)
    report = audit(model.train(training), X)
    assert not report.ok
    assert [finding.path for finding in report.findings] == [f"block.{path}".rstrip(".")]
    assert fix in report.findings[0].message
    assert report.findings[0].message in str(report)


FINE = {
    "never used": (lambda m: {"a": [m.fc], "t": torch.ones(3)}, lambda m, x: m.fc(x)),
    "moved": (lambda m: {"t": torch.ones(9)}, lambda m, x: x * m.t[:3].to(x.device)),
    "only its shape": (lambda m: {"t": torch.ones(3)}, lambda m, x: x * len(m.t) * m.t.shape[0]),
    "scalar": (lambda m: {"t": torch.tensor(2.0)}, lambda m, x: x * m.t),
    "in place": (nothing, lambda m, x: m.u.copy_(x.mean(0))),
    "no weights": (lambda m: {"a": [nn.ReLU()]}, lambda m, x: m.a[0](x)),
    "scripted": pytest.param(
        lambda m: {"s": torch.jit.script(nn.BatchNorm1d(3))},
        lambda m, x: m.s(x),
        marks=needs_torchscript,
    ),
}


@pytest.mark.parametrize(("setup", "run"), FINE.values(), ids=FINE)
def test_harmless_look_alikes_pass(setup, run):
    assert audit(Net(setup, run), X).findings == []


def stock_layers():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        return [
            nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.Dropout(), nn.PReLU()),
            nn.InstanceNorm1d(3, track_running_stats=True),
            nn.LSTM(4, 4, 2, bidirectional=True),
            nn.GRU(4, 4),
            nn.TransformerEncoder(encoder, 2),
            nn.utils.spectral_norm(nn.Linear(4, 4)),
            nn.utils.weight_norm(nn.Linear(4, 4)),
            parametrizations.spectral_norm(nn.RNN(4, 4), "weight_hh_l0"),
            parametrizations.orthogonal(nn.Linear(4, 4)),
            prune.l1_unstructured(nn.Linear(4, 4), "weight", 3),
            nn.DataParallel(normed(nn.LSTM(4, 4), "weight_hh_l0")),
            normed(nn.Linear(4, 4), learnable=True),
        ]


@pytest.mark.parametrize("layer", stock_layers(), ids=lambda layer: type(layer).__name__)
def test_stock_layers_and_ours_raise_no_finding(layer):
    before = snapshot(layer)
    assert audit(layer, torch.randn(2, 3, 4)).findings == []
    assert_same(snapshot(layer), before)


def test_a_derived_weight_cached_on_an_rnn_and_a_compiled_part():
    rnn = nn.utils.spectral_norm(nn.LSTM(3, 3), "weight_hh_l0")
    model = nn.Sequential(torch.compile(nn.Linear(3, 3), backend="eager"), rnn)
    assert [finding.path for finding in audit(model, X).findings] == ["0", "1.weight_hh_l0"]


def test_the_model_the_input_and_the_generators_are_untouched():
    def run(m, x):
        m.log.append(random.random())
        m.t.add_(1)
        m.me[0].count = 5
        return m.norms[0](x.mul_(torch.rand(3)))

    def setup(m):
        norm = nn.BatchNorm1d(3)
        return {"norm": norm, "norms": [norm], "log": [], "t": torch.zeros(2), "me": [m]}

    model, x = Net(setup, run).eval(), torch.randn(4, 3)
    before = (snapshot(model), x.clone(), torch.get_rng_state())
    python_state = random.getstate()
    assert not audit(model, x).ok
    assert_same((snapshot(model), x, torch.get_rng_state()), before)
    assert (model.log, model.t.tolist(), hasattr(model, "count")) == ([], [0, 0], False)
    assert random.getstate() == python_state
    assert not any(module.training for module in model.modules())


def test_the_models_own_error_is_raised():
    with pytest.raises(RuntimeError, match="shapes"):
        audit(nn.Linear(5, 5), X)
    with pytest.raises(ValueError, match="lazy"):
        audit(nn.LazyLinear(5), X)


def test_layers_list_true_norms_and_staleness():
    model = mlp(64, target=2.0, auto_advance=False)
    raw(model[2]).data.normal_()
    report = audit(model, torch.ones(2, 10))
    assert [layer.norm for layer in report.layers] == pytest.approx(
        [sigma(m.weight) for m in model[::2]]
    )
    assert [(layer.path, layer.stale) for layer in report.layers] == [
        ("0.weight", False),
        ("2.weight", True),
        ("4.weight", False),
    ]
    assert "advance" in report.findings[0].message


def test_the_plot_sets_the_bound_beside_the_steepest_slope(tmp_path):
    model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 4))
    apply_spectral_norm(model)
    spectra, bounds = audit(model, torch.ones(1, 6)).plot(tmp_path / "audit.png").axes
    assert [line.get_ydata()[0] for line in spectra.lines] == pytest.approx([1, 1])
    expected = [sigma(model[1].weight @ model[0].weight)] * 2
    assert [bar.get_height() for bar in bounds.patches] == pytest.approx(expected, rel=1e-3)
    assert (tmp_path / "audit.png").read_bytes().startswith(b"\x89PNG")
    unbounded = audit(model.append(nn.LayerNorm(4)), torch.ones(1, 6)).plot().axes[1]
    assert "layer_norm" in unbounded.texts[0].get_text()


def test_a_fault_of_the_audit_itself_is_not_taken_for_a_clean_result():
    from normparam.diagnostics import replica

    real = replica.replicate

    def failing_in_eval(model, copy):
        return real(model, copy) if model.training else 1 / 0

    with (
        mock.patch.object(replica, "replicate", failing_in_eval),
        pytest.raises(ZeroDivisionError),
    ):
        audit(nn.Linear(2, 2), torch.ones(1, 2))
