"""`make gpu-check` on a machine that has torch, Triton and NumPy, but no network. It needs only the standard library.

`make gpu-bundle` calls `pack`, which gathers into build/offline all else that a copy of this tree needs there.
"""

import argparse
import os
import re
import runpy
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUNDLE = ROOT / "build/offline"
PACKAGES = ("proto", "kernels", "shard", "router", "launcher")
BUILT = ("proto/*_pb2*.py", "kernels/cpu/*.so")
NOT_CARRIED = ("torch", "numpy")
GLIBC_MINORS = range(17, 32)


def pack(project: dict, python: str, machine: str) -> None:
    shutil.rmtree(BUNDLE, ignore_errors=True)
    wanted = [line for line in project["dependencies"] if re.split(r"[^\w-]", line)[0] not in NOT_CARRIED]
    platforms = [f"manylinux2014_{machine}", *(f"manylinux_2_{minor}_{machine}" for minor in GLIBC_MINORS)]
    target = ["--only-binary=:all:", f"--python-version={python}", *(f"--platform={name}" for name in platforms)]
    download = [sys.executable, "-m", "pip", "download", "--quiet", f"--constraint={ROOT}/.ci/constraints.txt"]
    subprocess.run([*download, *target, "--dest", BUNDLE, *wanted], check=True)
    for wheel in BUNDLE.glob("numpy-*"):  # transformers brings one, and the machine's torch was built for its own
        wheel.unlink()
    for path in (path for pattern in BUILT for path in ROOT.glob(pattern)):
        (BUNDLE / "built" / path.parent.relative_to(ROOT)).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, BUNDLE / "built" / path.relative_to(ROOT))


def install(project: dict, folder: Path) -> Path:
    """An environment of the carried wheels and this tree, in front of the machine's packages. Gives its Python."""
    venv.create(folder, symlinks=True)
    python, packages = folder / "bin/python", Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for wheel in BUNDLE.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(packages)
    (packages / "machine.pth").write_text("\n".join([*site.getsitepackages(), site.getusersitepackages()]))
    for name in PACKAGES:
        shutil.copytree(ROOT / name, packages / "lockstep" / name)
    shutil.copytree(BUNDLE / "built", packages / "lockstep", dirs_exist_ok=True)

    name, version = project["name"], runpy.run_path(str(ROOT / "proto/release.py"))["VERSION"]
    (record := packages / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    for command, entry in project["scripts"].items():
        module, function = entry.split(":")
        script = folder / "bin" / command
        script.write_text(f"#!{python}\nfrom {module} import {function}\nraise SystemExit({function}())\n")
        script.chmod(0o755)
    return python


def main() -> int:
    parser = argparse.ArgumentParser(description="Other arguments go to the checks.", allow_abbrev=False)
    parser.add_argument("--pack", action="store_true", help="download the wheels, on a machine with a network")
    parser.add_argument("--python", default="3.12", help="with --pack: the GPU machine's version")
    parser.add_argument("--machine", default="x86_64", help="with --pack: the GPU machine's `uname -m`")
    options, others = parser.parse_known_args()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    if options.pack:
        pack(project, options.python, options.machine)
        return 0
    ours = f"cp{sys.version_info.major}{sys.version_info.minor}"
    if not any(BUNDLE.glob(f"*-{ours}-{ours}-*{os.uname().machine}*.whl")):
        arguments = f"--python {sysconfig.get_python_version()} --machine {os.uname().machine}"
        sys.exit(f'{BUNDLE} has no wheels for this machine; make them with: make gpu-bundle ARGS="{arguments}"')
    with tempfile.TemporaryDirectory() as folder:
        return subprocess.call([install(project, Path(folder)), "-m", "benchmarks.gpu_check", *others], cwd=ROOT)


if __name__ == "__main__":
    sys.exit(main())
