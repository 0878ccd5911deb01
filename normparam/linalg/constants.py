"""A cache of constant tensors, so that a step neither makes them again nor copies them over."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from normparam._torch.runtime import is_capturing, is_observed

F = TypeVar("F", bound=Callable[..., Any])

_ENTRIES, _BYTES = 2048, 2**28  # the oldest entries go when the cache holds more
_LARGE = 2**18  # bytes


class _Cache:
    def __init__(self) -> None:
        self.values: dict[object, Any] = {}
        self._sizes: dict[object, int] = {}
        self._lock = threading.RLock()
        self.captured: dict[int, object] = {}
        """What CUDA graphs read. They hold its address for good."""

    def add(self, key: object, value: Any) -> None:
        parts = value if isinstance(value, tuple) else (value,)
        with self._lock:
            self.values[key] = value
            self._sizes[key] = sum(part.untyped_storage().nbytes() for part in parts)
            while len(self._sizes) > _ENTRIES or sum(self._sizes.copy().values()) > _BYTES:
                self._drop(next(iter(self._sizes.copy())))

    def _drop(self, key: object) -> None:
        self.values.pop(key, None)
        self._sizes.pop(key, None)

    def release(self) -> None:
        with self._lock:
            for key, size in self._sizes.copy().items():
                if size >= _LARGE:
                    self._drop(key)


_cache = _Cache()


def release_constants() -> None:
    """Free the large constants. A layer that still needs one makes it again."""
    _cache.release()


def eager_constants(make: F) -> F:
    """Cache a function that makes a tensor or a tuple of them, and is never traced."""

    def function(*args: Any) -> Any:
        key = make, args
        value, capturing = _cache.values.get(key), is_capturing()
        if value is None:
            # A tensor made in inference mode could never take part in a backward pass.
            with torch.inference_mode(False):
                value = make(*args)
            if not capturing:  # or it has no values until the graph is replayed
                _cache.add(key, value)
        if capturing:
            _cache.captured[id(value)] = value
        return value

    return cast(F, functools.wraps(make)(function))


def constants(make: F) -> F:
    """The same for any such function. Where it is traced, it is not cached."""
    cached = eager_constants(make)

    def function(*args: Any) -> Any:
        return make(*args) if is_observed() else cached(*args)

    return cast(F, functools.wraps(make)(function))
