"""Other projects' layouts: written by torch and ema-pytorch themselves, or from their formulas."""

import copy
import warnings

import ema_pytorch
import pytest
import torch
from kinds import WRAPS
from oracles import assert_same, batch, link, mlp, normed, plain_mlp, raw, sigma, snapshot, train
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.parametrize import register_parametrization

from normparam import ModelAverage, ScaledLR, advance, apply_spectral_norm, fold
from normparam.checkpoints import convert_state_dict, detect, fold_state_dict, to_torch_layout

LAYERS = {
    "Linear": (lambda: nn.Linear(6, 30), "weight"),
    "Conv": (lambda: nn.Conv1d(6, 6, 3), "weight"),
    "ConvTranspose": (lambda: nn.ConvTranspose1d(6, 6, 3), "weight"),
    "LSTM": (lambda: nn.LSTM(6, 12), "weight_hh_l0"),
    "bias": (lambda: nn.Linear(6, 5), "bias"),
}
X = torch.randn(3, 6, 6, generator=torch.Generator().manual_seed(1))


def output(layer):
    result = layer(X)
    return result[0] if isinstance(result, tuple) else result


@pytest.fixture(params=["hook", "parametrization"])
def wrap(request):
    return WRAPS[request.param]


@pytest.fixture(params=LAYERS.values(), ids=LAYERS)
def legacy(request, wrap):
    """How to build the layer, its tensor's name, a checkpoint that torch trained, its outputs."""
    make, name = request.param
    layer = wrap(make(), name)
    optimizer = torch.optim.Adam(layer.parameters(), 0.005)
    for _ in range(8):
        optimizer.zero_grad()
        (output(layer) - 1).square().mean().backward()
        optimizer.step()
    return make, name, snapshot(layer), output(layer.eval()).detach()


def close(layer, expected):
    torch.testing.assert_close(output(layer), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("how", ["strict", "loose", "assign", "bare"])
def test_torchs_checkpoints_load_with_the_same_outputs(legacy, how):
    make, name, state, expected = legacy
    with torch.device("meta" if how == "assign" else "cpu"):
        layer = normed(make(), name)
    before = copy.deepcopy(state)
    result = layer.load_state_dict(
        dict(state) if how == "bare" else state, how != "loose", how == "assign"
    )
    assert result == ([], [])
    assert_same(state, before)
    close(layer.eval(), expected)
    advance(layer)
    close(fold(layer), expected)
    average = ModelAverage(layer, 0.5, 0)
    average.update_average()
    close(average.averaged_model, expected)
    again = normed(make(), name, block_size=3)
    again.load_state_dict(layer.state_dict())
    close(again, expected)


@pytest.mark.parametrize("options", [{"target": "current"}, {"clip": True, "learnable": True}])
def test_a_free_target_is_taken_from_the_checkpoint(legacy, options):
    make, name, state, expected = legacy
    layer = normed(make(), name, **options)
    layer.load_state_dict(state)
    advance(layer, converge=True)
    close(layer, expected)


def test_another_fixed_target_is_refused(legacy):
    make, name, state, _ = legacy
    with pytest.raises(RuntimeError, match=r'target=2\.0.*target="current"'):
        normed(make(), name, target=2.0).load_state_dict(state)


def test_folding_converting_and_leaving_again(legacy):
    make, name, state, expected = legacy
    plain, ours, theirs = make(), normed(make(), name), parametrizations.spectral_norm(make(), name)
    plain.load_state_dict(fold_state_dict(state, plain))
    converted = convert_state_dict(state, plain)
    assert converted.keys() == ours.state_dict().keys()
    ours.load_state_dict(converted)
    close(plain, expected)
    close(ours, expected)
    plain.load_state_dict(fold_state_dict(ours.state_dict()))
    close(plain, expected)
    if name != "bias":
        theirs.load_state_dict(to_torch_layout(ours.state_dict()))
        close(theirs.eval(), expected)


@pytest.mark.parametrize("release", ["step", "converge", "reset"])
@pytest.mark.parametrize("off", [1.1, -1.1])
def test_a_near_estimate_holds_until_released(release, off):
    source, layer = parametrizations.spectral_norm(nn.Linear(6, 30)), normed(nn.Linear(6, 30))
    link(source.eval())._u *= off
    layer.load_state_dict(source.state_dict())
    optimizer = torch.optim.SGD(layer.parameters(), 1e-4)
    optimizer.step()
    torch.testing.assert_close(output(layer), output(source))
    gradients = [
        torch.autograd.grad(output(layer).sum(), raw(layer), create_graph=g) for g in (False, True)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)
    if release == "step":
        raw(layer).grad = torch.randn(30, 6)
        optimizer.step()
    else:
        advance(layer, converge=True) if release == "converge" else layer.reset_parameters()
    torch.testing.assert_close(layer.weight, raw(layer) / sigma(raw(layer)))


def by_formula():
    """Each layout that torch no longer writes, with the weight and bias that it applies."""
    torch.manual_seed(0)
    w, b, u, v = torch.randn(4, 6, 3), torch.randn(4), torch.randn(4), torch.randn(18)
    m, half = w.flatten(1), torch.tensor(0.5)
    stepped = w / (m @ F.normalize(m.T @ u, dim=0)).norm()
    scaled = {"weight_ori": w, "weight_scale": half, "bias_ori": 2 * b, "bias_scale": half}
    wrapper = {"weight_u": u, "weight_v": v, "weight_bar": w, "bias": b}
    states = {
        "imaginaire scaled": (scaled, w / 2),
        "imaginaire scaled ": (scaled | {"weight_u": u, "weight_v": v}, w / (u @ m @ v)),
        "SpectralNorm wrapper": ({f"module.{k}": t for k, t in wrapper.items()}, stepped),
        "SpectralNorm wrapper ": (wrapper, stepped),
        "torch spectral hook, version 0": (
            {"weight_orig": w, "weight_u": u, "weight": w / 3, "bias": b},
            w / 3,
        ),
        "BigGAN": ({"weight": w, "bias": b, "u0": u[None], "sv0": torch.ones(1)}, stepped),
    }
    return [pytest.param(name.strip(), *case, b, id=name) for name, case in states.items()]


@pytest.mark.parametrize(("layout", "state", "weight", "bias"), by_formula())
@pytest.mark.parametrize("prefix", ["", "0."])
@pytest.mark.parametrize("gain", [None, "before", "after"])
def test_layouts_by_formula(layout, state, weight, bias, prefix, gain):
    state = {prefix + key: value for key, value in state.items()}
    assert {entry.layout for entry in detect(state)} == {layout}
    torch.testing.assert_close(
        fold_state_dict(state), {f"{prefix}weight": weight, f"{prefix}bias": bias}
    )
    torch.testing.assert_close(fold_state_dict(convert_state_dict(state)), fold_state_dict(state))
    layer = nn.Conv1d(6, 4, 3)
    if gain == "before":
        register_parametrization(layer, "weight", ScaledLR(0.1))
    normed(layer, target="current")
    if gain == "after":
        register_parametrization(layer, "weight", ScaledLR(0.1))
    (nn.Sequential(layer) if prefix else layer).load_state_dict(state)
    torch.testing.assert_close([layer.weight, layer.bias], [weight, bias])
    torch.testing.assert_close(fold_state_dict(layer.state_dict())["weight"], weight)


@pytest.mark.parametrize("weight_norm", [nn.utils.weight_norm, parametrizations.weight_norm])
@pytest.mark.parametrize("dim", [0, 2, None])
def test_weight_norm_folds(weight_norm, dim):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        layer = weight_norm(nn.Conv1d(6, 4, 3), dim=dim)
    for parameter in layer.parameters():
        parameter.data.normal_()
    layer(X)
    torch.testing.assert_close(fold_state_dict(layer.state_dict())["weight"], layer.weight)


def test_pruning_is_not_a_norm_and_unknown_chains_are_refused():
    state = prune.l1_unstructured(nn.Linear(4, 4), "weight", 3).state_dict()
    assert detect(state) == []
    assert_same(fold_state_dict(state), dict(state))
    for layer in (
        parametrizations.orthogonal(nn.Linear(4, 4)),
        WRAPS["user's"](normed(nn.Linear(4, 4)), "weight"),
    ):
        with pytest.raises(ValueError, match=r"normparam\.fold\(model\)"):
            fold_state_dict(layer.state_dict())


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_overrules_the_keys():
    plain = nn.ParameterDict({"gate_v": torch.randn(4, 3), "gate_g": torch.randn(4, 1)})
    assert list(fold_state_dict(plain.state_dict())) == ["gate"]
    assert_same(fold_state_dict(plain.state_dict(), plain), dict(plain.state_dict()))
    normed = nn.utils.weight_norm(nn.Linear(3, 4), "bias")
    assert "bias_g" in fold_state_dict(normed.state_dict())
    torch.testing.assert_close(fold_state_dict(normed.state_dict(), normed)["bias"], normed.bias)


def test_a_lone_parametrized_vector_is_not_taken_for_a_normalized_one():
    layer = register_parametrization(nn.Linear(3, 4), "bias", nn.Softplus())
    for model in (None, layer):
        with pytest.raises(ValueError, match="keys do not describe"):
            fold_state_dict(layer.state_dict(), model)


def test_equal_axes_need_the_model_or_dims(wrap):
    layer = wrap(nn.ConvTranspose1d(3, 3, 2)).eval()
    layer(X[:, :3])
    state = {f"module.up.{key}": value for key, value in layer.state_dict().items()}
    with pytest.raises(ValueError, match=r"module\.up\.weight has equal.*dims="):
        fold_state_dict(state)
    for folded in (
        fold_state_dict(state, dims={"*up*": 1}),
        fold_state_dict(state, nn.ModuleDict({"up": layer})),
    ):
        torch.testing.assert_close(folded["module.up.weight"], layer.weight)


@pytest.mark.parametrize("size", [0.3, 1.0, 1.1])
def test_a_plain_weight_near_or_under_its_target_loads_as_it_is(size):
    source, model = fold(mlp(seed=1, target=size)), mlp()
    model.load_state_dict(source.state_dict())
    assert_same(raw(model[2]), source[2].weight)
    torch.testing.assert_close(model(batch(0)[0]), source(batch(0)[0]))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("options", [{}, {"clip": True}, {"method": "certified"}])
def test_a_plain_weight_far_over_its_target_is_refused(options, strict):
    source, layer = fold(mlp(seed=1, target=3))[2], mlp(**options)[2]
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match=r'norm of 3\b.*target="current"'):
        layer.load_state_dict(source.state_dict(), strict)
    assert_same(
        snapshot(layer.parametrizations), {k[17:]: v for k, v in before.items() if k != "bias"}
    )
    layer = mlp(target="current", **options)[2]
    layer.load_state_dict(source.state_dict())
    torch.testing.assert_close(layer.weight, source.weight)


def test_an_average_loads_into_the_normalized_model_exactly():
    model = mlp(80)
    average = ModelAverage(model, 0.99, 0)
    train(model, 60, after=average.update_average)
    expected = average.averaged_model(batch(0)[0])
    model.load_state_dict(average.averaged_state_dict())
    torch.testing.assert_close(model.eval()(batch(0)[0]), expected)


@pytest.mark.parametrize("block_size", [1, 20])
def test_another_block_size_keeps_the_outputs_and_trains_on(block_size):
    source, model = mlp(80), mlp(80, block_size=block_size)
    train(source, 5)
    model.load_state_dict(source.state_dict())
    assert_same(model(batch(0)[0]), source(batch(0)[0]))
    vectors = link(model[2]).vectors
    torch.testing.assert_close(vectors @ vectors.T, torch.eye(block_size))


def test_what_is_truly_missing_is_reported_and_a_loose_load_is_still_right():
    state = snapshot(mlp(seed=1))
    lost = ["2.parametrizations.weight.0.vectors", "4.parametrizations.weight.original", "4.bias"]
    for key in lost:
        del state[key]
    model = mlp()
    result = model.load_state_dict({**state, "2.extra": torch.ones(1)}, strict=False)
    assert (sorted(result.missing_keys), result.unexpected_keys) == (sorted(lost), ["2.extra"])
    assert [sigma(layer.weight) for layer in model[::2]] == pytest.approx([1] * 3, abs=1e-4)
    with pytest.raises(
        RuntimeError, match=r"(?s)Missing key.*original.*Unexpected key.*weight_orig"
    ):
        model[2].load_state_dict({"weight_orig": torch.ones(24, 24), "bias": torch.ones(24)})
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(plain_mlp(9).state_dict())


@pytest.mark.parametrize("options", [{"clip": True}, {"dim": 1}, {"method": "certified"}])
def test_other_settings_are_an_error_not_other_outputs(options):
    with pytest.raises(RuntimeError, match="Build the model as it was saved"):
        mlp(**options).load_state_dict(mlp().state_dict())


def test_a_certified_layer_refuses_a_weight_over_its_bound(wrap):
    layer, source = normed(nn.Linear(30, 30), method="certified"), wrap(nn.Linear(30, 30)).eval()
    source(torch.ones(30))
    assert sigma(source.weight) > 1.0001
    with pytest.raises(RuntimeError, match='target="current"'):
        layer.load_state_dict(source.state_dict())


def test_torchs_norm_behind_another_parametrization():
    source = parametrizations.spectral_norm(WRAPS["user's"](nn.Linear(6, 9), "weight")).eval()
    layer = normed(WRAPS["user's"](nn.Linear(6, 9), "weight"))
    layer.load_state_dict(source.state_dict())
    close(layer, output(source))


def torch_normed():
    model = plain_mlp()
    for layer in model[::2]:
        parametrizations.spectral_norm(layer)
    return model


@pytest.mark.parametrize("library", ["torch", "ema-pytorch", "imaginaire"])
def test_model_average_takes_over_from_other_averagers(library):
    live, x = torch_normed(), batch(0)[0]
    if library == "ema-pytorch":
        other = ema_pytorch.EMA(live, beta=0.7, update_after_step=0, update_every=1)
        train(live, 7, after=other.update)
        state, averaged = other.state_dict(), other.ema_model
    else:
        other = torch.optim.swa_utils.AveragedModel(live)
        train(live, 7, after=lambda: other.update_parameters(live))
        state, averaged = other.state_dict(), other.module
    if library == "imaginaire":
        averaged = fold(averaged)
        state = {f"averaged_model.{k}": v for k, v in averaged.state_dict().items()}
        state |= {f"module.{k}": v for k, v in live.state_dict().items()}
        state |= {
            "averaged_model.0.weight_scale": torch.tensor(9.0),
            "num_updates_tracked": torch.tensor(7),
        }
    model = mlp(seed=5)
    expected = (model if library == "torch" else live.eval())(x)
    average = ModelAverage(model, [0.5, 0.9], 0)
    average.load_state_dict(state)
    assert average.num_updates_tracked == 7
    torch.testing.assert_close(average.ensemble(x), averaged.eval()(x).expand(2, -1, -1))
    torch.testing.assert_close(average(x), expected)


def test_an_average_of_raw_weights_loads_from_torchs():
    other = torch.optim.swa_utils.AveragedModel(mlp())
    other.update_parameters(mlp(seed=1))
    average = ModelAverage(mlp(seed=2), remove_wn_wrapper=False)
    average.load_state_dict(other.state_dict())
    torch.testing.assert_close(average.averaged_model(batch(0)[0]), mlp(seed=1)(batch(0)[0]))


def test_a_half_precision_dict_and_complex_weights():
    source = mlp()
    model = mlp(seed=1)
    model.load_state_dict(
        {key: value.half() for key, value in source.state_dict().items()}, assign=True
    )
    assert link(model[2]).vectors.dtype == torch.float32
    assert sigma(model[2].weight) == pytest.approx(1, abs=2e-3)
    for shape in ((4, 7), (7, 4)):
        ours, theirs = (nn.Linear(*shape, dtype=torch.complex64) for _ in range(2))
        apply_spectral_norm(ours)
        parametrizations.spectral_norm(theirs).load_state_dict(to_torch_layout(ours.state_dict()))
        torch.testing.assert_close(theirs.eval().weight, ours.weight)
        torch.testing.assert_close(fold_state_dict(theirs.state_dict())["weight"], ours.weight)


@pytest.mark.parametrize("shape", [(3, 1), (2,), (4, 2), (1, 1, 1)])
def test_a_tensor_that_has_no_gains_shape_is_no_weight_norm(shape):
    assert detect({"weight_v": torch.ones(4, 5), "weight_g": torch.ones(4, 1)}) != []
    assert detect({"weight_v": torch.ones(4, 5), "weight_g": torch.ones(shape)}) == []
