"""Runs every check and writes one report."""

import argparse
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.gpu_check import cases, matmuls, sameness, serving
from benchmarks.gpu_check.runner import Check, run_check
from benchmarks.gpu_check.scale import Setup

# Correctness first: a run may be cut short.
CHECKS: dict[str, Check] = {
    "kernels": cases.check_cases,
    "dense": partial(sameness.check_model, "dense"),
    "experts": sameness.check_quantized_experts,
    "recurrent": partial(sameness.check_model, "hybrid"),
    **{name: partial(sameness.check_model, name) for name in ("latent", "mamba", "qwen4")},
    "adapters": sameness.check_adapters_on_4_bits,
    "gguf": sameness.check_gguf,
    "images": sameness.check_images,
    "cards": sameness.check_several_gpus,
    "memory": serving.check_memory,
    "defaults": serving.check_defaults,
    "speed": serving.check_speed,
    "products": matmuls.check_matmuls,
}
VERDICTS = {True: "ok", False: "FAILED", None: ""}


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check", description="Check Lockstep on this machine's GPUs.")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS), help="the checks to run")
    parser.add_argument("--report", type=Path, default=Path("build/gpu-check.txt"))
    parser.add_argument("--folder", type=Path, help="where to put 25 GB of random weights for the while")
    parser.add_argument("--minutes", type=float, default=15, help="the time for all checks; one may take half")
    parser.add_argument("--rehearse", action="store_true", help="run the same logic on the CPU, at tiny sizes")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        problem = "torch finds no GPU" if torch.version.cuda else "this is a CPU build of torch"
        sys.exit(f"{problem}; run this where there is an NVIDIA GPU, or pass --rehearse to try it on the CPU")

    options.report.parent.mkdir(parents=True, exist_ok=True)
    deadline, failed = time.monotonic() + 60 * options.minutes, []
    with options.report.open("w") as report, tempfile.TemporaryDirectory(dir=options.folder) as folder:

        def say(line: str) -> None:
            for stream in (sys.stdout, report):
                print(line, file=stream, flush=True)

        setup = (
            Setup("cpu", 2, Path(folder))
            if options.rehearse
            else Setup("cuda", torch.cuda.device_count(), Path(folder))
        )
        say(_describe_machine(setup))
        for name in options.only:
            say(f"\n{name}")
            started = time.monotonic()
            seconds = min(30 * options.minutes, deadline - started)
            for finding in run_check(CHECKS[name], setup, seconds):
                say(f"  {VERDICTS[finding.passed]:<8}{finding.text}")
                if finding.passed is False and name not in failed:
                    failed.append(name)
            say(f"  {'':<8}took {time.monotonic() - started:.0f} s")
        say(f"\nFAILED: {', '.join(failed)}" if failed else "\nNo check failed")
    print(f"The report is in {options.report}")
    return bool(failed)


def _describe_machine(setup: Setup) -> str:
    software = ", ".join(f"{name} {version(name)}" for name in ("lockstep-inference", "torch", "triton"))
    if not setup.on_gpu:
        return f"A rehearsal on the CPU, which says nothing about a GPU; {software}"
    query = ["nvidia-smi", "--query-gpu=name,driver_version,memory.total", "--format=csv,noheader"]
    cards = subprocess.run(query, capture_output=True, text=True).stdout.strip()
    return f"{cards}\n{setup.gpus} visible; CUDA {torch.version.cuda}, {software}"


if __name__ == "__main__":
    sys.exit(main())
