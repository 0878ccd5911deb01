"""What lies beside the weights, and models that differ a little."""

import argparse
import collections
import dataclasses
import enum
import fractions
import os
import shlex
from pathlib import Path

import lightning
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from commanding import refused, run, warned, written
from lightning.pytorch.callbacks import ModelCheckpoint
from omegaconf import OmegaConf
from oracles import assert_same, mlp, plain_mlp, train
from torch import nn
from torch.nn.utils import prune
from versions import READS_OLD_FORMAT

from normparam.checkpoints import average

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
    report = average("run", "out.ckpt", last=2, keep_container=True)
    model, contents = opened("out.ckpt")
    inputs = [opened(path)[0].net[2].weight for path in report.inputs]
    torch.testing.assert_close(model.net[2].weight, sum(inputs) / 2)
    assert (model.hparams.config, contents["global_step"]) == (config, 6)
    assert "optimizer_states" in report.left_out.keys() - contents.keys()
    printed = run("average", "run", "-o", "plain.pt")
    (line,) = [line for line in printed.splitlines() if "--keep-container" in line]
    assert "without epoch, global_step" in line
    assert "is nested" in refused("average", "run", "--keep-container", "-o", "x.safetensors")


def test_a_container_keeps_its_prefixes_and_tells_of_its_other_model():
    models = [nn.DataParallel(plain_mlp(seed=seed)) for seed in (1, 2)]
    for step, model in enumerate(models):
        optimizer = train(model.module, 1).state_dict() | {"loss_scale": 1}
        contents = {"model": model.state_dict(), "last_optimizer_state": optimizer, "step": step}
        torch.save(contents | {"ema": plain_mlp().state_dict()}, f"{step}.pt")
    options = ["--key", "model", "--keep-container", "-o", "out.pt"]
    assert "also has ema" in warned("average", "1.pt", "0.pt", *options)
    assert (list(written()), written()["step"]) == (["model", "step", "ema"], 1)
    torch.testing.assert_close(written()["model"], mean_of(*(m.state_dict() for m in models)))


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
    average(["0.pt", "1.pt"], "out.pt")
    average(["0.pt", "1.pt"], "whole.pt", keep_container=True)
    assert not Path("ran").exists()
    whole = torch.load("whole.pt", weights_only=False)
    assert (type(whole), type(whole["config"])) == (Attributes, type(build()))
    assert whole["config"] == build()
    torch.testing.assert_close([written(), whole["model"]], [mean_of(*states)] * 2)


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        (lambda s: {"model": plain_mlp(), "history": {"loss": torch.ones(3)}}, "under model"),
        (lambda s: {"model": plain_mlp(), "ema": s}, "Or pass --key ema"),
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
    assert "folded into plain ones: weight" in warned(*arguments)
    run(*arguments, "--keep-container")
    layers[2].load_state_dict(safetensors.torch.load_file("out.safetensors"))
    torch.testing.assert_close(layers[2].weight, (layers[0].weight + layers[1].weight) / 2)
    assert safetensors.safe_open("out.safetensors", "pt").metadata()["a"] == "b"


@pytest.mark.parametrize("options", [[], ["--keep-container"]])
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
    advice = shlex.split(refused("average", "run", "-o", output).rpartition("or pass ")[2][:-1])
    assert advice == ["--skip", "*.attn.bias"]
    report = average("run", output, skip=[advice[1], "4.*"])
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
    assert "--skip classifier.bias --skip classifier.weight" in line
    run("average", "a", "b", "-o", "out", "--skip", "classifier.*")
    mean, newest = (safetensors.torch.load_file(f"{n}/model.safetensors") for n in ("out", "b"))
    assert_same(mean["classifier.weight"], newest["classifier.weight"])
    assert "id2label" in warned("average", "a", "c", "-o", "other")
    for folder, text in {"a": '{"x": 0, "y": 1}', "b": '{"y": 0, "x": 1}'}.items():
        Path(folder, "vocab.json").write_text(text)
    assert "other tokens" in warned("average", "a", "b", "-o", "x", "--skip", "classifier.*")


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
