"""Model averaging for Lightning's Trainer. Needs `normparam[lightning]`."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import ProgressBar
except ImportError as error:
    raise ImportError(
        "normparam.lightning needs Lightning. Install normparam[lightning]."
    ) from error

from normparam._undo import same_random_numbers
from normparam.averaging import callbacks
from normparam.averaging.average import ModelAverage
from normparam.averaging.callbacks import CallbackCore, Evaluate, Save, load_live, shadowed
from normparam.averaging.options import Beta
from normparam.checkpoints.containers import under

__all__ = ["ModelAverageCallback"]

_LIVE = "module."


def _averages_name(name: str) -> str:
    """`val_average_loss` for `val_loss`, and `average_loss` for `loss`."""
    return re.sub(r"^((val|valid|validation|eval|test)[_/])?", r"\g<0>average_", name, count=1)


class ModelAverageCallback(Callback):
    """Keep a `ModelAverage`, as `.average`, through training, checkpoints and resumes.

    It updates once per real optimizer step. Validation, test and prediction use the first average.
    Between those, and after training, the model has its live weights.

    Args:
        beta: as for `ModelAverage`, and so are `start_iteration` and `options`.
        submodule: the dotted name of the part to average, such as "generator". By default, all.
        optimizer_index: whose steps count. By default, the first optimizer that trains that part.
        save: which weights a checkpoint's `state_dict` holds, and so `load_from_checkpoint` gives.
            By default the live ones, and in a checkpoint of weights only, the evaluated ones.
        evaluate_average: False evaluates the live weights. "both" does too, and logs the average's
            metrics beside theirs, as `val_average_loss` and so on.
    """

    def __init__(
        self,
        beta: Beta | None = None,
        start_iteration: int | None = None,
        *,
        submodule: str = "",
        optimizer_index: int | None = None,
        save: Save = None,
        evaluate_average: Evaluate = True,
        **options: Any,
    ) -> None:
        self._saves, self._evaluates = save, callbacks.check_choices(save, evaluate_average)
        self._core = CallbackCore(beta=beta, start_iteration=start_iteration, **options)
        self._submodule, self._optimizer_index = submodule, optimizer_index
        self._restored = False
        self._live: dict[str, Tensor] = {}
        """The live weights of a checkpoint that has been read, until the model takes them."""
        self._saved: dict[str, Tensor] | None = None
        """What `state_dict` gives while the model holds the average for saving."""
        self._paused: list[Any] = []
        self._told: set[str] = set()
        self._undo = contextlib.ExitStack()

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_evaluate_average" in state:  # from release 0.1 or 0.2
            ModelAverageCallback.__init__(self, evaluate_average=state.pop("_evaluate_average"))
            core = self._core = state.pop("_keeper", self._core)
            if "_arguments" in state:  # 0.1 had no core
                core.arguments, core.loaded = state.pop("_arguments"), state.pop("_loaded")
                core.average = state.pop("average")
                del state["_handle"], state["_swap"]
        vars(self).update(state)

    @property
    def average(self) -> ModelAverage | None:
        return self._core.average

    @average.setter
    def average(self, average: ModelAverage | None) -> None:
        self._core.average = average

    @property
    def state_key(self) -> str:
        return f"ModelAverageCallback[{self._submodule}]"

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            warnings.warn(message, stacklevel=2)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._restored = False
        # No hook runs before the model's state dict is taken, and none at all for weights only.
        save = inner = trainer.save_checkpoint
        while isinstance(inner, functools.partial) and inner.func != self._save:
            inner = inner.args[0]
        if not isinstance(inner, functools.partial):
            vars(trainer)["save_checkpoint"] = functools.partial(self._save, save)
        # Nor can a hook run a loop a second time. The first such callback does that for all.
        if [each for each in _ours(trainer) if each._evaluates == "both"][:1] == [self]:  # noqa: SLF001
            loops = trainer.fit_loop.epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop
            for loop in loops:
                twice = functools.partial(self._both, trainer, loop, loop.run)
                self._undo.enter_context(shadowed(loop, "run", twice))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo.close()
        if self._core.is_of(pl_module.get_submodule(self._submodule)) or self._restored:
            self._core.note_weights()

    def _save(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        core, weights_only = self._core, args[0] if args else kwargs.get("weights_only")
        by_default = self._saves is None and weights_only and self._evaluates is True
        as_average = core.average is not None and (self._saves == "average" or by_default)
        with core.saving(None):
            if as_average and not weights_only:
                live = core.live_state(wanted=True).items()
                self._saved = core.state() | {_LIVE + k: v.to("cpu", copy=True) for k, v in live}
            try:
                with core.saving(0 if as_average else None):
                    save(filepath, *args, **kwargs)
            finally:
                self._saved = None

    def _both(self, trainer: Any, loop: Any, run: Callable[[], list[Any]]) -> list[Any]:
        """Run an evaluation loop on the average, unseen by other callbacks, and then as usual."""
        module = trainer.lightning_module
        ours = [each for each in _ours(trainer) if each._has_average(trainer)]  # noqa: SLF001
        if trainer.sanity_checking or not ours:
            return run()
        log, progress = module.log, copy.deepcopy(loop.batch_progress.state_dict())
        restarting = loop.restarting
        with contextlib.ExitStack() as undo:
            undo.enter_context(same_random_numbers([module.device]))
            # rich's bar redraws in a thread, which looks itself up.
            bars = [each for each in trainer.callbacks if isinstance(each, ProgressBar)]
            undo.enter_context(shadowed(trainer, "callbacks", bars))
            undo.enter_context(
                shadowed(module, "log", lambda name, *a, **kw: log(_averages_name(name), *a, **kw))
            )
            for each in ours:
                each._pause(trainer)  # noqa: SLF001
                undo.enter_context(each._core.evaluating())  # noqa: SLF001
            first = run()
        loop.batch_progress.load_state_dict(progress)
        loop.restarting = restarting
        return [live | average for live, average in zip(run(), first, strict=True)]

    def _has_other_weights(self, trainer: Trainer) -> bool:
        """Whether the model has been loaded from a checkpoint that holds no average."""
        return trainer.ckpt_path is not None and not self._restored

    def _ready(self, model: nn.Module) -> ModelAverage:
        live, self._live = self._live, {}
        load_live(model, live)
        self._core.forget_weights()
        return self._core.ready(model)

    def _has_average(self, trainer: Trainer) -> bool:
        """Take up a checkpoint's state. Returns whether there is an average to evaluate."""
        model = trainer.lightning_module.get_submodule(self._submodule)
        if self._core.loaded:
            self._ready(model)
        if not self._evaluates or self._has_other_weights(trainer):
            return False
        if self._core.is_of(model):
            return True
        if trainer.state.fn != "fit" and (self._saves != "average" or self._evaluates == "both"):
            self._tell_once(
                "ModelAverageCallback has no average of this model's weights, so they are used as "
                "they are. load_from_checkpoint does not restore one: pass ckpt_path= to the "
                'Trainer, or train with save="average".'
            )
        return False

    def _tell_of_the_best(self, trainer: Trainer) -> None:
        for saver in trainer.checkpoint_callbacks if self._saves is None else ():
            monitor = getattr(saver, "monitor", None)
            is_averages = self._evaluates is True and not getattr(saver, "save_weights_only", False)
            if monitor and (is_averages or (self._evaluates == "both" and "average_" in monitor)):
                self._tell_once(
                    f"The best checkpoint is chosen by the average's {monitor}, but "
                    'load_from_checkpoint will give the live weights. Pass save="average" to '
                    'ModelAverageCallback for the ones that were scored, or save="live".'
                )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_other_weights(trainer):
            self.average = None
        average = self._ready(pl_module.get_submodule(self._submodule))
        self._restored = True
        self._tell_of_the_best(trainer)
        own = {id(parameter) for parameter in average.parameters()}
        optimizers = [
            optimizer
            for index, optimizer in enumerate(trainer.optimizers)
            if self._optimizer_index in (None, index)
            and any(id(p) in own for group in optimizer.param_groups for p in group["params"])
        ]
        if not optimizers:
            raise ValueError(
                f"No chosen optimizer trains {self._submodule or 'the model'}, so its average "
                "would never move. Check submodule and optimizer_index."
            )
        self._core.attach(average.module, optimizers[0])

    def _detach(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._core.detach()

    def _pause(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit":
            self._paused = callbacks.to_eval_point(trainer.optimizers)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        while self._paused:
            self._paused.pop().train()

    def _swap_in(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_average(trainer) and self._evaluates is True:
            self._pause(trainer)
            self._core.swap(True)

    def _swap_out(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._core.swap(False)

    on_train_end = _detach
    on_validation_start = on_test_start = on_predict_start = _swap_in
    on_validation_end = on_test_end = on_predict_end = _swap_out

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._swap_out(trainer, pl_module)
        self._detach(trainer, pl_module)
        self.teardown(trainer, pl_module, "")

    def state_dict(self) -> dict[str, Any]:
        waiting = {_LIVE + key: value for key, value in self._live.items()}
        return self._saved or self._core.state() | waiting

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._core.loaded = {k: v for k, v in state_dict.items() if not k.startswith(_LIVE)}
        self._live, self._restored = under(state_dict, _LIVE), True


def _ours(trainer: Any) -> list[ModelAverageCallback]:
    return [each for each in trainer.callbacks if isinstance(each, ModelAverageCallback)]
