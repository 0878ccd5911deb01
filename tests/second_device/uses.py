"""The main uses on the second device, against the CPU. `test_second_device.py` runs this file."""

import collections
import contextlib
import copy
from pathlib import Path
from unittest import mock

import pytest
import torch
from backend import CPU, GPU, waits
from kinds import KINDS, build, images, objective
from oracles import normed, sigma, snapshot, through_torch, worst
from torch import nn

import normparam
from normparam import ModelAverage, NormMonitor, advance, fold, norms

OURS = str(Path(normparam.__file__).parent)
UP, DOWN = "cpu to gpu", "gpu to cpu"


@contextlib.contextmanager
def counted():
    """How often our own code made the host wait, by cause."""
    waits.clear()
    found = collections.Counter()
    yield found
    for (cause, line), count in waits.items():
        if line.startswith(OURS):
            found[cause] += count


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, check_device=False, atol=1e-5, rtol=1e-4)


def net(device, seed=0):
    """With many small tensors, one large one, and statistics."""
    torch.manual_seed(seed)
    small = [layer for _ in range(6) for layer in (normed(nn.Linear(12, 12)), nn.Tanh())]
    wide = [nn.Linear(12, 140), nn.BatchNorm1d(140), normed(nn.Linear(140, 140))]
    return nn.Sequential(nn.Flatten(), nn.Linear(50, 12), *small, *wide).to(device)


class Run:
    def __init__(self, model):
        self.model, self.device = model, next(model.parameters()).device
        self.optimizer, self.steps = torch.optim.SGD(model.parameters(), 0.1), 0

    def batch(self):
        return images(self.steps).to(self.device)

    def train(self, steps=1):
        for _ in range(steps):
            self.optimizer.zero_grad()
            objective(self.model(self.batch())).backward()
            self.optimizer.step()
            self.steps += 1
        return self


def test_the_device_refuses_the_cpus_tensors_and_counts_waits():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2).to(GPU) + torch.ones(2)
    with counted() as found:
        normed(nn.Linear(3, 3).to(GPU))
    assert found[DOWN] > 0


@pytest.mark.parametrize("kind", KINDS)
def test_training_is_the_cpus_and_waits_only_for_a_slack(kind):
    run = Run(build(kind).to(GPU)).train(3)
    norms(run.model)  # which uploads its constants
    with counted() as found:
        run.train()
        norms(run.model)
    # A slack's search has five rounds, in the forward pass and again in `norms`.
    assert found == ({"nonzero": 10} if kind == "conv slack" else {})
    assert_close(run.model(run.batch()), Run(build(kind)).train(4).model(images(4)))


@pytest.mark.parametrize("make", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layer_that_is_wrapped_on_the_device(make):
    layer, x = normed(make(4, 80).to(GPU), "weight_hh_l0"), torch.randn(3, 2, 4).to(GPU)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    for _ in range(3):
        with counted() as found:
            objective(layer(x)[0]).backward()
            optimizer.step()
    assert found == {}
    assert sigma(layer.weight_hh_l0) == pytest.approx(1, abs=1e-3)


def test_a_hand_written_step_and_a_monitor_never_wait():
    model = net(GPU)
    monitor = NormMonitor(model)
    for step in range(3):
        x = images(step).to(GPU)
        with counted() as found:
            (objective(model(x)) + sum(monitor().values())).backward()
            for parameter in model.parameters():
                parameter.data.sub_(0.01 * parameter.grad)
            model.zero_grad()
            advance(model)
    assert found == {}


def test_moving_in_mid_run():
    results = []
    for device in (CPU, GPU):
        run = Run(net(CPU))
        average = ModelAverage(run.model, 0.5, 0)
        average.attach(run.optimizer)
        for run.device in (CPU, device, CPU, device):
            run.model.to(run.device)
            run.train(2)
        results.append([fold(run.model).state_dict(), average.averaged_state_dict()])
    assert_close(*results)


@pytest.mark.parametrize(("source", "target"), [(CPU, GPU), (GPU, CPU), (GPU, GPU)], ids=str)
@pytest.mark.parametrize("layout", ["ours", "plain", "torch's"])
def test_loading(source, target, layout):
    saved, model = Run(net(source)).train(2).model.eval(), net(target, 1).eval()
    state = fold(saved).state_dict() if layout == "plain" else saved.state_dict()
    state = normparam.checkpoints.to_torch_layout(state) if layout == "torch's" else state
    model.load_state_dict(through_torch(state))
    assert_close(model(images(0).to(target)), saved(images(0).to(source)))


def test_a_target_network_waits_once_a_call():
    run = Run(net(GPU))
    target = copy.deepcopy(run.model).requires_grad_(False)
    for _ in range(4):
        run.train()
        for own, theirs in zip(target.parameters(), run.model.parameters(), strict=True):
            own.data.lerp_(theirs.data, 0.005)
        with counted() as found:
            target(run.batch())
    assert found == {DOWN: 1}
    assert worst(target[2:14]) < 1.001


# The flag of the finite guard is read one update late. On CUDA that copy does not block.
WAITS = {
    "default": ({}, {DOWN: 1}),
    "unguarded": ({"check_finite": False}, {}),
    "capturable": ({"capturable": True}, {}),
    "several": ({"beta": [0.5, 0.9], "start_iteration": 0}, {DOWN: 1}),
    # The small floats, the counter and the one large weight.
    "on the CPU": ({"device": "cpu", "check_finite": False}, {DOWN: 3}),
    "on the CPU, guarded": ({"device": "cpu"}, {DOWN: 5}),
}


@pytest.mark.parametrize(("options", "expected"), WAITS.values(), ids=WAITS)
def test_averaging_is_the_cpus(options, expected):
    results = []
    for device in (CPU, GPU):
        run = Run(net(device))
        average = ModelAverage(run.model, **options)
        average.attach(run.optimizer)
        run.train(30)
        with counted() as found:
            run.train()
        again = ModelAverage(net(device, 1), **options)
        again.load_state_dict(through_torch(average.state_dict()))
        again.recalibrate_batch_norm([images(0)], progress=False)
        with average.swapped() as model:
            swapped = model.eval()(run.batch()).detach()
        scores = average.choose(lambda model, run=run: objective(model(run.batch()))).scores
        outputs = [each.averaged_model(run.batch()) for each in (average, again)]
        results.append([swapped, scores, outputs, average.ensemble(run.batch())])
        average.copy_to_model()
        assert_close(run.model(run.batch()), swapped)
    assert_close(*results)
    assert found == expected


@pytest.mark.parametrize("home", [None, "cpu"])
def test_a_weight_that_is_not_finite_is_skipped(home):
    run = Run(net(GPU))
    average = ModelAverage(run.model, 0.5, 0, device=home)
    average.update_average()
    before = average.averaged_state_dict()
    run.model[1].bias.data.fill_(torch.nan)
    with pytest.warns(normparam.NormparamWarning, match="skipped"):
        assert (average.update_average(), average.num_updates_skipped) == (None, 1)
    assert_close(average.averaged_state_dict(), before)


@pytest.mark.parametrize("plain", [False, True])
def test_a_teacher_adds_no_wait(plain):
    results = []
    for device in (CPU, GPU):
        run = Run(net(device))
        average = ModelAverage(run.model, 0.9, 0, check_finite=False)
        average.attach(run.optimizer)
        average.add_teacher(teacher := (fold if plain else copy.deepcopy)(run.model))
        run.train(3)
        with counted() as found:
            run.train()
        results.append(teacher(run.batch()))
    assert_close(*results)
    assert found == {}


def in_lightning(device, folder):
    import lightning
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy

    from normparam.lightning import ModelAverageCallback

    class Anywhere(CPUAccelerator):
        def setup_device(self, device):
            """The CPU's refuses any other."""

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net(CPU)

        def training_step(self, x):
            assert x.device == device
            return objective(self.net(x))

        def validation_step(self, x):
            self.log("val_loss", self.training_step(x))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    batches = torch.utils.data.DataLoader([images(0), images(1)], batch_size=None)
    for epochs, path in ((1, None), (2, folder / "last.ckpt")):
        callback = ModelAverageCallback(0.5, 0, save="average", evaluate_average="both")
        trainer = lightning.Trainer(
            strategy=SingleDeviceStrategy(device, Anywhere()),
            callbacks=[callback, lightning.pytorch.callbacks.ModelCheckpoint(folder, "last")],
            max_epochs=epochs,
            logger=False,
        )
        trainer.fit(Module(), batches, batches, ckpt_path=path)
    return trainer.callback_metrics["val_average_loss"], callback.average.averaged_state_dict()


def in_transformers(device, folder):
    from trainer_runs import Normalized, trainer_for
    from transformers import TrainingArguments

    from normparam.transformers import ModelAverageCallback

    for path in (None, str(folder / "checkpoint-4")):
        callback = ModelAverageCallback(0.5, save="average", evaluate_average="both")
        there = property(lambda args: (args._setup_devices, device)[1])
        with mock.patch.object(TrainingArguments, "device", there):
            trainer = trainer_for(folder, Normalized(), callback, optim="sgd")
            trainer.accelerator.device_placement = False
            trainer.train(path)
    score = trainer.state.log_history[-2]["eval_average_loss"]
    assert next(trainer.model.parameters()).device == device
    return score, snapshot(fold(trainer.model))


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize("run", [in_lightning, in_transformers])
def test_a_callback_scores_saves_and_resumes(run, tmp_path):
    assert_close(run(GPU, tmp_path / "second"), run(CPU, tmp_path / "first"))
