"""The build steps that pyproject.toml cannot express: the commit, gRPC stubs and the CPU kernel libraries."""

import os
import platform
import re
import runpy
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

NATIVE = Path("kernels/cpu/native")
VECTOR_ISAS = {"x86_64": ["avx512vnni", "avx512", "avxvnni", "avx2"], "aarch64": ["neondot", "neon"]}
ISAS = [*VECTOR_ISAS.get(platform.machine(), []), "portable"]
# The stubs use nothing that an older runtime lacks, so the generator's version checks would only refuse good installs.
VERSION_CHECKS = re.compile(
    r"^from google.protobuf import runtime_version.*?\n|^_runtime_version\.Validate.*?^\)\n"
    r"|^GRPC_GENERATED_VERSION.*?^    \)\n",
    re.MULTILINE | re.DOTALL,
)


def generate_stubs() -> None:
    from grpc_tools import protoc

    out = Path("build/stubs")
    out.mkdir(parents=True, exist_ok=True)
    sources = [f"lockstep/{path}" for path in sorted(Path("proto").glob("*.proto"))]
    includes = ["-Ilockstep/proto=proto", f"-I{files('grpc_tools') / '_proto'}"]
    outputs = [f"--{kind}_out={out}" for kind in ("python", "pyi", "grpc_python")]
    if protoc.main(["protoc", *includes, *outputs, *sources]):
        raise SystemExit("protoc failed")
    for stub in (out / "lockstep/proto").iterdir():
        (Path("proto") / stub.name).write_text(VERSION_CHECKS.sub("", stub.read_text()))


def generate_record() -> None:
    types = {"Q": "uint64_t", "f": "float", "i": "int32_t"}
    members = runpy.run_path("proto/sampling.py")["RECORD_FIELDS"]
    (NATIVE / "record.inc").write_text("".join(f"{types[code]} {name};\n" for name, code in members.items()))


def stamp_release() -> str:
    """Returns the version."""
    release = runpy.run_path("proto/release.py")
    if commit := release["commit"]():
        release["STAMP"].write_text(commit + "\n")
    return release["VERSION"]


class BuildWithStubs(build_py):
    def run(self) -> None:
        generate_stubs()
        super().run()


class BuildKernels(build_ext):
    """Plain shared libraries, one an instruction set: ctypes loads them, so they need no Python headers."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extensions(self) -> None:
        generate_record()
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(self.build_extension, self.extensions))

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        compiler = shlex.split(os.environ.get("CXX", "g++"))
        subprocess.run([*compiler, *ext.extra_compile_args, "-shared", *ext.sources, "-o", target], check=True)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def packages() -> list[str]:
    roots = ("proto", "kernels", "shard", "router", "launcher")
    folders = {path.parent for root in roots for path in Path(root).rglob("*.py")}
    return sorted(".".join(("lockstep", *folder.parts)) for folder in folders)


setup(
    version=stamp_release(),
    package_dir={"lockstep": "."},
    packages=packages(),
    package_data={"": ["*.proto", "*.pyi", "*.html", "py.typed", "commit.txt"]},
    include_package_data=False,
    ext_modules=[
        Extension(
            f"lockstep.kernels.cpu.lib{isa}",
            sources=[str(NATIVE / "library.cpp")],
            extra_compile_args=[f"@{NATIVE}/flags/common.txt", f"@{NATIVE}/flags/{isa}.txt"],
            depends=[str(path) for path in sorted(NATIVE.rglob("*.*"))],
        )
        for isa in ISAS
    ],
    cmdclass={"build_py": BuildWithStubs, "build_ext": BuildKernels, "bdist_wheel": AnyPythonWheel},
)
