"""The tools for any model: other authors' hooks, copies, names and blending."""

import copy
import dataclasses
import pickle
from unittest import mock

import pytest
import torch
import transformers
from kinds import WRAPS
from oracles import assert_same, batch, mlp, normed, plain_mlp, snapshot, train
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm as TorchHook

from normparam import ModelAverage, apply_spectral_norm, audit, certify, fold, norms, soup
from normparam.checkpoints import fold_state_dict
from normparam.weights import layouts

X = batch(0)[0]


class Bounded(TorchHook):
    """Behaves as DUE's hook: it scales the norm down to `coeff`, and logs it."""

    coeff = 2.2

    def compute_weight(self, module, do_power_iteration):
        ratio = module.weight_orig / super().compute_weight(module, do_power_iteration)
        module.weight_sigma.copy_(ratio.detach().flatten()[:1])
        return module.weight_orig / (ratio.flatten()[0] / self.coeff).clamp_min(1)


def bounded():
    layer = nn.Linear(10, 8)
    nn.init.normal_(layer.weight)
    nn.utils.spectral_norm(layer)
    next(iter(layer._forward_pre_hooks.values())).__class__ = Bounded
    layer.register_buffer("weight_sigma", torch.ones(1))
    for _ in range(30):
        layer(X)
    return layer.eval()


def test_a_subclass_of_torchs_hook_folds_and_averages():
    layer = bounded()
    first, average = layer(X), ModelAverage(layer, 0.5, 0)
    layer.weight_orig.data.neg_().add_(0.1)
    before = snapshot(layer)
    plain = fold(layer)
    average.update_average()
    assert_same(snapshot(layer), before)
    assert list(plain.state_dict()) == ["weight", "bias"]
    assert b"Bounded" not in pickle.dumps(plain)
    mean = (first + layer(X)) / 2
    torch.testing.assert_close([plain(X), average.averaged_model(X)], [layer(X), mean])
    with average.swapped():
        torch.testing.assert_close(layer(X), mean)
    with pytest.raises(TypeError, match="computed by Bounded"):
        average.copy_to_model()


def test_the_keys_of_such_a_subclass_are_told():
    layer = bounded()
    without_log = {k: v for k, v in layer.state_dict().items() if k != "weight_sigma"}
    for arguments in ([layer.state_dict()], [without_log, layer]):
        with pytest.raises(ValueError, match=r"keys do not describe.*normparam\.fold"):
            fold_state_dict(*arguments)
    with pytest.raises(RuntimeError, match="keys do not describe"):
        normed(nn.Linear(10, 8)).load_state_dict(layer.state_dict())


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    layer: nn.Module


class Private:
    __slots__ = ("__layer", "unset")

    def __init__(self, layer):
        self.__layer = layer

    @property
    def layer(self):
        return self.__layer


class Listing(list):
    def __init__(self, layer=None):
        self.layer = layer


class Holding(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.inner = normed(nn.Linear(10, 3))
        self.holder = kind(self.inner)

    def forward(self, x):
        return self.holder.layer(x)


@pytest.mark.parametrize("kind", [Slotted, Private, Listing])
def test_a_layer_that_another_object_holds_is_the_copys_and_the_audit_finds_it(kind):
    model = Holding(kind)
    plain, average, first = fold(model), ModelAverage(model, 0.5, 0), model(X)
    train(model, 1, after=average.update_average)
    torch.testing.assert_close(
        [plain(X), average.averaged_model(X)], [first, (first + model(X)) / 2]
    )
    assert [finding.path for finding in audit(model, X).findings] == ["holder"]


def test_a_copy_has_plain_tensors_of_its_own():
    model = plain_mlp()
    model.table, model.nested = torch.zeros(3), {"a": [torch.zeros(3)]}
    copies = fold(model), ModelAverage(model).averaged_model
    model.table += 1
    model.nested["a"][0] += 1
    assert not any(each.table.any() or each.nested["a"][0].any() for each in copies)


@pytest.mark.parametrize(("size", "shared"), [(1990, False), (2010, True)])
def test_only_an_attribute_of_over_2000_parts_is_shared(size, shared):
    model = plain_mlp()
    model.words = list(map(str, range(size)))
    assert (fold(model).words is model.words) == shared


def wav2vec2():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    convs = {"conv_dim": [4], "conv_stride": [2], "conv_kernel": [3]}
    positions = {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(intermediate_size=8, **sizes, **convs, **positions)
    return transformers.Wav2Vec2Model(config).eval()


def test_a_pretrained_models_own_weight_norm_can_stay(tmp_path):
    model, sound = wav2vec2(), torch.randn(1, 40)
    apply_spectral_norm(model, target=0.5)
    fold(model, others=False).save_pretrained(tmp_path)
    reopened = transformers.Wav2Vec2Model.from_pretrained(tmp_path)
    torch.testing.assert_close(reopened(sound)[0], model(sound)[0], atol=1e-4, rtol=0)


def averaged(model):
    average = ModelAverage(model, 0.5, 0)
    held = average.averaged_model
    for parameter in model.parameters():
        parameter.data.add_(0.05 * torch.randn_like(parameter))
    average.update_average()
    return held


PLAIN_COPIES = {
    "fold": fold,
    "twice": lambda model: fold(fold(model)),
    "copied": lambda model: copy.deepcopy(fold(model)),
    "pickled": lambda model: pickle.loads(pickle.dumps(fold(model))),
    "inside another": lambda model: fold(nn.Sequential(model))[0],
    "soup": lambda model: soup([model, wav2vec2()]),
    "averaged": averaged,
    "certified": lambda model: certify(model, torch.randn(1, 40)),
}


@pytest.mark.parametrize("make", PLAIN_COPIES.values(), ids=PLAIN_COPIES)
@pytest.mark.parametrize("given", [False, True])
def test_every_plain_copy_of_a_pretrained_model_reopens(make, given, tmp_path):
    model, sound = wav2vec2(), torch.randn(1, 40)
    parametrizations.spectral_norm(model.feature_projection.projection)  # not the architecture's
    plain, state = make(model.eval()), torch.get_rng_state()
    plain.save_pretrained(tmp_path, state_dict=plain.state_dict() if given else None)
    assert_same(torch.get_rng_state(), state)
    reopened, report = transformers.Wav2Vec2Model.from_pretrained(
        tmp_path, output_loading_info=True
    )
    assert not any(report.values())
    torch.testing.assert_close(reopened(sound)[0], plain(sound)[0])
    assert "encoder.pos_conv_embed.conv.weight" in plain.state_dict()


class Published(nn.Sequential):
    def save_pretrained(self, folder):
        return list(self.state_dict())


def test_a_plain_copy_of_an_architecture_that_cannot_be_built_is_not_saved(tmp_path):
    plain = fold(Published(parametrizations.weight_norm(nn.Linear(2, 2))))
    with pytest.raises(ValueError, match=r"0\.weight has been folded.*others=False"):
        plain.save_pretrained(tmp_path)
    assert fold(Published(normed(nn.Linear(2, 2)))).save_pretrained(tmp_path) == [
        "0.weight",
        "0.bias",
    ]


@pytest.mark.parametrize("wrap", sorted(set(WRAPS) - {"ours"}))
def test_others_stay_beside_ours(wrap):
    layer = WRAPS[wrap](normed(nn.GRU(10, 4), "weight_hh_l0"), "weight_ih_l0").eval()
    plain, theirs = fold(layer, others=False), WRAPS[wrap](nn.GRU(10, 4), "weight_ih_l0").eval()
    assert not parametrize.is_parametrized(plain, "weight_hh_l0")
    assert not hasattr(plain, "_normparam_base")
    theirs.load_state_dict(plain.state_dict())
    torch.testing.assert_close([plain(X), theirs(X)], [layer(X)] * 2)


def test_another_parametrization_that_cannot_stand_alone_is_told():
    layer = normed(WRAPS["user's"](nn.Linear(3, 3), "weight"), target=5)
    with pytest.raises(ValueError, match=r"has Tanh beside.*others=True"):
        fold(layer, others=False)


@pytest.mark.parametrize("wrap", ["weight norm", "old weight norm"])
def test_a_zero_gain_survives_being_written(wrap):
    layer = WRAPS[wrap](nn.Linear(10, 3), "weight")
    next(p for p in layer.parameters() if p.shape == (3, 1)).data[1] = 0
    average = ModelAverage(layer, 0.5, 0)
    train(layer, 1, torch.optim.SGD([layer.bias], 0.1), after=average.update_average)
    expected, state = average.averaged_model(X), layer.state_dict()
    value = average.averaged_state_dict()["weight"]
    restated = layouts.restated(layouts.detect(state)[0], state, value, None)
    torch.testing.assert_close(fold_state_dict(restated)["weight"], value)
    average.copy_to_model()
    torch.testing.assert_close(layer(X), expected)


def test_a_soup_of_pruned_models_is_the_mean_of_what_they_apply():
    layers = [prune.l1_unstructured(nn.Linear(10, 3), "weight", 0.5) for _ in range(2)]
    mixed = soup(layers, [1, 3])
    torch.testing.assert_close(mixed(X), layers[0](X) / 4 + layers[1](X) * 3 / 4)
    assert_same(mixed.weight_mask, layers[0].weight_mask.maximum(layers[1].weight_mask))


def test_a_soup_does_not_blend_any_other_mask():
    layers = [nn.Linear(2, 2) for _ in range(2)]
    for layer, mask in zip(layers, torch.eye(2), strict=True):
        layer.register_buffer("head_mask", mask)
    with pytest.raises(ValueError, match="head_mask has no mean"):
        soup(layers)


def test_a_soup_refuses_other_indices_and_keeps_the_first_count():
    layers = [nn.BatchNorm1d(2) for _ in range(2)]
    layers[0](torch.randn(3, 2))
    assert soup(layers).num_batches_tracked == 1
    for layer, order in zip(layers, ([0, 1], [1, 0]), strict=True):
        layer.register_buffer("order", torch.tensor(order))
    with pytest.raises(ValueError, match="order has no mean"):
        soup(layers)


@pytest.mark.parametrize(("folded", "layout"), [(True, "live"), (False, "live"), (False, "plain")])
def test_taking_an_average_out_never_touches_the_live_model(folded, layout):
    def build():
        model = mlp()
        model[2] = torch.compile(parametrizations.weight_norm(nn.Linear(24, 24)), backend="eager")
        return model

    model = build()
    average = ModelAverage(model, 0.9, 0, folded)
    train(model, 3, after=average.update_average)
    before, seen, copy_ = snapshot(model), [], torch.Tensor.copy_

    def spy(tensor, *args, **kwargs):
        result = copy_(tensor, *args, **kwargs)
        seen.append(all(map(torch.equal, model.state_dict().values(), before.values())))
        return result

    with mock.patch.object(torch.Tensor, "copy_", spy):
        state = average.averaged_state_dict(layout=layout)
    assert seen
    assert all(seen)
    twin = build() if layout == "live" else copy.deepcopy(average.averaged_model)
    twin.load_state_dict(state)
    torch.testing.assert_close(twin(X), average.averaged_model(X))


def test_one_spelling_of_a_name_works_everywhere():
    def build():
        model = plain_mlp()
        model[2] = torch.compile(nn.Sequential(model[2]), backend="eager")
        return nn.DataParallel(model)

    model = build()
    names = apply_spectral_norm(model)
    assert names == list(norms(model)) == ["0.weight", "2.0.weight", "4.weight"]
    for spelling in ("2.0.weight", "2.0", "module.2._orig_mod.0"):
        assert apply_spectral_norm(build(), include=spelling) == ["2.0.weight"]
        assert "2.0.weight" not in apply_spectral_norm(build(), exclude=spelling)
        assert "averages.2.0.weight" in ModelAverage(model, include=spelling).state_dict()


def test_an_included_type_that_has_no_matrix_is_refused():
    model = plain_mlp().append(nn.BatchNorm1d(3))
    with pytest.raises(ValueError, match="include has BatchNorm1d"):
        apply_spectral_norm(model, include=[nn.Linear, nn.BatchNorm1d])
    assert len(apply_spectral_norm(model, include=[nn.Linear, nn.Conv2d])) == 3
