import shutil
import weakref

import pytest
import safetensors.torch
import torch
from kinds import WIDTHS, record
from oracles import assert_same, plain_mlp, train

from benchmarks.posthoc import errors_by_snapshots
from normparam import ModelAverage, posthoc, schedules
from normparam.checkpoints.disk import posthoc as implementation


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
    read, earlier = implementation.read_tensors, []

    def spy(snapshot):
        assert all(ref() is None for ref in earlier)
        tensors = read(snapshot)
        earlier.extend(map(weakref.ref, tensors.values()))
        return tensors

    monkeypatch.setattr(implementation, "read_tensors", spy)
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


def test_repeating_a_run_is_silent_and_diverging_from_it_is_caught(tmp_path):
    record(tmp_path)
    record(tmp_path, steps=(5, 10))
    posthoc.reconstruct(tmp_path, 0.07)
    average = record(tmp_path, steps=(5,))
    train(average, 5, start=50, after=average.update_average)
    with pytest.warns(UserWarning, match="being replaced"):
        posthoc.save_snapshot(average, tmp_path)
    with pytest.raises(ValueError, match=r"015-1\.safetensors does not follow"):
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


def test_a_second_run_in_a_used_folder_is_told_and_not_mixed_in(tmp_path):
    record(tmp_path, steps=(5, 10))
    with pytest.warns(UserWarning, match="another run") as caught:
        record(tmp_path, seed=1, steps=(15, 20))
    assert len(caught) == 1
    with pytest.raises(ValueError, match="another run"):
        posthoc.reconstruct(tmp_path, 0.07)
