"""Where an average starts: at the weights that training starts from.

Those may be loaded, or initialised, after the average has been built.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from torch import Tensor, nn
from torch.nn.functional import cosine_similarity
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from normparam._torch.hooks import after_load
from normparam._torch.wrappers import is_under_fsdp1, local
from normparam.averaging.tracked import Tracked
from normparam.linalg.exact import true_norm
from normparam.linalg.matrix import flatten, on_host
from normparam.spectral.sync.optimizers import unwatch_steps, watch_steps
from normparam.weights.computed import TorchNorm

_FITTED = 0.7  # one iteration takes both cosines above this; random vectors are far below it


def _stock(tracked: Tracked) -> TorchNorm | None:
    return tracked.computed.torch_norm() if tracked.computed else None


def first_value(tracked: Tracked, exact: bool = False) -> Tensor:
    """This rank's part of what the layer applies, before any rounding to 16 bits.

    Where torch's own estimate has never run, and so is noise, the true norm stands in for it.
    """
    if (norm := tracked.norm()) is not None:
        raw = tracked.raw().detach()
        return local(raw) * norm.factor(raw).detach()
    value, stock = local(tracked.value()), _stock(tracked)
    if stock is None or not stock[0].isfinite().all() or stock[0].is_complex():
        return value
    weight, dim = stock[:2]
    matrix, u, v = on_host(flatten(weight, dim)), on_host(stock[2]), on_host(stock[3])
    pairs = (u, matrix @ v), (v, u @ matrix)
    if not exact and all(cosine_similarity(*pair, 0, 1e-300) > _FITTED for pair in pairs):
        return value
    return value * (float(u @ matrix @ v) / (true_norm(weight, dim) or 1.0))


def _checksum(tracked: Tracked) -> float | None:
    stock = _stock(tracked)
    return None if stock is None else float(stock[0].detach().abs().sum())


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class Watch:
    """Until it is closed, hands `reseed` the values of tensors that may have been overwritten."""

    def __init__(self, tensors: Sequence[Tracked], reseed: Callable[[str, Tensor], None]) -> None:
        self._reseed = weakref.WeakMethod(reseed)
        self._layers: dict[nn.Module, list[Tracked]] = {}
        for tracked in tensors:
            self._layers.setdefault(tracked.layer, []).append(tracked)
        self._checksums = {each.name: _checksum(each) for each in tensors}
        self._weights = {id(each.raw()) for each in tensors}
        on_load = weakref.WeakMethod(self._on_load)
        handles = [
            after_load(layer, lambda loaded: (call := on_load()) and call(loaded))
            for layer in self._layers
        ]
        self._unhook = weakref.finalize(self, _remove, handles)
        watch_steps(self)

    def close(self) -> None:
        self._unhook()
        unwatch_steps(self)

    def _offer(self, tracked: Tracked, exact: bool) -> None:
        # The next update refuses a model that FSDP1 has flattened since.
        reseed = None if any(map(is_under_fsdp1, tracked.layer.modules())) else self._reseed()
        if reseed is not None and tracked.is_there() and not tracked.raw().is_meta:
            reseed(tracked.name, first_value(tracked, exact))

    def _on_load(self, layer: nn.Module) -> None:
        for tracked in self._layers.get(layer, ()):
            self._offer(tracked, False)
            self._checksums[tracked.name] = _checksum(tracked)
            self._weights.update(map(id, tracked.raws()) if tracked.is_there() else ())

    def before_step(self, optimizer: Optimizer) -> None:
        stepped = (id(p) for group in optimizer.param_groups for p in group["params"])
        if self._weights.isdisjoint(stepped):
            return
        unwatch_steps(self)
        # Not buffers, which the first forward has already moved.
        for tracked in (each for own in self._layers.values() for each in own):
            checksum = self._checksums[tracked.name]
            is_weight = tracked.is_there() and tracked.is_parameter
            if is_weight and checksum != (_checksum(tracked) or 0):
                self._offer(tracked, checksum is not None)
