"""What a user does to `averaged_model` is kept in the average, or refused."""

import copy

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same, batch, mlp, plain_mlp, snapshot, train, wide
from torch import nn
from torch.nn.utils import prune
from torch.optim.swa_utils import update_bn

from normparam import ModelAverage, fold

X = batch(99)[0]
BATCHES = [3 * batch(step)[0] for step in range(3)]


def trained(model, beta=0.75, **options):
    average = ModelAverage(model, beta, 0, **options)
    train(model, 3, after=average.update_average)
    return average


def normalizing(width=24):
    return mlp(width).append(nn.BatchNorm1d(3))


def resumed(average, **options):
    other = ModelAverage(normalizing(), average.beta, 0, **options)
    other.load_state_dict(average.state_dict())
    return other.averaged_models[-1]


SAVES = {
    "state_dict": resumed,
    "pickle": lambda average, **_: copy.deepcopy(average).averaged_models[-1],
    "plain": lambda average, **_: loaded(fold(normalizing()), average.averaged_state_dict(-1)),
    "live": lambda average, **_: loaded(normalizing(), average.averaged_state_dict(-1, "live")),
    "copy_to_model": lambda average, **_: average.copy_to_model(-1) or average.module,
}


def loaded(model, state):
    model.load_state_dict(state)
    return model


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
@pytest.mark.parametrize("beta", [0.75, [0.5, 0.75]])
@pytest.mark.parametrize("options", [{}, {"buffers": "copy"}, {"capturable": True}])
def test_torchs_update_bn_is_saved(save, beta, options):
    average = trained(normalizing(), beta, **options)
    first = average.averaged_state_dict(0)
    update_bn(BATCHES, average.averaged_models[-1])
    model = save(average, **options)
    features = torch.stack([model[:5](x) for x in BATCHES])
    torch.testing.assert_close(model[5].running_var, features.var(1).mean(0))
    if beta != 0.75:
        assert_same(average.averaged_state_dict(0), first)


def test_update_bn_before_the_first_update_is_saved():
    average = ModelAverage(normalizing(), 0.75, 0)
    update_bn(BATCHES, average.averaged_model)
    assert_same(resumed(average)[5].running_var, average.averaged_model[5].running_var)


def own_step(model):
    model.requires_grad_()(X.to(model[0].weight.dtype)).square().sum().backward()
    torch.optim.Adam(model.parameters(), 0.1, fused=True).step()
    model.requires_grad_(False).zero_grad()


def swap_rows(model):
    model[2].weight.data[[5, 90]] = model[2].weight.data[[90, 5]]


EDITS = {
    "load": lambda m: m.load_state_dict(fold(normalizing(150)).state_dict()),
    "load a part": lambda m: m[2].load_state_dict(plain_mlp(150, 4)[2].state_dict()),
    "train": own_step,
    "one entry": lambda m: m[2].weight.data[77, 33].add_(1),
    "the last entry": lambda m: m[2].weight.data[-1, -1].add_(1),
    "a bias": lambda m: m[2].bias.data[77].add_(1),
    "numpy": lambda m: m[2].weight.detach()[70, 35][None].view(torch.int16).numpy().put(-1, 16000),
    "signs": lambda m: m[2].weight.data.neg_(),
    "rows": swap_rows,
    "new memory": lambda m: setattr(m[2].weight, "data", m[2].weight * 2),
    "transposed": lambda m: setattr(m[2].weight, "data", m[2].weight.data.T),
    "new parameter": lambda m: setattr(m[2], "weight", nn.Parameter(m[2].weight + 1, False)),
    "statistics": lambda m: (m.train()(X.to(m[0].weight.dtype)), m.eval()),
}
USES = {
    "save": ModelAverage.state_dict,
    "read": lambda average: average.averaged_model,
    "hook": lambda average: average.module[0].register_forward_hook(lambda *_: None),
}


@given(
    st.lists(st.sampled_from([*EDITS, *USES, *["step"] * 9, "drop"]), min_size=2, max_size=10),
    st.booleans(),
)
def test_every_edit_is_blended_on_from(actions, with_teacher):
    """The oracle is a separate model, which is edited alike and averaged by hand."""
    model = normalizing(150)
    average = trained(model, [0.9, 0.75])
    held, teacher = average.averaged_models[1], fold(model)
    oracle = copy.deepcopy(held)
    if with_teacher:
        average.add_teacher(teacher, 1)
    for action in ["step", *actions, "step"]:
        if action == "step":
            train(model, 1, after=average.update_average)
            for mean, live in zip(
                *(m.state_dict().values() for m in (oracle, fold(model))), strict=True
            ):
                mean.copy_(0.75 * wide(mean) + 0.25 * wide(live) if mean.ndim else live)
        elif action in USES:
            USES[action](average)
        elif action == "drop":
            held = None
        else:
            held = held or average.averaged_models[1]
            torch.testing.assert_close(held.state_dict(), oracle.state_dict())
            oracle.load_state_dict(held.state_dict())  # Adam would magnify their rounding
            EDITS[action](held), EDITS[action](oracle)
    torch.testing.assert_close(average.averaged_state_dict(1), oracle.state_dict())
    if with_teacher:
        torch.testing.assert_close([*teacher.parameters()], [*oracle.parameters()])


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_of_a_sixteen_bit_model_is_kept_and_the_rest_keeps_its_precision(edit):
    average = trained(normalizing(150)).bfloat16()
    held = average.averaged_model
    average.update_average()
    before, unedited = snapshot(average)["averages.2.weight"][0], held[2].weight.clone()
    edit(held)
    assert_same(average.averaged_state_dict(), snapshot(held))
    expected = torch.where(held[2].weight == unedited, before, held[2].weight)
    assert_same(average.state_dict()["averages.2.weight"][0], expected)


@pytest.mark.parametrize("options", [{}, {"exclude": "0"}, {"capturable": True}])
@pytest.mark.parametrize("cast", [nn.Module.half, nn.Module.double, lambda m: m.half().float()])
def test_holding_and_casting_a_model_leaves_the_run_bit_for_bit(cast, options):
    watched, alone = (trained(normalizing(150), **options) for _ in range(2))
    held = watched.averaged_model
    for step in range(6):
        for average in (watched, alone):
            train(average, 1, start=step, after=average.update_average)
        assert_same(held[2].weight, alone.averaged_state_dict()["2.weight"].to(held[2].weight))
        if step == 3:
            cast(held)
    assert_same(watched.state_dict(), alone.state_dict())


def test_a_graph_through_a_held_model_does_not_outlive_an_update():
    average = trained(plain_mlp(150))
    held = average.averaged_model
    average.update_average()
    output = held[2](torch.ones(150, requires_grad=True))
    average.update_average()
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


def fuse(model):
    model[2].weight.data.mul_(2)
    model[5] = nn.Identity()


def masked():
    model = normalizing(150)
    model.register_buffer("head_mask", torch.ones(3))
    model[4].requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (fuse, "layers were changed"),
        (lambda m: m.__setitem__(4, nn.Linear(150, 3)), "layers were changed"),
        (lambda m: prune.l1_unstructured(m[2], "weight", 0.5), "layers were changed"),
        (lambda m: m[0].bias.data.add_(1), "0.bias is not stored"),
        (lambda m: m.head_mask[0].zero_(), "head_mask is not stored"),
        (lambda m: m[4].bias.data.add_(1), r"4.bias is frozen.*editing\(\)"),
        (lambda m: m[2].weight.data.fill_(torch.nan), "not finite"),
        (lambda m: setattr(m[2].bias, "data", torch.ones(7)), r"shape \(7,\)"),
    ],
)
def test_an_edit_that_cannot_be_kept_is_refused_once_and_changes_nothing(edit, message):
    average = trained(masked(), exclude="0")
    held = average.averaged_model
    average.update_average()
    before = snapshot(average)
    held[5].running_var.fill_(9)
    edit(held)
    edited = snapshot(held)
    with pytest.raises(RuntimeError, match=rf"{message}.*deepcopy"):
        average.state_dict()
    assert_same(snapshot(average), before)
    average.update_average()
    assert_same(snapshot(held), edited)
    assert_same(snapshot(average.averaged_model), average.averaged_state_dict())


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
@pytest.mark.parametrize("include", [None, "*lora*"])
@pytest.mark.parametrize("frozen", [False, True])
def test_pefts_merge_never_reaches_the_average(merge, include, frozen):
    config = peft.LoraConfig(target_modules=["2"], init_lora_weights=False)
    model = peft.get_peft_model(plain_mlp(150), config)
    average = trained(model if frozen else model.requires_grad_(), include=include)
    held, before = average.averaged_model, snapshot(average)
    expected = held(X)
    getattr(held, merge)()
    with pytest.raises(RuntimeError, match="cannot be kept"):
        average.state_dict()
    with pytest.raises(ValueError, match="replaced or merged"), average.editing() as edited:
        getattr(edited, merge)()
    assert_same(snapshot(average), before)
    torch.testing.assert_close([held(X), average.averaged_model(X)], [expected] * 2)


def test_a_layer_that_is_replaced_in_a_model_that_nobody_holds_is_refused_at_the_next_update():
    average = trained(plain_mlp())
    average.averaged_model[1] = nn.Identity()
    with pytest.raises(RuntimeError, match="layers were changed"):
        average.update_average()
    assert type(average.averaged_model[1]) is nn.Tanh


@pytest.mark.parametrize("to", [torch.bfloat16, torch.float32, "meta"])
def test_a_cast_in_inference_mode_or_a_move_to_meta_does_not_stop_training(to):
    watched, alone = (trained(normalizing(150)) for _ in range(2))
    held = watched.averaged_model
    with torch.inference_mode():
        held.double().to(to)
    for average in (watched, alone):
        train(average, 3, after=average.update_average)
    assert_same(watched.state_dict(), alone.state_dict())
    if to != "meta":
        assert_same(held[2].weight, alone.averaged_model[2].weight.to(to))


@pytest.mark.parametrize("beta", [None, 0.999])
def test_a_load_that_the_first_update_would_replace_is_refused(beta):
    average = ModelAverage(plain_mlp(), beta)
    average.averaged_model.load_state_dict(plain_mlp(seed=1).state_dict())
    with pytest.raises(RuntimeError, match="load_average"):
        average.update_average()
    assert average.num_updates_tracked == 0


def test_so_is_an_edit_while_the_average_still_copies():
    average = ModelAverage(plain_mlp(150), 0.999)
    held = average.averaged_model
    average.update_average()
    held[2].weight.data[77, 33] = 5
    with pytest.raises(RuntimeError, match=r"would replace 2\.weight"):
        average.update_average()


def test_editing_refuses_a_tensor_that_is_excluded():
    average = trained(plain_mlp(), exclude="0")
    before = snapshot(average)
    with pytest.raises(ValueError, match=r"0\.weight is not stored"), average.editing() as model:  # noqa: PT012
        model[0].weight.data.zero_()
        model[2].weight.data.zero_()
    assert_same(snapshot(average), before)
