"""Argument checks for this package, which imports nothing from the rest of normparam."""

from __future__ import annotations

import numbers


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral) or size < 1:
            raise ValueError(f"{name}={size!r} is not a size. Pass a positive integer.")
