"""What lies beside the weights, and models that differ a little."""

import argparse
import collections
import copy
import dataclasses
import enum
import fractions
import os
from pathlib import Path
from unittest import mock

import lightning
import numpy as np
import pytest
import safetensors.torch
import torch
import torch_ema
import transformers
from commanding import refused, run, written
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf
from oracles import assert_same, loss_of, mlp, plain_mlp, train
from torch import nn
from torch.nn.utils import prune
from versions import READS_OLD_FORMAT

from normparam import fold
from normparam.checkpoints import average
from normparam.lightning import ModelAverageCallback

pytestmark = pytest.mark.usefixtures("scratch")


def mean_of(*states):
    return {key: sum(state[key] for state in states) / len(states) for key in states[0]}


class Regressor(lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()
        self.net = mlp(config.width)

    def training_step(self, x):
        return self.net(x).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
def test_lightning_opens_the_container():
    def opened(path):
        contents = torch.load(path, weights_only=False)
        return Regressor.load_from_checkpoint(path, **trusting), contents

    trusting = {"weights_only": False} if lightning.__version__ >= "2.6" else {}
    saver = ModelCheckpoint("run", save_top_k=-1, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], **quiet)
    config = OmegaConf.create({"width": 12, "more": {"sizes": [1, 2]}})
    trainer.fit(Regressor(config), torch.utils.data.DataLoader(torch.randn(8, 10), 4))
    report = average("run", "out.ckpt", last=2)
    model, contents = opened("out.ckpt")
    inputs = [opened(path)[0].net[2].weight for path in report.inputs]
    torch.testing.assert_close(model.net[2].weight, sum(inputs) / 2)
    assert (model.hparams.config, contents["global_step"]) == (config, 6)
    assert "optimizer_states" in report.left_out.keys() - contents.keys()
    printed = run("average", "run", "--last", 2, "-o", "plain.pt", "--no-keep-container")
    assert "without epoch, global_step" in printed
    torch.testing.assert_close(written("plain.pt")["net.2.weight"], sum(inputs) / 2)
    run("average", "run", "--last", 2, "-o", "flat.safetensors")
    model.load_state_dict(safetensors.torch.load_file("flat.safetensors"))
    torch.testing.assert_close(model.net[2].weight, sum(inputs) / 2)
    assert "is nested" in refused("average", "run", "--keep-container", "-o", "x.safetensors")


@pytest.mark.parametrize("options", [[], ["--key", "model", "--keep-container"]])
def test_every_model_is_averaged_in_its_place(options):
    files = []
    for step in (0, 1):
        model, other = nn.DataParallel(plain_mlp(seed=step)), plain_mlp(seed=step + 2)
        other[2].bias = other[0].bias
        optimizer = train(model.module, 1).state_dict() | {"loss_scale": 1}
        contents = {"model": model.state_dict(), "last_optimizer_state": optimizer, "step": step}
        contents["ema"] = torch.optim.swa_utils.AveragedModel(other).state_dict()
        contents["shadow"] = torch_ema.ExponentialMovingAverage(
            other.parameters(), 0.9
        ).state_dict()
        contents["head"] = {"W": torch.randn(2, 2), "b": torch.randn(2)}
        contents["history"] = {"loss": torch.ones(step + 1)}
        torch.save(contents, f"{step}.pt")
        files.append(contents)
    run("average", "1.pt", "0.pt", *options, "-o", "out.pt")
    (old, new), mean = files, written()
    assert list(mean) == ["model", "step", "ema", "shadow", "head", "history"]
    assert_same([mean["step"], mean["history"]], [1, new["history"]])
    assert mean["model"]._metadata == new["model"]._metadata
    assert mean["ema"]["module.2.bias"].data_ptr() == mean["ema"]["module.0.bias"].data_ptr()
    for name in ("model", "ema", "head"):
        torch.testing.assert_close(
            dict(mean[name]), mean_of(old[name], new[name]), check_dtype=False
        )
    shadows = [dict(enumerate(each["shadow"]["shadow_params"])) for each in (old, new, mean)]
    torch.testing.assert_close(shadows[2], mean_of(*shadows[:2]))
    torch.save({"model": old["model"], "head": old["head"]}, "0.pt")
    assert "has the model ema/module, and 0.pt does not" in refused(
        "average", "0.pt", "1.pt", "-o", "x"
    )


class Tied(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = mlp()
        self.net[2].bias = self.net[0].bias

    def training_step(self, step):
        return loss_of(self.net, int(step))

    def validation_step(self, _):
        self.log("val_loss", loss_of(self.net, 99), batch_size=1)
        self.log("val_odd", float([3, 1, 4, 2][self.current_epoch % 4]), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize("save", ["live", "average"])
def test_the_best_of_our_callbacks_checkpoints(save):
    def trainer(*others):
        options = {"submodule": "net", "exclude": "4.bias", "save": save, "evaluate_average": True}
        callbacks = [ModelAverageCallback([0.8, 0.5], 0, **options), *others]
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        return lightning.Trainer(accelerator="cpu", max_epochs=4, callbacks=callbacks, **quiet)

    def loaded(path):
        (runner := trainer()).validate(Tied(), data, path, verbose=False)
        kept = runner.callbacks[0].average
        states = [kept.averaged_state_dict(0), kept.averaged_state_dict(1)]
        return runner.callback_metrics["val_loss"], [*states, fold(kept.module).state_dict()]

    data = torch.utils.data.DataLoader(range(3))
    trainer(ModelCheckpoint("run", monitor="val_odd", save_top_k=-1)).fit(Tied(), data, data)
    report = average("run", "out.ckpt", best=2, lowest="val_odd")
    assert [path.name[:7] for path in report.inputs] == ["epoch=1", "epoch=3"]
    (_, first), (_, second), (score, found) = map(loaded, [*report.inputs, "out.ckpt"])
    expected = [mean_of(*pair) for pair in zip(first, second, strict=True)]
    torch.testing.assert_close([dict(each) for each in found], expected)
    average(report.inputs, "one.pt", key="callbacks/ModelAverageCallback[net]/averages.0")
    (plain := plain_mlp()).load_state_dict(written("one.pt"))
    torch.testing.assert_close([dict(plain.state_dict()), loss_of(plain, 99)], [expected[0], score])


class Detector(nn.Module):
    """Pickled whole, as YOLO's are."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3), nn.SiLU())
        self.again, self.rnn, self.other = self.body[0], nn.GRU(3, 3), Running()
        self.register_buffer("grid", torch.randn(torch.randint(1, 9, ())), persistent=False)

    def forward(self, x):
        return self.rnn(self.body(x))[0]


def test_pickled_modules_open_as_they_did_and_none_of_their_code_runs():
    files = [{"model": Detector().half(), "ema": Detector().half(), "epoch": n} for n in (0, 1)]
    for step, contents in enumerate(files):
        contents["ema"].body[1].running_var.uniform_()
        torch.save(contents, f"{step}.pt")
    with mock.patch.object(nn.Module, "__setstate__", side_effect=AssertionError):
        average(["0.pt", "1.pt"], "out.pt")
        average(["0.pt", "1.pt"], "flat.pt", key="ema")
    assert not Path("ran").exists()
    mean, x = torch.load("out.pt", weights_only=False), torch.randn(2, 3, 3)
    for name in ("model", "ema"):
        expected = Detector().half()
        expected.load_state_dict(
            mean_of(*(copy.deepcopy(each[name]).float().state_dict() for each in files))
        )
        torch.testing.assert_close(mean[name].state_dict(), expected.state_dict())
        assert_same(mean[name].grid, files[1][name].grid)
    assert_same(written("flat.pt"), dict(mean["ema"].state_dict()))
    torch.testing.assert_close(
        mean["ema"].float().eval()(x), expected.float().eval()(x), atol=2e-3, rtol=0
    )


def test_detectors_with_other_orders_of_classes():
    for file, names in {"a.pt": "xy", "b.pt": "yx"}.items():
        (model := nn.Linear(2, 2)).names = dict(enumerate(names))
        torch.save({"model": model}, file)
    assert "would mix classes" in refused("average", "a.pt", "b.pt", "-o", "out.pt")


def nest(depth, width):
    return nn.Sequential(*[nest(depth - 1, width)] * width) if depth else nn.Linear(1, 1)


def holding(tensor):
    layer = nn.Linear(1, 1)
    layer.register_buffer("x", tensor)
    return layer


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nest(17, 1), "more than 16 deep"),
        (lambda: nest(12, 30), "over 100000 layers"),
        (lambda: holding(torch.ones(1).expand(10**12)), "limit is 100 times"),
        (lambda: nn.ModuleList([holding(torch.ones(10**5))] * 2000), "limit is 100 times"),
        (lambda: nn.ModuleDict({"a" * 2000: nn.Linear(1, 1)}), "limit is 1000"),
        (lambda: mlp(), "normparam.fold(model)"),
    ],
)
def test_the_limits_hold_for_pickled_modules(build, message):
    torch.save({"model": build()}, "in.pt")
    assert message in refused("average", "in.pt", "in.pt", "-o", "out.pt")


class Colour(enum.Enum):
    RED = 1


class Attributes(dict):
    pass


@dataclasses.dataclass
class Outer:
    @dataclasses.dataclass
    class Inner:
        size: int

    inner: Inner


def _touch():
    Path("ran").touch()
    return 0


class Running:
    def __reduce__(self):
        return _touch, ()


OBJECTS = {
    "omegaconf": lambda: OmegaConf.create({"a": [1, {"b": "${c}"}], "c": 2}),
    "namespace": lambda: argparse.Namespace(path=Path("/a"), best=np.float32(2)),
    "defaultdict": lambda: collections.defaultdict(list, a=[1]),
    "empty defaultdict": lambda: collections.defaultdict(int),
    "deque": lambda: collections.deque([1, fractions.Fraction(1, 2)], 5),
    "enum": lambda: Colour.RED,
    "dict subclass": lambda: Attributes(a=Attributes()),
    "nested class": lambda: Outer(Outer.Inner(3)),
    "function": lambda: nn.functional.gelu,
    "builtins": lambda: [range(3), slice(2), frozenset({1}), int],
}


@pytest.mark.parametrize("zipped", [True, False][: 1 + READS_OLD_FORMAT])
@pytest.mark.parametrize("build", OBJECTS.values(), ids=OBJECTS)
def test_other_objects_are_passed_on_and_never_run(build, zipped):
    states = [plain_mlp(seed=seed).state_dict() for seed in (1, 2)]
    for step, state in enumerate(states):
        contents = Attributes(config=build(), model=state, other=Running())
        torch.save(contents, f"{step}.pt", _use_new_zipfile_serialization=zipped)
    average(["0.pt", "1.pt"], "out.pt", keep_container=False)
    average(["0.pt", "1.pt"], "whole.pt")
    assert not Path("ran").exists()
    whole = torch.load("whole.pt", weights_only=False)
    assert (type(whole), type(whole["config"])) == (Attributes, type(build()))
    assert whole["config"] == build()
    torch.testing.assert_close([written(), whole["model"]], [mean_of(*states)] * 2)


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        (lambda s: {"model": s, "history": {"loss": torch.ones(3)}}, "--key: model, history"),
        (lambda s: {"model": plain_mlp(), "ema": s}, "--key: model, ema"),
        (lambda s: {**s, "4.bias": np.ones(3)}, "under 4.bias (numpy"),
        (lambda s: {"model": s, "x": os.getcwd}, "getcwd"),
    ],
)
def test_weights_that_cannot_be_read_are_not_passed_over(beside, message):
    torch.save(beside(plain_mlp().state_dict()), "in.pt")
    assert message in refused("fold", "in.pt", "out.pt")


def test_too_many_classes(monkeypatch):
    classes = [type(f"C{n}", (), {"__module__": __name__}) for n in range(201)]
    for each in classes:
        monkeypatch.setitem(globals(), each.__name__, each)
    torch.save({"model": plain_mlp().state_dict(), "x": classes}, "in.pt")
    assert "more than 200 classes" in refused("inspect", "in.pt")


def test_folding_is_told_and_the_container_does_not_fold():
    layers = [nn.utils.parametrizations.weight_norm(nn.Linear(3, 2)) for _ in range(3)]
    for step in (0, 1):
        safetensors.torch.save_file(layers[step].state_dict(), f"{step}.safetensors", {"a": "b"})
    arguments = ["average", "0.safetensors", "1.safetensors", "-o", "out.safetensors", "--force"]
    assert "into plain ones: weight" in run(*arguments, "--no-keep-container")
    run(*arguments)
    layers[2].load_state_dict(safetensors.torch.load_file("out.safetensors"))
    torch.testing.assert_close(layers[2].weight, (layers[0].weight + layers[1].weight) / 2)
    assert safetensors.safe_open("out.safetensors", "pt").metadata()["a"] == "b"


@pytest.mark.parametrize("options", [[], ["--no-keep-container"]])
def test_pruned_layers_apply_the_mean(options):
    layers = [prune.random_unstructured(nn.Linear(9, 9), "weight", 0.5) for _ in range(2)]
    for step, layer in enumerate(layers):
        torch.save(layer.state_dict(), f"{step}.pt")
    run("average", "0.pt", "1.pt", "-o", "out.pt", *options)
    applied = written()["weight_orig"] * written()["weight_mask"]
    torch.testing.assert_close(applied, (layers[0].weight + layers[1].weight) / 2)
    assert set(written()["weight_mask"].flatten().tolist()) == {0, 1}


@pytest.mark.parametrize("output", ["out.safetensors", "out"])
def test_extra_tensors_and_skip(output):
    old, new = (dict(plain_mlp(seed=seed).state_dict()) for seed in (1, 2))
    extras = {
        "position_ids": torch.arange(4)[None],
        **{f"{n}.attn.bias": torch.ones(2) for n in "02"},
    }
    for step, state in enumerate([old | extras, new]):
        Path(f"run/{step}").mkdir(parents=True)
        safetensors.torch.save_file(state, f"run/{step}/model.safetensors")
    assert "an extra 0.attn.bias" in refused("average", "run", "-o", output)
    report = average("run", output, skip=["*.attn.bias", "4.*"])
    assert {"position_ids", "2.attn.bias", "4.weight"} <= report.left_out.keys()
    found = safetensors.torch.load_file(output if "." in output else "out/model.safetensors")
    expected = mean_of(old, new) | {key: new[key] for key in ("4.weight", "4.bias")}
    torch.testing.assert_close(found, expected)


def test_classifiers_with_other_orders_of_labels():
    sizes = {"vocab_size": 9, "hidden_size": 4, "num_attention_heads": 1, "num_hidden_layers": 1}
    for folder, labels in {"a": "xyz", "b": "zyx", "c": "uvw"}.items():
        config = transformers.BertConfig(id2label=dict(enumerate(labels)), **sizes)
        transformers.BertForSequenceClassification(config).save_pretrained(folder)
    line = refused("average", "a", "b", "-o", "out")
    assert "id2label" in line
    assert "--skip" not in line
    run("average", "a", "b", "-o", "out", "--skip", "classifier.*")
    mean, newest = (safetensors.torch.load_file(f"{n}/model.safetensors") for n in ("out", "b"))
    assert_same(mean["classifier.weight"], newest["classifier.weight"])
    assert "id2label" in refused("average", "a", "c", "-o", "other")
    for folder, text in {"a": '{"x": 0, "y": 1}', "b": '{"y": 0, "x": 1}'}.items():
        Path(folder, "vocab.json").write_text(text)
    assert "would mix their rows" in refused(
        "average", "a", "b", "-o", "x", "--skip", "classifier.*"
    )


@pytest.mark.hub
def test_a_published_model_and_its_own_fine_tune():
    import huggingface_hub

    name = "sentence-transformers/all-MiniLM-L6-v2"
    path = huggingface_hub.hf_hub_download(name, "model.safetensors")
    tuned = transformers.AutoModel.from_pretrained(name)
    bias = tuned.pooler.dense.bias.data.add_(2)
    tuned.save_pretrained("tuned")
    report = average([path, "tuned"], "out.pt")
    assert list(report.left_out) == ["embeddings.position_ids"]
    torch.testing.assert_close(written()["pooler.dense.bias"], bias - 1)
