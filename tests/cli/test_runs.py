"""Which checkpoints are taken, in what order, and what may be replaced."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from click.testing import CliRunner
from commanding import refused, run, warned, written

from normparam.checkpoints import average, unpickling
from normparam.cli.commands import command

pytestmark = pytest.mark.usefixtures("scratch")


def save(name, value, **more):
    path, state = Path(name), {"fc.weight": torch.full((2, 2), float(value)), **more}
    path.parent.mkdir(parents=True, exist_ok=True)
    (safetensors.torch.save_file if path.suffix == ".safetensors" else torch.save)(state, path)
    return path


def mean_in(name="out.pt"):
    return written(name)["fc.weight"][0, 0].item()


NAMES = {
    "fairseq": lambda n: f"checkpoint_{n}_{n}000.pt",
    "fairseq, in one epoch": lambda n: f"checkpoint_{1 + n // 11}_{n}00.pt",
    "Lightning": lambda n: f"epoch={n // 5}-step={n}0.ckpt",
    "with a score": lambda n: f"val_loss={1 / n:.3f}-epoch={n}.ckpt",
    "a whole score": lambda n: f"acc{90 - n}_ep{n}.pt",
    "a score after the label": lambda n: f"model_{n}epochs_{1 / n:.2f}.pt",
    "a whole score after the label": lambda n: f"model_{n}epochs_{90 - n}.pt",
    "a whole score, named": lambda n: f"acc={90 - n}_{n}.pt",
    "a score alone": lambda n: f"weights.{n}-{1 / n:.2f}.pt",
    "timm": lambda n: f"checkpoint-{n}.pth.tar",
    "kohya": lambda n: f"style_v2-{n:06}.safetensors",
    "kohya's default": lambda n: f"last-{n:06}.safetensors",
    "a LoRA's rank": lambda n: f"opt_rank16-{n}.safetensors",
    "a constant first": lambda n: f"resnet50_{n}.pth",
    "units": lambda n: f"model_{n}00k.pt" if n < 10 else f"model_{n / 10:g}M.pt",
    "the label last": lambda n: f"{20 - n}_{n}steps.pt",
    "in a parent": lambda n: f"step_{n}/model.pt",
    "in a parent, unlabelled": lambda n: f"{n}/checkpoint.pth",
    "other folders": lambda n: f"snap{n}/model.safetensors",
}


@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
def test_the_last_three_of_twelve(name):
    paths = sorted(save(f"run7/{name(n)}", n) for n in range(1, 13))
    run("average", *paths, "--last", 3, "-o", "out.pt")
    assert mean_in() == pytest.approx(11)
    for extra in ("best_epoch_7.pt", "checkpoint_last.pt", "style_v2.safetensors", "avg5.pt"):
        if "style" not in extra or "style" in name(1):
            save(f"run7/{extra}", 100)
    report = average("run7", "all.pt", last=3, weights=[1, 1, 2])
    assert mean_in("all.pt") == pytest.approx(11.25)
    assert [path.name for path in report.inputs] == [Path(name(n)).parts[0] for n in (10, 11, 12)]
    assert report.shares == [0.25, 0.25, 0.5]
    assert "order" in report.left_out["run7/checkpoint_last.pt"]
    assert "last 3" in report.left_out[f"run7/{Path(name(9)).parts[0]}"]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["step_1.pt", "best.pt", "step_2.pt"], "best.pt cannot be placed"),
        (["1.pt", "2.pt", "best_1.pt"], "best_1.pt cannot be placed"),
        (["loss=0.5.pt", "loss=0.25.pt"], "no whole number"),
        (["model-v1.ckpt", "model-v2.ckpt"], "no whole number"),
        (["a/step_5.pt", "b/step_5.pt"], "do not put"),
        (["epoch=1-step=9.pt", "epoch=2-step=3.pt"], "do not put"),
        (["checkpoint3.pt", "checkpoint_3_30.pt", "checkpoint4.pt"], "do not put"),
    ],
)
def test_an_order_that_is_not_known_is_never_used(names, message):
    for value, name in enumerate(names):
        save(name, value)
    for option in (["--last", 1], ["--ema", 0.4]):
        assert message in refused("average", *names, *option, "-o", "out.pt")
    run("average", *names, "-o", "out.pt")
    assert mean_in() == pytest.approx((len(names) - 1) / 2)


def test_without_numbers_the_order_is_as_typed_and_a_folder_has_none():
    paths = [save(f"run/{name}.pt", value) for value, name in enumerate("cab")]
    run("average", *paths, "--last", 2, "-o", "out.pt")
    assert mean_in() == 1.5
    assert "no numbers" in refused("average", "run", "--last", 2, "-o", "x.pt")
    assert "no numbers" in refused("average", "run", "--weights", "1,2,3", "-o", "x.pt")
    run("average", "run", "-o", "x.pt")
    assert mean_in("x.pt") == 1


def test_a_folder_of_files_gives_their_mean():
    for step in range(1, 5):
        save(f"run/step_{step}.safetensors", step)
    save("run/optimizer_4.pt", 100)
    run("average", "run", "-o", "out")
    assert mean_in("out") == 2.5
    for output in ("run/step_1.safetensors", "run/step_4.safetensors"):
        assert "one of the inputs" in refused(
            "average", "run", "--last", 1, "-o", output, "--force"
        )
    save("run/disc_step_4.safetensors", 9)
    assert "more than one way" in refused("average", "run", "-o", "x")


def test_the_parts_of_one_checkpoint_are_not_a_run():
    for value, name in enumerate(["model", "model_1", "model_2"]):
        save(f"in/{name}.safetensors", value)
    Path("in/random_states_0.pkl").touch()
    assert "only checkpoint found" in warned("average", "in", "-o", "out")
    assert safetensors.torch.load_file("out/model_2.safetensors")["fc.weight"].mean() == 2


def test_ranks_are_not_a_run_and_one_numbered_file_is():
    for name in ("a/model_rank_0.pt", "a/model_rank_1.pt", "b/best.pt"):
        save(name, 5)
    assert "holds no weights" in refused("average", "a", "-o", "out.pt")
    save("b/step_1.pt", 1)
    assert "only checkpoint found" in warned("average", "b", "-o", "out.pt")
    assert mean_in() == 1


def test_a_steps_beta_is_refused():
    paths = [save(f"step_{n}.pt", n) for n in (500, 1000, 1500, 2000)]
    line = refused("average", *paths, "--ema", 0.999, "-o", "out.pt")
    assert "--ema 0.999 would give the oldest checkpoint 99.7%" in line
    assert "0.79 at most" in line
    assert average(paths, "out.pt", ema=0.79).shares[0] == pytest.approx(0.79**3)


@pytest.mark.parametrize("damage", ["only an average", "empty", "cut off", "a shard is missing"])
def test_a_checkpoint_that_cannot_be_read_is_left_out_and_listed(damage):
    for step in (1, 2, 3):
        save(f"run/checkpoint-{step}/model.safetensors", step)
    (killed := Path("run/checkpoint-4")).mkdir()
    if damage == "only an average":
        save(killed / "average/model.safetensors", 100)
    elif damage == "cut off":
        path = save(killed / "model.safetensors", 100)
        path.write_bytes(path.read_bytes()[:-4])
    elif damage == "a shard is missing":
        (killed / "model.safetensors.index.json").write_text('{"weight_map": {"fc.weight": "a"}}')
    report = average("run", "out.pt", last=2)
    assert mean_in() == 2.5
    assert "cannot be read" in report.left_out["run/checkpoint-4"]
    assert "checkpoint-4" in refused("average", "run/checkpoint-3", killed, "-o", "x.pt")


def test_a_file_that_was_cut_off_is_left_out_of_its_run():
    paths = [save(f"run/step_{step}.pt", step) for step in (1, 2, 3)]
    paths[2].write_bytes(paths[2].read_bytes()[:200])
    assert "cannot be read" in run("average", "run", "-o", "out.pt")
    assert mean_in() == 1.5


LOSSES = {1: 0.9, 2: 0.25, 3: float("nan"), 4: 0.5, 5: 0.75, 6: None}


def by_name():
    for step, loss in LOSSES.items():
        save(f"run/step={step}-val_loss={loss or float('nan'):.2f}.pt", step)


def by_trainer_state():
    history = []
    for step, loss in LOSSES.items():
        history += [{"step": step, "loss": 1 / step}] + [{"step": step, "val_loss": loss}] * bool(
            loss
        )
        state = json.dumps({"global_step": step, "log_history": history, "best_metric": 0.0})
        path = save(f"run/checkpoint-{step}/model.safetensors", step)
        path.with_name("trainer_state.json").write_text(state, "utf-8-sig")


@pytest.mark.parametrize("write", [by_name, by_trainer_state])
def test_the_best_of_a_run(write):
    write()
    printed = run("average", "run", "--best", 2, "--lowest", "val_loss", "-o", "out.pt")
    assert mean_in() == 3
    assert ["(scored 0.25)" in printed, "(scored 0.5)" in printed] == [True, True]
    report = average("run", "high.pt", best=2, highest="val_loss", weights=[1, 3])
    assert (mean_in("high.pt"), report.scores) == (4, [0.9, 0.75])
    assert sorted(report.left_out.values()).count("no val_loss") == 2
    average("run", "late.pt", last=3, best=1, lowest="val_loss")
    assert mean_in("late.pt") == 4
    for options, message in [
        (["--best", 2, "--lowest", "val"], "step, val_loss."),
        (["--best", 5, "--lowest", "val_loss"], "Only 4 checkpoints have a score"),
        (["--best", 2], "goes with one metric"),
        (["--lowest", "val_loss"], "goes with one metric"),
        (["--best", 2, "--lowest", "a", "--highest", "b"], "goes with one metric"),
    ]:
        assert message in refused("average", "run", *options, "-o", "x.pt")


@pytest.mark.parametrize(
    ("name", "metric"),
    [
        ("epoch=3-train_loss=9-loss={}.ckpt", "loss"),
        ("best_model_1000_val_f1={}.pt", "val_f1"),
        ("epoch=3_val_average-1_loss={}.ckpt", "val_average-1_loss"),
    ],
)
def test_scores_in_names(name, metric):
    paths = [save(name.format(text), at) for at, text in enumerate(["-0.5", "1e-05", "2", "0.25"])]
    assert average(paths, "out.pt", best=3, lowest=metric).scores == [-0.5, 1e-5, 0.25]


def test_the_best_need_no_order_and_a_copy_counts_once():
    for name, value in {"best-epoch=1-loss=0.1": 1, "loss=0.2": 2, "epoch=3-loss=0.3": 3}.items():
        save(f"run/{name}.ckpt", value)
    save("run/epoch=4.ckpt", 4)
    Path("run/last.ckpt").symlink_to("loss=0.2.ckpt")
    save("run/step=1-loss=0.0.ckpt", 6), save("run/best-step=1-loss=0.0.ckpt", 6)
    assert sorted(average("run", "out.pt", best=3, lowest="loss").scores) == [0, 0.1, 0.2]
    assert mean_in() == pytest.approx(3)


def test_the_working_folder_is_not_replaced(monkeypatch):
    for step in (1, 2):
        save(f"run/checkpoint-{step}/model.safetensors", step)
    Path("out").mkdir()
    monkeypatch.chdir("out")
    assert "working folder" in refused("average", "../run", "-o", ".")


def test_a_name_that_the_output_cannot_encode():
    paths = [save(f"模型/step_{step}.pt", step) for step in (1, 2)]
    arguments = ["average", *map(str, paths), "-o", "out.pt"]
    result = CliRunner(charset="cp1252").invoke(command, arguments, catch_exceptions=False)
    assert (result.exit_code, mean_in()) == (0, 1.5)


@pytest.mark.parametrize(
    "name", ["other.safetensors", "model-00001-of-00002.safetensors", "vae/model.safetensors"]
)
def test_force_deletes_nothing_that_it_does_not_write(name):
    for step in (1, 2):
        save(f"run/checkpoint-{step}/model.safetensors", step)
    precious = save(f"models/{name}", 7).read_bytes()
    assert "would delete" in refused("average", "run", "-o", "models", "--force")
    assert Path("models", name).read_bytes() == precious
    assert "overlaps" in refused("average", "run", "--last", 1, "-o", "run/checkpoint-1", "--force")


@pytest.mark.parametrize(
    ("options", "flags", "python", "shell"),
    [
        ({}, [], "force=True", "--force"),
        ({"last": 3}, ["--last", 3], "`last`", "--last"),
        ({"ema": 2.0}, ["--ema", 2], "ema=2.0", "--ema 2.0"),
        ({"step": 0}, ["--step", 0], "`step` needs `width`", "--step needs --width"),
        ({"width": 0.1, "last": 1}, ["--width", 0.1, "--last", 1], "`last`", "--last"),
        ({"skip": "a b", "force": True}, ["--skip", "a b", "--force"], "['a b']", "--skip 'a b'"),
        (
            {"key": "x", "force": True},
            ["--key", "x", "--force"],
            "2.pt: .* with `key`",
            "with --key",
        ),
    ],
)
def test_errors_speak_the_callers_language(options, flags, python, shell):
    paths, before = [save(f"{n}.pt", n) for n in (1, 2)], save("out.pt", 0).read_bytes()
    with pytest.raises(ValueError, match=python.replace("[", r"\[")) as caught:
        average(paths, "out.pt", **options)
    assert "--" not in str(caught.value)
    assert shell in refused("average", *paths, "-o", "out.pt", *flags)
    assert Path("out.pt").read_bytes() == before


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "no inputs"),
        ([torch.nn.Linear(1, 1)], {}, "soup"),
        ("a.pt", {"last": 0}, "last=0"),
        ("a.pt", {"rank": 1.5}, "rank=1.5"),
        ("a.pt", {"skip": [3]}, "globs"),
    ],
)
def test_bad_arguments(inputs, options, message):
    save("a.pt", 1)
    with pytest.raises((ValueError, TypeError), match=message):
        average(inputs, "out.pt", **options)


def test_an_index_over_the_limit(monkeypatch):
    Path("index.json").write_text(json.dumps({"weight_map": {"a" * 99: "a.pt"}}))
    monkeypatch.setattr(unpickling, "MAX_JSON", 99)
    assert "too large" in refused("inspect", "index.json")


def test_python_needs_no_click_and_a_signal_to_the_command_leaves_nothing(tmp_path):
    for step in (1, 2):
        save(f"run/checkpoint-{step}/model.safetensors", step)
    code = """
import os, signal, sys
sys.modules.update(click=None, rich=None, huggingface_hub=None)
import safetensors.torch
from normparam.checkpoints import average
average("run", "whole")
del sys.modules["click"], sys.modules["rich"]
safetensors.torch.save_file = lambda *_: os.kill(os.getpid(), signal.SIGTERM)
sys.argv[1:] = "average run -o cut".split()
from normparam.cli import main
main()
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 128 + signal.SIGTERM
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "whole"]
