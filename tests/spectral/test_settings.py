"""A setting takes effect or raises, and a parametrization is bound or says that it is not."""

import copy
import gc
from unittest import mock

import pytest
import torch
from oracles import assert_same, link, mlp, normed, raw, sigma, snapshot, train, worst
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.parametrize import register_parametrization

from normparam import SN, ConvSpectralNorm, ScaledLR, remove_spectral_norm


def test_clip_takes_effect_and_is_stored():
    layer = normed(nn.Linear(5, 5), target=100)
    link(layer).clip = True
    assert_same(layer.weight, raw(layer))
    normed(nn.Linear(5, 5), target=100, clip=True).load_state_dict(layer.state_dict())


def test_auto_advance_takes_effect():
    model = mlp()
    for wanted in (False, True):
        link(model[2]).auto_advance = wanted
        before = link(model[2]).vectors.clone()
        train(model, 2)
        assert torch.equal(link(model[2]).vectors, before) != wanted


def test_iterations_take_effect():
    built, changed = mlp(80, n_power_iterations=3), mlp(80)
    link(changed[2]).n_power_iterations = 3
    train(built, 1)
    train(changed, 1)
    assert_same(link(changed[2]).vectors, link(built[2]).vectors)
    with pytest.raises(ValueError, match="n_power_iterations=0"):
        link(changed[2]).n_power_iterations = 0


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (SN, "method", "certified"),
        (SN, "learnable", True),
        (SN, "block_size", 2),
        (SN, "dim", 1),
        (lambda **options: ConvSpectralNorm(**{"input_size": 5, **options}), "input_size", 7),
        (ScaledLR, "multiplier", 3.0),
        (ScaledLR, "equalized", True),
    ],
)
def test_other_settings_work_before_registration_and_raise_after(kind, name, value):
    conv, early = nn.Conv1d(3, 4, 2), kind()
    setattr(early, name, value)
    got, wanted, late = (
        register_parametrization(copy.deepcopy(conv), "weight", each)
        for each in (early, kind(**{name: value}), kind())
    )
    assert_same(snapshot(got), snapshot(wanted))
    before = repr(late), snapshot(late)
    with pytest.raises(AttributeError, match=f"{name} cannot change.*register a new one"):
        setattr(link(late), name, value)
    assert repr(late) == before[0]
    assert_same(snapshot(late), before[1])


def test_subclasses_that_override_train_are_bound():
    kind = SN
    for _ in range(5):

        class Deeper(kind):
            def train(self, mode=True):
                return super().train(mode)

        kind = Deeper
    model = mlp(exclude="2")
    register_parametrization(model[2], "weight", kind())
    train(model, 20)
    assert link(model[2]).vectors.shape == (8, 24)
    assert worst(model) < 1.001


def test_adding_to_the_list_directly_is_right_or_refused():
    layer = register_parametrization(nn.Linear(4, 4), "weight", nn.Identity())
    layer.parametrizations.weight.append(SN())
    assert sigma(layer.weight) == pytest.approx(1, abs=1e-4)
    layer.parametrizations.weight.append(ScaledLR(equalized=True))
    with pytest.raises(ValueError, match="register_parametrization directly"):
        layer(torch.ones(4))


def test_transferring_is_told_and_changes_nothing():
    source, other = normed(nn.Linear(4, 4)), nn.Linear(4, 4)
    before = snapshot(other)
    with pytest.raises(ValueError, match=r"transfer_parametrizations_and_params.*load_state_dict"):
        parametrize.transfer_parametrizations_and_params(source, other)
    assert type(other) is nn.Linear
    assert_same(snapshot(other), before)


@pytest.mark.parametrize("copied", [False, True])
def test_removal_does_not_search_the_heap(copied):
    model = mlp()
    optimizer = train(model, 1)
    model = copy.deepcopy(model) if copied else model
    with mock.patch.object(gc, "get_referrers", side_effect=AssertionError("searched")):
        remove_spectral_norm(model[2])
    assert any(p is model[2].weight for p in optimizer.param_groups[0]["params"]) != copied


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("when", ["before", "after", "copied"])
def test_removal_leaves_a_tied_layer_alone(frozen, when):
    pair = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    if when != "after":
        pair[1].weight = pair[0].weight
    normed(pair[0], target=5)
    if when == "after":
        pair[1].weight = raw(pair[0])
    pair = copy.deepcopy(pair) if when == "copied" else pair
    before = pair[1].weight.detach().clone()
    if frozen:
        gc.freeze()
    try:
        remove_spectral_norm(pair[0])
        assert (gc.get_freeze_count() > 10**4) == frozen
    finally:
        gc.unfreeze()
    assert_same(pair[1].weight, before)
    assert sigma(pair[0].weight) == pytest.approx(5, rel=1e-4)


@pytest.mark.parametrize(
    "options", [{}, {"learnable": True}, {"target": "current"}, {"method": "certified"}]
)
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (2, [2, 2]),
        (torch.tensor(0.5), [0.5, 0.5]),
        ([3, 0.5], [3, 0.5]),
        (torch.tensor([1, 2]), [1, 2]),
    ],
)
def test_the_target_can_be_assigned(options, value, expected):
    layer = normed(nn.Linear(20, 30), chunks=2, **options)
    norm, held = link(layer), link(layer).target
    norm.target = value
    for each in (layer, copy.deepcopy(layer)):
        nn.init.normal_(each.weight)
        assert list(map(sigma, each.weight.chunk(2))) == pytest.approx(expected, rel=0.02)
    for bad in (0, -1.0, "current", [1, 2, 3], [1, float("nan")], None):
        with pytest.raises(ValueError, match="is not allowed"):
            norm.target = bad
    assert norm.target is held
    assert norm.target.tolist() == expected


def test_annealing_a_target_does_not_recompile():
    torch.compiler.reset()
    layer, graphs = normed(nn.Linear(20, 20, bias=False)), []
    compiled = torch.compile(layer, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for target in (3.0, 2.0, 0.5):
        link(layer).target = target
        assert sigma(compiled(torch.eye(20))) == pytest.approx(target, rel=1e-4)
    assert len(graphs) == 1


@pytest.mark.parametrize("compiled", [False, True])
def test_a_power_convolution_runs_on_smaller_inputs_and_refuses_larger_ones(compiled):
    torch.compiler.reset()
    conv, x = nn.Conv2d(2, 3, 3), torch.randn(1, 2, 6, 6)
    register_parametrization(conv, "weight", ConvSpectralNorm(8, method="power"))
    run = torch.compile(conv, backend="eager") if compiled else conv
    torch.testing.assert_close(run(x), nn.functional.conv2d(x, conv.weight, conv.bias))
    with pytest.raises(ValueError, match=r"input_size=\(8, 8\).*largest size"):
        run(torch.randn(1, 2, 12, 12))


def test_a_tensor_that_is_given_to_two_targets_is_copied():
    first, second, given = normed(nn.Linear(3, 3)), normed(nn.Linear(3, 3)), torch.tensor([2.0])
    link(first).target = link(second).target = given
    link(first).target = 3.0
    assert [sigma(first.weight), sigma(second.weight), given.item()] == pytest.approx([3, 2, 2])


def test_a_state_dict_in_bfloat16_loads_at_a_size_that_it_cannot_hold():
    source, conv = (
        register_parametrization(nn.Conv2d(2, 2, 3), "weight", ConvSpectralNorm(299)) for _ in "ab"
    )
    conv.load_state_dict({key: value.bfloat16() for key, value in source.state_dict().items()})
    torch.testing.assert_close(conv.weight, source.weight, atol=2e-3, rtol=0)
