"""Placement on machines that these tests describe: sysfs trees, cgroups and an nvidia-smi of their own."""

import math
from contextlib import ExitStack

import pytest

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.host import machine, placement
from lockstep.launcher.host.machine import Cpus, Gpus
from lockstep.launcher.host.placement import Layout
from lockstep.proto.runtime.errors import StartupError

TWO_SOCKETS = Cpus(
    ((*range(16), *range(32, 48)), (*range(16, 32), *range(48, 64))),
    siblings=frozenset(range(32, 64)),
)
CARDS = "GPU-aaaa-1, 81559, 4\nGPU-bbbb-2, 81559, 0\nGPU-bbcc-3, 24564, 1500\nGPU-dddd-4, 81559, [N/A]\n"


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("files", "quota", "threads"),
    [
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "200000 100000"}, 2, 2),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                "sys/fs/cgroup/a/cpu.max": "250000 100000",
                "sys/fs/cgroup/a/b/cpu.max": "max 100000",
            },
            2.5,
            2,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            0.5,
            1,
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "-1",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            },
            math.inf,
            63,
        ),
    ],
)
def test_threads_follow_the_cgroup_on_64_cores(tmp_path, files, quota, threads):
    cpus = machine.find_cpus(tree(tmp_path, files), frozenset(range(64)))
    assert (cpus.quota, placement.default_threads(1, cpus)) == (quota, threads)


def test_cores_under_a_quota_are_not_pinned():
    with ExitStack() as holdings:
        seats = placement.seat_on_cpus(2, None, Cpus((tuple(range(64)),), quota=4), holdings)
    assert [(seat.threads, seat.cores) for seat in seats] == [(2, ())] * 2


def test_numa_nodes_and_hardware_threads_are_read_within_the_affinity(tmp_path):
    files = {
        f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 4},{cpu % 4 + 4}" for cpu in range(8)
    }
    files |= {"sys/devices/system/node/node0/cpulist": "0-1,4-5", "sys/devices/system/node/node1/cpulist": "2-3,6-7"}
    cpus = machine.find_cpus(tree(tmp_path, files), frozenset({0, 2, 4, 5, 6}))
    assert (cpus.nodes, cpus.siblings) == (((0, 4, 5), (2, 6)), {4, 6})


@pytest.mark.parametrize(("ranks", "threads"), [(1, 16), (2, 16), (3, 8), (4, 8), (32, 1)])
def test_each_rank_gets_whole_cores_of_one_numa_node(ranks, threads):
    assert placement.default_threads(ranks, TWO_SOCKETS) == threads
    dealt = placement.deal_cores(ranks, threads, TWO_SOCKETS, set(), lambda cpu: True)
    everyone = [cpu for own in dealt for cpu in own]
    assert len(set(everyone)) == ranks * threads and not TWO_SOCKETS.siblings & set(everyone)
    assert all(any(set(own) <= set(node) for node in TWO_SOCKETS.nodes) for own in dealt)


def test_launches_pin_only_cores_that_no_other_holds():
    cpus = Cpus((tuple(range(90_000, 90_006)),))  # numbers that no real launch on this machine can hold
    with ExitStack() as first, ExitStack() as second:
        ours = placement.seat_on_cpus(2, 2, cpus, first)
        assert [seat.cores for seat in placement.seat_on_cpus(1, 3, cpus, second)] == [()]
        theirs = placement.seat_on_cpus(1, 2, cpus, second)
        assert sorted(cpu for seat in ours + theirs for cpu in seat.cores) == list(cpus.nodes[0])
        first.close()
        assert len(placement.seat_on_cpus(1, 4, cpus, second)[0].cores) == 4


@pytest.fixture
def driver(tmp_path):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{CARDS}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    return {"PATH": str(tmp_path)}


@pytest.mark.parametrize(
    ("environ", "visible", "shards"),
    [
        ({}, 4, 1),
        ({"SHARDED": "true"}, 4, 4),
        ({"NVIDIA_VISIBLE_DEVICES": "all"}, 4, 4),
        ({"NVIDIA_VISIBLE_DEVICES": "void", "NUM_REPLICAS": "2"}, 4, 2),
        ({"NVIDIA_VISIBLE_DEVICES": "all", "SHARDED": "false"}, 4, 1),
        ({"NVIDIA_VISIBLE_DEVICES": "all", "NNODES": "2"}, 4, 8),
        ({"CUDA_VISIBLE_DEVICES": "3, 1", "NVIDIA_VISIBLE_DEVICES": "all"}, 2, 2),
        ({"CUDA_VISIBLE_DEVICES": "GPU-aaaa,GPU-bbcc-3,GPU-bb,0"}, 2, 2),
        ({"CUDA_VISIBLE_DEVICES": "0,-1,1"}, 1, 1),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2", "NUM_SHARD": "2", "SHARDED": "false"}, 3, 2),
    ],
)
def test_visible_cards_set_the_shard_count(driver, environ, visible, shards):
    gpus = machine.find_gpus(driver | environ)
    assert len(gpus.sizes) == visible
    assert placement.lay_out(Flags.read({}, environ), "cuda", TWO_SOCKETS, gpus).shards == shards


def test_what_is_wrong_with_the_cards_is_named(driver, tmp_path, monkeypatch):
    cuda, auto = Flags(device="cuda"), Flags()
    with pytest.raises(StartupError, match="no NVIDIA driver"):
        placement.choose_device(cuda, machine.find_gpus({"PATH": str(tmp_path / "empty")}))
    hidden = machine.find_gpus(driver | {"CUDA_VISIBLE_DEVICES": ""})
    with pytest.raises(StartupError, match="CUDA_VISIBLE_DEVICES= names none"):
        placement.choose_device(cuda, hidden)
    assert placement.choose_device(auto, hidden) == "cpu"

    gpus = machine.find_gpus(driver)
    assert gpus.sizes[2] == 24564 << 20
    with pytest.raises(StartupError, match="5 shards need a GPU each, but 4"):
        placement.seat_on_gpus(5, None, gpus)
    monkeypatch.setattr(machine, "torch_has_cuda", lambda: False)
    with pytest.raises(StartupError, match="CUDA build of torch"):
        placement.choose_device(cuda, gpus)
    assert placement.choose_device(auto, gpus) == "cpu"
    monkeypatch.setattr(machine, "torch_has_cuda", lambda: True)
    assert placement.choose_device(auto, gpus) == "cuda"


def test_impossible_layouts_are_refused():
    with pytest.raises(StartupError, match="at least 2 shards"):
        placement.lay_out(Flags(sharded=True), "cuda", TWO_SOCKETS, Gpus((1,)))
    with pytest.raises(StartupError, match="--nnodes 3 is more than the 2"):
        placement.lay_out(Flags(nnodes=3, num_shard=2), "cpu", TWO_SOCKETS, Gpus())


def test_replicas_span_as_few_nodes_as_they_can():
    assert [Layout("cuda", 4, 4, 2).nodes_of(replica) for replica in range(4)] == [[0], [0], [1], [1]]
    assert [Layout("cuda", 16, 2, 4).nodes_of(replica) for replica in range(2)] == [[0, 1], [2, 3]]
    assert [Layout("cpu", 3, 1, 2).ranks_on(node) for node in range(2)] == [[(0, 0), (0, 1)], [(0, 2)]]


@pytest.mark.parametrize(
    ("visible", "count", "share"), [("0,1,2", 2, 1.0), ("0,1,2", 3, 0.93), ("2", 1, 0.93), ("3", 1, 1)]
)
def test_by_default_a_launch_takes_what_is_free_of_its_fullest_gpu(driver, visible, count, share):
    gpus = machine.find_gpus(driver | {"CUDA_VISIBLE_DEVICES": visible})
    assert {seat.free_share for seat in placement.seat_on_gpus(count, None, gpus)} == {share}


def test_a_cuda_build_that_finds_no_gpu_says_so(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(machine, "torch_has_cuda", lambda: True)
    assert placement.choose_device(Flags(), machine.find_gpus({"PATH": str(tmp_path)})) == "cpu"
    assert "Serving on the CPU: no NVIDIA driver was found" in caplog.text
