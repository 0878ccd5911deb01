"""What each released format version stored still opens, gives the same outputs, and trains on."""

import copy
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pickled
import pytest
import stored
import torch
from oracles import link, mlp, normed, raw, sigma, snapshot
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune

from normparam import ModelAverage, NormMonitor, __version__, advance, fold, posthoc, schedules
from normparam.checkpoints import fold_state_dict
from normparam.weights import native

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(params=range(1, native.VERSION + 1))
def folder(request):
    return FIXTURES / f"v{request.param}"


def check(average, folder):
    expected = load_file(folder / "expected.safetensors")
    assert average.num_updates_tracked == 5
    torch.testing.assert_close(stored.outputs(average, expected["x"]), expected["outputs"])
    stored.step(average, expected["x"])
    torch.testing.assert_close(stored.outputs(average, expected["x"]), expected["next"])


def test_the_state_dict(folder):
    average = stored.build()
    average.load_state_dict(load_file(folder / "state.safetensors"))
    check(average, folder)


def test_the_pickle(folder):
    average, discriminator = torch.load(folder / "pickle.pt", weights_only=False)
    check(average, folder)
    scores = load_file(folder / "expected.safetensors")["scores"]
    torch.testing.assert_close(discriminator(torch.ones(1, 1, 6, 6))[0], scores)


def test_the_snapshots_and_folding_without_the_model(folder):
    state, expected = (load_file(folder / f"{n}.safetensors") for n in ("state", "expected"))
    live = {key[7:]: value for key, value in state.items() if key.startswith("module.")}
    plain = fold(stored.build().module).eval()
    for at, weights in enumerate(
        [fold_state_dict(live), posthoc.reconstruct(folder / "snapshots", 0.05)]
    ):
        plain.load_state_dict(weights)
        torch.testing.assert_close(plain(expected["x"])[0], expected["outputs"][at])


@pytest.mark.parametrize("assign", [False, True])
def test_stale_state_opens_whole_and_then_catches_up(folder, assign):
    unpickled, weights = torch.load(folder / "stale.pt", weights_only=False)
    state, loaded = load_file(folder / "stale.safetensors"), stored.stale_layers()
    loaded.load_state_dict(state, assign=assign)
    for model in (copy.deepcopy(unpickled), unpickled, loaded):
        fresh = [layer.weight for layer in model]
        for layer in model:
            link(layer, index=-1).auto_advance = False
        torch.testing.assert_close([layer.weight for layer in model], weights)
    folded = [fold_state_dict(state)[f"{n}.weight"] for n in range(3)]
    torch.testing.assert_close(folded, fresh, atol=1e-3, rtol=0)


def test_stored_fingerprints_still_match_their_weights(folder):
    """Otherwise an estimate that is being held would be dropped by the first advance."""
    model = torch.load(folder / "pickle.pt", weights_only=False)[0].module
    norms = [link(model[1]), link(model[4], index=1), link(model[6], "weight_hh_l0")]
    for norm in norms:
        norm.correction.fill_(2)
    advance(model)
    assert [norm.correction.item() for norm in norms] == [2, 2, 2]
    raw(model[1]).data.mul_(1.01)
    advance(model)
    assert norms[0].correction.item() == 1


@pytest.mark.parametrize("make", [lambda: normed(nn.Linear(2, 2)), lambda: ModelAverage(mlp())])
def test_a_later_version_is_refused(make):
    state = snapshot(make())
    next(value for key, value in state.items() if key.endswith("_extra_state"))[0] += 1
    with pytest.raises((ValueError, RuntimeError), match="Upgrade normparam"):
        make().load_state_dict(state)


def test_version_1_averages_of_a_plain_model_continue_bit_for_bit():
    """`continued.pt` was written by that release: two states, and the weights between them."""
    first, weights, last = torch.load(FIXTURES / "v1" / "continued.pt")
    model = nn.Sequential(nn.Linear(4100, 4), nn.BatchNorm1d(4))
    prune.identity(model[1], "weight")
    average = ModelAverage(model, [0.999, 0.3, schedules.ramp()], 1, every=2)
    average.load_state_dict(first)
    for step in range(6):
        model.load_state_dict(
            {k: v + step * v.sign() for k, v in weights.items() if "mask" not in k}, False
        )
        average.update_average()
    state = {k: v[..., :9] for k, v in average.state_dict().items() if k.startswith("averages.")}
    torch.testing.assert_close(state, {key: last[key] for key in state}, rtol=0, atol=0)


def test_chunks_and_slack_apply_the_weights_that_they_did():
    unpickled, state, weights = torch.load(FIXTURES / "v2" / "options.pt", weights_only=False)
    loaded = stored.later_options()
    loaded.load_state_dict(state)
    for model in (unpickled, loaded):
        torch.testing.assert_close([layer.weight for layer in model], weights)


def test_the_functions_that_pickles_name_are_there():
    page = (Path(__file__).parents[1] / "docs" / "formats.md").read_text()
    names = re.findall(r"`(normparam(?:\.\w+)+)\.(\w+)`", page.partition("## Pickles")[2])
    assert len(names) > 2
    assert [each for each in names if not hasattr(importlib.import_module(each[0]), each[1])] == []


@pytest.mark.parametrize("path", **pickled.releases_with("names.pt"))
def test_each_public_function_and_class_unpickles_as_itself(path):
    names = torch.load(path, weights_only=False)
    assert names == {name: pkgutil.resolve_name(name) for name in names}


def test_each_public_name_has_a_sample():
    names = torch.load(pickled.FOLDER / __version__ / "names.pt", weights_only=False)
    assert names.keys() == pickled.public_callables().keys()


def test_a_moved_name_is_found_before_the_package_is_imported():
    code = "import pickle; print(pickle.loads(b'cnormparam.functional.spectral\\nnormalize\\n.'))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "function normalize" in done.stdout


@pytest.mark.parametrize("path", **pickled.releases_with("results.pt"))
def test_a_model_that_keeps_our_function_and_a_report(path):
    model, report, text, entries = torch.load(path, weights_only=False)
    assert sigma(model.norm(nn.Linear(5, 4)).weight) == pytest.approx(1, abs=1e-4)
    assert (report.ok, str(report)) == (False, text)
    assert [entry.name for entry in entries] == ["0.weight"]


@pytest.mark.parametrize("path", **pickled.releases_with("monitor.pt"))
def test_a_monitor_and_its_state(path):
    model, unpickled, state = torch.load(path, weights_only=False)
    loaded = NormMonitor(model)
    loaded.load_state_dict(state)
    model[0].weight.data.mul_(3)
    for monitor in (unpickled, loaded):
        assert monitor()["0.weight"].item() == pytest.approx(sigma(model[0].weight), 1e-4)


@pytest.mark.parametrize("path", **pickled.releases_with("defaults.pt"))
def test_an_average_at_its_releases_defaults_resumes(path):
    unpickled, state, now, later = torch.load(path, weights_only=False)
    betas = 0.9999 if path.parent.name < "0.4" else None, None
    same, default = (ModelAverage(nn.Linear(1, 1, bias=False), beta) for beta in betas)
    for average in (same, default):
        average.load_state_dict(state)
    for average in (unpickled, same):
        assert pickled.drift(average, range(1100, 1200)) == pytest.approx(later, rel=1e-6)
    kept = (1100 / 1101) ** 17.9722
    assert pickled.drift(default, [1100]) == pytest.approx(kept * now + (1 - kept) * (1100 % 7))


@pytest.mark.filterwarnings("ignore::UserWarning:lightning")
@pytest.mark.parametrize("save", ["live", "average"])
@pytest.mark.parametrize(
    "path",
    sorted(pickled.FOLDER.glob("*/run-*")),
    ids=lambda path: f"{path.parent.name}-{path.name}",
)
def test_a_released_trainer_checkpoint_resumes(tmp_path, path, save):
    import released_runs

    name = path.name.split("-")[1]
    make = importlib.import_module(f"normparam.{name}").ModelAverageCallback
    whole, resumed = make(0.5, 0, save=save), make(0.5, 0, save=save)
    released_runs.RUNS[name](whole, tmp_path / "whole", 4)
    released_runs.RUNS[name](resumed, tmp_path / "resumed", 4, path)
    assert resumed.average.num_updates_tracked == 4
    for read in (lambda average: fold(average.module), lambda average: average.averaged_model):
        torch.testing.assert_close(*(read(each.average).state_dict() for each in (resumed, whole)))


@pytest.mark.parametrize("path", **pickled.releases_with("meta.pt"))
def test_a_layer_that_was_pickled_without_values_takes_its_target_later(path):
    layer, weight = torch.load(path, weights_only=False), torch.randn(3, 3)
    assert link(layer).stage == "empty"
    layer.load_state_dict({"weight": weight, "bias": weight[0]}, assign=True)
    torch.testing.assert_close(layer.weight, weight)
