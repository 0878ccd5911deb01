import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from oracles import assert_same, loss_of, mlp, snapshot, train
from torch.utils.data import DataLoader

from normparam import ModelAverage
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

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 3e-3)


def trainer(folder, callback, epochs=1, others=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        max_epochs=epochs,
        callbacks=[callback, *others],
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

    module, callback = Saving(), ModelAverageCallback(0.8, 1)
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
