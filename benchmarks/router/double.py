"""A shard that answers at once, with ordinary word tokens. Run as `python -m benchmarks.router.double ADDRESS`."""

import random
import sys
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from lockstep.proto import shard_pb2, shard_pb2_grpc

VOCAB_SIZE = 49152
CAPACITY = shard_pb2.Capacity(
    num_blocks=30_000, max_input_tokens=8191, max_total_tokens=8192, max_step_tokens=8192, max_step_sequences=256
)


class InstantShard(shard_pb2_grpc.ShardServicer):
    def __init__(self) -> None:
        self._words = array("i", random.Random(0).choices(range(300, 20_000), k=1 << 16))
        self._logprobs = array("f", [-random.Random(seed).expovariate(1) for seed in range(4096)])

    def Info(self, request: shard_pb2.InfoRequest, context: grpc.ServicerContext) -> shard_pb2.InfoResponse:
        return shard_pb2.InfoResponse(
            world_size=1, device_type="cuda", device_name="double", vocab_size=VOCAB_SIZE, capacity=CAPACITY
        )

    def Warmup(self, request: shard_pb2.WarmupRequest, context: grpc.ServicerContext) -> shard_pb2.WarmupResponse:
        return shard_pb2.WarmupResponse(prefill_tokens_per_second=40_000, free_rows=128)

    def Health(self, request: shard_pb2.HealthRequest, context: grpc.ServicerContext) -> shard_pb2.HealthResponse:
        return shard_pb2.HealthResponse()

    def Prefill(self, steps: Iterator[shard_pb2.Step], context: grpc.ServicerContext) -> Iterator[shard_pb2.StepResult]:
        for step in steps:
            rows = sum(array("i", step.sampled_rows))
            word, logprob = step.number * 257 % (len(self._words) - rows), step.number % (len(self._logprobs) - rows)
            yield shard_pb2.StepResult(
                number=step.number,
                token_ids=self._words[word : word + rows].tobytes(),
                logprobs=self._logprobs[logprob : logprob + rows].tobytes(),
            )

    Decode = Prefill


def main(address: str) -> None:
    server = grpc.server(ThreadPoolExecutor(4), options=[("grpc.http2.bdp_probe", 0)])
    shard_pb2_grpc.add_ShardServicer_to_server(InstantShard(), server)
    server.add_insecure_port(address)
    server.start()
    print("listening", flush=True)
    sys.stdin.read()  # until the benchmark ends, however it does
    server.stop(None)


if __name__ == "__main__":
    main(sys.argv[1])
