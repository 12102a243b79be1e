from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from tests.support.checkpoints import write_checkpoint
from tests.support.server import SMALL_CACHE, Server


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    """An OTLP receiver that keeps each span with its resource."""

    def __init__(self):
        self.spans = []
        self.endpoint = None

    def Export(self, request, context):
        for batch in request.resource_spans:
            self.spans += [(batch.resource, span) for scope in batch.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="session")
def collector():
    receiver, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    receiver.endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield receiver
    server.stop(None).wait()


@pytest.fixture(scope="session")
def guarded(tmp_path_factory, collector):
    """Everything that is off by default is on, with a SentencePiece-style tokenizer and 64 tokens a request."""
    model = write_checkpoint(tmp_path_factory.mktemp("guarded"), tokenizer="sentencepiece")
    flags = [
        *("--max-total-tokens", 64, "--threads", 1, "--json-output", "--payload-limit", 10_000),
        *("--cors-allow-origin", "https://app.example", "--prometheus-port", 0),
        *("--otlp-endpoint", collector.endpoint, "--otlp-service-name", "under-test"),
        *SMALL_CACHE,
    ]
    key = "Open-Sesame-7"
    with Server(
        model, *flags, env={"API_KEY": f"{key}\nOther-Key\n", "COMPUTE_TYPE": "abacus", "LOG_LEVEL": "debug"}
    ) as server:
        server.key = key
        server.authorized = {"authorization": f"Bearer {key}"}
        yield server
