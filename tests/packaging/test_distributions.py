"""What HEAD builds, installed outside the checkout, serves a model."""

import os
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest

from tests.launcher.helpers import answer, light_server, with_mounts
from tests.launcher.hub.mock_hub import MockHub
from tests.packaging.checks import assert_serves_everything, call
from tests.support.checkpoints import write_checkpoint
from tests.support.environments import link_packages

pytestmark = pytest.mark.dist

NOBODY = 65534


@pytest.fixture(scope="module")
def outside():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="module")
def clone(outside):
    call("git", "clone", "--quiet", Path(__file__).parents[2], outside / "clone")
    return outside / "clone"


@pytest.fixture(scope="module")
def built(clone):
    """As `make dist` does it: the sdist, and the wheel from the sdist."""
    call(sys.executable, "-m", "build", "--no-isolation", cwd=clone)
    return next(clone.glob("dist/*.whl")), next(clone.glob("dist/*.tar.gz"))


@pytest.fixture(scope="module")
def dependencies(outside, clone):
    """Links to the declared dependencies and to nothing else that is installed, so an undeclared import fails."""
    folder = outside / "dependencies"
    folder.mkdir()
    link_packages(folder, tomllib.loads((clone / "pyproject.toml").read_text())["project"]["dependencies"])
    return folder


@pytest.fixture(scope="module")
def model(outside):
    return write_checkpoint(outside / "model", vocab_size=300)


@pytest.fixture(scope="module")
def expected(model):
    with light_server(model) as server:
        return answer(server)


def install(source, home, dependencies):
    """Returns the new environment's bin folder."""
    venv.create(home, symlinks=True)
    pip = (sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--ignore-installed")
    build_tools = {**os.environ, "PYTHONPATH": sysconfig.get_path("purelib")}
    call(*pip, "--no-deps", "--no-index", "--no-build-isolation", source, env=build_tools, cwd=home)
    (next(home.glob("lib/*/site-packages")) / "dependencies.pth").write_text(f"{dependencies}\n")
    where = call(home / "bin/python", "-I", "-c", "import lockstep.router as r; print(r.__file__)")
    assert Path(where.strip()).is_relative_to(home)
    return home / "bin"


@pytest.fixture(scope="module")
def from_wheel(built, outside, dependencies):
    return install(built[0], outside / "from wheel", dependencies)


def test_the_archives_hold_the_product_and_nothing_else(built):
    wheel, sdist = built
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert "-py3-none-linux" in wheel.name
    assert {
        "lockstep/kernels/cpu/libportable.so",
        "lockstep/proto/shard_pb2.py",
        "lockstep/proto/lockstep.proto",
    } <= set(names)
    packages = {name.split("/")[1] for name in names if ".dist-info/" not in name}
    assert packages == {"kernels", "launcher", "proto", "router", "shard"}
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith(".so")]


def test_the_wheel_serves_without_a_compiler(from_wheel, model, expected, outside):
    env = {"PATH": from_wheel, "PYTHONPATH": None}
    launcher = (from_wheel / "lockstep", "serve")
    with light_server(model, "--grpc-port", 0, launcher=launcher, env=env, cwd=outside) as server:
        assert_serves_everything(server, expected)
        call(from_wheel / "lockstep", "check", server.url, cwd=outside)


def test_the_wheel_serves_unprivileged_with_only_its_cache_and_run_directories_writable(
    from_wheel, model, expected, outside
):
    cache, run = outside / "cache", outside / "run"
    for folder in (cache, run):
        folder.mkdir()
        folder.chmod(0o777)
    read_only = (
        "for top in / /tmp /var/tmp /dev/shm; do ! mountpoint -q $top || mount -o remount,bind,ro $top || exit; done"
    )
    prefix = with_mounts(f"mount --bind {cache} {cache} && mount --bind {run} {run} && {read_only} && ! test -w /tmp")
    if os.geteuid() == 0:
        # It may still read everything, since the interpreter that it borrows can be in root's home.
        read_all = ("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search")
        prefix += ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", *read_all]
    with MockHub() as hub:
        hub.publish("acme/small", model)
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": cache,
            "HF_HUB_CACHE": None,
            "HF_HUB_OFFLINE": None,
            "HOME": "/nowhere",
        }
        flags = ("--grpc-port", 0, "--num-shard", 2, "--shard-uds-path", run)
        launcher = (*prefix, from_wheel / "text-generation-launcher")
        with light_server("acme/small", *flags, launcher=launcher, env=env, cwd="/") as server:
            assert_serves_everything(server, expected)
            assert next(run.iterdir()).stat().st_uid != 0
            assert server.stop() == 0
    assert not list(run.iterdir())


def test_an_install_from_git_serves(clone, outside, dependencies, model, expected):
    scripts = install(f"git+file://{clone}", outside / "from-git", dependencies)
    launcher = (scripts / "text-generation-launcher",)
    with light_server(model, "--grpc-port", 0, launcher=launcher, env={"PYTHONPATH": None}, cwd=outside) as server:
        assert_serves_everything(server, expected)
