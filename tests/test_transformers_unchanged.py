"""A whole run of transformers' Trainer with the callback, beside the same run without it."""

import functools
import io
import json
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from oracles import assert_same
from trainer_runs import DATA, adapted, gpt, sharding, trainer_for, whole
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

from normparam.transformers import ModelAverageCallback

BETAS = [0.5, 0.8]
MODES = {
    "default": {},
    "average": {"save": "average"},
    "live-False": {"save": "live", "evaluate_average": False},
    "live-True": {"save": "live", "evaluate_average": True},
    "average-both": {"save": "average", "evaluate_average": "both"},
    "average-False": {"save": "average", "evaluate_average": False},
}
OURS = re.compile(r"(^|[/_])average(-1)?([/_]|\.pt$)")
TIMES = re.compile(r"runtime|per_second|preparation_time")


def theirs(row):
    return {k: v for k, v in row.items() if not (OURS.search(k) or TIMES.search(k))}


def parameters(model):
    return whole((name, p.detach()) for name, p in model.named_parameters())


class Witness(TrainerCallback):
    """Records each event, and keeps averages of its own, by the definition and in float64."""

    def __init__(self):
        self.events, self.trail, self.rows, self.means = [], [], [], {}

    def see(self, event, args, state, control, model, logs=None, metrics=None, **_):
        row = dict(logs or metrics or {})
        self.events.append((event, state.global_step, vars(control).copy(), theirs(row)))
        if event == "on_train_begin" and not state.global_step:
            self.means[0] = [{k: v.double() for k, v in parameters(model).items()}] * 2
        if event == "on_step_end":
            self.trail.append(now := parameters(model))
            self.means[state.global_step] = [
                {k: beta * v + (1 - beta) * now[k] for k, v in mean.items()}
                for beta, mean in zip(BETAS, self.means[state.global_step - 1], strict=True)
            ]
        if event in ("on_log", "on_evaluate") and any(key.startswith("eval_") for key in row):
            self.rows.append((row, self.means[state.global_step]))
        if event == "on_train_end":
            self.last = parameters(model)


for name in [name for name in vars(TrainerCallback) if name.startswith("on_")]:
    setattr(Witness, name, functools.partialmethod(Witness.see, name))


class Collator:
    """Draws from a generator of its own, as a seeded DataCollatorForLanguageModeling does."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, rows):
        rows = [rows[at] for at in torch.randperm(len(rows), generator=self.generator)]
        return transformers.default_data_collator(rows)


class Reporting(Trainer):
    """Adds to the logs as TRL does, and appends to a file as sentence-transformers does."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = {"losses": []}
        os.makedirs(f"{self.args.output_dir}/reports", exist_ok=True)

    def prediction_step(self, *args, **kwargs):
        result = super().prediction_step(*args, **kwargs)
        self.seen["losses"].append(result[0].item())
        return result

    def log(self, logs, *args):
        if losses := self.seen["losses"]:
            logs = logs | {"eval_again": sum(losses) / len(losses)}
            with open(f"{self.args.output_dir}/reports/scores", "a") as file:
                print(self.state.global_step, losses, file=file)
        super().log(logs, *args)
        losses.clear()


def once(folder, new, build=gpt, extra=list, **arguments):
    trainer = trainer_for(folder, build(), *extra(), *new(), **arguments)
    trainer.train()
    return trainer


def resuming(folder, new, build=gpt, **arguments):
    once(folder, new, build, **arguments)
    trainer = trainer_for(folder, build(), *new(), **arguments)
    trainer.train(str(folder / "checkpoint-2"))
    return trainer


def twice(folder, new):
    trainer = once(folder, new)
    trainer.train(str(folder / "checkpoint-4"))
    return trainer


def collating(folder, new):
    return once(folder, new, given={"data_collator": Collator()}, eval_on_start=True)


def searching(folder, new):
    import optuna

    trainer = trainer_for(folder, None, *new(), given={"model_init": gpt})
    best = trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_categorical("rate", [1e-9, 0.01])},
        n_trials=2,
        backend="optuna",
        sampler=optuna.samplers.GridSampler({"rate": [1e-9, 0.01]}, seed=0),
    )
    trainer.state.log_history.append({"rate": best.hyperparameters["rate"], "at": best.objective})
    return trainer


def pushing(folder, new):
    def upload(*, folder_path, commit_message, **_):
        place = folder.with_name("hub") / commit_message
        shutil.copytree(folder_path, place, ignore=shutil.ignore_patterns("checkpoint-*"))
        return mock.MagicMock()

    saver = TrainerCallback()
    saver.on_step_end = lambda args, state, *_, **__: (
        trainer.save_model() if state.global_step == 3 else None
    )
    repo = mock.MagicMock(repo_id="nobody/nothing")
    with (
        mock.patch("huggingface_hub.HfApi.create_repo", return_value=repo),
        mock.patch("huggingface_hub.HfApi.upload_folder", side_effect=upload),
        mock.patch.multiple(
            transformers.trainer,
            create=True,
            create_repo=lambda *_, **__: repo,
            upload_folder=upload,
        ),
        mock.patch.object(Trainer, "create_model_card"),
    ):
        trainer = trainer_for(folder, gpt(), saver, *new(), push_to_hub=True)
        trainer.train()
        trainer.push_to_hub()
    trainer.args.push_to_hub = False
    shutil.move(folder.with_name("hub"), folder / "hub")
    return trainer


BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
RUNS = {
    "resuming": resuming,
    "peft": functools.partial(resuming, build=adapted),
    "the best model": functools.partial(once, save_total_limit=1, **BEST),
    "early stopping": functools.partial(once, extra=lambda: [EarlyStoppingCallback(1, 9)], **BEST),
    "several sets": functools.partial(
        once, given={"eval_dataset": {"a": DATA[:8], "a_b": DATA[8:16]}}
    ),
    "a subclass": functools.partial(once, kind=Reporting),
    "a seeded collator": collating,
    "no accumulation": functools.partial(once, gradient_accumulation_steps=1),
    "mixed precision": functools.partial(once, bf16=True),
    "a search": searching,
    "a second train": twice,
    "the hub": pushing,
}
QUICK = {("the hub", "average"), ("resuming", "average"), ("peft", "average-both")}


def outcome(folder, run, mode):
    witness = Witness()

    def new():
        return [witness] if mode is None else [witness, ModelAverageCallback(BETAS, **MODES[mode])]

    trainer = run(folder, new)
    if trainer.model is not None:  # a search lets it go
        trainer.save_model(folder / "final")
    trainer.accelerator.wait_for_everyone()
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    trainer.accelerator.wait_for_everyone()
    if trainer.args.should_save:
        shutil.rmtree(folder)
    trainer.accelerator.wait_for_everyone()
    return witness, [*map(theirs, trainer.state.log_history)], files


def readable(name, data):
    if name.endswith("training_args.bin"):  # transformers 4 puts the time in `logging_dir`
        return torch.load(io.BytesIO(data), weights_only=False).to_dict() | {"logging_dir": None}
    if not name.endswith("trainer_state.json"):
        return data
    state = json.loads(data)
    return state | {"log_history": [*map(theirs, state["log_history"])]}


def check_scores(witness, evaluates, build, error):
    model = build().eval()
    assert witness.rows
    for row, means in witness.rows:
        wanted = {"": 0} if evaluates is True else {"average_": 0, "average-1_": 1}
        for key in [key for key in theirs(row) if key.endswith(("loss", "again"))]:
            data = DATA[8:16] if key.startswith("eval_a_b_") else DATA[:8]
            stem, _, last = key.rpartition("_")
            for twin, index in wanted.items():
                model.load_state_dict(means[index], strict=False)
                expected = model(**transformers.default_data_collator(data)).loss.item()
                assert row[f"{stem}_{twin}{last}"] == pytest.approx(expected, abs=error)


def compare(folder, run, mode, name=""):
    (plain, their_logs, their_files), (seen, logs, files) = (
        outcome(folder, run, each) for each in (None, mode)
    )
    saves = MODES[mode].get("save", "live")
    evaluates = MODES[mode].get("evaluate_average", saves == "average" or "both")
    assert plain.trail
    assert_same(seen.trail, plain.trail)
    assert [event[:2] for event in seen.events] == [event[:2] for event in plain.events]
    if evaluates:
        build = adapted if name == "peft" else gpt
        check_scores(seen, evaluates, build, 2e-2 if name == "mixed precision" else 1e-5)
    if evaluates is not True:
        assert (seen.events, logs) == (plain.events, their_logs)
    assert [each for each in sorted(files) if not OURS.search(each)] == sorted(their_files)
    for file, data in their_files.items():
        holds_weights = re.search(r"model(_fsdp)?\.(safetensors|bin)$", file)
        holds_scores = file.endswith(("trainer_state.json", "scores"))
        is_averages = (holds_weights and saves == "average") or (holds_scores and evaluates is True)
        follows_scores = evaluates is True and name in ("the best model", "early stopping")
        if not (is_averages or follows_scores):
            assert readable(file, files[file]) == readable(file, data), file
    if name in ("the best model", "early stopping"):
        if evaluates is not True:
            assert_same(seen.last, plain.last)
    elif saves == "average":
        expected = seen.means[max(seen.means)][0]
        torch.testing.assert_close(seen.last, {k: v.float() for k, v in expected.items()})
    else:
        assert_same(seen.last, plain.last)
    return files


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=[] if mode == "default" or (name, mode) in QUICK else slow)
        for slow in [pytest.mark.slow]
        for name in RUNS
        for mode in MODES
    ],
)
def test_the_run_is_that_without_the_callback(tmp_path, name, mode):
    try:
        files = compare(tmp_path / "run", RUNS[name], mode, name)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    if name == "the hub":
        pushed = {str(Path(each).parent) for each in files if each.startswith("hub/")}
        expected = {"hub/Model save/average", "hub/End of training/average"}
        assert {each for each in pushed if each.endswith("average")} == (
            set() if MODES[mode].get("save") == "average" else expected
        )


def on_two_ranks(rank, folder, fsdp, mode):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")

    def run(folder, new):
        AcceleratorState._reset_state(reset_partial_state=True)
        with sharding(fsdp) if fsdp else mock.MagicMock():
            trainer = trainer_for(folder, gpt(), *new(), ddp_backend="gloo")
        trainer.train()
        return trainer

    compare(folder, run, mode)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["default", "average"])
@pytest.mark.parametrize("fsdp", [None, "FULL_STATE_DICT"])
def test_ddp_and_fsdp2(ranks, tmp_path, fsdp, mode):
    ranks.run(on_two_ranks, tmp_path / "run", fsdp, mode)
