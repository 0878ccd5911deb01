"""Writing a file or a folder so that it is either whole or absent."""

from __future__ import annotations

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path


def _beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.partial")


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch path beside `path`, which takes its place and its mode if the block succeeds."""
    scratch = _beside(path)
    try:
        scratch.touch()
        # Without an old file, what the umask gives: some writers make a private one.
        mode = (path if path.exists() else scratch).stat().st_mode
        scratch.chmod(mode | 0o600)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.chmod(mode)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextlib.contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """The same for a folder."""
    path = path.resolve()
    scratch, old = _beside(path), _beside(path)
    try:
        scratch.mkdir()
        if path.exists():
            shutil.copymode(path, scratch)
        yield scratch
        if path.exists():
            for file in scratch.rglob("*"):
                if (before := path / file.relative_to(scratch)).exists():
                    shutil.copymode(before, file)
            path.rename(old)
        scratch.rename(path)
    finally:
        if old.exists() and not path.exists():
            old.rename(path)
        for folder in (scratch, old):
            shutil.rmtree(folder, ignore_errors=True)
