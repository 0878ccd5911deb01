"""Checkpoints of the callbacks: `python tests/released_runs.py` writes the installed release's.

Use the oldest trainers that we admit, since only newer ones can read their files.
"""

import importlib
import importlib.util
import inspect
import os
import shutil
import tempfile
from pathlib import Path

import lightning
import pickled
import torch
import transformers
from torch.utils.data import DataLoader

import normparam

ROWS = list(torch.linspace(-1, 1, 40).reshape(4, 10))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = pickled.net()

    def forward(self, x):
        return {"loss": (self.net(x) - 1).square().mean()}

    def training_step(self, x):
        return self(x)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def in_lightning(callback, folder, steps, resume=None):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "last")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=steps, callbacks=[callback, saver], **quiet
    )
    trainer.fit(Module(), DataLoader(ROWS, 4), ckpt_path=resume)
    return "last.ckpt"


def in_transformers(callback, folder, steps, resume=None):
    settings = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    args = transformers.TrainingArguments(
        folder, max_steps=steps, save_steps=2, use_cpu=True, report_to=[], **settings
    )
    data = [{"x": row} for row in ROWS]
    trainer = transformers.Trainer(Module(), args, train_dataset=data, callbacks=[callback])
    trainer.train(resume and str(resume))
    return "checkpoint-2"


RUNS = {"lightning": in_lightning, "transformers": in_transformers}


def write(folder):
    for name, run in RUNS.items():
        if importlib.util.find_spec(f"normparam.{name}"):
            make = importlib.import_module(f"normparam.{name}").ModelAverageCallback
            other = {"save": "average" if name == "lightning" else "live"}
            for options in [{}, other][: 1 + ("save" in inspect.signature(make).parameters)]:
                made = Path(run(make(0.5, 0, **options), ".", 2))
                if made.is_dir():  # a resume needs none of these
                    (made / "training_args.bin").unlink()
                    (made / "rng_state.pth").unlink()  # which only this NumPy can read
                    shutil.rmtree(made / "average", ignore_errors=True)
                shutil.move(made, folder / f"run-{name}-{options.get('save', 'default')}")


if __name__ == "__main__":
    target = pickled.FOLDER.resolve() / normparam.__version__
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write(target)
