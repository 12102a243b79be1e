"""`make gpu-check`, rehearsed on the CPU, so that it cannot fail on a typo on the day that it meets a card."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import warnings
from pathlib import Path

import pytest

from benchmarks.gpu_check.runner import run_check
from benchmarks.gpu_check.scale import Finding, Setup
from tests.benchmarks import broken_checks
from tests.support.environments import link_packages

pytestmark = pytest.mark.triton

ROOT = Path(__file__).parents[2]


def gpu_check(*arguments, **options):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, **options)


def test_the_offline_rehearsal_passes_every_check(tmp_path):
    """From a copied tree, with a Python that has only torch, Triton and NumPy, and no network where it may be cut."""
    tree, machine = tmp_path / "tree", tmp_path / "machine"
    shutil.copytree(ROOT, tree, ignore=shutil.ignore_patterns(".venv", ".git", "build", "*_cache", "__pycache__"))
    offline = ["-m", "benchmarks.gpu_check.offline"]
    target = ["--python", sysconfig.get_python_version(), "--machine", os.uname().machine]
    subprocess.run([sys.executable, *offline, "--pack", *target], cwd=tree, check=True)
    venv.create(machine, symlinks=True)
    link_packages(next(machine.glob("lib/*/site-packages")), ["torch", "triton", "numpy"])

    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        warnings.warn("no network namespace could be made, so the rehearsal had the network", stacklevel=1)
        isolated = []
    command = [*isolated, machine / "bin/python", *offline, "--rehearse", "--report", tmp_path / "report"]
    result = subprocess.run([*command, "--minutes", "60"], cwd=tree, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = (tmp_path / "report").read_text()
    for finding in (
        "cases pass",
        "drafts were accepted",
        "against a plan",
        "sampled requests",
        "TFLOP/s",
        "--num-shard 2",
    ):
        assert finding in report


def test_without_a_card_it_says_so_in_one_line():
    result = gpu_check(env={**os.environ, "CUDA_VISIBLE_DEVICES": ""})
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert "--rehearse" in result.stderr


def test_it_goes_on_after_a_failure_and_exits_with_1(tmp_path):
    result = gpu_check("--rehearse", "--report", tmp_path / "report", "--minutes", 0.001, "--only", "dense", "speed")
    assert result.returncode == 1
    assert (tmp_path / "report").read_text().endswith("FAILED: dense, speed\n")


@pytest.mark.parametrize(("check", "ending"), [("raises", "ZeroDivisionError"), ("dies", "ended with status 3")])
def test_findings_outlive_their_check(tmp_path, check, ending):
    first, last = run_check(getattr(broken_checks, check), Setup("cpu", 1, tmp_path), 300)
    assert first == Finding("begun")
    assert last.passed is False and ending in last.text
