"""A whole run of Lightning's Trainer with the callback, beside the same run without it."""

import copy
import csv
import functools
import os
import re
import shutil

import lightning
import peft
import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks as stock
from lightning.pytorch.plugins import AsyncCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from oracles import assert_same, loss_of, plain_mlp
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from trainer_runs import whole

from normparam.lightning import ModelAverageCallback

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(pytorch_)?lightning")
BETAS = [0.5, 0.8]
MODES = {
    "default": {},
    "live": {"save": "live"},
    "live-False": {"save": "live", "evaluate_average": False},
    "live-True": {"save": "live", "evaluate_average": True},
    "average-both": {"save": "average", "evaluate_average": "both"},
    "average-False": {"save": "average", "evaluate_average": False},
}


def theirs(row):
    return {k: float(v) for k, v in row.items() if v != "" and "average" not in k}


def parameters(model):
    return whole((name, p.detach()) for name, p in model.named_parameters())


def adapted():
    return peft.get_peft_model(plain_mlp(), peft.LoraConfig(r=2, target_modules=["2"]))


class Steps:
    """It caches outputs for a callback to clear, and keeps a running best, as templates do."""

    def __init__(self, build=plain_mlp):
        super().__init__()
        self.net, self.outputs, self.best = build(), [], torchmetrics.MinMetric()
        self.lr, self.batch_size, self.generator = 0.02, 1, torch.Generator().manual_seed(0)

    def train_dataloader(self):
        return DataLoader(range(4), self.batch_size, shuffle=True, generator=self.generator)

    def val_dataloader(self):
        return DataLoader([99], generator=self.generator)

    test_dataloader = val_dataloader

    def training_step(self, steps):
        return loss_of(self.net, int(steps.sum())) * (1 + torch.rand(()))

    def validation_step(self, step, batch_idx, dataloader_idx=0):
        loss = loss_of(self.net, int(step)) + 0 * torch.rand(())
        self.outputs.append(loss)
        self.log("val_loss", loss, batch_size=1, prog_bar=True)

    def test_step(self, step):
        self.log("test_loss", loss_of(self.net, int(step)), batch_size=1)

    def on_validation_epoch_end(self):
        self.log("val_cached", torch.stack(self.outputs).mean())
        self.log("val_best", self.best(self.outputs[0]) * 0 + self.best.compute())

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.lr)


class Module(Steps, lightning.LightningModule):
    pass


class OtherPackage(Steps, pytorch_lightning.LightningModule):
    pass


class TwoSets(Module):
    def val_dataloader(self):
        return [DataLoader([99]), DataLoader([98])]


class ByHand(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, steps):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(steps))
        self.optimizers().step()

    def on_validation_epoch_end(self):
        super().on_validation_epoch_end()
        if not self.trainer.sanity_checking:
            assert self.trainer.callback_metrics["val_loss"] > 0
            self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class OwnScheduler(Module):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
        return optimizer

    def on_validation_end(self):
        if not self.trainer.sanity_checking:
            self.scheduler.step()


class NewOptimizers(Module):
    def on_train_epoch_start(self):
        self.trainer.strategy.setup_optimizers(self.trainer)


class Sharded(Module):
    def configure_model(self):
        if not hasattr(self.net, "reshard"):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class Witness(lightning.Callback):
    """Records each event, and keeps averages of its own, by the definition and in float64."""

    def __init__(self):
        self.events, self.trail, self.rows, self.means = [], [], [], {}

    def see(self, event, trainer, module, *_, **__):
        step, row = trainer.global_step, dict(trainer.callback_metrics)
        self.events.append((event, step, theirs(row)))
        if event == "on_train_start" and not step:
            self.means[0] = [{k: v.double() for k, v in parameters(module).items()}] * 2
        if event == "on_train_batch_end":
            self.trail.append(now := parameters(module))
            if step not in self.means:
                self.means[step] = [
                    {k: beta * v + (1 - beta) * now[k] for k, v in mean.items()}
                    for beta, mean in zip(BETAS, self.means[step - 1], strict=True)
                ]
        if event in ("on_validation_end", "on_test_end") and not trainer.sanity_checking:
            self.rows.append((row, self.means[max(self.means) if step == 0 else step]))
        if event == "on_validation_end":
            module.outputs.clear()


for name in vars(lightning.Callback):
    if name.startswith("on_") and "checkpoint" not in name:
        setattr(Witness, name, functools.partialmethod(Witness.see, name))


class MidRunFinder(stock.LearningRateFinder):
    def on_fit_start(self, trainer, pl_module):
        pass

    def on_train_epoch_start(self, trainer, pl_module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, pl_module)


def made(folder, new, package=lightning.pytorch, extra=list, saver=None, **options):
    saver = package.callbacks.ModelCheckpoint(folder, "{epoch}", **saver or {"save_top_k": -1})
    settings = {"max_epochs": 3, "enable_progress_bar": False, "enable_model_summary": False}
    return package.Trainer(
        accelerator="cpu",
        default_root_dir=folder,
        logger=package.loggers.CSVLogger(folder, version=0),
        callbacks=[*new(), *extra(), saver],
        **settings | options,
    )


def once(folder, new, kind=Module, **options):
    trainer = made(folder, new, **options)
    trainer.fit(kind())
    return trainer


def resuming(folder, new, kind=Module):
    once(folder, new, kind, max_epochs=1)
    trainer = made(folder / "rest", new)
    trainer.fit(kind(), ckpt_path=folder / "epoch=0.ckpt")
    return trainer


def twice(folder, new):
    trainer = once(folder, new, max_epochs=1)
    trainer.fit_loop.max_epochs = 3
    trainer.fit(trainer.lightning_module)
    return trainer


def tuning(folder, new):
    trainer, module = made(folder, new), Module()
    Tuner(trainer).lr_find(module, num_training=5, update_attr=False)
    Tuner(trainer).scale_batch_size(module, max_trials=1)
    trainer.fit(module)
    return trainer


def writing_late(folder, new):
    """As Lightning 2.5.2's plugin does, it writes the very tensors that it was given, but later."""
    waiting, plugin = [], AsyncCheckpointIO()
    plugin.save_checkpoint = lambda checkpoint, path, **_: waiting.append((checkpoint, path))
    trainer = once(folder, new, max_epochs=1, plugins=[plugin])
    torch.save(*waiting.pop())
    return trainer


RUNS = {
    "resuming": resuming,
    "peft": functools.partial(resuming, kind=functools.partial(Module, adapted)),
    "the best model": functools.partial(once, saver={"monitor": "val_loss"}),
    "weights only": functools.partial(once, saver={"save_weights_only": True}),
    "early stopping": functools.partial(
        once, extra=lambda: [stock.EarlyStopping("val_loss", 9, 1)]
    ),
    "several sets": functools.partial(once, kind=TwoSets),
    "accumulation": functools.partial(once, accumulate_grad_batches=2, val_check_interval=2),
    "mixed precision": functools.partial(once, precision="bf16-mixed"),
    "manual optimization": functools.partial(once, kind=ByHand),
    "its own scheduler": functools.partial(once, kind=OwnScheduler),
    "new optimizers": functools.partial(once, kind=NewOptimizers),
    "a second fit": twice,
    "the tuners": tuning,
    "a finder in mid-run": functools.partial(
        once, extra=lambda: [MidRunFinder(num_training_steps=3, update_attr=False)]
    ),
    "a late writer": writing_late,
    "pytorch_lightning": functools.partial(
        once, kind=OtherPackage, package=pytorch_lightning, enable_progress_bar=True
    ),
}


def outcome(folder, run, mode):
    witness = Witness()

    def new():
        return (
            [witness] if mode is None else [witness, ModelAverageCallback(BETAS, 0, **MODES[mode])]
        )

    torch.manual_seed(0)
    trainer = run(folder, new)
    witness.last = parameters(trainer.lightning_module)
    (witness.tested,) = trainer.test(trainer.lightning_module, verbose=False)
    trainer.strategy.barrier()
    files = {}
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        if path.suffix == ".ckpt":
            found = torch.load(path, weights_only=False)
        elif path.suffix == ".csv":
            rows = map(theirs, csv.DictReader(path.read_text().splitlines()))
            found = [row for row in rows if row.keys() - {"epoch", "step"}]
        else:
            found = path.read_text()
        files[str(path.relative_to(folder))] = found
    trainer.strategy.barrier()
    if trainer.is_global_zero:
        shutil.rmtree(folder)
    trainer.strategy.barrier()
    return witness, files


def check_scores(witness, evaluates, module, error):
    assert len(witness.rows) > 1
    for row, means in witness.rows:
        wanted = {"": 0} if evaluates is True else {"average_": 0, "average-1_": 1}
        names = [key for key in theirs(row) if "_loss" in key]
        assert names
        for key in names:
            for twin, index in wanted.items():
                module.load_state_dict(means[index], strict=False)
                expected = loss_of(module.net, 98 if key.endswith("_1") else 99).item()
                found = row[re.sub("_", f"_{twin}", key, count=1)]
                assert found.item() == pytest.approx(expected, rel=error)
    assert witness.tested == pytest.approx({key: value.item() for key, value in row.items()})


def same(ours, plain):
    if isinstance(plain, dict):
        return ours.keys() == plain.keys() and all(same(ours[k], plain[k]) for k in plain)
    if isinstance(plain, list):
        return len(ours) == len(plain) and all(map(same, ours, plain))
    return torch.equal(ours, plain) if isinstance(plain, torch.Tensor) else ours == plain


def compare(folder, run, mode, name=""):
    (plain, their_files), (seen, files) = (outcome(folder, run, each) for each in (None, mode))
    saves = MODES[mode].get("save", "average")
    evaluates = MODES[mode].get("evaluate_average", saves == "average" or "both")
    assert plain.trail
    assert_same([*seen.trail, seen.last], [*plain.trail, plain.last])
    assert [event[:2] for event in seen.events] == [event[:2] for event in plain.events]
    if evaluates:
        module = Module(adapted if name == "peft" else plain_mlp)
        check_scores(seen, evaluates, module, 2e-2 if name == "mixed precision" else 1e-5)
    if evaluates is not True:
        assert seen.events == plain.events
    assert files.keys() == their_files.keys()
    assert any(file.endswith(".ckpt") for file in files)
    for file, ours in files.items():
        expected = copy.copy(their_files[file])
        if file.endswith(".ckpt"):
            ours.get("callbacks", {}).pop("ModelAverageCallback[]", None)
            if saves == "average":
                mean = {k: v.float() for k, v in seen.means[ours["global_step"]][0].items()}
                torch.testing.assert_close(dict(ours.pop("state_dict")), mean)
                del expected["state_dict"]
            if evaluates is True:  # they hold scores
                ours["callbacks"] = expected["callbacks"] = None
        if evaluates is not True or not file.endswith(".csv"):
            assert same(ours, expected), file


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        pytest.param(name, mode, marks=[] if mode in ("default", "live") else pytest.mark.slow)
        for name in RUNS
        for mode in MODES
    ],
)
def test_the_run_is_that_without_the_callback(tmp_path, name, mode):
    compare(tmp_path / "run", RUNS[name], mode, name)


def on_two_ranks(rank, folder, is_sharded, mode):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", MASTER_PORT="1")

    def run(folder, new):
        sharded = ModelParallelStrategy(2, 1, save_distributed_checkpoint=False)
        options = {"strategy": sharded if is_sharded else "ddp", "use_distributed_sampler": False}
        return once(folder, new, Sharded if is_sharded else Module, devices=2, **options)

    compare(folder, run, mode)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["default", "live"])
@pytest.mark.parametrize("is_sharded", [False, True], ids=["ddp", "fsdp2"])
def test_ddp_and_fsdp2(ranks, tmp_path, is_sharded, mode):
    ranks.run(on_two_ranks, tmp_path / "run", is_sharded, mode)
