"""Peak memory and time of `normparam average` on sharded checkpoints."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import safetensors.torch
import torch

from benchmarks.harness import Setup, table

# A child's peak starts from its parent's, so a small process in between does the measuring.
_MEASURE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
_PLAIN = """
import os, pathlib, sys, safetensors.torch as st
run, out = map(pathlib.Path, sys.argv[1:])
folders, total = list(run.iterdir()), {}
for shard in (shard for folder in folders for shard in folder.glob("*.safetensors")):
    for key, value in st.load_file(shard).items():
        total[key] = total[key].add_(value) if key in total else value.clone()
out.mkdir()
st.save_file({key: value.div_(len(folders)) for key, value in total.items()}, out / "model")
os.fsync(os.open(out / "model", os.O_RDONLY))
"""
_LAYERS = 8


def _write(folder: Path, shards: int, width: int) -> None:
    folder.mkdir(parents=True)
    layers, places = [torch.rand(width, width) for _ in range(_LAYERS)], {}
    for number in range(shards):
        name = f"model-{number + 1:05}-of-{shards:05}.safetensors"
        state = {f"{number}.{at}.weight": layer for at, layer in enumerate(layers)}
        safetensors.torch.save_file(state, folder / name)
        places |= dict.fromkeys(state, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def _measure(out: Path, *arguments: object) -> list[str]:
    os.sync()
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments), str(out)]
    start = time.perf_counter()
    printed = subprocess.check_output(command, text=True)
    seconds = time.perf_counter() - start
    shutil.rmtree(out)
    peak = int(printed.split()[-1]) * (1 if os.uname().sysname == "Darwin" else 1024) / 1e9
    return [f"{peak:.1f}", f"{seconds:.0f}"]


def files(setup: Setup) -> str:
    width, rows = setup.pick(4096, 8), []
    shard = _LAYERS * width * width * 4 / 1e9
    for count, shards in setup.pick([(3, 2), (10, 2), (3, 10)], [(2, 2)]):
        with tempfile.TemporaryDirectory() as folder:
            run, out = Path(folder, "run"), Path(folder, "out")
            for step in range(count):
                _write(run / f"checkpoint-{step}", shards, width)
            ours = _measure(out, "-m", "normparam", "average", run, "-o")
            rows.append(
                [f"{count} of {shards * shard:.1f} GB", *ours, *_measure(out, "-c", _PLAIN, run)]
            )
    headings = ["Checkpoints", "Peak memory (GB)", "Time (s)"]
    headings += ["Plain script: peak memory (GB)", "Plain script: time (s)"]
    return table(f"`normparam average`, shards of {shard:.2f} GB", headings, rows)
