"""A stream that waits for its first token sends events, since agents' idle timers ignore comments."""

import json
from itertools import islice

import psutil

HI = [{"role": "user", "content": "Hi"}]


def events(reply):
    lines = reply.iter_lines(chunk_size=None)
    return (json.loads(line.removeprefix(b"data: ")) for line in lines if line.startswith(b"data: {"))


def test_responses_repeats_in_progress_and_anthropic_pings(tiny):
    [shard] = map(psutil.Process, tiny.shard_pids())
    shard.suspend()
    try:
        response = events(
            tiny.post("/v1/responses", {"input": HI, "max_output_tokens": 2, "stream": True}, stream=True)
        )
        message = events(tiny.post("/v1/messages", {"messages": HI, "max_tokens": 2, "stream": True}, stream=True))
        waiting, ping = list(islice(response, 3)), next(message)
    finally:
        shard.resume()
    assert [event["type"] for event in waiting] == ["response.created", *["response.in_progress"] * 2]
    numbers = [event["sequence_number"] for event in (*waiting, *response)]
    assert numbers == list(range(len(numbers)))
    assert (ping, list(message)[-1]) == ({"type": "ping"}, {"type": "message_stop"})
