"""Writing a file so that it is either whole or absent."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch path beside `path`, which takes its place if the block succeeds."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        scratch.touch()
        mode = scratch.stat().st_mode  # what the umask gives; some writers make a private file
        yield scratch
        scratch.chmod(mode)
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
