import argparse
import contextlib
import datetime
import resource
import zipfile
from pathlib import Path, PureWindowsPath
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
from commanding import refused, run, written
from oracles import assert_same, mlp, plain_mlp, train
from torch import nn
from torch.nn.utils import prune
from versions import READS_OLD_FORMAT

from normparam import ModelAverage

pytestmark = pytest.mark.usefixtures("scratch")


@pytest.fixture
def state():
    return dict(plain_mlp().state_dict())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tail", [nn.Identity(), nn.LayerNorm(3)])
def test_packed_weights_are_not_dropped(tail):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(3, 3), tail))
    torch.save(model.state_dict(), "in.pt")
    assert "before quantizing" in refused("fold", "in.pt", "out.pt")


@pytest.mark.parametrize("name", ["model", "student"])
@pytest.mark.parametrize("key", ["weight", "ce.weight"])
def test_a_criterion_is_not_taken_for_the_model(name, key):
    model = {"W": torch.ones(2, 2), "b": torch.ones(2)}
    torch.save({name: model, "criterion": {key: torch.ones(2)}}, "in.pt")
    assert f"--key: {name}, criterion" in refused("fold", "in.pt", "out.pt")


def test_what_is_left_out_is_named(state):
    extras = {"noise": torch.ones(3), "fixed": {"z": torch.ones(2, 2)}, "rng": [torch.ones(1)] * 2}
    torch.save({"net": state, **extras}, "in.pt")
    for arguments in (["fold", "in.pt", "a.pt"], ["average", "in.pt", "in.pt", "-o", "b.pt"]):
        assert "in.pt under: rng (2), noise (1), fixed (1)" in run(*arguments, "--key", "net")
    torch.save(state, "in.pt")
    assert "Left out" not in run("fold", "in.pt", "c.pt")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("fc.weight", torch.int8),
        ("fc.qweight", torch.int32),
        ("fc.codes", torch.uint8),
        ("fc.weight", torch.float8_e4m3fn),
    ],
)
def test_quantized_weights_are_averaged_only_where_they_agree(name, dtype):
    for file, code, scale in (("a.pt", 1, 1.0), ("b.pt", 2, 1.0), ("c.pt", 1, 3.0)):
        codes = torch.full((2, 2), float(code)).to(dtype)
        torch.save({name: codes, "fc.scale": torch.full((2,), scale)}, file)
    assert f"{name} is quantized, and differs in a.pt" in refused(
        "average", "a.pt", "b.pt", "-o", "out.pt"
    )
    run("average", "a.pt", "c.pt", "-o", "out.pt")
    assert (written()[name].float() * written()["fc.scale"] == 2).all()


def test_counters_that_differ_are_told():
    for count in (1, 2):
        torch.save({"bn.weight": torch.ones(2), "bn.count": torch.tensor(count)}, f"{count}.pt")
    assert "no mean from 2.pt: bn.count" in run("average", "1.pt", "2.pt", "-o", "out.pt")


LOOK_ALIKES = {
    "RWKV": {"att.time_maa_v": (1, 1, 8), "att.time_maa_g": (1, 1, 8)},
    "gates": {"weight_v": (8,), "weight_g": (8,)},
    "a hook's keys": {"x_orig": (3, 4), "x_u": (3, 4), "x_v": (3, 4)},
    "a wrapper's": {"x_bar": (3,), "x_u": (3,), "x_v": (3,)},
    "a scale's": {"x_ori": (3, 4), "x_scale": (3, 4)},
    "BigGAN's": {"weight": (3, 4), "u0": (1, 3)},
    "pruning's": {"x_orig": (3, 4), "x_mask": (4,)},
    "a mask token": {"mask_token": (1, 1, 8)},
}


@pytest.mark.parametrize("options", [[], ["--no-keep-container"]])
@pytest.mark.parametrize("shapes", LOOK_ALIKES.values(), ids=LOOK_ALIKES)
def test_a_name_proves_nothing(shapes, options):
    state = {key: torch.randn(shape) for key, shape in shapes.items()}
    torch.save({key: torch.zeros_like(value) for key, value in state.items()}, "0.pt")
    torch.save(state, "1.pt")
    for order in (["0.pt", "1.pt"], ["1.pt", "0.pt"]):
        run("average", *order, "-o", "out.pt", "--force", *options)
        torch.testing.assert_close(written(), {key: value / 2 for key, value in state.items()})


@pytest.mark.filterwarnings("ignore:.*[sS]parse")
@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_a_sparse_buffer_is_kept(convert):
    for step, edges in enumerate([1.0, 1.0, 2.0]):
        graph = convert(edges * torch.eye(3))
        torch.save({"fc.weight": torch.full((2,), float(step)), "graph": graph}, f"{step}.pt")
    run("average", "0.pt", "1.pt", "-o", "out.pt")
    assert_same(written()["graph"].to_dense(), torch.eye(3))
    assert "graph has no mean" in refused("average", "0.pt", "2.pt", "-o", "other.pt")


def stack(rows):
    return {
        "num_updates_tracked": torch.tensor(1),
        "averages.w": rows,
        "averages.v": torch.ones(1, 2),
    }


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"weight": torch.ones(1, 20).expand(10**9, 20)}, "limit is 100 times"),
        (stack(torch.ones(10**9, 0)), "limit is 100 times"),
        (dict.fromkeys(map("{}.weight".format, range(2000)), torch.ones(10**5)), "100 times"),
        ({"a." * 15_000 + "weight": torch.ones(2)}, "limit is 1000"),
        (stack(torch.ones(0, 2)), "1 to 1000 rows"),
        (stack(torch.ones(1001, 2)), "1 to 1000 rows"),
        (stack(torch.tensor(1.0)), "1 to 1000 rows"),
    ],
)
def test_past_a_limit_no_tensor_is_copied(contents, message):
    torch.save(contents, "in.pt")
    with mock.patch.object(torch.Tensor, "clone", side_effect=AssertionError):
        for command in (["inspect"], ["average", "-o", "out.pt"]):
            assert message in refused(*command, "in.pt")


def zipped_anew(source, target):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))


def test_a_compressed_archive(state):
    torch.save(state, "plain.pt")
    zipped_anew("plain.pt", "in.pt")
    run("fold", "in.pt", "out.pt")
    assert_same(written(), state)
    torch.save({"weight": torch.zeros(2**23)}, "plain.pt")
    zipped_anew("plain.pt", "in.pt")
    assert "limit is 100 times" in refused("inspect", "in.pt")


@contextlib.contextmanager
def room_for(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("output", ["out.pt", "out.safetensors", "out"])
def test_a_full_disk(tmp_path, output):
    Path("in").mkdir()
    safetensors.torch.save_file({"weight": torch.ones(2**20)}, "in/model.safetensors")
    with room_for(2**21):
        line = refused("average", "in", "-o", output)
    assert "could not be written" in line
    assert "too large" in line
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_plain_data_beside_the_weights(state):
    args = argparse.Namespace(out=Path("/a"), windows=PureWindowsPath("C:/a"))
    arrays = [np.array(["cat", "dog"]), np.array([b"a"]), np.array([[1], None], dtype=object)]
    torch.save({"model": state, "args": args, "more": [*arrays, datetime.datetime.now()]}, "in.pt")
    run("fold", "in.pt", "out.pt")
    assert_same(written(), state)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("protocol", [4, 5])
def test_a_later_pickle_protocol_is_named(state, protocol, zipped):
    torch.save(state, "in.pt", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    cause = "pickle protocol" if zipped or READS_OLD_FORMAT else "before torch 1.6"
    assert cause in refused("inspect", "in.pt")


def test_huge_weights_and_one_dict_under_two_keys(state):
    run_state = {"net": state}
    torch.save({"model": state, "ema": state, "a": run_state, "b": run_state}, "in.pt")
    for at, key in enumerate([["--no-keep-container"], ["--key", "ema"], ["--key", "b/net"]]):
        run("average", "in.pt", "in.pt", "--weights", "1e308,1e308", "-o", f"{at}.pt", *key)
        assert_same(written(f"{at}.pt"), state)


def test_force_keeps_the_mode(state):
    torch.save(state, "in.pt")
    for name, mode in (("out.pt", 0o600), ("out.safetensors", 0o444)):
        Path(name).touch(mode)
        run("fold", "in.pt", name, "--force")
        assert Path(name).stat().st_mode & 0o777 == mode


def test_realsn_uses_the_stored_weight():
    raw = torch.randn(4, 4, 3, 3)
    torch.save({"weight_orig": raw, "weight_u": torch.ones(1, 4, 9, 9), "weight": raw / 7}, "in.pt")
    run("fold", "in.pt", "out.pt")
    assert_same(written(), {"weight": raw / 7})


@pytest.mark.parametrize("name", ["in.pt", "in.safetensors"])
def test_what_an_average_does_not_store_comes_from_the_live_model(name):
    model = mlp()
    model[2].bias = model[0].bias
    model.register_buffer("mask", torch.ones(3))
    model.add_module("pruned", nn.Identity())
    model.pruned.inner = prune.random_unstructured(nn.Linear(3, 3), "weight", 0.5)
    average = ModelAverage(model, 0.5, 0, exclude="4")
    train(model, 3, after=average.update_average)
    state = average.state_dict()
    if name == "in.pt":
        torch.save(state, name)
    else:
        safetensors.torch.save_file({key: value.clone() for key, value in state.items()}, name)
    run("fold", name, "out.pt", "--key", "averages.0")
    torch.testing.assert_close(written(), average.averaged_state_dict())


def test_files_are_put_in_step_order_for_a_moving_average():
    for step in (5, 10, 100):
        torch.save({"weight": torch.tensor([float(step)])}, f"epoch=0-step={step}.ckpt")
    run("average", *sorted(Path().glob("*.ckpt")), "--ema", 0.5, "-o", "out.pt")
    assert written()["weight"].item() == pytest.approx(5 / 4 + 10 / 4 + 100 / 2)
