"""The CPU image builds, and serves as a container would. Needs buildah and root; see docs/deploying.md."""

import json
import os
import shlex
import uuid
from pathlib import Path

import psutil
import pytest

from lockstep.proto.release import commit
from tests.launcher.helpers import answer, light_server, started, with_mounts
from tests.launcher.hub.mock_hub import MockHub
from tests.packaging.checks import assert_serves_everything, call

pytestmark = [pytest.mark.image, pytest.mark.timeout(3600)]


@pytest.fixture(scope="module")
def container():
    name = f"lockstep-test-{uuid.uuid4().hex}"
    flags = shlex.split(os.environ.get("BUILD_FLAGS", ""))
    build = ("buildah", "build", "-f", "deploy/Dockerfile", "--target", "cpu", "--build-arg", f"COMMIT={commit()}")
    call(*build, "-t", name, *flags, ".", cwd=Path(__file__).parents[2])
    yield call("buildah", "from", "--pull-never", name).strip()
    call("buildah", "rmi", "--force", name)


def entry_point(container, *variables):
    """Runs it as process 1 with the image's user and variables, as `docker run --read-only --tmpfs /tmp` would.

    `buildah run` has no read-only root, and does not use the entry point.
    """
    config = json.loads(call("buildah", "inspect", container))["OCIv1"]["config"]
    root = call("buildah", "mount", container).strip()
    mounts = [
        f"--bind {root} {root}",
        f"--bind {root}/data {root}/data",
        f"--rbind /dev {root}/dev",
        f"--rbind /sys {root}/sys",
        f"-t proc proc {root}/proc",
        f"-t tmpfs -o noexec tmpfs {root}/tmp",
        f"-t tmpfs -o noexec,size=64m tmpfs {root}/dev/shm",
        f"-o remount,bind,ro {root}",
    ]
    script = " && ".join([*(f"mount {mount}" for mount in mounts), f"! test -w {root}"])
    enter = ["env", "-i", *config["Env"], *variables, "chroot", f"--userspec={config['User']}:0", root]
    return [*with_mounts(script, "--pid", "--kill-child"), *enter, *config["Entrypoint"]]


def test_the_image_has_no_compiler_or_cuda_and_its_packages_agree(container):
    run = ("buildah", "run", container)
    call(*run, "sh", "-c", "! command -v g++ && pip check")
    assert "nvidia" not in call(*run, "pip", "list")


@pytest.mark.parametrize("shards", [1, 3])
def test_the_image_serves_the_same_bits_unprivileged_and_drains_on_sigterm(container, real_model, shards):
    with light_server(real_model) as outside:
        expected = answer(outside)
    with MockHub() as hub:
        hub.publish("acme/small", Path(real_model))
        launcher = entry_point(container, f"HF_ENDPOINT={hub.url}", "HF_HUB_DISABLE_TELEMETRY=1")
        with started(light_server("acme/small", "--grpc-port", 0, "--num-shard", shards, launcher=launcher)) as [
            server
        ]:
            assert_serves_everything(server.wait_until_ready(), expected)
            assert server.get("/info").json()["sha"] == commit()
            [first] = psutil.Process(server.process.pid).children()
            assert first.uids().effective == 1000

            frames = server.stream("1, 2, 3, 4,", max_new_tokens=100)
            next(frames)
            first.terminate()
            assert list(frames)[-1]["details"]["generated_tokens"] == 100
            assert server.wait() == 0, server.log()
    assert "Traceback" not in server.log()
