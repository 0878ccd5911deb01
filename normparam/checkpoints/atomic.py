"""Writing a file or a folder so that it is either whole or absent."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def _unwinding() -> Iterator[None]:
    """Let the block clean up before a signal ends the process. A program's own handlers stay."""
    is_main = threading.current_thread() is threading.main_thread()
    fatal = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP")
        if is_main and signal.getsignal(number) is signal.SIG_DFL
    ]
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        received.append(number)
        raise SystemExit(128 + number)

    try:
        for number in fatal:
            signal.signal(number, unwind)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


def _beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.partial")


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """A scratch path beside `path`, which takes its place and its mode if the block succeeds."""
    scratch = _beside(path)
    with _unwinding():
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
    with _unwinding():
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
