"""The `normparam` command."""

from __future__ import annotations

import importlib.util
import signal
import sys


def main() -> None:
    """Run the command line, or say which extra it needs."""
    for package in ("click", "rich", "safetensors"):
        if importlib.util.find_spec(package) is None:
            sys.exit(f"The normparam command needs {package}. Install normparam[cli].")
    from normparam.cli.commands import command

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # to clean up
    command(prog_name="normparam")
