"""Whatever a client sends, it gets an answer or a status that blames the request, and the server is unharmed."""

from contextlib import ExitStack

import grpc
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass
from hypothesis import given, settings
from hypothesis import strategies as st

from lockstep.proto import generate_pb2, lockstep_pb2
from lockstep.proto.client import Client
from tests.support.rpc import tgi_request
from tests.support.server import TIMEOUT_S

METHODS = [
    method
    for module in (lockstep_pb2, generate_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]
CLIENTS_FAULT = {grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.NOT_FOUND}
SCALARS = {
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_BYTES: st.binary(max_size=8),
    Field.TYPE_STRING: st.text(max_size=12) | st.sampled_from(["{}", "[a-z]+", "user", "\0", "<|im_end|>"]),
    Field.TYPE_UINT32: st.integers(0, 3) | st.integers(0, 2**32 - 1),
    Field.TYPE_UINT64: st.integers(0, 3) | st.integers(0, 2**64 - 1),
    Field.TYPE_ENUM: st.integers(0, 3),
    Field.TYPE_FLOAT: st.floats(0, 1, width=32) | st.floats(width=32),
    Field.TYPE_DOUBLE: st.floats(0, 1) | st.floats(),
}
seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def values(field):
    if field.name == "max_new_tokens":
        return st.integers(0, 3)  # a larger one only takes longer
    if field.message_type and field.message_type.GetOptions().map_entry:
        return st.dictionaries(*map(values, field.message_type.fields), max_size=3)
    single = messages(field.message_type) if field.message_type else SCALARS[field.type]
    return st.lists(single, max_size=3) if field.is_repeated else single


def messages(descriptor):
    """With few fields set, since nearly any message with all of them would be refused."""
    fields = [st.tuples(st.just(field.name), values(field)) for field in descriptor.fields]
    chosen = st.lists(st.one_of(fields), max_size=4) if fields else st.just([])
    return chosen.map(lambda items: GetMessageClass(descriptor)(**dict(items)))


@pytest.fixture(scope="module")
def call(tiny, embedder, reranker):
    target = f"127.0.0.1:{tiny.grpc_port}"
    with ExitStack() as channels, Client(target) as client:
        generating, embedding, scoring = (
            channels.enter_context(grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}"))
            for server in (tiny, embedder, reranker)
        )

        def call(method, raw):
            channel = {"Embed": embedding, "Score": scoring}.get(method.name, generating)
            try:
                list(
                    channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")(
                        raw, timeout=TIMEOUT_S
                    )
                )
            except grpc.RpcError as error:
                assert error.code() in CLIENTS_FAULT, error.details()

        before = client.generate("Once upon a time", max_new_tokens=8)
        yield call
        call(method_named("ClearCache"), b"")
        assert client.generate("Once upon a time", max_new_tokens=8) == before


def method_named(name):
    return next(method for method in METHODS if method.name == name)


@seeded
@given(st.sampled_from(METHODS), st.binary(max_size=24))
def test_any_bytes(call, method, raw):
    call(method, raw)


@seeded
@given(st.one_of([st.tuples(st.just(method), messages(method.input_type)) for method in METHODS]))
def test_any_message(call, case):
    method, message = case
    if method.name == "Generate":
        message.parameters.max_new_tokens = 2
    call(method, message.SerializeToString())


@seeded
@given(messages(lockstep_pb2.Parameters.DESCRIPTOR))
def test_any_parameters_of_ours(call, parameters):
    request = lockstep_pb2.GenerateRequest(prompt={"text": "Hello there"}, parameters={"max_new_tokens": 2})
    request.parameters.MergeFrom(parameters)
    call(method_named("Generate"), request.SerializeToString())


@seeded
@given(messages(generate_pb2.NextTokenChooserParameters.DESCRIPTOR))
def test_any_parameters_of_tgis(call, parameters):
    request = tgi_request(0, "Hello there", 2)
    request.parameters.MergeFrom(parameters)
    call(method_named("Prefill"), generate_pb2.PrefillRequest(batch={"requests": [request]}).SerializeToString())
    call(method_named("Decode"), generate_pb2.DecodeRequest(batches=[{}]).SerializeToString())
