import io

import pytest
import torch
from kinds import WRAPS
from oracles import assert_same, mlp, normed, operator_norm, raw, sigma, snapshot
from torch import nn
from torch.nn.utils import prune

from normparam import NormMonitor, apply_spectral_norm, fold, remove_spectral_norm
from normparam.checkpoints import fold_state_dict


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.table = nn.Parameter(torch.randn(4, 4)), nn.Parameter(torch.randn(4, 4))


def zoo():
    body = nn.Sequential(nn.Conv1d(2, 2, 3), nn.BatchNorm1d(2), nn.Linear(4, 4))
    return nn.ModuleDict({"body": body, "head": nn.Linear(4, 2), "custom": Dense()})


@pytest.mark.parametrize(
    ("layer", "names"),
    [
        *[(getattr(nn, f"Conv{n}d")(3, 5, 2), ["weight"]) for n in (1, 2, 3)],
        *[(getattr(nn, f"ConvTranspose{n}d")(3, 5, 2), ["weight"]) for n in (1, 2, 3)],
        (nn.Embedding(9, 4), ["weight"]),
        (nn.EmbeddingBag(9, 4), ["weight"]),
        *[
            (cell(3, 4), ["weight_ih", "weight_hh"])
            for cell in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)
        ],
        (nn.LSTM(3, 4, proj_size=2), ["weight_ih_l0", "weight_hh_l0", "weight_hr_l0"]),
        (nn.MultiheadAttention(4, 2, add_bias_kv=True), ["in_proj_weight", "out_proj.weight"]),
        (
            nn.MultiheadAttention(4, 2, kdim=3),
            ["q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj.weight"],
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_default_coverage(layer, names):
    assert apply_spectral_norm(layer) == names
    dim = int(getattr(layer, "transposed", False))
    plain = fold(layer)
    assert [sigma(plain.get_parameter(n), dim) for n in names] == pytest.approx([1] * len(names))


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({}, "body.0 body.2 head custom"),
        ({"include": nn.Linear}, "body.2 head"),
        ({"include": (nn.Conv1d, nn.Conv2d)}, "body.0"),
        ({"include": "body"}, "body.0 body.2"),
        ({"include": ["body.*", "head.weight"], "exclude": nn.Conv1d}, "body.2 head"),
        ({"exclude": "body"}, "head custom"),
        ({"include": lambda name, layer: getattr(layer, "out_features", 0) == 2}, "head"),
        ({"exclude": lambda name, layer: name != "head"}, "head"),
        ({"include": Dense}, "custom"),
        ({"include": "cus*"}, "custom"),
        ({"include": "*"}, "body.0 body.2 head custom"),
    ],
)
def test_filters(filters, expected):
    assert apply_spectral_norm(zoo(), **filters) == [f"{n}.weight" for n in expected.split()]


def test_any_matrix_is_taken_by_its_own_name():
    assert apply_spectral_norm(zoo(), include="*.table") == ["custom.table"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"include": nn.Conv2d}, r"matched no layer.*Conv2d.*Linear \(2\) and Conv1d \(1\)"),
        ({"include": ["head", "bdoy"]}, "bdoy"),
        ({"exclude": "haed"}, "haed"),
        ({"include": []}, "matched no layer"),
        ({"include": nn.Linear(1, 1)}, "layer types"),
        ({"dim": 2}, r"body\.2\.weight"),
        ({"target": -1}, r"body\.0\.weight"),
        ({"conv": "fft"}, "operator"),
        ({"example_input": torch.ones(1)}, "operator"),
        ({"trget": 2}, "trget"),
    ],
)
def test_an_error_changes_no_layer(arguments, message):
    model = zoo()
    before = snapshot(model)
    with pytest.raises((ValueError, TypeError), match=message):
        apply_spectral_norm(model, **arguments)
    assert_same(snapshot(model), before)


def test_a_normalized_layer_is_named_and_stops_the_rest():
    model = zoo()
    normed(model["head"])
    with pytest.raises(ValueError, match=r"head\.weight is already"):
        apply_spectral_norm(model)
    assert type(model["body"][0]) is nn.Conv1d


def test_tied_users_share_the_raw_weight():
    shared = nn.Linear(5, 5)
    model = nn.Sequential(shared, shared, nn.Linear(5, 5), nn.Linear(5, 5))
    model[2].weight = model[3].weight = shared.weight
    before = shared.weight.clone()
    assert apply_spectral_norm(model, exclude="3") == ["0.weight", "2.weight"]
    assert raw(model[0]) is raw(model[2]) is model[3].weight
    plain = fold(model)
    assert plain[0] is plain[1]
    assert torch.equal(plain[3].weight, before)
    torch.testing.assert_close(plain[2].weight, before / sigma(before))


def test_operator_norms_for_a_whole_model():
    model = nn.Sequential(nn.Conv2d(1, 2, 3, 2), nn.Conv2d(2, 2, 3), nn.Flatten(), nn.Linear(8, 2))
    example = torch.ones(1, 1, 9, 9)
    apply_spectral_norm(model, conv="operator", method="power", example_input=example)
    norms = [operator_norm(model[0], (9, 9)), operator_norm(model[1], (4, 4))]
    assert [*norms, sigma(model[3].weight)] == pytest.approx([1, 1, 1], abs=1e-4)


@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
@pytest.mark.parametrize("recurrent", [False, True])
def test_fold_gives_a_plain_independent_layer(wrap, recurrent):
    make = (lambda: nn.GRU(4, 4)) if recurrent else (lambda: nn.ConvTranspose1d(4, 4, 2))
    layer, x = wrap(make(), "weight_hh_l0" if recurrent else "weight"), torch.randn(2, 4, 4)
    layer(x)
    before = snapshot(layer)
    plain, fresh = fold(layer), make()
    assert_same(snapshot(layer), before)
    assert type(plain) is type(fresh)
    assert list(plain.state_dict()) == list(fresh.state_dict())
    plain.load_state_dict(plain.state_dict())
    torch.testing.assert_close(plain(x), layer.eval()(x))
    file = io.BytesIO()
    torch.save(plain, file)
    assert b"normparam" not in file.getvalue()
    for parameter in plain.parameters():
        parameter.data.zero_()
    assert_same(snapshot(layer), before)


def test_fold_drops_wrappers_and_keeps_pruning():
    inner, x = mlp(), torch.randn(2, 10)
    model = nn.Sequential(
        torch.compile(inner, backend="eager"), prune.l1_unstructured(nn.Linear(3, 3), "weight", 4)
    )
    plain = fold(nn.DataParallel(model))
    assert type(plain[0]) is nn.Sequential
    torch.testing.assert_close(plain(x), model[1](inner(x)))


def test_gpt2s_blocks_are_covered_as_the_monitor_covers_them():
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9, n_positions=4)
    model = transformers.GPT2Model(config)
    watched = list(NormMonitor(model)())
    assert apply_spectral_norm(model) == watched
    assert sigma(model.h[0].attn.c_attn.weight) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: nn.Linear(3, 4), "weight"),
        (lambda: nn.LSTM(3, 4, 2), "weight_hh_l0"),
        (lambda: nn.MultiheadAttention(4, 2), "in_proj_weight"),
    ],
)
def test_a_layer_that_is_plain_again_has_a_plain_layers_order(make, name):
    layer, expected = normed(make(), name), list(make().state_dict())
    assert list(fold_state_dict(layer.state_dict())) == expected
    assert list(fold(layer).state_dict()) == expected
    assert list(dict(remove_spectral_norm(layer, name).named_parameters())) == expected
