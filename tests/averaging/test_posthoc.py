import copy
import shutil
import weakref

import pytest
import safetensors.torch
import torch
from kinds import WIDTHS, record
from oracles import assert_same, plain_mlp, train

from benchmarks.posthoc import errors_by_snapshots
from normparam import ModelAverage, posthoc, schedules
from normparam.checkpoints import snapshots


def file(folder, step, index):
    return folder / f"snapshot-{step:09d}-{index}.safetensors"


def test_the_papers_exponents():
    assert [schedule.gamma for schedule in WIDTHS] == pytest.approx([16.97, 6.94], abs=5e-3)
    with pytest.raises(ValueError, match=r"0\.288"):
        schedules.power_function(0.3)


@pytest.mark.slow
def test_an_untracked_width_is_within_one_percent():
    errors = errors_by_snapshots(steps=2000, counts=(5, 40))
    assert errors[40] < 0.01 < errors[5]


def test_a_tracked_width_comes_back_whole_at_any_step(tmp_path):
    expected = record(tmp_path / "short", steps=(5, 10)).averaged_state_dict(2)
    final = record(tmp_path / "long").averaged_state_dict(1)
    torch.testing.assert_close(posthoc.reconstruct(tmp_path / "long", 0.10, step=10), expected)
    torch.testing.assert_close(posthoc.reconstruct(tmp_path / "long", 0.05), final)
    assert len(list((tmp_path / "long").iterdir())) == 8


def test_one_snapshot_is_in_memory_at_a_time(tmp_path, monkeypatch):
    record(tmp_path)
    read, earlier = snapshots.read_tensors, []

    def spy(snapshot):
        assert all(ref() is None for ref in earlier)
        tensors = read(snapshot)
        earlier.extend(map(weakref.ref, tensors.values()))
        return tensors

    monkeypatch.setattr(snapshots, "read_tensors", spy)
    posthoc.reconstruct(tmp_path, 0.07)
    assert earlier


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path, other: path.unlink(), "missing"),
        (lambda path, other: path.write_bytes(path.read_bytes()[:-9]), "cut off"),
        (lambda path, other: path.write_bytes(b""), "cut off"),
        (lambda path, other: flip_last_byte(path), "checksum"),
        (lambda path, other: shutil.copy(other, path), "another run"),
        (lambda path, other: safetensors.torch.save_file({"a": torch.ones(1)}, path), "not a norm"),
    ],
)
@pytest.mark.parametrize("step", [5, 20])
def test_a_bad_snapshot_is_named(tmp_path, damage, message, step):
    record(tmp_path / "a")
    record(tmp_path / "b", seed=1)
    damage(file(tmp_path / "a", step, 2), file(tmp_path / "b", step, 2))
    with pytest.raises(
        (ValueError, FileNotFoundError), match=rf"0{step}-2\.safetensors.*{message}"
    ):
        posthoc.reconstruct(tmp_path / "a", 0.07)


def test_missing_snapshots_can_be_allowed(tmp_path):
    record(tmp_path / "all")
    record(tmp_path / "few", steps=(5, 15, 20))
    for index in (1, 2):
        file(tmp_path / "all", 10, index).unlink()
    thinned = posthoc.reconstruct(tmp_path / "all", 0.07, allow_missing=True)
    assert_same(thinned, posthoc.reconstruct(tmp_path / "few", 0.07))
    with pytest.raises(FileNotFoundError, match="nearest step is 15"):
        posthoc.reconstruct(tmp_path / "few", 0.07, step=14)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.safetensors")}


@pytest.mark.parametrize("steps", [(5, 10), (3,), (25,)])
def test_a_script_that_is_started_again_is_refused_unless_it_repeats_itself(tmp_path, steps):
    record(tmp_path)
    before = contents(tmp_path)
    average = record(tmp_path, steps=(5, 10))
    train(average, 5, start=50, after=average.update_average)
    restarted = copy.deepcopy(average)
    restarted.restart()
    train(restarted, 5, after=restarted.update_average)
    for use in (
        lambda: record(tmp_path, seed=1, steps=steps),
        lambda: posthoc.save_snapshot(average, tmp_path),
        lambda: posthoc.save_snapshot(restarted, tmp_path),
    ):
        with pytest.raises(FileExistsError, match="its own folder"):
            use()
    assert contents(tmp_path) == before


def test_a_resumed_run_moves_its_lost_steps_aside(tmp_path):
    record(folder := tmp_path / "run")
    before, average = contents(folder), record(tmp_path / "same", steps=(5, 10))
    resumed = copy.deepcopy(average)
    for each, place in ((average, tmp_path / "same"), (resumed, folder)):
        train(each, 5, start=50, after=each.update_average)
        posthoc.save_snapshot(each, place)
    assert_same(posthoc.reconstruct(folder, 0.07), posthoc.reconstruct(tmp_path / "same", 0.07))
    (aside,) = folder.glob("abandoned-after-10-*")
    assert len(contents(aside)) == 4
    assert before == contents(aside) | {
        p: v for p, v in before.items() if p.name < "snapshot-000000015"
    }


def test_a_snapshot_from_before_a_resume_that_is_put_back_is_caught(tmp_path):
    record(tmp_path)
    resumed = copy.deepcopy(record(tmp_path, steps=(5, 10)))
    train(resumed, 5, start=50, after=resumed.update_average)
    posthoc.save_snapshot(resumed, tmp_path)
    for path in tmp_path.glob("*/*020-*"):
        shutil.move(path, tmp_path)
    with pytest.raises(ValueError, match=r"020-1\.safetensors does not follow"):
        posthoc.reconstruct(tmp_path, 0.07)


def test_a_failed_write_leaves_no_file(tmp_path, monkeypatch):
    def fail(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError

    monkeypatch.setattr(safetensors.torch, "save_file", fail)
    with pytest.raises(OSError):  # noqa: PT011
        record(tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_other_schedules_are_refused(tmp_path):
    with pytest.raises(ValueError, match="power_function"):
        posthoc.save_snapshot(ModelAverage(plain_mlp(), 0.9), tmp_path)


def test_a_width_that_the_snapshots_cannot_give_is_refused_with_the_error_of_the_fit(tmp_path):
    record(tmp_path, steps=(10, 20))
    t = (torch.arange(20_000, dtype=torch.float64) + 0.5) / 1000

    def profile(end, width):
        return torch.where(t < end, (t / end) ** schedules.power_function(width).gamma, 0)

    basis = torch.stack([profile(end, width) for end in (10, 20) for width in (0.05, 0.1)], 1)
    wanted = profile(20, 0.01)
    fitted = basis @ torch.linalg.lstsq(basis, wanted).solution
    error = (fitted * wanted.sum() / fitted.sum() - wanted).norm() / wanted.norm()
    with pytest.raises(ValueError, match=rf"error of {error:.0%}.*widths from 0.03\d* to 0.14"):
        posthoc.reconstruct(tmp_path, 0.01)


def test_a_variance_that_negative_shares_overshoot_is_the_last_snapshots(tmp_path):
    layer = torch.nn.BatchNorm1d(1)
    layer.register_buffer("twin", torch.ones(1))
    average = ModelAverage(layer, WIDTHS, 0)
    for step in range(1, 201):
        for buffer in (layer.running_var, layer.twin):
            buffer.fill_(1e4 if step < 140 else 1e-3)
        average.update_average()
        if step % 100 == 0:
            posthoc.save_snapshot(average, tmp_path)
    state = posthoc.reconstruct(tmp_path, 0.04)
    assert state["twin"] < 0 < state["running_var"]
