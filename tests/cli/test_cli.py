import argparse
import io
import json
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from commanding import refused, run, written
from kinds import record
from oracles import assert_same, mlp, plain_mlp, sigma, train
from torch import nn
from versions import READS_OLD_FORMAT, needs_torchscript

from normparam import ModelAverage, fold, posthoc
from normparam.layers import CountSketch

pytestmark = pytest.mark.usefixtures("scratch")


def hooked(seed=0):
    model = plain_mlp(seed=seed)
    for layer in model[::2]:
        nn.utils.spectral_norm(layer)
    optimizer = train(model, 3)
    model.eval()(torch.ones(1, 10))
    applied = {
        f"{n}.{t}": getattr(model[n], t).detach() for n in (0, 2, 4) for t in ("weight", "bias")
    }
    return model, optimizer, applied


def prefixed(state, outer="", inner=""):
    return {outer + key.replace(".", f".{inner}", 1): value for key, value in state.items()}


def from_cuda(state, path):
    with mock.patch("torch.serialization.location_tag", return_value="cuda:3"):
        torch.save(state, path)


def sharded(state, path):
    places = {key: f"part-{at % 2}.safetensors" for at, key in enumerate(state)}
    for name in set(places.values()):
        safetensors.torch.save_file({k: v for k, v in state.items() if places[k] == name}, name)
    with open(path, "w", encoding="utf-8-sig") as file:
        json.dump({"weight_map": places}, file)


SAVERS = {
    "clean": torch.save,
    "safetensors": safetensors.torch.save_file,
    "old format": lambda s, p: torch.save(s, p, _use_new_zipfile_serialization=False),
    "from CUDA": from_cuda,
    "sharded": sharded,
    "wrapped": lambda s, p: torch.save(prefixed(s, "_orig_mod.module.", "module._orig_mod."), p),
    "nested": lambda s, p: torch.save(
        {
            "run": {"net_G": s, "noise": torch.ones(3)},
            "optimizers": [hooked()[1].state_dict()],
            "history": torch.ones(9),
            "args": argparse.Namespace(lr=1),
            "best": np.float32(1),
            "rng": (torch.get_rng_state(), np.random.get_state()),
        },
        p,
    ),
    "AveragedModel": lambda s, p: torch.save(
        {"n_averaged": torch.tensor(3), **prefixed(s, "module.")}, p
    ),
}


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
@pytest.mark.parametrize("name", ["model", "model.pth", "model.safetensors"])
def test_however_it_was_saved_it_folds_alike(save, name):
    model, _, applied = hooked()
    save(dict(model.state_dict()), name)
    if save is SAVERS["old format"] and not READS_OLD_FORMAT:
        assert "before torch 1.6" in refused("fold", name, "out.pt")
        torch.save(torch.load(io.BytesIO(Path(name).read_bytes()), weights_only=False), name)
    run("fold", name, "out.pt")
    torch.testing.assert_close(written(), applied)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_stays_half(dtype):
    model, _, applied = hooked()
    torch.save({key: value.to(dtype) for key, value in model.state_dict().items()}, "in.pt")
    run("average", "in.pt", "in.pt", "-o", "out.safetensors", "--no-keep-container")
    expected = {key: value.to(dtype) for key, value in applied.items()}
    torch.testing.assert_close(
        safetensors.torch.load_file("out.safetensors"),
        expected,
        atol=0,
        rtol=3 * torch.finfo(dtype).eps,
    )


def test_inspect(tmp_path):
    model, _, applied = hooked()
    torch.save({"model": model.state_dict()}, "in.pt")
    facts = json.loads(run("inspect", "in.pt", "--json", "--plot", "plot.png"))
    assert (facts["key"], facts["layouts"]) == ("model", ["torch spectral hook"])
    row, layer = facts["layers"][1], model[2]
    estimate = (layer.weight_u @ layer.weight_orig @ layer.weight_v).item()
    assert [row["stored_estimate"], row["true_norm"], row["applied_norm"]] == pytest.approx(
        [estimate, sigma(layer.weight_orig), sigma(applied["2.weight"])], rel=1e-5
    )
    assert f"{estimate:.5g}" in run("inspect", "in.pt")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    torch.save(mlp(target=3.0).state_dict(), "ours.pt")
    row = json.loads(run("inspect", "ours.pt", "--json"))["layers"][0]
    assert [row["stored_estimate"], row["applied_norm"]] == pytest.approx([row["true_norm"], 3])
    torch.save(applied, "plain.pt")
    assert run("inspect", "plain.pt") == "6 tensors; layout: plain\n"


def test_names_are_printed_as_text():
    name = "[red]$\\x$\x1b[2J\n"
    state = {name + key: value for key, value in hooked()[0].state_dict().items()}
    torch.save({"a": state, name: dict(state)}, "in.pt")
    for text in (
        run("inspect", "in.pt", "--key", name, "--plot", "p.svg"),
        refused("inspect", "in.pt"),
    ):
        assert "[red]$\\x$\\x1b[2J\\n" in text
        assert "\x1b" not in text


def test_two_models_need_a_key():
    (first, _, _), (second, _, applied) = hooked(), hooked(1)
    torch.save({"params": first.state_dict(), "params_ema": second.state_dict()}, "in.pt")
    assert "--key: params, params_ema" in refused("fold", "in.pt", "out.pt")
    assert "no model called ema" in refused("fold", "in.pt", "out.pt", "--key", "ema")
    run("fold", "in.pt", "out.pt", "--key", "params_ema")
    torch.testing.assert_close(written(), applied)


def test_our_own_averages_come_out_whole():
    model = mlp()
    model[2].bias = model[0].bias
    average = ModelAverage(model, [0.5, 0.9], 0)
    train(model, 3, after=average.update_average)
    torch.save(average.state_dict(), "in.pt")
    assert "averages.0, averages.1, module" in refused("inspect", "in.pt")
    run("fold", "in.pt", "out.pt", "--key", "averages.1")
    assert_same(written(), average.averaged_state_dict(1))
    run("fold", "in.pt", "out.safetensors", "--key", "module")
    torch.testing.assert_close(
        safetensors.torch.load_file("out.safetensors"), dict(fold(model).state_dict())
    )


def test_equal_axes_need_dim():
    layer = nn.utils.spectral_norm(nn.ConvTranspose1d(3, 3, 2))
    layer(torch.ones(1, 3, 4))
    torch.save(nn.Sequential(layer).state_dict(), "in.pt")
    assert "--dim 0.weight=0, or 1" in refused("fold", "in.pt", "out.pt")
    run("fold", "in.pt", "out.pt", "--dim", "0.*=1")
    torch.testing.assert_close(written()["0.weight"], layer.weight)


def test_a_child_that_is_really_called_module_is_kept():
    state = {"module.weight": torch.ones(2), "head.module.weight": torch.ones(2)}
    torch.save(state, "in.pt")
    run("fold", "in.pt", "out.pt")
    assert list(written()) == ["module.weight", "head.weight"]
    run("fold", "in.pt", "out.pt", "--keep-prefixes", "--force")
    assert list(written()) == list(state)


def test_average_is_the_weighted_mean_of_applied_weights():
    models = [hooked()[0], mlp(seed=1), plain_mlp(seed=2)]
    sketches = [CountSketch(30, 4)] * 3
    for at, (model, sketch) in enumerate(zip(models, sketches, strict=True)):
        torch.save({**model.state_dict(), **prefixed(sketch.state_dict(), "sketch.")}, f"{at}.pt")
    run(
        "average",
        "0.pt",
        "1.pt",
        "2.pt",
        "-o",
        "out.pt",
        "--weights",
        "1, 2,5",
        "--no-keep-container",
    )
    expected = sum(
        share / 8 * model[2].weight for share, model in zip((1, 2, 5), models, strict=True)
    )
    torch.testing.assert_close(written()["2.weight"], expected)
    assert_same([written()["sketch.h"], written()["sketch.s"]], [sketches[0].h, sketches[0].s])
    run("average", "0.pt", "1.pt", "2.pt", "-o", "kept.pt", "--weights", "1,2,5")
    torch.testing.assert_close(dict(written("kept.pt")), written())  # the newest is plain
    torch.save(torch.load("2.pt") | {"sketch.s": -sketches[0].s}, "1.pt")
    assert "sketch.s has no mean" in refused("average", "1.pt", "2.pt", "-o", "other.pt")


def test_average_names_the_file_that_does_not_fit(tmp_path):
    broken = plain_mlp()
    broken[2].bias.data[0] = torch.nan
    for name, model in (("a.pt", plain_mlp()), ("narrow.pt", plain_mlp(9)), ("nan.pt", broken)):
        torch.save(model.state_dict(), name)
    assert "a.pt does not match narrow.pt: its 0.weight" in refused(
        "average", "a.pt", "narrow.pt", "-o", "o"
    )
    assert "2.bias is not finite in nan.pt" in refused("average", "nan.pt", "a.pt", "-o", "o")
    assert "2 weights for 1" in refused("average", "a.pt", "-o", "o", "--weights", "0,5")
    assert not (tmp_path / "o").exists()


def test_post_hoc_average(tmp_path):
    record(tmp_path / "run")
    assert "--width" in refused("average", "run", "-o", "out.pt")
    assert "another folder" in refused("average", "run", "--width", 0.07, "-o", "run/x.safetensors")
    run("average", "run", "--width", 0.07, "--step", 15, "-o", "out.safetensors")
    assert_same(
        safetensors.torch.load_file("out.safetensors"), posthoc.reconstruct("run", 0.07, step=15)
    )


def nested(depth):
    return {"inner": nested(depth - 1)} if depth else {"weight": torch.ones(1)}


def cut_off(save):
    def write(path):
        save(dict(plain_mlp().state_dict()), path)
        path.write_bytes(path.read_bytes()[:-300])

    return write


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda p: None, "does not exist"),
        (lambda p: p.mkdir(), "holds no weights"),
        (lambda p: p.touch(), "empty"),
        (lambda p: p.write_bytes(b"\x89PNG" * 9), "not a torch or safetensors file"),
        (lambda p: p.write_bytes(b"\x80\x02junk"), "damaged"),
        (lambda p: p.write_text("version https://git-lfs"), "git lfs pull"),
        (lambda p: p.write_text('{"a":' * 100_000), "weight_map"),
        (lambda p: p.write_text('{"weight_map": {"a": "../x"}}'), "outside its folder"),
        (lambda p: torch.save(argparse.Namespace(lr=1), p), "torch.save(model.state_dict()"),
        pytest.param(
            lambda p: torch.jit.save(torch.jit.script(nn.Linear(1, 1)), p),
            "TorchScript",
            marks=needs_torchscript,
        ),
        (lambda p: torch.save({"epoch": 3}, p), "no model weights"),
        (lambda p: torch.save(nested(17), p), "more than 16 deep"),
        *[(cut_off(SAVERS[kind]), "cut off") for kind in ("clean", "safetensors")],
        (cut_off(SAVERS["old format"]), "cut off" if READS_OLD_FORMAT else "before torch 1.6"),
    ],
)
def test_a_bad_file_gets_one_line(tmp_path, write, message):
    write(tmp_path / "bad")
    line = refused("fold", "bad", "out.pt")
    assert line.startswith("Error: bad")
    assert message in line
    assert not (tmp_path / "out.pt").exists()


def test_what_may_be_overwritten(tmp_path):
    sharded(dict(plain_mlp().state_dict()), "index")
    (tmp_path / "alias").symlink_to("index")
    (tmp_path / "out.pt").write_text("precious")
    for output in ("index", "alias", "part-0.safetensors"):
        assert "one of the inputs" in refused("fold", "index", output, "--force")
    assert "--force" in refused("fold", "index", "out.pt")
    before = set(tmp_path.iterdir())
    with mock.patch("torch.save", side_effect=OSError("disk full")):
        assert "disk full" in refused("fold", "index", "out.pt", "--force")
    assert ((tmp_path / "out.pt").read_text(), set(tmp_path.iterdir())) == ("precious", before)


def test_python_dash_m():
    torch.save(nested(16), "in.pt")
    result = subprocess.run(
        [sys.executable, "-m", "normparam", "inspect", "in.pt"], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert "layout: plain" in result.stdout


@pytest.mark.hub
@pytest.mark.slow
def test_a_published_checkpoint_with_weight_norm():
    import huggingface_hub
    import transformers

    name = "facebook/wav2vec2-base-960h"
    path = huggingface_hub.hf_hub_download(name, "model.safetensors")
    conv = transformers.Wav2Vec2ForCTC.from_pretrained(name).wav2vec2.encoder.pos_conv_embed.conv
    (row,) = json.loads(run("inspect", path, "--json"))["layers"]
    expected = [sigma(conv.parametrizations.weight.original1), sigma(conv.weight)]
    assert [row["true_norm"], row["applied_norm"]] == pytest.approx(expected, rel=1e-5)
    run("fold", path, "out.safetensors")
    torch.testing.assert_close(
        safetensors.torch.load_file("out.safetensors")[row["name"]], conv.weight
    )
