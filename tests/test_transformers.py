import contextlib
import copy
import itertools
import os
import pickle
import shutil
import warnings
from pathlib import Path
from unittest import mock

import pickled
import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState
from oracles import assert_same
from torch import nn
from trainer_runs import (
    DATA,
    Normalized,
    Trail,
    adapted,
    gpt,
    loss_of,
    reopened,
    scores,
    sharding,
    trainer_for,
    whole,
)
from transformers import Trainer, TrainerCallback

from normparam import NormparamWarning, apply_spectral_norm, fold, schedules
from normparam.checkpoints import average
from normparam.transformers import ModelAverageCallback


@pytest.mark.parametrize("build", [gpt, adapted])
def test_the_average_is_what_is_scored_saved_and_left(tmp_path, build):
    plain, path, callback = Trail(), Trail(), ModelAverageCallback(0.7, 0, save="average")
    trainer_for(tmp_path / "plain", build(), plain).train()
    trainer = trainer_for(tmp_path, build(), path, callback)
    trainer.train()
    assert_same(path.steps, plain.steps)
    assert callback.average.num_updates_tracked == 6
    expected = [loss_of(build(), path.ema(0.7, range(1, n + 1))) for n in (2, 4, 6)]
    assert scores(trainer) == pytest.approx(expected, abs=1e-5)
    assert abs(loss_of(build(), path.steps[6]) - expected[-1]) > 1e-4
    trainer.save_model(tmp_path / "final")
    saved = [loss_of(reopened(build, tmp_path / name)) for name in ("checkpoint-4", "final")]
    assert [*saved, loss_of(trainer.model)] == pytest.approx([*expected[1:], expected[2]], abs=1e-5)
    assert not (tmp_path / "final/average").exists()


def test_a_frozen_base_is_not_stored(tmp_path):
    trainer_for(tmp_path, adapted(), ModelAverageCallback(save="average"), max_steps=2).train()
    stored = torch.load(tmp_path / "checkpoint-2/model_average.pt")
    names = [*stored["live"], *(key for key in stored["average"] if key.startswith("averages."))]
    assert len(names) == 4
    assert all("lora_" in name for name in names)


def test_a_parameter_that_may_be_thawed_is_averaged(tmp_path):
    model, path, callback = gpt(), Trail(), ModelAverageCallback(0.7, 0, save="average")
    late = model.transformer.ln_f.bias.requires_grad_(False)
    thaw = TrainerCallback()
    thaw.on_step_end = lambda *args, **kwargs: setattr(late, "requires_grad", True)
    trainer = trainer_for(tmp_path, model, path, callback, thaw)
    trainer.optimizer = torch.optim.Adam(model.parameters(), 0.05)
    trainer.train()
    torch.testing.assert_close(late.data, path.ema(0.7, range(1, 7))["transformer.ln_f.bias"])


@pytest.mark.parametrize("evaluate", [True, False])
@pytest.mark.parametrize("build", [gpt, adapted, Normalized])
def test_a_resumed_run_is_the_same_bit_for_bit(tmp_path, build, evaluate):
    runs = []
    for resume in (None, True):
        path = Trail()
        callback = ModelAverageCallback([0.7, 0.9], 1, evaluate_average=evaluate)
        trainer = trainer_for(tmp_path, build(), callback, path)
        trainer.train(resume)
        runs.append([path.steps[-1], callback.average.state_dict(), scores(trainer)])
        shutil.rmtree(tmp_path / "checkpoint-6")
    assert len(path.steps) == 3
    assert_same(runs[0][:2], runs[1][:2])
    assert runs[0][2] == runs[1][2]


def test_normalized_layers_are_saved_in_the_training_layout(tmp_path):
    import safetensors.torch

    callback = ModelAverageCallback(0.7, 0, save="average")
    trainer = trainer_for(tmp_path, Normalized(), callback)
    trainer.train()
    model = Normalized()
    model.load_state_dict(safetensors.torch.load_file(tmp_path / "checkpoint-6/model.safetensors"))
    for each in (model, fold(trainer.model), callback.average.averaged_model):
        assert loss_of(each) == pytest.approx(scores(trainer)[-1], abs=1e-5)


def test_the_live_weights_can_be_scored_and_kept_instead(tmp_path):
    path, callback = Trail(), ModelAverageCallback(0.7, 0, evaluate_average=False)
    trainer = trainer_for(tmp_path, gpt(), path, callback)
    trainer.train()
    live = loss_of(gpt(), path.steps[6])
    found = [scores(trainer)[-1], loss_of(reopened(gpt, tmp_path / "checkpoint-6"))]
    assert [*found, loss_of(trainer.model)] == pytest.approx([live] * 3, abs=1e-5)
    mean = dict(callback.average.averaged_model.named_parameters())
    torch.testing.assert_close(mean, path.ema(0.7, range(1, 7)))


BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}


@pytest.mark.parametrize("only_model", [False, True])
@pytest.mark.parametrize("build", [gpt, adapted])
def test_the_best_model_is_the_one_that_was_scored(tmp_path, build, only_model):
    callback = ModelAverageCallback(0.7, 0, save="average")
    trainer = trainer_for(tmp_path, build(), callback, save_only_model=only_model, **BEST)
    trainer.train()
    best, last = max(scores(trainer)), scores(trainer)[-1]
    assert best > last + 1e-4
    models = (trainer.model, callback.average.averaged_model)
    found = [*map(loss_of, models), trainer.evaluate()["eval_loss"]]
    assert found == pytest.approx([best] * 3, abs=1e-5)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_step_that_the_scaler_skips_does_not_count(tmp_path, optim):
    class Overflowing(Trainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            return loss * torch.inf if self.state.global_step == 2 else loss

    path, callback = Trail(), ModelAverageCallback(0.7, 0, save="average")
    arguments = {"optim": optim, "eval_strategy": "no", "max_grad_norm": 0}
    trainer = trainer_for(tmp_path, gpt(), path, callback, kind=Overflowing, **arguments)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 4.0)
    trainer.train()
    assert_same(path.steps[2], path.steps[3])
    assert callback.average.num_updates_tracked == 5
    torch.testing.assert_close(
        dict(trainer.model.named_parameters()), path.ema(0.7, [1, 2, 4, 5, 6])
    )


def test_what_cannot_be_done_is_told(tmp_path):
    trainer_for(tmp_path, gpt(), max_steps=2).train()
    with pytest.warns(NormparamWarning, match=r"has no model_average.pt.*starts afresh"):
        trainer_for(tmp_path, gpt(), ModelAverageCallback(), max_steps=4).train(True)
    with pytest.raises(RuntimeError, match="has 1 averages, not 2"):
        trainer_for(tmp_path, gpt(), ModelAverageCallback([0.5, 0.9])).train(True)
    with pytest.raises(ValueError, match="one ModelAverageCallback"):
        trainer_for(tmp_path, gpt(), ModelAverageCallback(), ModelAverageCallback()).train()
    with pytest.raises(ValueError, match="beta"):
        ModelAverageCallback(2.0)
    with pytest.raises(TypeError, match="decay"):
        ModelAverageCallback(decay=0.9)
    for choice in ({"save": "both"}, {"evaluate_average": "false"}):
        with pytest.raises(ValueError, match="is not allowed"):
            ModelAverageCallback(**choice)


def test_training_again_after_an_interruption_updates_once_a_step(tmp_path):
    stop, callback = TrainerCallback(), ModelAverageCallback(0.7, 0)
    stop.on_save = mock.Mock(side_effect=[KeyboardInterrupt, None, None])
    trainer = trainer_for(tmp_path, gpt(), callback, stop)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.train(True)
    assert callback.average.num_updates_tracked == 6


def files_of(folder):
    names = ["model.safetensors", "adapter_model.safetensors", "optimizer.pt"]
    return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}


def logged(trainer, name):
    return [row[name] for row in trainer.state.log_history if name in row]


@pytest.mark.parametrize("build", [gpt, adapted])
def test_saving_live_and_scoring_both_leaves_the_run_alone(tmp_path, build):
    plain, path, seen = trainer_for(tmp_path / "plain", build()), Trail(), TrainerCallback()
    seen.on_evaluate = mock.Mock(return_value=None)
    plain.train()
    callback = ModelAverageCallback([0.7, 0.9], save="live", evaluate_average="both")
    trainer = trainer_for(tmp_path, build(), callback, path, seen)
    trainer.train()
    assert_same(trainer.model.state_dict(), plain.model.state_dict())
    assert files_of(tmp_path / "checkpoint-6") == files_of(tmp_path / "plain/checkpoint-6")
    assert scores(trainer) == scores(plain)
    expected = [loss_of(build(), path.ema(0.7, range(1, n + 1))) for n in (2, 4, 6)]
    assert logged(trainer, "eval_average_loss") == pytest.approx(expected, abs=1e-5)
    told = [call.kwargs["metrics"]["eval_average_loss"] for call in seen.on_evaluate.call_args_list]
    assert told == logged(trainer, "eval_average_loss")
    trainer.save_model(tmp_path / "final")
    inner = "/adapter" * (build is adapted)
    folders = [f"checkpoint-4/average{inner}", "final/average", "final/average-1", "final"]
    slower = loss_of(build(), path.ema(0.9, range(1, 7)))
    assert [loss_of(reopened(build, tmp_path / name)) for name in folders] == pytest.approx(
        [*expected[1:], slower, scores(plain)[-1]], abs=1e-5
    )
    metrics = trainer.evaluate({"a": DATA[:8]})
    assert metrics["eval_a_average_loss"] == pytest.approx(expected[-1], abs=1e-5)

    without = trainer_for(tmp_path / "without", build())
    without.train(str(tmp_path / "checkpoint-4"))
    assert_same(without.model.state_dict(), plain.model.state_dict())
    trainer.model.load_state_dict(build().state_dict())
    with pytest.warns(NormparamWarning, match="changed since train"):
        trainer.save_model(tmp_path / "other")
    assert not (tmp_path / "other/average").exists()


@pytest.mark.parametrize("only_model", [False, True])
@pytest.mark.parametrize("metric", ["loss", "average_loss"])
@pytest.mark.parametrize("save", ["average", "live"])
def test_either_score_can_choose_the_best_model(tmp_path, save, metric, only_model):
    callback = ModelAverageCallback(0.7, save=save, evaluate_average="both")
    arguments = BEST | {"metric_for_best_model": metric, "save_only_model": only_model}
    trainer = trainer_for(tmp_path, gpt(), callback, **arguments)
    trainer.train()
    assert loss_of(trainer.model) == pytest.approx(max(logged(trainer, f"eval_{metric}")), abs=1e-5)


@pytest.mark.parametrize("version", ["now", "0.2"])
def test_a_file_that_is_not_of_these_weights_is_not_used(tmp_path, version):
    path, file = Trail(), tmp_path / "checkpoint-4/model_average.pt"
    trainer_for(tmp_path, gpt(), ModelAverageCallback(0.7, save="average"), path).train()
    if version == "0.2":
        stored = torch.load(file)
        torch.save({key: stored[key] for key in ("average", "live")}, file)
    trainer_for(
        tmp_path / "a", gpt(), ModelAverageCallback(0.7, save="average"), again := Trail()
    ).train(str(file.parent))
    assert_same(again.steps[-1], path.steps[-1])
    trainer_for(tmp_path, gpt(), plain := Trail(), learning_rate=0.01).train()
    trainer = trainer_for(
        tmp_path / "b", gpt(), ModelAverageCallback(0.7, save="average"), resumed := Trail()
    )
    with pytest.warns(NormparamWarning, match="other weights.*not used"):
        trainer.train(str(file.parent))
    assert_same(resumed.steps[0], plain.steps[4])
    file.write_bytes(file.read_bytes()[:999])
    with pytest.raises(ValueError, match=r"model_average\.pt is cut off"):
        trainer.train(str(file.parent))


@pytest.mark.parametrize("build", [gpt, adapted])
def test_the_mean_of_its_checkpoints(tmp_path, build):
    trainer_for(tmp_path / "run", build(), ModelAverageCallback(0.7, save="average")).train()
    trainer_for(tmp_path / "live", build(), ModelAverageCallback(0.7, save="live")).train()
    with pytest.warns(NormparamWarning, match="already averages.*key='live'"):
        average(tmp_path / "run", tmp_path / "lagging")
    average(tmp_path / "run", tmp_path / "ours", key="live")
    average(tmp_path / "live", tmp_path / "theirs")
    lagging, ours, theirs = (files_of(tmp_path / name) for name in ("lagging", "ours", "theirs"))
    assert lagging != ours == theirs
    # Their `average/` folders are what the other run saved in the model's place.
    assert files_of(tmp_path / "theirs/average" / ("adapter" * (build is adapted))) == lagging


def test_an_interrupted_run_leaves_no_average_in_the_way(tmp_path):
    stop = TrainerCallback()
    stop.on_save = mock.Mock(side_effect=KeyboardInterrupt)
    trainer = trainer_for(tmp_path, gpt(), ModelAverageCallback(0.7, save="average"), stop)
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    trainer.model.load_state_dict(gpt().state_dict())
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss_of(gpt()), abs=1e-6)


@pytest.mark.parametrize("evaluate", [True, "both"])
def test_a_schedule_free_run_is_unchanged(tmp_path, evaluate):
    arguments = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
    trainer_for(tmp_path, gpt(), plain := Trail(), **arguments).train()
    callback = ModelAverageCallback(0.7, evaluate_average=evaluate)
    trainer = trainer_for(tmp_path / "ours", gpt(), callback, path := Trail(), **arguments)
    trainer.train()
    assert_same(path.steps, plain.steps)
    last = scores(trainer)[-1]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(last, abs=1e-6)


def test_a_quantized_base_is_not_stored(tmp_path):
    class Quantized(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(9, 1, dtype=torch.uint8), False)
            self.register_buffer("scales", torch.ones(9))

        def _save_to_state_dict(self, state, prefix, keep_vars):
            super()._save_to_state_dict(state, prefix, keep_vars)
            state[f"{prefix}weight.absmax"] = torch.ones(9)

    model = adapted()
    model.base_model.model.transformer.packed = Quantized()
    trainer_for(tmp_path, model, ModelAverageCallback(save="average"), max_steps=2).train()
    stored = torch.load(tmp_path / "checkpoint-2/model_average.pt")
    assert [key for key in (*stored["live"], *stored["average"]) if "packed" in key] == []


def test_the_loss_may_swap_the_average_in(tmp_path):
    class Distilling(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            result = super().compute_loss(model, inputs, *args, **kwargs)
            with torch.no_grad(), callback.average.swapped(1) as teacher:
                seen.append(teacher.transformer.ln_f.bias.clone())
            return result

    seen, path, callback = [], Trail(), ModelAverageCallback([0.7, 0.9], save="average")
    trainer = trainer_for(tmp_path, gpt(), callback, path, kind=Distilling)
    trainer.train()
    torch.testing.assert_close(seen[-1], path.ema(0.9, range(1, 7))["transformer.ln_f.bias"])
    assert scores(trainer)[-1] == pytest.approx(
        loss_of(gpt(), path.ema(0.7, range(1, 7))), abs=1e-5
    )


def test_the_defaults_keep_the_trained_weights_and_add_an_average(tmp_path):
    trainer = trainer_for(tmp_path, gpt(), path := Trail(), callback := ModelAverageCallback())
    trainer.train()
    trainer.save_model()
    assert callback.average.beta == schedules.power_function(0.05)
    assert_same(dict(reopened(gpt, tmp_path).named_parameters()), path.steps[6])
    expected = trainer.evaluate()["eval_average_loss"]
    again = pickle.loads(pickle.dumps(copy.deepcopy(callback)))
    found = [loss_of(reopened(gpt, tmp_path / "average")), loss_of(again.average.averaged_model)]
    assert found == pytest.approx([expected] * 2, abs=1e-6)
    assert {"log", "predict"}.isdisjoint(vars(trainer))


def test_the_second_average_can_be_the_best_model(tmp_path):
    callback = ModelAverageCallback([0.5, 0.9], save="live")
    arguments = BEST | {"metric_for_best_model": "average-1_loss"}
    trainer = trainer_for(tmp_path, gpt(), callback, **arguments)
    trainer.train()
    best = max(logged(trainer, "eval_average-1_loss"))
    assert loss_of(trainer.model) == pytest.approx(best, abs=1e-5)


def test_the_best_checkpoint_keeps_its_average_though_only_models_are_saved(tmp_path):
    callback = ModelAverageCallback(0.7, evaluate_average=False)
    trainer = trainer_for(tmp_path, gpt(), callback, path := Trail(), save_only_model=True, **BEST)
    trainer.train()
    mean = path.ema(0.7, range(1, trainer.state.best_global_step + 1))
    torch.testing.assert_close(dict(callback.average.averaged_model.named_parameters()), mean)


def test_what_would_choose_or_train_on_the_wrong_model_is_refused_at_the_start(tmp_path):
    path, arguments = Trail(), BEST | {"metric_for_best_model": "average_loss"}
    with pytest.raises(ValueError, match=r"chosen by average_loss.*hold the live one.*Pass save="):
        trainer_for(tmp_path, gpt(), path, ModelAverageCallback(), **arguments).train()
    trainer = trainer_for(tmp_path, gpt(), ModelAverageCallback(), path)
    trainer.args.use_vllm = True
    with pytest.raises(ValueError, match=r"vLLM.*evaluate_average=False"):
        trainer.train()
    assert len(path.steps) == 1


def test_a_twin_never_takes_a_live_metrics_name(tmp_path):
    given = {"compute_metrics": lambda _: {"precision": 1.0, "average_precision": 0.5}}
    trainer = trainer_for(tmp_path, gpt(), ModelAverageCallback(), given=given, max_steps=2)
    trainer.train()
    assert {k[5:]: v for k, v in trainer.evaluate().items() if "precision" in k} == {
        **dict.fromkeys(["precision", "average-0_precision"], 1.0),
        **dict.fromkeys(["average_precision", "average_average_precision"], 0.5),
    }


def test_a_search_can_ask_for_the_averages_score(tmp_path):
    trainer = trainer_for(tmp_path, None, ModelAverageCallback(0.7), given={"model_init": gpt})
    best = trainer.hyperparameter_search(
        lambda _: {}, lambda metrics: metrics["eval_average_loss"], 1, backend="optuna"
    )
    assert best.objective == logged(trainer, "eval_average_loss")[-1] != scores(trainer)[-1]


def test_an_optimizer_that_steps_in_the_backward_pass_is_averaged(tmp_path):
    """As with optim="lomo", whose `step` accelerate never calls."""

    def descend(parameter):
        parameter.data -= 0.5 * parameter.grad

    model, path, callback = gpt(), Trail(), ModelAverageCallback(0.7)
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(descend)
    with mock.patch("accelerate.optimizer.AcceleratedOptimizer.step"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler")
        trainer_for(tmp_path, model, callback, path).train()
    mean = dict(callback.average.averaged_model.named_parameters())
    torch.testing.assert_close(mean, path.ema(0.7, range(1, 7)))


@pytest.mark.parametrize("later", ["interrupted", "one average", "saves the average"])
def test_no_earlier_average_is_left_beside_new_weights(tmp_path, later):
    first = trainer_for(tmp_path, gpt(), ModelAverageCallback([0.5, 0.9]), max_steps=2)
    first.train()
    first.save_model(final := tmp_path / "final")
    average([final / "average", final / "average-1"], final / "average-7")  # the user's own
    stop = TrainerCallback()
    stop.on_save = mock.Mock(side_effect=KeyboardInterrupt if later == "interrupted" else [None])
    callback = ModelAverageCallback(save="average" if later == "saves the average" else None)
    trainer = trainer_for(tmp_path, gpt(), callback, stop, max_steps=2)
    with contextlib.suppress(KeyboardInterrupt):
        trainer.train()
    trainer.evaluate()
    trainer.save_model(final)
    left = {path.name for path in final.glob("average*")}
    assert left == {"average-7"} | ({"average"} if later == "one average" else set())


def test_a_change_of_one_entry_is_noticed_and_a_cast_is_not(tmp_path):
    trainer = trainer_for(tmp_path, gpt(), ModelAverageCallback(0.7), max_steps=2)
    trainer.train()
    trainer.model.bfloat16().float()
    assert "eval_average_loss" in trainer.evaluate()
    trainer.model.lm_head.weight.data[0, 1] += 1
    with pytest.warns(NormparamWarning, match="changed since train"):
        assert "eval_average_loss" not in trainer.evaluate()


_PRIORITIES = itertools.count()


def on_two_ranks(rank, folder, fsdp):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    # transformers 4.57 loads its optimizer onto "cpu:0", which torch cannot restore to.
    torch.serialization.register_package(
        -next(_PRIORITIES),
        lambda _: None,
        lambda storage, place: storage if place.startswith("cpu:") else None,
    )
    runs = []
    for resume in (None, str(folder / "checkpoint-4")):
        AcceleratorState._reset_state(reset_partial_state=True)
        path, callback = Trail(), ModelAverageCallback(0.7, 0, save="average")
        with sharding(fsdp) if fsdp else mock.MagicMock():
            trainer = trainer_for(folder, gpt(), callback, path, ddp_backend="gloo", **BEST)
        trainer.train(resume)
        sharded = hasattr(next(trainer.model.parameters()), "full_tensor")
        assert sharded if fsdp else type(trainer.model_wrapped).__name__.startswith("Distributed")
        dist.barrier()
        last = torch.load(Path(folder, "checkpoint-6/model_average.pt"))
        runs.append([path.steps[-1], last])
        if resume is None:
            means = [path.ema(0.7, range(1, n + 1)) for n in (2, 4, 6)]
            expected = [loss_of(gpt(), mean) for mean in means]
            assert scores(trainer) == pytest.approx(expected, abs=1e-5)
            assert max(expected) > expected[-1] + 1e-4
        best = means[expected.index(max(expected))]
        torch.testing.assert_close(whole(trainer.model.named_parameters()), best)
        dist.barrier()
    assert_same(*runs)
    if fsdp != "SHARDED_STATE_DICT":
        assert loss_of(reopened(gpt, folder / "checkpoint-6")) == pytest.approx(expected[-1])
    AcceleratorState._reset_state(reset_partial_state=True)
    callback = ModelAverageCallback(0.7, save="live", evaluate_average="both")
    with sharding(fsdp) if fsdp else mock.MagicMock():
        trainer = trainer_for(folder / "live", gpt(), callback, ddp_backend="gloo", save_steps=6)
    trainer.train()
    dist.barrier()
    found = loss_of(reopened(gpt, folder / "live/checkpoint-6/average"))
    assert [found, logged(trainer, "eval_average_loss")[-1]] == pytest.approx([expected[-1]] * 2)


@pytest.mark.parametrize("fsdp", [None, "FULL_STATE_DICT", "SHARDED_STATE_DICT"])
@pytest.mark.slow
def test_ddp_and_fsdp2(ranks, tmp_path, fsdp):
    ranks.run(on_two_ranks, tmp_path, fsdp)


@pytest.mark.parametrize("evaluates", [True, False])
@pytest.mark.parametrize("file", **pickled.releases_with("transformers.pt"))
def test_a_released_pickle_of_the_callback_keeps_its_settings(tmp_path, file, evaluates):
    callback, path = torch.load(file, weights_only=False)[evaluates], Trail()
    trainer = trainer_for(tmp_path, gpt(), path, callback, max_steps=2)
    trainer.train()
    expected = loss_of(gpt(), path.ema(0.7, (1, 2)) if evaluates else path.steps[2])
    assert [*scores(trainer), loss_of(trainer.model)] == pytest.approx([expected] * 2, abs=1e-5)


@pytest.mark.parametrize("exclude", [None, "lm_head", "*embed_tokens"])
def test_a_normalized_tied_llama_is_saved_and_resumed(tmp_path, exclude):
    from transformers import LlamaConfig, LlamaForCausalLM

    runs = []
    for folder in (None, str(tmp_path / "checkpoint-2")):
        torch.manual_seed(0)
        model = LlamaForCausalLM(
            LlamaConfig(
                vocab_size=20,
                hidden_size=8,
                intermediate_size=8,
                num_hidden_layers=1,
                num_attention_heads=2,
                tie_word_embeddings=True,
            )
        )
        apply_spectral_norm(model, exclude=exclude, target="current", learnable=True)
        trainer_for(tmp_path, model, max_steps=4).train(folder)
        runs.append(model.state_dict())
    assert_same(*runs)


@pytest.mark.parametrize("exclude", [None, "lm_head"])
def test_a_tie_whose_averages_would_differ_is_refused_at_the_start(tmp_path, exclude):
    apply_spectral_norm(model := gpt(), exclude=exclude, target="current", learnable=True)
    trainer = trainer_for(tmp_path, model, ModelAverageCallback())
    with pytest.raises(ValueError, match=r"wte\.weight and lm_head\.weight are tied.*Exclude both"):
        trainer.train()
    assert trainer.state.global_step == 0
