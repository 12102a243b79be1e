"""Streams of one choice and of several that do not reach their end."""

import os
import signal

import anthropic
import openai
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.server import Server, wait_until


def test_a_client_that_leaves_frees_every_choice_and_one_that_stays_hears_of_a_failure(
    tmp_path, connect, connect_anthropic
):
    with Server(write_checkpoint(tmp_path, vocab_size=300), "--threads", 1) as server, connect(server) as client:

        def stream(n):
            messages = [{"role": "user", "content": "Hi"}]
            return client.chat.completions.create(model="any", messages=messages, n=n, stream=True)

        [shard] = server.shard_pids()
        os.kill(shard, signal.SIGSTOP)  # so that no stream can end by itself
        try:
            stream(3).close()
            wait_until(lambda: server.metric("tgi_request_failure", err="dropped") == 1, "all three choices to end")
            streams = [stream(1), stream(2), client.responses.create(model="any", input="Hi", stream=True)]
            body = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 9, "stream": True}
            message = connect_anthropic(server).messages.create(**body)
        finally:
            os.kill(shard, signal.SIGKILL)
        for each in streams:
            with pytest.raises(openai.APIError, match="Request failed during generation"):
                list(each)
        with pytest.raises(anthropic.APIError, match="Request failed during generation"):
            list(message)
        assert server.wait() == 1
    assert "Traceback" not in server.log()
