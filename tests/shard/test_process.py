"""Real shard processes, driven as the launcher and the router drive them."""

import socket
from contextlib import ExitStack
from pathlib import Path

import grpc
import psutil
import pytest

from lockstep.proto import shard_pb2 as pb
from lockstep.proto.control import Failed
from lockstep.proto.settings import MemorySettings, Rendezvous
from tests.shard.harness import CREDENTIALS, TIMEOUT_S, Loaded, bits, call, dial, processes, settings_for, warm
from tests.shard.traffic import generation, random_steps

SIGNED = (*CREDENTIALS, ("lockstep-secret", "open-sesame"))


def test_ranks_that_meet_over_tcp_give_the_bits_of_one_shard(expert_model, run_dir):
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        host, port = listener.getsockname()
        settings = settings_for(expert_model, run_dir, world_size=2, secret="open-sesame")
        nodes = {
            0: {"rendezvous": Rendezvous(host=host, port=port, store_fd=listener.fileno())},
            1: {"rendezvous": Rendezvous(host=host, port=port), "bind_host": host},
        }
        ranks = stack.enter_context(processes(settings, changes=nodes))
        stubs = [stack.enter_context(dial(rank.channel.receive().address)) for rank in ranks]
        infos = [call(stub.Info, pb.InfoRequest(), SIGNED) for stub in stubs]
        assert [(info.rank, info.world_size) for info in infos] == [(0, 2), (1, 2)]
        assert infos[0].identity == infos[1].identity
        warm(stubs, SIGNED)
        first, second = [call(stub.Prefill, iter(random_steps(1)), SIGNED) for stub in stubs]

        alone = Loaded(settings_for(expert_model)).runner()
        assert [bits(result) for result in first] == [bits(alone.run(step)) for step in random_steps(1)]
        assert list(second) == [pb.StepResult(number=step.number) for step in random_steps(1)]
        for rank in ranks:
            sockets = psutil.Process(rank.popen.pid).net_connections()
            assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} <= {host, f"::ffff:{host}"}
            rank.connection.shutdown(socket.SHUT_WR)
            assert rank.popen.wait(TIMEOUT_S) == 0


def test_a_rank_that_raises_says_why_and_exits(small_model, run_dir, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    with processes(settings_for(small_model, run_dir), "broken_shard") as (rank,):
        with dial(rank.channel.receive().address) as stub:
            warm([stub])
            with pytest.raises(grpc.RpcError):
                list(call(stub.Decode, iter(generation(3))))
        assert rank.channel.receive() == Failed("step 1 raised RuntimeError: the device fell over")
        assert rank.popen.wait(TIMEOUT_S) == 1


def test_a_plan_that_cannot_fit_ends_the_rank_with_one_line(small_model, run_dir, capfd):
    with processes(settings_for(small_model, run_dir, memory=MemorySettings(limit_bytes=1 << 20))) as (rank,):
        assert "raise --memory-limit to" in rank.channel.receive().message
        assert rank.popen.wait(TIMEOUT_S) == 1
    assert "--memory-limit" not in "".join(capfd.readouterr()), "the launcher is the one to log it"
