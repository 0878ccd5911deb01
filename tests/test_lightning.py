import os

import lightning
import pickled
import pytest
import schedulefree
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy
from oracles import assert_same, loss_of, mlp, snapshot, train
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from normparam import ModelAverage, NormparamWarning, fold, schedules
from normparam.lightning import ModelAverageCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


class Module(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.net, self.losses = mlp(seed=seed), []

    def training_step(self, step):
        return loss_of(self.net, 4 * self.current_epoch + int(step))

    def validation_step(self, _):
        self.losses.append(loss_of(self.net, 99))
        self.log("val_loss", self.losses[-1], batch_size=1)

    def predict_step(self, _):
        return loss_of(self.net, 99)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def trainer(folder, callback, epochs=1, others=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        max_epochs=epochs,
        callbacks=[each for each in (callback, *others) if each],
        **quiet,
        **options,
    )


def fit(folder, epochs, seed=0, resume=None, **options):
    module, callback = Module(seed), ModelAverageCallback([0.8, 0.5], 1, submodule="net")
    runner = trainer(folder, callback, epochs, **options)
    runner.fit(module, DataLoader(range(4)), DataLoader([0]), ckpt_path=resume)
    return module, callback.average, runner.checkpoint_callback.best_model_path


def test_it_matches_a_plain_loop_and_validates_the_average(tmp_path):
    module, average, _ = fit(tmp_path, 2)
    expected = ModelAverage(mlp(), [0.8, 0.5], 1)
    train(expected, 8, after=expected.update_average)
    assert_same(snapshot(average), snapshot(expected))
    torch.testing.assert_close(module.losses[-1], loss_of(expected.averaged_model, 99))


def test_accumulation_updates_once_per_optimizer_step(tmp_path):
    assert fit(tmp_path, 2, accumulate_grad_batches=2)[1].num_updates_tracked == 4


def test_resuming_is_exact_and_a_checkpoint_validates_its_average(tmp_path):
    module, whole, _ = fit(tmp_path / "whole", 3)
    *_, path = fit(tmp_path / "part", 1)
    _, resumed, path = fit(tmp_path / "rest", 3, seed=1, resume=path)
    assert_same(snapshot(resumed), snapshot(whole))
    fresh = Module(2)
    callback = ModelAverageCallback([0.8, 0.5], 1, submodule="net")
    trainer(tmp_path, callback).validate(fresh, DataLoader([0]), ckpt_path=path, verbose=False)
    assert_same(fresh.losses[-1], module.losses[-1])


def test_bad_arguments(tmp_path):
    with pytest.raises(ValueError, match="outside"):
        ModelAverageCallback(2)
    with pytest.raises(ValueError, match="would never move"):
        trainer(tmp_path, ModelAverageCallback(optimizer_index=1)).fit(Module(), DataLoader([0]))


def test_saving_during_validation_saves_the_live_weights(tmp_path):
    class Saving(Module):
        def validation_step(self, batch):
            self.trainer.save_checkpoint(tmp_path / "mid.ckpt")
            super().validation_step(batch)

    module, callback = Saving(), ModelAverageCallback(0.8, 1, save="live", evaluate_average=True)
    trainer(tmp_path, callback).fit(module, DataLoader(range(4)), DataLoader([0]))
    assert_same(torch.load(tmp_path / "mid.ckpt")["state_dict"], module.state_dict())
    expected = loss_of(callback.average.averaged_model.net, 99)
    torch.testing.assert_close(module.losses[-1], expected)


@pytest.mark.parametrize("same_trainer", [False, True])
def test_a_checkpoint_of_weights_only_validates_at_its_score(tmp_path, same_trainer):
    module, callback = Module(), ModelAverageCallback(0.8, 1, submodule="net")
    saver = ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1, save_weights_only=True)
    runner = trainer(tmp_path, callback, 3, others=[saver], num_sanity_val_steps=0)
    runner.fit(module, DataLoader(range(4)), DataLoader([0]))
    assert_same(snapshot(callback.average.module), snapshot(fit(tmp_path, 3)[0].net))
    score = module.losses[0]
    if not same_trainer:
        module, runner = Module(5), trainer(tmp_path, ModelAverageCallback(0.8, 1))
    runner.validate(module, DataLoader([0]), ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    torch.testing.assert_close(module.losses[-1], score)


class Noisy(Module):
    def training_step(self, step):
        return super().training_step(step) * torch.rand(())


def run(folder, callback, module, others=(), resume=None, **options):
    runner = trainer(folder, callback, 3, others, **options)
    runner.fit(module, DataLoader(range(4)), DataLoader([0]), ckpt_path=resume)
    return runner


def test_saving_live_and_scoring_both_leaves_the_run_alone(tmp_path):
    callback = ModelAverageCallback(0.8, 1, submodule="net", save="live", evaluate_average="both")
    plain, runner = (run(tmp_path, each, Noisy()) for each in (None, callback))
    theirs, ours = (
        torch.load(each.checkpoint_callback.best_model_path) for each in (plain, runner)
    )
    assert_same(ours["state_dict"], theirs["state_dict"])
    assert ours["loops"] == theirs["loops"]
    expected = {
        "val_loss": plain.callback_metrics["val_loss"],
        "val_average_loss": loss_of(callback.average.averaged_model, 99),
    }
    torch.testing.assert_close(dict(runner.callback_metrics), expected)
    (found,) = runner.validate(runner.lightning_module, DataLoader([0]), verbose=False)
    assert found == pytest.approx({name: value.item() for name, value in expected.items()})


@pytest.mark.parametrize(
    ("save", "evaluate", "monitor"),
    [
        (None, None, "val_loss"),
        (None, "both", "val_loss"),
        (None, False, "val_loss"),
        ("average", True, "val_loss"),
        ("average", "both", "val_average_loss"),
        ("live", "both", "val_loss"),
    ],
)
def test_the_best_checkpoint_loads_at_its_score_and_resumes(tmp_path, save, evaluate, monitor):
    def make():
        return ModelAverageCallback(0.8, 1, submodule="net", save=save, evaluate_average=evaluate)

    saver = ModelCheckpoint(tmp_path, "{epoch}", monitor, save_top_k=-1)
    run(tmp_path, whole := make(), Module(), [saver])
    best = Module.load_from_checkpoint(saver.best_model_path)
    torch.testing.assert_close(loss_of(best.net, 99), saver.best_model_score)
    run(tmp_path / "rest", resumed := make(), Module(1), resume=tmp_path / "epoch=0.ckpt")
    assert_same(snapshot(resumed.average), snapshot(whole.average))


def test_a_model_that_has_no_average_runs_as_it_is(tmp_path):
    saver = ModelCheckpoint(tmp_path, monitor="val_loss")
    callback = ModelAverageCallback(0.8, 1, save="live", evaluate_average=True)
    runner = run(tmp_path, callback, module := Module(), [saver])
    expected, data = loss_of(callback.average.averaged_model.net, 99), DataLoader([0])
    loaded = Module.load_from_checkpoint(saver.best_model_path)
    with pytest.warns(NormparamWarning, match="no average of this model"):
        assert_same(runner.predict(loaded, data), [loss_of(loaded.net, 99).detach()])
    torch.testing.assert_close(runner.predict(module, data), [expected])
    module.load_state_dict(Module(7).state_dict())
    torch.testing.assert_close(runner.predict(module, data), [loss_of(Module(7).net, 99)])


def test_a_schedule_free_run_is_unchanged(tmp_path):
    class Free(Module):
        def configure_optimizers(self):
            self.optimizer = schedulefree.AdamWScheduleFree(self.parameters(), 0.01)
            return self.optimizer

        def on_train_epoch_start(self):
            self.optimizer.train()

        def on_validation_start(self):
            self.optimizer.eval()

    runs = [run(tmp_path, each, Free()) for each in (None, ModelAverageCallback(0.8, 1))]
    assert_same(*(dict(each.lightning_module.named_parameters()) for each in runs))


def test_the_default_schedule(tmp_path):
    run(tmp_path, callback := ModelAverageCallback(), Module())
    assert callback.average.beta == schedules.power_function(0.05)
    assert callback.average.start_iteration == 0


class Logging(Module):
    def training_step(self, step):
        loss = super().training_step(step)
        self.log("train_loss", loss, on_epoch=True, batch_size=1)
        return loss


@pytest.mark.parametrize(
    ("monitor", "evaluate", "options", "steps"),
    [
        ("val_average_loss", "both", {}, 0),
        ("train_loss_epoch", None, {"limit_val_batches": 0}, 0),
        ("train_loss_step", None, {}, 1),
        ("train_loss_epoch", None, {}, 4),
    ],
)
def test_a_checkpoint_that_would_hold_the_other_model_is_refused(
    tmp_path, monitor, evaluate, options, steps
):
    callback, saver = (
        ModelAverageCallback(evaluate_average=evaluate),
        ModelCheckpoint(monitor=monitor),
    )
    runner = trainer(tmp_path, callback, 2, [saver], **options)
    with pytest.raises(ValueError, match=f'chosen by {monitor}.*Pass save="average" or'):
        runner.fit(Logging(), DataLoader(range(4)), DataLoader([0]))
    assert (runner.global_step, saver.best_model_path) == (steps, "")
    callback = ModelAverageCallback(evaluate_average=evaluate, save="live")
    run(tmp_path, callback, Logging(), [saver := ModelCheckpoint(monitor=monitor)], **options)
    assert saver.best_model_path


@pytest.mark.parametrize("weights_only", [False, True])
def test_other_weights_are_saved_as_they_are_and_averaged_afresh(tmp_path, weights_only):
    runner = run(tmp_path, callback := ModelAverageCallback(0.8, 0), module := Module())
    module.net[0].bias.data[1] += 1
    runner.save_checkpoint(tmp_path / "other.ckpt", weights_only=weights_only)
    found = torch.load(tmp_path / "other.ckpt")
    assert_same(found["state_dict"], module.state_dict())
    assert callback.state_key not in found.get("callbacks", {})
    run(tmp_path / "again", callback, module)
    assert callback.average.num_updates_tracked == 12


def test_a_callback_that_has_been_replaced_writes_no_checkpoint(tmp_path):
    class Configuring(Module):
        def configure_callbacks(self):
            return ModelAverageCallback(0.8, 0, save="live" if self.current_epoch else "average")

    runner = run(tmp_path, None, module := Configuring())
    runner.fit_loop.max_epochs = 4
    runner.fit(module, DataLoader(range(4)), DataLoader([0]))
    found = torch.load(runner.checkpoint_callback.best_model_path)
    assert_same(found["state_dict"], module.state_dict())
    assert found["callbacks"]["ModelAverageCallback[]"]["num_updates_tracked"] == 4


def test_a_hook_cannot_save_the_average_as_the_live_model(tmp_path):
    class Saving(Module):
        def on_validation_epoch_end(self):
            torch.save(self.net.state_dict(), tmp_path / "best.pt")

    module = Saving()
    module.net = fold(module.net)
    with pytest.raises(RuntimeError, match="Save with ModelCheckpoint"):
        run(tmp_path, ModelAverageCallback(save="live"), module, num_sanity_val_steps=0)
    assert not (tmp_path / "best.pt").exists()
    assert module.state_dict()


def test_an_interrupted_pass_of_the_average_is_an_interrupted_validation(tmp_path):
    class Failing(Module):
        def validation_step(self, batch):
            assert self.current_epoch < 1, "stop"

    for name, callback in (("plain", None), ("ours", ModelAverageCallback(save="live"))):
        with pytest.raises(AssertionError, match="stop"):
            run(tmp_path, callback, Failing(), [OnExceptionCheckpoint(tmp_path, name)])
    plain, ours = (torch.load(tmp_path / f"{name}.ckpt")["loops"] for name in ("plain", "ours"))
    assert ours == plain


def test_two_parts_are_saved_and_scored_together(tmp_path):
    first = ModelAverageCallback(0.5, 0, submodule="net.0")
    last = ModelAverageCallback(0.9, 0, submodule="net.4")
    runner = run(tmp_path, first, module := Module(), [last])
    expected = fold(module.net)
    expected[0], expected[4] = first.average.averaged_model, last.average.averaged_model
    saved = Module.load_from_checkpoint(runner.checkpoint_callback.best_model_path)
    found = [module.losses[-1], loss_of(saved.net, 99)]
    torch.testing.assert_close(found, [loss_of(expected, 99)] * 2)


def test_weights_that_move_without_a_step_are_refused_at_once(tmp_path):
    class InBackward(Module):
        automatic_optimization = False

        def training_step(self, step):
            super().training_step(step).backward()
            self.net[0].bias.data -= self.net[0].bias.grad

    runner = trainer(tmp_path, ModelAverageCallback())
    with pytest.raises(RuntimeError, match=r"Adam.step\(\) has not run"):
        runner.fit(InBackward(), DataLoader(range(4)))
    assert runner.fit_loop.batch_idx == 0


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork", "ddp_notebook"])
def test_a_strategy_that_would_lose_the_average_is_refused(tmp_path, strategy):
    runner = trainer(tmp_path, callback := ModelAverageCallback(), strategy=strategy, devices=2)
    with pytest.raises(ValueError, match=r'average would be lost\. Use strategy="ddp"'):
        callback.setup(runner, Module(), "fit")  # as each new process does first


class Sharded(Module):
    def configure_model(self):
        if not hasattr(self.net, "reshard"):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def on_two_ranks(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_PORT="1")
    found = []
    for resume in (None, folder / "epoch=0.ckpt"):
        callback = ModelAverageCallback(0.8, 1, submodule="net", evaluate_average="both")
        saver = ModelCheckpoint(folder / "rest" if resume else folder, "{epoch}", save_top_k=-1)
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
        options = {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
        runner = run(folder, callback, Sharded(), [saver], resume, **options)
        found.append(runner.callback_metrics["val_average_loss"])
    expected = ModelAverage(mlp(), 0.8, 1)
    train(expected, 12, after=expected.update_average)
    torch.testing.assert_close(found, [loss_of(expected.averaged_model, 99)] * 2)


@pytest.mark.slow
def test_fsdp2(ranks, tmp_path):
    ranks.run(on_two_ranks, tmp_path)


@pytest.mark.parametrize("path", **pickled.releases_with("lightning.pt"))
def test_a_released_pickle_of_the_callback_scores_its_average_and_trains_on(tmp_path, path):
    callback, weights, live = torch.load(path, weights_only=False)
    module, expected = Module(), fold(pickled.net())
    module.net = callback.average.module
    expected.load_state_dict(weights)
    trainer(tmp_path, callback).validate(module, DataLoader([0]), verbose=False)
    torch.testing.assert_close(module.losses[-1], loss_of(expected, 99))
    trainer(tmp_path, callback).fit(module, DataLoader(range(4)), DataLoader([0]))
    assert callback.average.num_updates_tracked == 6

    module, expected = Module(), ModelAverage(mlp(), 0.8, 1)
    trainer(tmp_path / "live", live).fit(module, DataLoader(range(4)), DataLoader([0]))
    train(expected, 4, after=expected.update_average)
    assert_same(snapshot(live.average), snapshot(expected))
    torch.testing.assert_close(module.losses[-1], loss_of(expected.module, 99))
