"""Model averaging for Lightning's Trainer. Needs `normparam[lightning]`."""

from __future__ import annotations

import contextlib
from typing import Any

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ImportError as error:
    raise ImportError(
        "normparam.lightning needs Lightning. Install normparam[lightning]."
    ) from error

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from normparam._torch.wrappers import sharded_like, whole
from normparam.averaging.model_average import Beta, ModelAverage

__all__ = ["ModelAverageCallback"]


def _placed_like(value: Tensor, own: Tensor | None) -> Tensor:
    return value if own is None else sharded_like(value.to(own.device), own)


class ModelAverageCallback(Callback):
    """Keep a `ModelAverage`, as `.average`, through training, checkpoints and resumes.

    It updates once per real optimizer step. Validation, test and prediction use the first
    average; the model and its checkpoint's `state_dict` keep the live weights.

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
        self._arguments = {"beta": beta, "start_iteration": start_iteration, **options}
        ModelAverage(
            nn.Identity(), **{**self._arguments, "buffers": "copy"}
        )  # fail before training
        self._submodule, self._optimizer_index = submodule, optimizer_index
        self._evaluate_average = evaluate_average
        self.average: ModelAverage | None = None
        self._loaded: dict[str, Any] = {}
        self._handle: RemovableHandle | None = None
        self._swap: contextlib.ExitStack | None = None

    @property
    def state_key(self) -> str:
        return f"ModelAverageCallback[{self._submodule}]"

    def _ready(self, pl_module: LightningModule) -> ModelAverage:
        """The average, built only now that the model is on its devices and has its weights."""
        part = pl_module.get_submodule(self._submodule)
        if self.average is None or self.average.module is not part:
            self.average = ModelAverage(part, **self._arguments)
        if self._loaded:
            own = self.average.state_dict()
            live = {key: value for key, value in own.items() if key.startswith("module.")}
            saved = {k: _placed_like(v, own.get(k)) for k, v in self._loaded.items()}
            self.average.load_state_dict({**live, **saved})
            self._loaded = {}
        return self.average

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        average = self._ready(pl_module)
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
        self._handle = average.attach(optimizers[0])

    def _detach(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._handle is not None:
            self._handle.remove()
        self._handle = None

    def _swap_in(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._evaluate_average and (self.average is not None or self._loaded):
            self._swap = contextlib.ExitStack()
            self._swap.enter_context(self._ready(pl_module).swapped())

    def _swap_out(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._swap is not None:
            self._swap.close()
        self._swap = None

    on_train_end = _detach
    on_validation_start = on_test_start = on_predict_start = _swap_in
    on_validation_end = on_test_end = on_predict_end = _swap_out

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._swap_out(trainer, pl_module)
        self._detach(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        if self._loaded or self.average is None:
            return self._loaded
        state = self.average.state_dict()
        return {key: whole(value) for key, value in state.items() if not key.startswith("module.")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loaded = dict(state_dict)
