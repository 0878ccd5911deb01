"""Run the benchmarks, and print their tables as Markdown."""

from __future__ import annotations

import argparse
import platform
from pathlib import Path

import torch

from benchmarks import (
    accuracy,
    adapters,
    averaging,
    certified,
    counts,
    files,
    networks,
    overhead,
    situations,
    uses,
)
from benchmarks.harness import Setup

SECTIONS = {
    section.__name__: section
    for section in (
        *(counts.kernels, counts.advances, counts.updates),
        *(overhead.eager, overhead.allocator, overhead.large_batch),
        *(overhead.cached, overhead.compiled, accuracy.matched),
        *(overhead.registration, overhead.memory, overhead.scaling, overhead.beside),
        *(accuracy.accuracy, accuracy.demo_accuracy, accuracy.flat_spectrum, accuracy.post_hoc),
        *(accuracy.orthogonal_start, uses.ode, uses.critic, uses.monitor),
        *(averaging.averaging, averaging.averaging_scaling, adapters.adapters),
        *(certified.certified, networks.certifying, networks.depth),
        *(files.files, situations.situations),
    )
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}; all by default"
    )
    parser.add_argument(
        "--device", default="cpu", help="where timings run; accuracy stays on the CPU"
    )
    parser.add_argument(
        "--quick", action="store_true", help="a smoke run, with meaningless figures"
    )
    parser.add_argument("--out", type=Path, default=Path("out"), help="where the plot goes")
    args = parser.parse_args(argv)
    if unknown := set(args.sections) - set(SECTIONS):
        parser.error(f"no section called {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    setup = Setup(torch.device(args.device), args.quick, args.out)
    if setup.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("this torch sees no GPU; leave out --device")
    setup.out.mkdir(parents=True, exist_ok=True)
    on_gpu = setup.device.type == "cuda"
    hardware = torch.cuda.get_device_name(setup.device) if on_gpu else platform.machine()
    print(f"torch {torch.__version__}, {hardware}, {torch.get_num_threads()} threads\n")
    for name in args.sections or SECTIONS:
        print(SECTIONS[name](setup), flush=True)


if __name__ == "__main__":
    main()
