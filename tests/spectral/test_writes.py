"""The operation alone decides what a write to a computed weight does."""

import contextlib
import copy
import io
import itertools
import pickle
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same, by_svd, link, normed, raw, sigma, snapshot
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.nn.utils.parametrize import register_parametrization

from benchmarks.counting import Count
from normparam import ScaledLR, apply_spectral_norm, fold, norms, raw_weights, remove_spectral_norm

pytestmark = pytest.mark.usefixtures("alone")


def by_gates(layer, name):
    for gate in getattr(layer, name).data.chunk(2):
        nn.init.orthogonal_(gate)


def scaled_kaiming(layer, name):
    nn.init.kaiming_normal_(getattr(layer, name))
    getattr(layer, name).data *= 0.1


def from_its_new_values(layer, name):
    weight = getattr(layer, name).data.normal_()
    weight[0] = weight[[1, 2]].mean(0)
    weight[1] = weight.mean(0)


def replaced(layer, name):
    getattr(layer, name).data = torch.randn(getattr(layer, name).shape)


def one_row(layer, name):
    with torch.no_grad():
        getattr(layer, name)[0] = 0.5
        getattr(layer, name)[1] *= 2


def through_out(layer, name):
    torch.randn(getattr(layer, name).size(), out=getattr(layer, name).data)


def calling(function, *args, **kwargs):
    return lambda layer, name: function(getattr(layer, name), *args, **kwargs)


INITS = {
    "orthogonal": calling(nn.init.orthogonal_, 2.0),
    "xavier": calling(nn.init.xavier_uniform_),
    "kaiming": calling(nn.init.kaiming_uniform_, 0.2),
    "normal": calling(nn.init.normal_, 0, 0.02),
    "truncated": calling(nn.init.trunc_normal_, 0, 1.0, -1, 1),
    "constant": calling(nn.init.constant_, 0.3),
    "data": calling(lambda weight: weight.data.normal_(0, 0.02)),
    "detach": calling(lambda weight: weight.detach().uniform_().sub_(0.5)),
    "mask": calling(lambda weight: weight.data.masked_fill_(torch.rand(weight.shape) < 0.5, 0)),
    "rows": calling(lambda weight: weight.data.index_fill_(0, torch.tensor([0, 2]), 0.1)),
    "divide": calling(lambda weight: weight.data[1:].div_(3)),
    "two": calling(lambda weight: torch._foreach_mul_(list(weight.data.chunk(2)), [2.0, 0.5])),
    "foreach": calling(lambda weight: torch._foreach_mul_([weight.data], 3.0)),
    "init on data": calling(lambda weight: nn.init.xavier_normal_(weight.data, 1.0)),
    **{f.__name__: f for f in (by_gates, scaled_kaiming, replaced, one_row, through_out)},
    "from its new values": from_its_new_values,
    "mask by product": calling(lambda weight: weight.data.mul_(torch.rand(weight.shape) < 0.5)),
    "sparse rows": calling(lambda weight: nn.init.eye_(weight.data.flatten(1)[:2])),
}
LAYERS = {
    "Linear": (lambda: nn.Linear(7, 6), "weight"),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 2), "weight"),
    "LSTM": (lambda: nn.LSTM(3, 4), "weight_hh_l0"),
    "attention": (lambda: nn.MultiheadAttention(4, 2), "in_proj_weight"),
}


def check(layer, name, init, wrap):
    early = wrap(copy.deepcopy(layer), name)
    for each in (early, layer):
        torch.manual_seed(1)
        init(each, name)
    late = wrap(layer, name)
    torch.testing.assert_close(list(early.parameters()), list(late.parameters()))
    torch.testing.assert_close(getattr(early, name), getattr(late, name))


@pytest.mark.parametrize("init", INITS.values(), ids=INITS)
@pytest.mark.parametrize(("make", "name"), LAYERS.values(), ids=LAYERS)
def test_initialising_after_wrapping_is_as_before_it(make, name, init):
    check(make(), name, init, normed)


def scaled(layer, name):
    return register_parametrization(layer, name, ScaledLR(0.25))


WRAPS = {
    "current": lambda layer, name: normed(layer, name, target="current"),
    "clip": lambda layer, name: normed(layer, name, clip=True),
    "certified": lambda layer, name: normed(layer, name, method="certified"),
    "scaled": scaled,
    "scaled, normed": lambda layer, name: normed(scaled(layer, name), name),
    "normed, scaled": lambda layer, name: scaled(normed(layer, name), name),
    "weight norm, normed": lambda layer, name: normed(
        parametrizations.weight_norm(layer, name), name
    ),
}


@pytest.mark.parametrize("init", ["orthogonal", "data", "scaled_kaiming", "by_gates"])
@pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)
def test_with_every_option(wrap, init):
    check(nn.Linear(7, 6), "weight", INITS[init], wrap)


def test_apply_reaches_every_layer_inside_cached():
    model = nn.Sequential(nn.Conv1d(2, 3, 2), nn.Linear(4, 4), nn.Embedding(3, 3))
    apply_spectral_norm(model)
    with parametrize.cached():
        model.apply(lambda m: hasattr(m, "parametrizations") and nn.init.ones_(m.weight))
        for layer in model:
            assert_same(raw(layer), torch.ones_like(raw(layer)))
            assert sigma(layer.weight) == pytest.approx(1, abs=1e-5)


def chosen_rows(w):
    w[torch.tensor([0, 2])] *= 2


def chosen_entries(w):
    w[w > 0] += 0.1


EDITS = {
    "clamp": lambda w: w.clamp_(-0.1, 0.1),
    "add": lambda w: w.add_(torch.eye(6)),
    "rows of another": lambda w: w.__setitem__(slice(2), torch.ones(2, 6)),
    "through NumPy": lambda w: w[0].copy_(torch.from_numpy(w.clone().numpy().mean(0))),
    "copy from itself": lambda w: w.__setitem__(0, w[1]),
    "copy an entry": lambda w: w.__setitem__((0, 0), w[1, 1]),
    "mean row": lambda w: w.__setitem__(0, w.mean(0)),
    "view of a result": lambda w: w[:2].copy_(w[2:].sum(0)[None]),
    "deep copy": lambda w: w[0].copy_(copy.deepcopy(w)[1]),
    "chosen rows": chosen_rows,
    "chosen entries": chosen_entries,
    "accumulate": lambda w: w.index_put_((torch.tensor([0]),), torch.ones(6), accumulate=True),
    "out": lambda w: torch.add(w, 0.1, out=w),
    "inplace=True": lambda w: nn.functional.relu(w, inplace=True),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_any_other_write_is_refused_and_each_advised_line_works(edit):
    plain = nn.Linear(6, 6)
    layer = normed(copy.deepcopy(plain), target=2)
    before, held = snapshot(layer), layer.weight.data
    shown = held.clone()
    with pytest.raises(RuntimeError, match=r"Linear\.weight is computed.*raw_weights.*fold"):
        edit(held)
    assert_same([snapshot(layer), held], [before, shown])
    edit(fold(layer).weight.data)
    with raw_weights(layer):
        edit(layer.weight.data)
    edit(plain.weight.data)
    torch.testing.assert_close(layer.weight, 2 * by_svd(plain.weight))


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("trained", [False, True])
def test_a_current_target_keeps_any_edit_exactly(edit, trained):
    layer = normed(nn.Linear(6, 6), target="current")
    if trained:
        with raw_weights(layer):
            layer.weight.data.mul_(3)
    expected = layer.weight.detach().clone()
    edit(expected)
    edit(layer.weight.data)
    torch.testing.assert_close(layer.weight, expected)


def test_rows_of_a_smaller_layer_are_not_copied_at_another_scale():
    old, new = normed(nn.Embedding(100, 64)), normed(nn.Embedding(120, 64))
    with pytest.raises(RuntimeError, match="raw_weights"):
        new.weight.data[:100] = old.weight.data


SCALE_FREE = {
    "pruning": lambda w: w.masked_fill_(w.abs() < w.abs().max() / 2, 0),
    "a number": lambda w: (w.norm(dim=1), w[0].fill_(0.5)),
    "a printout": lambda w: (repr(w), w.std(), w[0].normal_()),
    "a whole copy": lambda w: (w.norm(dim=1), w.copy_(torch.eye(30, 6))),
}


@pytest.mark.parametrize("write", SCALE_FREE.values(), ids=SCALE_FREE)
def test_a_read_before_a_fill_changes_nothing(write):
    check(nn.Embedding(30, 6), "weight", calling(lambda weight: write(weight.data)), normed)


def data_times(layer):
    layer.weight.data *= 0.1


def weight_times(layer):
    with torch.no_grad():
        layer.weight *= 0.1


@pytest.mark.parametrize("scale", [data_times, weight_times])
@pytest.mark.parametrize("look", [False, True])
def test_scaling_a_clipped_weight_scales_the_raw_one(scale, look):
    layer = nn.Linear(6, 6)
    nn.init.normal_(layer.weight)
    expected = 0.1 * sigma(layer.weight)
    normed(layer, clip=True)
    if look:
        print(layer.weight.std())
    scale(layer)
    assert sigma(layer.weight) == pytest.approx(expected)


def test_dividing_a_weight_by_its_peak_leaves_a_peak_of_one_in_hand():
    held = normed(nn.Linear(6, 6)).weight.detach()
    held /= held.abs().max()
    assert held.abs().max() == 1


WRITES = {
    **EDITS,
    "fill": lambda w: w.normal_(),
    "part": lambda w: w[1].fill_(0.3),
    "item": lambda w: w.__setitem__((2, slice(3)), 0.5),
    "row": lambda w: w.__setitem__(3, torch.ones(6)),
    "scale": lambda w: w.mul_(0.3),
    "scale a part": lambda w: w[:, 2].div_(7),
}
READS = [
    lambda layer: repr(layer.weight),
    lambda layer: layer.weight.std().item(),
    lambda layer: layer.weight.data[0].tolist(),
    lambda layer: layer.weight.mean(0),
    lambda layer: layer.weight.detach().numpy().sum(),
    lambda layer: layer(torch.ones(6)),
    lambda layer: (norms(layer), fold(layer), layer.state_dict()),
]


@given(
    st.lists(st.tuples(st.sampled_from(list(WRITES)), st.sampled_from(READS)), max_size=4),
    st.sampled_from([{}, {"clip": True, "target": 0.5}, {"target": "current"}]),
    st.booleans(),
)
def test_reads_between_writes_change_nothing_and_the_hand_has_ordinary_values(steps, options, hold):
    def run(reading):
        torch.manual_seed(0)
        layer = normed(nn.Linear(6, 6), **options)
        held = layer.weight.data
        for number, (name, read) in enumerate(steps):
            if reading:
                read(layer), held.sum()
            held = held if hold else layer.weight.data
            expected = torch.tensor(held.tolist())
            with contextlib.suppress(RuntimeError):  # a refused write leaves both as they were
                for each in (held, expected):
                    torch.manual_seed(number)
                    WRITES[name](each)
            assert_same(torch.tensor(held.tolist()), expected)
        return snapshot(layer)

    assert_same(run(True), run(False))


def test_copying_one_layers_weight_into_another():
    source, layer = normed(nn.Linear(5, 5), target=2), normed(nn.Linear(5, 5), target=2)
    before = snapshot(source)
    layer.weight.data.copy_(source.weight.data)
    torch.testing.assert_close(layer.weight, source.weight)
    assert_same(snapshot(source), before)


def test_a_trained_current_target_is_not_taken_again():
    layer = normed(nn.Linear(5, 5), target="current")
    target = link(layer).target.clone()
    raw(layer).data.mul_(2)
    layer.weight.data[0] = 0.1
    assert_same(link(layer).target, target)


class Clamping(nn.Linear):
    def forward(self, x):
        self.weight.data.clamp_(-0.01, 0.01)
        return super().forward(x)


def in_forward(layer):
    layer(torch.ones(5))


def masked_in_forward(layer):
    def mask(layer, _):
        layer.weight.data *= torch.eye(5)

    layer.register_forward_pre_hook(mask)
    layer(torch.ones(5))


def by_a_helper_in_forward(layer):
    def clamp(outer):
        outer.layer.weight.data.clamp_(-0.01, 0.01)

    class Outer(nn.Module):
        def forward(self):
            clamp(self)

    outer = Outer()
    outer.layer = layer
    outer()


def with_gradients(layer):
    layer.weight.mul_(2)


def through_numpy(layer):
    layer.weight.detach().numpy()[0] = 9
    layer.weight.sum()


@pytest.mark.parametrize(
    "write", [in_forward, masked_in_forward, by_a_helper_in_forward, with_gradients, through_numpy]
)
def test_a_write_that_cannot_take_effect_is_refused(write):
    layer = normed(Clamping(5, 5))
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match=r"Clamping\.weight is computed.*raw_weights"):
        write(layer)
    assert_same(snapshot(layer), before)


def test_an_old_value_does_not_overwrite_the_trained_weight():
    layer = normed(nn.Linear(5, 5))
    kept = layer.weight.detach()
    raw(layer).data.add_(0.1)
    before = snapshot(layer)
    with pytest.raises(RuntimeError, match="read before it last changed"):
        kept.lerp_(layer.weight.detach(), 0.5)
    assert_same(snapshot(layer), before)


def test_data_of_another_shape_is_refused():
    layer = normed(nn.Linear(5, 5))
    with pytest.raises(ValueError, match=r"\.data cannot become"):
        layer.weight.data = torch.ones(5)


def saved(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "take",
    [
        torch.clone,
        copy.deepcopy,
        saved,
        lambda w: pickle.loads(pickle.dumps(w)),
        lambda w: w + 0,
        nn.Parameter,
    ],
)
def test_copies_are_ordinary_tensors(take):
    layer = normed(nn.Linear(5, 5))
    before, taken = snapshot(layer), take(layer.weight.detach())
    assert type(taken) is (nn.Parameter if take is nn.Parameter else torch.Tensor)
    assert_same(taken, layer.weight)
    nn.init.zeros_(taken)
    assert_same(snapshot(layer), before)
    assert repr(layer.weight).startswith("tensor(")


def test_a_parameter_made_of_the_weight_trains():
    parameter = nn.Parameter(normed(nn.Linear(5, 5)).weight)
    parameter.sum().backward()
    assert_same(parameter.grad, torch.ones(5, 5))


def test_a_value_outlives_its_norm():
    layer = normed(nn.Linear(5, 5))
    kept = layer.weight.detach()
    before = remove_spectral_norm(layer).weight.clone()
    assert not kept.zero_().any()
    assert_same(layer.weight, before)


class Custom(nn.Linear):
    def forward(self, x):
        return self.weight


def test_a_read_costs_no_kernel_beyond_the_weights_own():
    layer = normed(Custom(5, 5))
    layer(None)
    with Count() as direct:
        layer.parametrizations.weight()
    for read in (lambda: layer(None), lambda: layer.weight):
        with Count() as count:
            assert read().requires_grad
        assert count.ops == direct.ops


class PassThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor

    @staticmethod
    def backward(ctx, grad):
        return grad


@pytest.mark.parametrize("inside", [False, True])
def test_a_custom_function_passes_the_gradient_on(inside):
    class Net(nn.Linear):
        def forward(self, x):
            return (x @ PassThrough.apply(self.weight).T).relu_()

    layer, x = normed(Net(5, 5)), torch.randn(3, 5)
    output = layer(x) if inside else Net.forward(layer, x)
    expected = (x @ by_svd(raw(layer)).T).relu()
    found = [torch.autograd.grad(y.sum(), raw(layer)) for y in (output, expected)]
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def test_a_compiled_function_takes_the_weight_whole_and_its_writes_still_count():
    layer, x = normed(nn.Linear(5, 5)), torch.randn(3, 5)
    product = torch.compile(
        lambda w: (x @ w.T).sum() / w.size(0), backend="aot_eager", fullgraph=True
    )
    for _ in range(2):
        found = torch.autograd.grad(product(layer.weight), raw(layer))
    expected = torch.autograd.grad((x @ by_svd(raw(layer)).T).sum() / 5, raw(layer))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.compile(lambda w: w.data.fill_(2), backend="eager")(layer.weight)
    assert_same(raw(layer), torch.full((5, 5), 2.0))


def test_the_weight_meets_another_tensor_subclass():
    class Tagged(torch.Tensor):
        pass

    layer = normed(nn.Linear(5, 5))
    assert type(layer.weight @ torch.ones(5).as_subclass(Tagged)) is Tagged


def reset(layer):
    layer.reset_parameters()


def assign(layer):
    layer.weight = torch.randn(200, 80)


def exposed(layer):
    with raw_weights(layer):
        nn.init.normal_(layer.weight)


@pytest.mark.parametrize(
    "write", [reset, assign, exposed, lambda layer: nn.init.normal_(layer.weight)]
)
def test_a_tied_layer_is_refitted_too(write):
    table, head = nn.Embedding(200, 80), nn.Linear(80, 200)
    head.weight = table.weight
    apply_spectral_norm(nn.Sequential(table, head))
    write(table)
    assert [sigma(table.weight), sigma(head.weight)] == pytest.approx([1, 1], abs=1e-4)


def test_a_weight_goes_wherever_a_tensor_does():
    layer = normed(nn.Linear(5, 5))
    expected = raw(layer) / sigma(raw(layer))
    torch.testing.assert_close(layer.weight, nn.Parameter(expected))
    torch.testing.assert_close(
        torch.compile(torch.sin, backend="eager")(layer.weight), expected.sin()
    )
    torch.testing.assert_close(torch.vmap(torch.sum)(layer.weight), expected.sum(1))
    torch.testing.assert_close(torch.tensor(layer.weight.tolist()), expected)
    assert f"{layer.weight[0, 0]:.3f}" == f"{expected[0, 0]:.3f}"
    weight = layer.weight
    weight.retain_grad()
    total = weight.square().sum()
    assert_same(torch.autograd.grad(total, weight, retain_graph=True)[0], 2 * weight)
    weight.grad = None
    total.backward()
    assert_same(weight.grad, 2 * weight)


def test_a_whole_copy_is_the_new_raw_weight_whatever_it_was_computed_from():
    layer = normed(nn.Linear(30, 30))
    layer.weight.data = given = layer.weight.data.clone() + 0.05
    torch.testing.assert_close(layer.weight, by_svd(given))


@pytest.mark.parametrize("after", range(0, 400, 7))
def test_an_interrupted_initialiser_leaves_the_layer_normalized(after):
    layer, calls = normed(nn.Linear(70, 70)), itertools.count()
    weight = layer.weight

    def interrupt(frame, event, _):
        if "normparam" in frame.f_code.co_filename and next(calls) == after:
            raise KeyboardInterrupt

    sys.settrace(interrupt)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            nn.init.normal_(weight)
    finally:
        sys.settrace(None)
    assert sigma(layer(torch.eye(70)) - layer.bias) == pytest.approx(1, abs=1e-3)
