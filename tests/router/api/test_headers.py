"""The request headers that every generating route reads."""

import os
import signal

from tests.support.server import Server, wait_until

BODY = {"prompt": "Once", "max_tokens": 2}


def test_a_request_can_name_its_replica(tiny_model):
    with Server(tiny_model, "--num-replicas", 2, "--threads", 1) as server:

        def ask(replica):
            return server.post("/v1/completions", BODY, headers={"x-replica": replica})

        assert [ask(replica).headers["x-replica"] for replica in "11001"] == list("11001")
        for wrong in ("2", "-1", "one", ""):
            assert (ask(wrong).status_code, "from 0 to 1" in ask(wrong).text) == (422, True)
        (shard,) = server.shard_pids(replica=1)
        os.kill(shard, signal.SIGKILL)
        down = wait_until(lambda: [reply for reply in [ask("1")] if reply.status_code == 503], "the refusal")
        assert "replica 1 is down" in down[0].text
        assert ask("0").ok
