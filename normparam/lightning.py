"""Model averaging for Lightning's Trainer. Needs `normparam[lightning]`."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ImportError as error:
    raise ImportError(
        "normparam.lightning needs Lightning. Install normparam[lightning]."
    ) from error

from normparam import migrate
from normparam._checks import notify
from normparam._torch.modules import TransientHook, parameters_of
from normparam._torch.runtime import map_leaves
from normparam._torch.wrappers import local
from normparam._undo import Undo, set_aside, shadow
from normparam.averaging import callbacks
from normparam.averaging.average import ModelAverage
from normparam.averaging.callbacks import TWIN, CallbackCore, Evaluate, Save, load_live
from normparam.averaging.options import Beta
from normparam.averaging.writing import preserve
from normparam.weights.changes import checksum
from normparam.weights.converting import under

__all__ = ["ModelAverageCallback"]

_LIVE = "module."
_STAGE = re.compile(r"^((?:(?:val|valid|validation|eval|test)[_/])?)")
_COUNTERS = ("epoch", "step", "global_step")
_EVALUATION_HOOKS = [name for name in vars(Callback) if name.startswith(("on_valid", "on_test"))]


def _twins(metrics: Mapping[str, Any], index: int) -> dict[str, Any]:
    """With `val_average_loss` for `val_loss`, and `average_loss` for `loss`."""
    parts = {key: _STAGE.split(key)[1:] for key in metrics if key not in _COUNTERS}
    names = {
        k: callbacks.twin_of(start, rest, index, metrics) for k, (start, rest) in parts.items()
    }
    return {names.get(key, key): value for key, value in metrics.items()}


def _refuse_saving(*_: Any) -> None:
    raise RuntimeError(
        "A hook asks for the model's state_dict() while the average is being scored, and would "
        "save that as the live model. Save with ModelCheckpoint or trainer.save_checkpoint, or "
        "pass evaluate_average=False to ModelAverageCallback."
    )


def _log_twins(log: Any, index: int, /, metrics: Any, *args: Any, **kwargs: Any) -> None:
    log(_twins(metrics, index), *args, **kwargs)


def _set_loader_aside(undo: Undo, loader: object) -> None:
    if isinstance(loader, DataLoader):
        for part in (loader, loader.sampler, loader.collate_fn, loader.dataset):
            set_aside(undo, part, names=())
        vars(loader)["persistent_workers"] = False  # which have generators of their own


def _evaluate_isolated(
    trainer: Any, loop: Any, run: Callable[[], list[Any]], index: int
) -> list[Any]:
    """Run the loop so that all that is left of it is its metrics, under one average's names."""
    module, progress = trainer.lightning_module, copy.deepcopy(loop.batch_progress.state_dict())
    tables = trainer.callback_metrics, trainer.logged_metrics, trainer.progress_bar_metrics
    before = [dict(table) for table in tables]
    with callbacks.isolated(module, module.device) as undo:
        preserve(undo, list(module.modules()), [], None)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        for owner in (trainer, loop, *trainer.optimizers, *schedulers):
            set_aside(undo, owner)
        for layer in filter(parameters_of, module.modules()):
            undo.add(layer.register_state_dict_pre_hook(TransientHook(_refuse_saving)).remove)
        map_leaves(functools.partial(_set_loader_aside, undo), trainer.val_dataloaders)
        trainer.save_checkpoint = lambda *_, **__: None
        for each in trainer.callbacks:
            if each is not trainer.progress_bar_callback:
                shadow(undo, each, **dict.fromkeys(_EVALUATION_HOOKS))  # None is passed over
        for each in trainer.loggers:
            shadow(undo, each, log_metrics=functools.partial(_log_twins, each.log_metrics, index))
        loop.verbose = False
        results = [_twins(row, index) for row in run()]
    loop.batch_progress.load_state_dict(progress)  # an interrupted pass counts as the live one's
    if loop.verbose and trainer.is_global_zero:
        loop._print_results(results, trainer.state.stage.value)  # noqa: SLF001
    for table, old in zip(tables, before, strict=True):
        new = {key: value for key, value in table.items() if value is not old.get(key)}
        table.clear()
        table.update(old | _twins(new, index))
    return results


def _check_strategy(strategy: Any) -> None:
    if any(kind.__name__ == "_MultiProcessingLauncher" for kind in type(strategy.launcher).mro()):
        raise ValueError(
            "ddp_spawn, ddp_fork and ddp_notebook train in processes that hand back the weights "
            'alone, so the average would be lost. Use strategy="ddp", from a script.'
        )
    if getattr(strategy, "strategy_name", None) == "deepspeed":
        raise ValueError(
            "DeepSpeedStrategy steps and saves in its own way, which ModelAverageCallback cannot "
            'follow. Use strategy="ddp" or ModelParallelStrategy.'
        )


def _checksums(optimizer: Any) -> list[int]:
    return [checksum(local(p)) for group in optimizer.param_groups for p in group["params"]]


class ModelAverageCallback(Callback):
    """Keep a `ModelAverage`, as `.average`, through training, checkpoints and resumes.

    It updates once per real optimizer step. By default validation, test, prediction and a
    checkpoint's `state_dict` have the first average. At other times the model has its live weights.

    Args:
        beta: as for `ModelAverage`, and so are `start_iteration` and `options`.
        submodule: the dotted name of the part to average, such as "generator". By default, all.
        optimizer_index: whose steps count. By default, the first optimizer that trains that part.
        save: which weights `load_from_checkpoint` gives: "average" or "live". A run resumes from
            either. By default, those that the usual metric names score.
        evaluate_average: True scores the first average under the usual names, and False the live
            weights. "both" scores the live weights, and each average under names of its own, as in
            `val_average_loss`. By default "both" under `save="live"`, and otherwise True.
    """

    def __init__(
        self,
        beta: Beta | None = None,
        start_iteration: int | None = None,
        *,
        submodule: str = "",
        optimizer_index: int | None = None,
        save: Save = None,
        evaluate_average: Evaluate = None,
        **options: Any,
    ) -> None:
        self._saves, self._evaluates = callbacks.modes(save, evaluate_average, usual="average")
        self._core = CallbackCore(beta=beta, start_iteration=start_iteration, **options)
        self._submodule, self._optimizer_index = submodule, optimizer_index
        self._is_save_given, self._has_notified = save is not None, False
        self._saved: dict[str, Tensor] | None = None
        """What `state_dict` gives while the Trainer saves."""
        self._paused: list[Any] = []
        self._monitors: set[str] = set()
        """Those of the checkpoints that must be validation's, and are not yet known to be."""
        self._first: tuple[int, list[int]] | None = None
        """Until the first update: the step, and the weights' checksums, when training began."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        migrate.callback(state, self)

    @property
    def average(self) -> ModelAverage | None:
        return self._core.average

    @average.setter
    def average(self, average: ModelAverage | None) -> None:
        self._core.average, self._core.noted = average, None

    @property
    def state_key(self) -> str:
        return f"ModelAverageCallback[{self._submodule}]"

    def _model(self, trainer: Trainer) -> nn.Module:
        return trainer.lightning_module.get_submodule(self._submodule)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            _check_strategy(trainer.strategy)
            self._check_monitors(trainer)
        if self._core.noted is None:
            self._note_weights(trainer)  # a checkpoint may be about to replace them
        # No hook runs before the model's state dict is taken, and none at all for weights only.
        callbacks.wrap_method(trainer, "save_checkpoint", self._save)
        # Nor can a hook run a loop a second time.
        loops = {"validate": trainer.validate_loop, "test": trainer.test_loop}
        if self._evaluates == "both" and stage != "predict":
            loop = loops.get(stage, trainer.fit_loop.epoch_loop.val_loop)
            callbacks.wrap_method(loop, "run", self._evaluate_each)

    def _check_monitors(self, trainer: Trainer) -> None:
        savers = () if self._is_save_given else trainer.checkpoint_callbacks
        monitors = {getattr(each, "monitor", None) for each in savers} - {None, *_COUNTERS}
        for name in map(str, monitors):
            if self._evaluates == "both" and TWIN.search(name):
                raise callbacks.other_model_saved(name, "averaged", "live")
        self._monitors = {*map(str, monitors)} if self._evaluates is True else set()

    def _refuse_live_monitors(self, trainer: Trainer, pl_module: object = None) -> None:
        """A metric that first shows up outside validation scores the live model."""
        for name in self._monitors:
            if name in trainer.callback_metrics or not trainer.enable_validation:
                raise callbacks.other_model_saved(name, "live", "averaged")

    def _note_weights(self, trainer: Trainer) -> None:
        if self.average is not None and self._core.is_of(self._model(trainer)):
            self._core.note_weights()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._has_average(trainer)
        self._note_weights(trainer)

    def _has_average(self, trainer: Trainer) -> bool:
        """Take up a checkpoint's state. Returns whether there is an average of these weights."""
        if self._core.loaded:
            self._core.noted = None
            self._core.ready(self._model(trainer))
        return self._core.is_of(self._model(trainer))

    def _scores_average(self, trainer: Trainer) -> bool:
        if self._has_average(trainer) or not self._evaluates:
            return bool(self._evaluates)
        is_saved_one = self._saves == "average" and self._evaluates is True
        if not (trainer.state.fn == "fit" or is_saved_one or self._has_notified):
            self._has_notified = True
            notify(
                "ModelAverageCallback has no average of this model's weights, so they are used as "
                "they are. load_from_checkpoint does not restore one: pass ckpt_path= to the "
                'Trainer, or train with save="average".',
            )
        return False

    def _attach(self, trainer: Trainer) -> None:
        model = self._model(trainer)
        self._core.ready(model)  # which refuses a model that cannot be averaged
        own = {id(parameter) for parameter in model.parameters()}
        for index, optimizer in enumerate(trainer.optimizers):
            is_trainer = any(id(p) in own for g in optimizer.param_groups for p in g["params"])
            if is_trainer and self._optimizer_index in (None, index):
                self._first = trainer.global_step, _checksums(optimizer)
                return self._core.attach(model, optimizer)
        raise ValueError(
            f"No chosen optimizer trains {self._submodule or 'the model'}, so its average "
            "would never move. Check submodule and optimizer_index."
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._refuse_live_monitors(trainer)
        if not self._has_average(trainer):
            self.average = None
        self._attach(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        while self._paused:
            self._paused.pop().train()
        if not any(each is self._core.optimizer for each in trainer.optimizers):
            self._attach(trainer)  # the optimizers have been set up again

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        self._refuse_live_monitors(trainer)
        # A scaler may skip many steps, but those that it takes go through `step`.
        if self._core.has_stepped or getattr(trainer.precision_plugin, "scaler", None):
            self._first = None
        if self._first is not None:
            is_due = trainer.global_step != self._first[0] or not pl_module.automatic_optimization
            if is_due and _checksums(self._core.optimizer) != self._first[1]:
                raise RuntimeError(
                    f"The weights have moved, but {type(self._core.optimizer).__name__}.step() has "
                    "not run, so the average would never update. Call that step, or keep a "
                    "ModelAverage in your module, and call update_average() after each change."
                )

    on_train_epoch_end = _refuse_live_monitors

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._core.detach()

    def _pause(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit":
            self._paused = callbacks.to_eval_point(trainer.optimizers, trainer.lightning_module)

    def _swap_in(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._evaluates is True and self._scores_average(trainer):
            self._pause(trainer)
            self._core.swap(0)

    def _swap_out(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._core.swap(None)
        if self._monitors and not trainer.sanity_checking:
            self._monitors -= trainer.callback_metrics.keys()

    on_validation_start = on_test_start = on_predict_start = _swap_in
    on_validation_end = on_test_end = on_predict_end = _swap_out

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._core.swap(None)
        self._core.detach()
        self._note_weights(trainer)

    @staticmethod
    def _evaluate_each(loop: Any, run: Callable[[], list[Any]]) -> list[Any]:
        """Run an evaluation loop on each average, and then as usual."""
        trainer = loop.trainer
        ours = [each for each in _ours(trainer) if each._scores_average(trainer)]  # noqa: SLF001
        cores = [each._core for each in ours]  # noqa: SLF001
        counts = [each._core.count for each in ours if each._evaluates == "both"]  # noqa: SLF001
        if trainer.sanity_checking or not counts:
            return run()
        if trainer.state.fn == "fit":
            loop.setup_data()  # so that the loaders are known, and are built as often as usual
        ours[0]._pause(trainer)  # noqa: SLF001
        found = []
        for index in range(max(counts)):
            with contextlib.ExitStack() as stack:
                for core in cores:
                    stack.enter_context(core.evaluating(index if index < core.count else 0))
                found.append(_evaluate_isolated(trainer, loop, run, index))
        results = run()
        for twins in found:
            results = [live | own for live, own in zip(results, twins, strict=True)]
        return results

    @staticmethod
    def _save(trainer: Any, save: Any, /, filepath: Any, *args: Any, **kwargs: Any) -> None:
        weights_only = args[0] if args else kwargs.get("weights_only")
        with contextlib.ExitStack() as stack:
            for each in _ours(trainer):
                each._before_saving(trainer, bool(weights_only), stack)  # noqa: SLF001
            save(filepath, *args, **kwargs)

    def _before_saving(
        self, trainer: Trainer, weights_only: bool, stack: contextlib.ExitStack[Any]
    ) -> None:
        core, state = self._core, {}
        if self._has_average(trainer):
            stack.enter_context(core.saving(None))
            state = {} if weights_only else core.state()
            if self._saves == "average":
                live = {} if weights_only else core.live_state(wanted=True)
                state |= {_LIVE + key: value.to("cpu", copy=True) for key, value in live.items()}
                # The file may be written later, by another thread.
                stack.enter_context(core.saving(0, new_memory=True))
        shadow(stack.enter_context(Undo()), self, _saved=state)

    def state_dict(self) -> dict[str, Any]:
        return self._core.state() if self._saved is None else self._saved

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        state = checkpoint["callbacks"].get(self.state_key, {})
        load_live(self._model(trainer), under(state, _LIVE))
        if not state:
            self.average, self._core.loaded = None, {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        core = self._core
        core.loaded = {k: v for k, v in state_dict.items() if not k.startswith(_LIVE)}
        if core.optimizer is not None and core.average is not None:  # a tuner undoes its trial
            core.ready(core.average.module)


def _ours(trainer: Any) -> list[ModelAverageCallback]:
    return [each for each in trainer.callbacks if isinstance(each, ModelAverageCallback)]
