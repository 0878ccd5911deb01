"""Run the CUDA tests and the timings on this machine's GPU, and print one report."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
SECTIONS = ("kernels", "eager", "large_batch", "compiled", "registration", "memory", "averaging")


def _run(title: str, *command: str) -> bool:
    print(f"## {title}\n", flush=True)
    return subprocess.run([sys.executable, "-m", *command], cwd=ROOT).returncode == 0


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gpu_check", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="all tests, but token timings")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        print(
            f"torch {torch.__version__} sees no GPU, so nothing was checked. Run this on a machine "
            "with one, and a CUDA build of torch.",
            file=sys.stderr,
        )
        return 1
    cards = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    print(f"# normparam on {cards}\n\ntorch {torch.__version__}, CUDA {torch.version.cuda}\n")
    if torch.cuda.device_count() == 1:
        print("With one card, DataParallel runs both of its replicas on it.\n")
    passed = {
        "Tests": _run("Tests, with TF32 off and on", "pytest", "-q", "tests/test_cuda.py"),
        "Benchmarks": _run(
            "Benchmarks", "benchmarks", "--device=cuda", *SECTIONS, *["--quick"] * args.quick
        ),
    }
    print(f"## Result on {cards}\n")
    for name, ok in passed.items():
        print(f"- {name}: {'passed' if ok else 'FAILED'}")
    return int(not all(passed.values()))


if __name__ == "__main__":
    sys.exit(main())
