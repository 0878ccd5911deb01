"""Model averaging for Lightning's Trainer. Needs `normparam[lightning]`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ImportError as error:
    raise ImportError(
        "normparam.lightning needs Lightning. Install normparam[lightning]."
    ) from error

from normparam.averaging.callbacks import CallbackCore
from normparam.averaging.model_average import ModelAverage
from normparam.averaging.options import Beta

__all__ = ["ModelAverageCallback"]


class ModelAverageCallback(Callback):
    """Keep a `ModelAverage`, as `.average`, through training, checkpoints and resumes.

    It updates once per real optimizer step. Validation, test and prediction use the first
    average; the model and its checkpoint's `state_dict` keep the live weights. A checkpoint
    of weights only has no room for both, and holds the ones that are evaluated.

    Args:
        beta: as for `ModelAverage`, and so are `start_iteration` and `options`.
        submodule: the dotted name of the part to average, such as "generator". By default, all.
        optimizer_index: whose steps count. By default, the first optimizer that trains that part.
        evaluate_average: False evaluates the live weights instead.
    """

    def __init__(
        self,
        beta: Beta = 0.9999,
        start_iteration: int = 1000,
        *,
        submodule: str = "",
        optimizer_index: int | None = None,
        evaluate_average: bool = True,
        **options: Any,
    ) -> None:
        self._core = CallbackCore(beta=beta, start_iteration=start_iteration, **options)
        self._submodule, self._optimizer_index = submodule, optimizer_index
        self._evaluate_average = evaluate_average
        self._restored = False

    @property
    def average(self) -> ModelAverage | None:
        return self._core.average

    @average.setter
    def average(self, average: ModelAverage | None) -> None:
        self._core.average = average

    @property
    def state_key(self) -> str:
        return f"ModelAverageCallback[{self._submodule}]"

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._restored = False
        # No hook runs before the model's state dict is taken, and none at all for weights only.
        save = inner = trainer.save_checkpoint
        while isinstance(inner, functools.partial) and inner.func != self._save:
            inner = inner.args[0]
        if not isinstance(inner, functools.partial):
            vars(trainer)["save_checkpoint"] = functools.partial(self._save, save)

    def _save(self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any) -> None:
        weights_only = args[0] if args else kwargs.get("weights_only")
        with self._core.saving(average=bool(weights_only) and self._evaluate_average):
            save(filepath, *args, **kwargs)

    def _has_other_weights(self, trainer: Trainer) -> bool:
        """Whether the model has been loaded from a checkpoint that holds no average."""
        return trainer.ckpt_path is not None and not self._restored

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._has_other_weights(trainer):
            self.average = None
        average = self._core.ready(pl_module.get_submodule(self._submodule))
        self._restored = True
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

    def _swap_in(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._evaluate_average and not self._has_other_weights(trainer):
            self._core.swap_in(pl_module.get_submodule(self._submodule))

    def _swap_out(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._core.swap_out()

    on_train_end = _detach
    on_validation_start = on_test_start = on_predict_start = _swap_in
    on_validation_end = on_test_end = on_predict_end = _swap_out

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._swap_out(trainer, pl_module)
        self._detach(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return self._core.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._core.loaded, self._restored = dict(state_dict), True
