"""Model averaging for transformers' Trainer. Needs `normparam[transformers]`."""

from __future__ import annotations

import collections
import copy
import functools
import tempfile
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

from normparam import migrate
from normparam._checks import notify
from normparam._torch.frames import trainer_call
from normparam._torch.wrappers import unwrap
from normparam._undo import Undo, same_random_numbers, set_aside, shadow
from normparam.averaging import callbacks
from normparam.averaging.average import ModelAverage, tracker_of
from normparam.averaging.callbacks import TWIN, CallbackCore, Evaluate, Save, load_live
from normparam.averaging.choosing import name_of
from normparam.averaging.options import Beta
from normparam.averaging.writing import copy_to_model
from normparam.checkpoints import trainer_file
from normparam.checkpoints.folders import TRAINER_FILE
from normparam.checkpoints.trainer_file import Stored
from normparam.weights.mean import is_codes
from normparam.weights.naming import layers_of

__all__ = ["ModelAverageCallback"]

_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time")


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
    notify(
        f"{cause} The average starts afresh from the checkpoint's weights. To resume one, save "
        "with this callback and without save_only_model.",
    )
    return None


def _scored_average(metric: str, history: list[Mapping[str, Any]]) -> int | None:
    """Which average's twin of another metric the logs have under this name, if any's."""
    name = metric if metric.startswith("eval_") else f"eval_{metric}"
    for at in TWIN.finditer(name):
        if any(name in row and name[: at.start()] + name[at.end() :] in row for row in history):
            return int(at[1] or 0)
    return None


def _check_ties(average: ModelAverage) -> None:
    """One raw weight cannot hold two layers' averages, which the first checkpoint would show."""
    tracker, users = tracker_of(average), collections.defaultdict(list)
    for each in tracker.stored if tracker.options.folded else ():
        users[id(each.identity)].append(each)
    for own in users.values():
        norms = [each.norm() for each in own]
        if own[1:] and any(norms) and not all(norm and not norm.learnable for norm in norms):
            raise ValueError(
                f"{own[0].name} and {own[1].name} are tied, and are normalized differently, so "
                "their averages could not be saved. Exclude both from apply_spectral_norm."
            )


def _check_generates_here(args: Any) -> None:
    if getattr(args, "use_vllm", False):
        raise ValueError(
            "vLLM keeps its own copy of the weights, so after scoring the average it could go on "
            "generating from it. Pass evaluate_average=False to ModelAverageCallback."
        )


def _evaluate_isolated(trainer: Any, evaluate: Callable[[], Any]) -> tuple[Any, list[Any]]:
    """The result and the logged rows, from a Trainer with no callbacks and a folder of its own."""
    args, state = copy.copy(trainer.args), copy.copy(trainer.state)
    with (
        tempfile.TemporaryDirectory() as scratch,
        callbacks.isolated(trainer.model, args.device) as undo,
    ):
        for folder in filter(Path.is_dir, Path(args.output_dir).glob("*")):
            Path(scratch, folder.name).mkdir()
        set_aside(undo, trainer, vars(trainer).keys() - {"train_dataset", "eval_dataset"})
        set_aside(undo, trainer.data_collator)
        shadow(undo, trainer.callback_handler, callbacks=[])
        args.output_dir, args.report_to, args.dataloader_persistent_workers = scratch, [], False
        trainer.args, trainer.state, state.log_history = args, state, []
        trainer.control = copy.copy(trainer.control)
        return evaluate(), state.log_history


class _Twins:
    """The averages' metrics, which wait for the live model's evaluation to log its own."""

    def __init__(self, trainer: Any, data: Any, prefix: str) -> None:
        data = trainer.eval_dataset if data is None else data
        sets = [f"{prefix}_{name}" for name in data] if isinstance(data, dict) else []
        self._prefixes = [*sorted(sets, key=len, reverse=True), prefix, "eval"]
        self.returned: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        """By the live metric's name. So are the logged ones, which keep their order too."""
        self._logged: dict[str, dict[str, list[Any]]] = collections.defaultdict(dict)
        self.names: set[str] = set()

    def _named(self, metrics: Mapping[str, Any], index: int) -> list[tuple[str, str, Any]]:
        found = []
        for key, value in metrics.items():
            start = next((f"{each}_" for each in self._prefixes if key.startswith(f"{each}_")), "")
            if start and not key.endswith(_TIMINGS):
                found.append(
                    (key, callbacks.twin_of(start, key[len(start) :], index, metrics), value)
                )
        self.names.update(twin for _, twin, _ in found)
        return found

    def add(self, index: int, returned: Mapping[str, Any], rows: list[Any]) -> None:
        for key, twin, value in self._named(returned or {}, index):
            self.returned[key][twin] = value
        for row in rows:
            for key, twin, value in self._named(row, index):
                self._logged[key].setdefault(twin, []).append(value)

    def of(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        return {twin: value for key in metrics for twin, value in self.returned[key].items()}

    def take(self, row: Mapping[str, Any]) -> dict[str, Any]:
        return {
            twin: left.pop(0) for key in row for twin, left in self._logged[key].items() if left
        }


class _SearchMetrics(dict[str, Any]):
    """A search may add up all the metrics that it finds. So it gets a twin only by its name."""

    twins: dict[str, Any]

    def __missing__(self, name: str) -> Any:
        return self.twins[name]

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, self.twins.get(name, default))

    def copy(self) -> _SearchMetrics:
        return copy.copy(self)


def _through_callback(name: str, trainer: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
    for each in trainer.callback_handler.callbacks:
        if isinstance(each, ModelAverageCallback):
            return getattr(each, name)(trainer, run, *args, **kwargs)
    return run(*args, **kwargs)


class ModelAverageCallback(TrainerCallback):  # type: ignore[misc]
    """Keep a `ModelAverage`, as `.average`, through training, checkpoints and resumes.

    It updates once per real optimizer step. By default the run is as it would be without it, but
    that the logs gain `eval_average_loss` and the like, and each saved model an `average/` folder.

    Args:
        beta: as for `ModelAverage`, and so are `start_iteration` and `options`. Frozen
            parameters are left out, unless `include` or `exclude` is given.
        save: "average" saves the first average in the model's place, and leaves the model with it
            when training ends. By default "live", unless `evaluate_average` is True.
        evaluate_average: True scores the first average under the usual names, and False the live
            weights. "both" scores the live weights, and each average under names of its own. By
            default True under `save="average"`, and otherwise "both".
    """

    def __init__(
        self,
        beta: Beta | None = None,
        start_iteration: int = 0,
        *,
        save: Save = None,
        evaluate_average: Evaluate = None,
        **options: Any,
    ) -> None:
        self._saves, self._evaluates = callbacks.modes(save, evaluate_average, usual="live")
        self._core = CallbackCore(beta=beta, start_iteration=start_iteration, **options)
        self._is_save_given, self._is_saving = save is not None, False
        self._chooses = not options.keys() & {"include", "exclude"}
        self._twins: _Twins | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrate.callback(state, self)

    @property
    def average(self) -> ModelAverage | None:
        return self._core.average

    def _check(self, args: Any, others: list[Any]) -> None:
        if any(isinstance(each, ModelAverageCallback) for each in others):
            raise ValueError(
                "A Trainer takes one ModelAverageCallback. For several averages, give it a list "
                "as beta."
            )
        metric = args.metric_for_best_model or ""
        is_by_average = self._evaluates == "both" and TWIN.search(metric)
        if is_by_average and not self._is_save_given and args.save_strategy != "no":
            raise callbacks.other_model_saved(metric, "averaged", "live")
        if self._evaluates and (args.eval_strategy != "no" or args.eval_on_start):
            _check_generates_here(args)

    def on_train_begin(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, optimizer: Any, **_: Any
    ) -> None:
        (trainer, folder), core = _running(), self._core
        others = [each for each in trainer.callback_handler.callbacks if each is not self]
        self._check(args, others)
        stored = _resumed(folder) or Stored({}, {})
        if self._chooses:
            core.arguments["exclude"] = _fixed_in(model, optimizer)
        load_live(model, stored.live)
        core.average, core.loaded = None, stored.average
        _check_ties(core.ready(model))
        core.attach(model, optimizer)
        # Loggers come first by default, and would miss our metrics and the final weights.
        trainer.callback_handler.callbacks = [self, *others]
        # No event comes before a save, an evaluation or a prediction.
        names = ["save_model", "evaluate", "predict"]
        for name in names[: 3 if self._evaluates is True else 2 if self._evaluates else 1]:
            callbacks.wrap_method(trainer, name, functools.partial(_through_callback, f"_{name}"))

    def on_step_end(self, *args: Any, optimizer: Any, **_: Any) -> None:
        """LOMO and its like move the weights in the backward pass, and their `step` never runs."""
        core = self._core
        is_done = core.has_stepped or getattr(optimizer, "step_was_skipped", False)
        if core.average is not None and not is_done:
            core.average.update_average()
        core.has_stepped = False

    def _applies(self, trainer: Any) -> bool:
        """No event tells of a run that was interrupted, nor of weights that are loaded after it."""
        core = self._core
        if core.average is None or unwrap(core.average.module) is not unwrap(trainer.model):
            return False
        if core.noted is None:
            return core.optimizer is not None and (trainer_call() or [None])[0] is trainer
        if not core.is_of(core.average.module):
            core.noted = None
            notify(
                "The model's weights have changed since train(), so its average is no longer "
                "evaluated or saved beside it. It is still the callback's .average.",
            )
        return core.noted is not None

    def _before_scoring(self, trainer: Any) -> None:
        _check_generates_here(trainer.args)
        has_moved = callbacks.to_eval_point([trainer.optimizer], trainer.model)
        if has_moved and self._core.noted is not None:
            self._core.note_weights()

    def _predict(self, trainer: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._evaluates is not True or not self._applies(trainer):
            return run(*args, **kwargs)
        self._before_scoring(trainer)
        with self._core.evaluating():
            return run(*args, **kwargs)

    def _evaluate(self, trainer: Any, run: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._evaluates != "both":
            return self._predict(trainer, run, *args, **kwargs)
        if self._twins is not None or not self._applies(trainer):  # called again for each set
            return run(*args, **kwargs)
        given = dict(zip(("eval_dataset", "ignore_keys", "metric_key_prefix"), args, strict=False))
        given |= kwargs
        twins = _Twins(trainer, given.get("eval_dataset"), given.get("metric_key_prefix", "eval"))
        self._before_scoring(trainer)
        for index in range(self._core.count):
            with self._core.evaluating(index):
                twins.add(index, *_evaluate_isolated(trainer, lambda: run(*args, **kwargs)))
        with Undo() as undo:
            shadow(undo, self, _twins=twins)
            metrics = run(*args, **kwargs)
        if metrics:
            metrics.update(twins.of(metrics))
        if metrics and trainer.hp_search_backend is not None:
            metrics = _SearchMetrics(metrics)
            metrics.twins = {name: metrics.pop(name) for name in twins.names & metrics.keys()}
        return metrics

    def on_log(self, args: Any, state: Any, control: Any, logs: Any, **_: Any) -> None:
        added = {} if self._twins is None else self._twins.take(logs)
        for row in (logs, state.log_history[-1]) if added else ():
            row.update(added)

    def on_evaluate(self, *args: Any, metrics: Any = None, **_: Any) -> None:
        if self._twins is not None and metrics:
            metrics.update(self._twins.of(metrics))

    def _save_model(
        self, trainer: Any, save: Any, /, output_dir: Any = None, *rest: Any, **kwargs: Any
    ) -> None:
        if self._is_saving:  # `save_model` pushes to the hub, which saves again
            return save(output_dir, *rest, **kwargs)  # type: ignore[no-any-return]
        core, args, applies = self._core, trainer.args, self._applies(trainer)
        folder = Path(args.output_dir if output_dir is None else output_dir)
        is_checkpoint = output_dir is not None and bool(kwargs.get("_internal_call"))
        in_place = applies and self._saves == "average"
        names = [name_of(index) for index in range(core.count) if applies and not in_place]
        with Undo() as undo:
            shadow(undo, self, _is_saving=True)
            for index, name in enumerate(names):  # first, since saving may push the folder
                with same_random_numbers([args.device]), core.saving(index):
                    _save_beside(trainer, save, folder / name, is_checkpoint)
            if args.should_save:
                trainer_file.remove_averages(folder, kept=names)
            with core.saving(0 if in_place else None):
                save(output_dir, *rest, **kwargs)
        if is_checkpoint and args.should_save and args.push_to_hub and args.hub_strategy != "end":
            trainer_file.remove_averages(Path(args.output_dir))  # which gets these weights next
        # Unless the checkpoint is the one model that was scored, the best needs the other too.
        is_needed = args.load_best_model_at_end and not (in_place and self._evaluates is True)
        if applies and is_checkpoint and (is_needed or not args.save_only_model):
            with core.saving(None):
                live = core.live_state(args.should_save) if in_place else {}
                stored = Stored(core.state(args.should_save), live)
                if args.should_save:
                    folder.mkdir(parents=True, exist_ok=True)
                    trainer_file.write(folder, stored)
        return None

    def on_train_end(
        self, args: Any, state: Any, control: Any, *, model: nn.Module, optimizer: Any, **_: Any
    ) -> None:
        core, kept = self._core, 0 if self._saves == "average" else None
        core.detach()
        if args.load_best_model_at_end and state.best_model_checkpoint is not None:
            kept = 0 if self._evaluates is True else None
            if self._evaluates == "both":
                kept = _scored_average(args.metric_for_best_model, state.log_history)
            stored = trainer_file.read(Path(state.best_model_checkpoint))
            if stored is None:  # the Trainer has loaded the weights that were scored
                core.ready(model).restart()
                kept = None
            else:
                load_live(model, stored.live)
                core.loaded = stored.average
        average = core.ready(model)
        if kept is not None:
            callbacks.to_eval_point([optimizer], model)
            copy_to_model(tracker_of(average), kept, retarget=True)  # as its checkpoints have it
        if self._saves == "live":  # `save_model` is mostly called after this
            core.note_weights()


def _save_beside(trainer: Any, save: Callable[..., None], place: Path, is_checkpoint: bool) -> None:
    # On resuming, the Trainer takes an adapter in a subfolder for one of the model's own.
    if is_checkpoint and hasattr(unwrap(trainer.model), "peft_config"):
        place /= "adapter"
    if trainer.is_fsdp_enabled:  # with sharded checkpoints, `save_model` writes nothing
        state = trainer.accelerator.get_state_dict(trainer.model)
        if trainer.args.should_save:
            trainer._save(str(place), state_dict=state)  # noqa: SLF001
    else:
        save(str(place), _internal_call=True)
    if trainer.args.should_save:  # a model card gives the run's scores, and not this average's
        (place / "README.md").unlink(missing_ok=True)
