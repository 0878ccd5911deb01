"""Model averaging for transformers' Trainer. Needs `normparam[transformers]`."""

from __future__ import annotations

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

try:
    from transformers import TrainerCallback
except ImportError as error:
    raise ImportError(
        "normparam.transformers needs transformers. Install normparam[transformers]."
    ) from error

from normparam._torch.frames import trainer_call
from normparam._torch.wrappers import unwrap
from normparam._undo import same_random_numbers
from normparam.averaging import callbacks
from normparam.averaging.average import ModelAverage, tracker_of
from normparam.averaging.callbacks import CallbackCore, Evaluate, Save, load_live, shadowed
from normparam.averaging.options import Beta
from normparam.averaging.swapping import copy_to_model
from normparam.checkpoints.containers import TRAINER_FILE
from normparam.checkpoints.disk import trainer_file
from normparam.checkpoints.disk.trainer_file import Stored
from normparam.weights.blending import is_codes
from normparam.weights.naming import layers_of

__all__ = ["ModelAverageCallback"]


# Pickled averages name these two filters.
def _is_frozen(name: str, tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and not tensor.requires_grad


def _is_fixed(frozen: bool, quantized: Collection[str], name: str, tensor: Tensor) -> bool:
    if isinstance(tensor, nn.Parameter):
        return frozen and _is_frozen(name, tensor)
    return name.rpartition(".")[0] in quantized


def _fixed_in(model: nn.Module, optimizer: Any) -> Callable[[str, Tensor], bool]:
    """A filter for what will not move: frozen parameters, and the buffers of quantized layers."""
    quantized = {
        path
        for path, layer in layers_of(model)
        for name, tensor in (
            *layer.named_parameters(recurse=False),
            *layer.named_buffers("", False),
        )
        if "weight" in name and is_codes(name, tensor)
    }
    # One that the optimizer holds may be thawed later.
    held = [p for group in optimizer.param_groups for p in group["params"]]
    return functools.partial(_is_fixed, all(p.requires_grad for p in held), quantized)


def _running() -> tuple[Any, str | None]:
    """The Trainer and the folder that it resumes from. It tells its callbacks neither."""
    if (call := trainer_call()) is not None:
        return call
    raise RuntimeError(
        "ModelAverageCallback was called outside Trainer.train(). In a loop of your own, use "
        "ModelAverage(model).attach(optimizer)."
    )


def _resumed(folder: str | None) -> Stored | None:
    if folder is None:
        return None
    try:
        if stored := trainer_file.read(Path(folder)):
            return stored
        cause = f"{folder} has no {TRAINER_FILE}."
    except trainer_file.StaleError as error:
        cause = f"{error} It is not used."
    warnings.warn(
        f"{cause} The average starts afresh from the checkpoint's weights. To resume one, save "
        "with this callback and without save_only_model.",
        stacklevel=3,
    )
    return None


def _is_the_averages(metric: str, history: list[Mapping[str, Any]]) -> bool:
    """Whether the logs have `metric` as the average's twin of another."""
    name = metric if metric.startswith("eval_") else f"eval_{metric}"
    twins = [name[: at.start()] + name[at.end() :] for at in re.finditer("_average(?=_)", name)]
    return any(name in row and twin in row for row in history for twin in twins)


class ModelAverageCallback(TrainerCallback):  # type: ignore[misc]
    """Keep a `ModelAverage`, as `.average`, through training, checkpoints and resumes.

    It updates once per real optimizer step. Each checkpoint gains a file from which a resumed run
    goes on. By default the first average is what the Trainer evaluates, saves and is left with.

    Args:
        beta: as for `ModelAverage`, and so are `start_iteration` and `options`. Frozen
            parameters are left out, unless `include` or `exclude` is given.
        save: "live" leaves the run as it would be without us, and adds an `average/` folder to
            each checkpoint and each `save_model`. "average" saves that in the model's place. By
            default, what `evaluate_average` scores under the usual names.
        evaluate_average: False evaluates the live weights. "both" does too, and logs the average's
            metrics beside theirs, as `eval_average_loss` and so on.
    """

    def __init__(
        self,
        beta: Beta | None = None,
        start_iteration: int = 0,
        *,
        save: Save = None,
        evaluate_average: Evaluate = True,
        **options: Any,
    ) -> None:
        self._evaluates = evaluates = callbacks.check_choices(save, evaluate_average)
        self._core = CallbackCore(beta=beta, start_iteration=start_iteration, **options)
        self._saves_average = save == "average" or (save is None and evaluates is True)
        self._adds_folders = save == "live" or (save is None and evaluates == "both")
        self._chooses = not options.keys() & {"include", "exclude"}
        self._undo = contextlib.ExitStack()
        self._has_ended = False

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_keeper" in state:  # from release 0.2
            ModelAverageCallback.__init__(self, evaluate_average=state.pop("_evaluate_average"))
            self._core = state.pop("_keeper")
        self.__dict__.update(state)

    @property
    def average(self) -> ModelAverage | None:
        return self._core.average

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, optimizer: Any, **_: Any
    ) -> None:
        self._undo.close()
        (trainer, folder), core = _running(), self._core
        if sum(isinstance(c, ModelAverageCallback) for c in trainer.callback_handler.callbacks) > 1:
            raise ValueError(
                "A Trainer takes one ModelAverageCallback. For several averages, give it a list "
                "as beta."
            )
        stored = _resumed(folder) or Stored({}, {})
        if self._chooses:
            core.arguments["exclude"] = _fixed_in(model, optimizer)
        load_live(model, stored.live)
        core.average, core.loaded, self._has_ended = None, stored.average, False
        core.forget_weights()
        core.attach(model, optimizer)
        self._undo.callback(core.detach)
        # No event comes before an evaluation or a save.
        self._wrap(trainer, "save_model", self._save)
        if self._evaluates is True:
            self._wrap(trainer, "predict", self._on_average)
        if self._evaluates:
            self._wrap(
                trainer, "evaluate", self._on_average if self._evaluates is True else self._both
            )

    def _wrap(self, trainer: Any, name: str, around: Callable[..., Any]) -> None:
        method = getattr(trainer, name)

        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if self._still_applies(trainer):
                return around(trainer, method, *args, **kwargs)
            self._undo.close()
            return method(*args, **kwargs)

        self._undo.enter_context(shadowed(trainer, name, wrapper))

    def _still_applies(self, trainer: Any) -> bool:
        """No event tells of a run that was interrupted, nor of weights that are loaded after it."""
        if not self._has_ended:
            return (trainer_call() or [None])[0] is trainer
        own = None if self.average is None else self.average.module
        if own is not None and unwrap(own) is unwrap(trainer.model) and self._core.is_of(own):
            return True
        warnings.warn(
            "The model's weights have changed since train(), so its average is no longer "
            "evaluated or saved beside it. It is still the callback's .average.",
            stacklevel=3,
        )
        return False

    def _on_average(self, trainer: Any, run: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        callbacks.to_eval_point([trainer.optimizer])
        if self._has_ended:
            self._core.note_weights()  # which that may have moved
        with self._core.evaluating():
            return run(*args, **kw)

    def _both(self, trainer: Any, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Score the average unseen, and add its metrics to those that the live model logs."""
        given = dict(zip(("eval_dataset", "ignore_keys", "metric_key_prefix"), args, strict=False))
        given |= kwargs
        data, prefix = given.get("eval_dataset"), f"{given.get('metric_key_prefix', 'eval')}_"
        if isinstance(trainer.eval_dataset if data is None else data, dict):
            return run(*args, **kwargs)  # which calls this again for each
        with (
            same_random_numbers([trainer.args.device]),
            shadowed(trainer, "log", lambda *_, **__: None),
            shadowed(trainer.callback_handler, "call_event", lambda *_, **__: trainer.control),
        ):
            metrics = self._on_average(trainer, run, *args, **kwargs)
        added = {
            key.replace(prefix, f"{prefix}average_", 1): value
            for key, value in metrics.items()
            if key.startswith(prefix)
        }
        for key in added.keys() & metrics.keys():
            raise ValueError(
                f"{key} would name both a metric and the average's. Rename that metric."
            )
        log = trainer.log

        def log_both(logs: dict[str, Any], *rest: Any, **options: Any) -> None:
            logs.update(added if logs.keys() & metrics.keys() else {})
            log(logs, *rest, **options)

        with shadowed(trainer, "log", log_both):
            return run(*args, **kwargs) | added

    def _save(
        self,
        trainer: Any,
        save: Callable[..., None],
        /,
        output_dir: str | None = None,
        *rest: Any,
        **kwargs: Any,
    ) -> None:
        core, args = self._core, trainer.args
        folder = Path(args.output_dir if output_dir is None else output_dir)
        is_checkpoint = output_dir is not None and bool(kwargs.get("_internal_call"))
        if self._adds_folders:  # first, since saving may push the folder to the hub
            self._save_averages(trainer, save, folder, is_checkpoint)
        with core.saving(0 if self._saves_average else None):
            save(output_dir, *rest, **kwargs)
        # The best model may have been scored on the weights that were not saved.
        is_needed = args.load_best_model_at_end and self._evaluates != self._saves_average
        if is_checkpoint and (is_needed or not args.save_only_model):
            with core.saving(None):
                live = core.live_state(args.should_save) if self._saves_average else {}
                stored = Stored(core.state(args.should_save), live)
                if args.should_save:
                    folder.mkdir(parents=True, exist_ok=True)
                    trainer_file.write(folder, stored)

    def _save_averages(
        self, trainer: Any, save: Callable[..., None], folder: Path, is_checkpoint: bool
    ) -> None:
        assert self.average is not None
        for index in range(tracker_of(self.average).count):
            place = folder / (f"average-{index}" if index else "average")
            # On resuming, the Trainer takes an adapter in a subfolder for one of the model's own.
            if is_checkpoint and hasattr(unwrap(trainer.model), "peft_config"):
                place /= "adapter"
            with self._core.saving(index):
                if not trainer.is_fsdp_enabled:
                    save(str(place), _internal_call=True)
                    continue
                # With sharded checkpoints, `save_model` writes nothing.
                state = trainer.accelerator.get_state_dict(trainer.model)
                if trainer.args.should_save:
                    trainer._save(str(place), state_dict=state)  # noqa: SLF001

    def on_train_end(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, optimizer: Any, **_: Any
    ) -> None:
        core, keeps_average = self._core, self._saves_average
        core.detach()
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            keeps_average = self._evaluates is True or (
                self._evaluates == "both"
                and _is_the_averages(args.metric_for_best_model, state.log_history)
            )
            stored = trainer_file.read(Path(state.best_model_checkpoint))
            if stored is None:  # the Trainer has loaded the weights that were scored
                core.ready(model).restart()
                keeps_average = False
            else:
                load_live(model, stored.live)
                core.loaded = stored.average
        average = core.ready(model)
        if keeps_average:
            callbacks.to_eval_point([optimizer])
            copy_to_model(tracker_of(average), 0, retarget=True)  # as its checkpoints have it
        if self._adds_folders:  # `save_model` is mostly called after this
            self._has_ended = True
            core.note_weights()
        else:
            self._undo.close()
