"""Model averaging for transformers' Trainer. Needs `normparam[transformers]`."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

try:
    from transformers import TrainerCallback
except ImportError as error:
    raise ImportError(
        "normparam.transformers needs transformers. Install normparam[transformers]."
    ) from error

from normparam._torch.frames import trainer_call
from normparam.averaging.callbacks import CallbackCore, load_live
from normparam.averaging.model_average import ModelAverage
from normparam.averaging.options import Beta
from normparam.averaging.schedules import ramp
from normparam.checkpoints.atomic import atomically
from normparam.checkpoints.containers import TRAINER_FILE

__all__ = ["ModelAverageCallback"]

# Fine-tuning is short and starts from good weights, so the window grows with the run.
_RAMP = ramp()


def _is_frozen(name: str, tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _running() -> tuple[Any, str | None]:
    """The Trainer and the folder that it resumes from. It tells its callbacks neither."""
    if (call := trainer_call()) is not None:
        return call
    raise RuntimeError(
        "ModelAverageCallback was called outside Trainer.train(). In a loop of your own, use "
        "ModelAverage(model).attach(optimizer)."
    )


def _stored(folder: str | None) -> dict[str, dict[str, Tensor]]:
    if folder is None or not Path(folder, TRAINER_FILE).exists():
        return {}
    return dict(torch.load(Path(folder, TRAINER_FILE), "cpu", weights_only=True, mmap=True))


class ModelAverageCallback(TrainerCallback):  # type: ignore[misc]
    """Keep a `ModelAverage`, as `.average`, through training, checkpoints and resumes.

    It updates once per real optimizer step. The first average is the model that the Trainer
    evaluates and saves, and the one that it is left with when training ends. Each checkpoint gains
    a file with the averages and the live weights, from which a resumed run goes on.

    Args:
        beta: as for `ModelAverage`, and so are `start_iteration` and `options`. By default it
            rises with the step, as `schedules.ramp()`. Frozen parameters are left out, unless
            `include` or `exclude` is given.
        evaluate_average: False evaluates, saves and keeps the live weights instead.
    """

    def __init__(
        self,
        beta: Beta = _RAMP,
        start_iteration: int = 0,
        *,
        evaluate_average: bool = True,
        **options: Any,
    ) -> None:
        self._core = CallbackCore(beta=beta, start_iteration=start_iteration, **options)
        self._evaluate_average = evaluate_average
        self._chooses = not options.keys() & {"include", "exclude"}
        self._undo = contextlib.ExitStack()

    @property
    def average(self) -> ModelAverage | None:
        return self._core.average

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, optimizer: Any, **_: Any
    ) -> None:
        self._undo.close()  # an earlier run may have been interrupted
        (trainer, folder), core = _running(), self._core
        if sum(isinstance(c, ModelAverageCallback) for c in trainer.callback_handler.callbacks) > 1:
            raise ValueError(
                "A Trainer takes one ModelAverageCallback. For several averages, give it a list "
                "as beta."
            )
        stored = _stored(folder)
        if folder is not None and not stored:
            warnings.warn(
                f"{folder} has no {TRAINER_FILE}, so the average starts afresh from its weights. "
                "To resume one, save with this callback and without save_only_model.",
                stacklevel=2,
            )
        if self._chooses:
            # One that the optimizer holds may be thawed later.
            held = [p for group in optimizer.param_groups for p in group["params"]]
            core.arguments["exclude"] = _is_frozen if all(p.requires_grad for p in held) else None
        load_live(model, stored.get("live", {}))
        core.average, core.loaded = None, stored.get("average", {})
        core.attach(model, optimizer)
        self._undo.callback(core.detach)
        # No event comes before an evaluation or a save.
        self._wrap(trainer, "save_model", functools.partial(self._save, args))
        if self._evaluate_average:
            for name in ("evaluate", "predict"):
                self._wrap(trainer, name, functools.partial(self._evaluate, model))

    def _wrap(self, trainer: Any, name: str, around: Callable[..., Any]) -> None:
        own, method = vars(trainer), getattr(trainer, name)
        if name in own:
            self._undo.callback(own.__setitem__, name, method)
        else:
            self._undo.callback(own.pop, name)
        own[name] = functools.wraps(method)(functools.partial(around, method))

    def _evaluate(self, model: nn.Module, run: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        with self._core.evaluating(model):
            return run(*args, **kw)

    def _save(
        self,
        args: Any,
        save: Callable[..., None],
        output_dir: str | None = None,
        *rest: Any,
        **kwargs: Any,
    ) -> None:
        core = self._core
        with core.saving(self._evaluate_average):
            save(output_dir, *rest, **kwargs)
        if output_dir is None or not kwargs.get("_internal_call") or args.save_only_model:
            return
        with core.saving(average=False):
            stored = {"average": core.state(args.should_save)}
            if self._evaluate_average:
                stored["live"] = core.live_state(args.should_save)
        if args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            with atomically(Path(output_dir, TRAINER_FILE)) as scratch, scratch.open("wb") as file:
                torch.save(stored, file)

    def on_train_end(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, **_: Any
    ) -> None:
        self._undo.close()
        core = self._core
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            core.loaded = _stored(state.best_model_checkpoint).get("average", {})
            if not core.loaded:  # the Trainer has loaded the scored weights
                return core.ready(model).restart()
        average = core.ready(model)
        if self._evaluate_average:
            average.copy_to_model()
        return None
