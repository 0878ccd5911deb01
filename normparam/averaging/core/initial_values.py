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
from normparam._torch.wrappers import local
from normparam.averaging.core.sources import Source
from normparam.linalg.exact import true_norm
from normparam.linalg.matrix import flatten, on_host
from normparam.spectral.sync.optimizers import unwatch_steps, watch_steps
from normparam.weights.computed import TorchNorm

_FITTED = 0.7  # one iteration takes both cosines above this; random vectors are far below it


def _stock(source: Source) -> TorchNorm | None:
    return source.computed.torch_norm() if source.computed else None


def first_value(source: Source, exact: bool = False) -> Tensor:
    """This rank's part of what the layer applies, before any rounding to 16 bits.

    Where torch's own estimate has never run, and so is noise, the true norm stands in for it.
    """
    if (norm := source.norm()) is not None:
        raw = source.raw().detach()
        return local(raw) * norm.factor(raw).detach()
    value, stock = local(source.value()), _stock(source)
    if stock is None or not stock[0].isfinite().all() or stock[0].is_complex():
        return value
    weight, dim = stock[:2]
    matrix, u, v = on_host(flatten(weight, dim)), on_host(stock[2]), on_host(stock[3])
    pairs = (u, matrix @ v), (v, u @ matrix)
    if not exact and all(cosine_similarity(*pair, 0, 1e-300) > _FITTED for pair in pairs):
        return value
    return value * (float(u @ matrix @ v) / (true_norm(weight, dim) or 1.0))


def _checksum(source: Source) -> float | None:
    stock = _stock(source)
    return None if stock is None else float(stock[0].detach().abs().sum())


def _remove(handles: list[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class Watch:
    """Until it is closed, hands `reseed` the values of sources that may have been overwritten."""

    def __init__(self, sources: Sequence[Source], reseed: Callable[[str, Tensor], None]) -> None:
        self._reseed = weakref.WeakMethod(reseed)
        self._layers: dict[nn.Module, list[Source]] = {}
        for source in sources:
            self._layers.setdefault(source.layer, []).append(source)
        self._checksums = {source.name: _checksum(source) for source in sources}
        self._weights = {id(source.raw()) for source in sources}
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

    def _offer(self, source: Source, exact: bool) -> None:
        reseed = self._reseed()
        if reseed is not None and source.is_there() and not source.raw().is_meta:
            reseed(source.name, first_value(source, exact))

    def _on_load(self, layer: nn.Module) -> None:
        for source in self._layers.get(layer, ()):
            self._offer(source, False)
            self._checksums[source.name] = _checksum(source)
            self._weights.update(map(id, source.raws()) if source.is_there() else ())

    def before_step(self, optimizer: Optimizer) -> None:
        stepped = (id(p) for group in optimizer.param_groups for p in group["params"])
        if self._weights.isdisjoint(stepped):
            return
        unwatch_steps(self)
        # Not buffers, which the first forward has already moved.
        for source in (source for own in self._layers.values() for source in own):
            checksum = self._checksums[source.name]
            if source.is_there() and source.is_parameter and checksum != (_checksum(source) or 0):
                self._offer(source, checksum is not None)
