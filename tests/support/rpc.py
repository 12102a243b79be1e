"""Drives the generate.v3 service as TGI's own clients do."""

import contextlib
import os
import signal

import grpc
import pytest

from lockstep.proto import generate_pb2 as pb
from lockstep.proto.generate_pb2_grpc import TextGenerationServiceStub
from tests.support.server import TIMEOUT_S

KEY = "Sesame-123"


class TgiClient:
    """One connection. `client.Decode(batches=[...])` builds the request from its keywords."""

    def __init__(self, target, key=None):
        # Without a pool of its own, a channel shares its connection with every other to the same target.
        self.channel = grpc.insecure_channel(target, [("grpc.use_local_subchannel_pool", 1)])
        self.stub = TextGenerationServiceStub(self.channel)
        self.options = {"timeout": TIMEOUT_S, "metadata": [("authorization", f"Bearer {key}")] if key else []}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.channel.close()

    def __getattr__(self, method):
        return lambda **fields: getattr(self.stub, method)(getattr(pb, f"{method}Request")(**fields), **self.options)

    def start(self, batch_id, *requests, **fields):
        return self.Prefill(batch=pb.Batch(id=batch_id, requests=requests, size=len(requests)), **fields)

    def finish(self, step):
        """The generations of this step and of all that follow it, by request id."""
        generations = {}
        while True:
            for generation in step.generations:
                generations.setdefault(generation.request_id, []).append(generation)
            if not step.HasField("batch"):
                return generations
            step = self.Decode(batches=[step.batch])


def tgi_request(request_id, text, max_new_tokens, parameters=None, **fields):
    neutral = {"temperature": 1, "top_p": 1, "typical_p": 1, "repetition_penalty": 1}
    return pb.Request(
        id=request_id,
        input_chunks={"chunks": [{"text": text}]},
        parameters={**neutral, **(parameters or {})},
        add_special_tokens=True,
        **{"stopping_parameters": {"max_new_tokens": max_new_tokens, "ignore_eos_token": True}, **fields},
    )


def ids_of(generations):
    return [token for generation in generations for token in generation.tokens.ids]


@contextlib.contextmanager
def refused(code, details=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert caught.value.code().name == code, caught.value.details()
    assert details in caught.value.details()


@contextlib.contextmanager
def frozen(server):
    """Stops the shards for a while, so that whatever is admitted meanwhile certainly still runs."""
    pids = server.shard_pids()
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
