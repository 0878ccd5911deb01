"""Every entry point gives inside autocast exactly what it gives outside."""

import copy
import tempfile

import pytest
import torch
from kinds import KINDS, WRAPS, build, fit, images, plain
from oracles import assert_same, normed, snapshot
from torch import nn

import normparam
from normparam import ModelAverage, checkpoints, functional, posthoc, schedules


def wrapped(name):
    model = plain()
    for layer in model[::3]:
        WRAPS[name](layer, "weight")
    return model


MODELS = {
    **{kind: lambda kind=kind: build(kind) for kind in KINDS if kind != "conv certified"},
    **{name: lambda name=name: wrapped(name) for name in ("hook", "parametrization")},
    "float16": lambda: build("power").half(),
}


def moved(model):
    generator = torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        parameter.data.add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model


def averaged(model, **options):
    average = ModelAverage(model, [0.5, schedules.power_function(0.1)], 0, **options)
    held = average.averaged_model
    moved(model)
    normparam.advance(model)
    average.update_average()
    return average, snapshot(held)


def averaging(model):
    average, held = averaged(model)
    found = [held, average.averaged_state_dict(), average.averaged_state_dict(layout="live")]
    with average.swapped():
        found.append(model[3].weight.detach().clone())
    with average.editing() as edited:
        edited[3].weight.data.mul_(0.5)
    with tempfile.TemporaryDirectory() as folder:
        posthoc.save_snapshot(average, folder)
        found.append(posthoc.reconstruct(folder, 0.09))
    average.load_state_dict(snapshot(average))
    average.load_average(found[1], num_updates=3)
    average.restart()
    return [*found, snapshot(average)]


def raw_averaging(model):
    average, held = averaged(model, remove_wn_wrapper=False)
    average.copy_to_model()
    return held, snapshot(average)


def writing(model):
    with normparam.raw_weights(model):
        nn.init.normal_(model[3].weight)
    nn.init.normal_(model[3].weight)
    model[0].reset_parameters()
    normparam.advance(moved(model), converge=True)
    return snapshot(moved(model).eval()), normparam.norms(model)


def converting(model):
    state = snapshot(model)
    other = build("power").to(next(model.parameters()).dtype)
    for layer in (other[0], other[3]):
        normed(normparam.remove_spectral_norm(layer), target="current")
    other.load_state_dict(checkpoints.fold_state_dict(state, model))
    theirs = checkpoints.to_torch_layout(other.state_dict())
    other.load_state_dict(theirs)
    return theirs, checkpoints.convert_state_dict(theirs), snapshot(other)


def shipping(model):
    x = images(0)[:1].to(next(model.parameters()).dtype)
    return [
        snapshot(normparam.fold(model)),
        snapshot(normparam.soup([model, moved(copy.deepcopy(model))])),
        snapshot(normparam.certify(model, x)),
        [layer.norm for layer in normparam.audit(model, x).layers],
        snapshot(normparam.remove_spectral_norm(model[3]).eval()),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("use", [averaging, raw_averaging, writing, converting, shipping])
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_on_models(make, use):
    expected = use(make().eval())
    with torch.autocast("cpu"):
        model = make().eval()
        if make is MODELS["parametrization"]:  # torch's own starts by iterating, under autocast
            with torch.autocast("cpu", enabled=False):
                model = make().eval()
        found = use(model)
    assert_same(found, expected)


def test_on_tensors_and_bounds():
    def run():
        model, weight = build("power"), torch.randn(90, 100)
        state = functional.power_step(weight + 0.1, functional.init_state(weight))
        params = dict(moved(model).named_parameters())
        return [
            functional.normalize(weight, state),
            functional.advance_buffers(model, params, dict(model.named_buffers())),
            normparam.lipschitz_bound(model, images(0)[:1]),
        ]

    expected = run()
    with torch.autocast("cpu"):
        assert_same(run(), expected)


def test_a_step_with_an_attached_average():
    def run(inside):
        model = build("power")
        average = ModelAverage(model, 0.5, 0)

        def step(optimizer):
            with average.attach(optimizer), torch.autocast("cpu", enabled=inside):
                optimizer.step()

        fit(model, step=step)
        return snapshot(average)

    assert_same(run(True), run(False))


def test_autocast_does_not_keep_the_weights_that_an_average_replaced():
    model = plain()
    average, _ = averaged(model)
    with torch.autocast("cpu"):
        model(images(0))
        average.copy_to_model()
        assert_same(model(images(0)), average.averaged_model(images(0)))
