"""Peak memory of `normparam average` on large checkpoints."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.harness import Setup, table

# A child's peak starts from its parent's, so a small process in between does the measuring.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def files(setup: Setup) -> str:
    count, layers, width = setup.pick((10, 15, 4096), (2, 2, 8))
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{number}.pt") for number in range(count)]
        for path in paths:
            parts = {"orig": (width, width), "u": (width,), "v": (width,)}
            state = {
                f"{n}.weight_{k}": torch.rand(shape)
                for n in range(layers)
                for k, shape in parts.items()
            }
            torch.save(state, path)
        size = paths[0].stat().st_size
        command = [
            sys.executable,
            "-m",
            "normparam",
            "average",
            *paths,
            "-o",
            Path(folder, "out.pt"),
        ]
        printed = subprocess.check_output([sys.executable, "-c", _MEASURE, *command], text=True)
    peak = int(printed.split()[-1]) * (1 if os.uname().sysname == "Darwin" else 1024) / 1e9
    row = [f"{count} of {size / 1e9:.2f} GB", f"{peak:.2g}"]
    return table("`normparam average`", ["Files", "Peak resident memory (GB)"], [row])
