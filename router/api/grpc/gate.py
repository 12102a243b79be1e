"""What every gRPC call goes through: the key check, and the turning of refusals into statuses."""

import hmac
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from lockstep.router.errors import RequestError
from lockstep.router.observability import observer

Context = grpc.aio.ServicerContext[Any, Any]

# Clients refuse trailers above 8 KB, and percent-encoding can triple the size.
_MAX_DETAILS_BYTES = 2000
_STATUSES = {
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


def message_bytes(message: Message, token_ids: int = 0) -> int:
    """What a running call keeps: the message as sent, as parsed and as text, and each token id as an object."""
    return 3 * message.ByteSize() + 40 * token_ids


class Gate:
    """Serves a servicer's methods, each called as `method(request, context)`; a stream's calls `context.write`."""

    def __init__(self, api_key: str | None, is_refused: Callable[[str], bool]) -> None:
        """`is_refused` is asked about each call's peer."""
        self.calls_in_flight = 0
        self._api_key = api_key
        self._is_refused = is_refused

    def handler(self, service: ServiceDescriptor, servicer: object) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
        for method in service.methods:
            kind = (
                grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
            )
            behaviour = self._guard(method.name, GetMessageClass(method.input_type), getattr(servicer, method.name))
            methods[method.name] = kind(behaviour, response_serializer=lambda reply: reply.SerializeToString())
        return grpc.method_handlers_generic_handler(service.full_name, methods)

    def _guard(
        self, name: str, request_type: Any, method: Callable[[Any, Context], Awaitable[Any]]
    ) -> Callable[[bytes, Context], Awaitable[Any]]:
        async def serve(raw: bytes, context: Context) -> Any:
            metadata = {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}
            if self._is_refused(context.peer()):
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, "connect through the path of --grpc-uds")
            if not self._has_key(metadata.get("authorization", "")):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "send the metadata `authorization: Bearer KEY`")
            observer.origin.set(
                observer.Origin(f"grpc/{name}", metadata.get("traceparent"), metadata.get("tracestate"))
            )
            self.calls_in_flight += 1
            try:
                # Parsed here, since gRPC would answer a malformed message with UNKNOWN and log a traceback.
                return await method(request_type.FromString(raw), context)
            except DecodeError:
                code, details = grpc.StatusCode.INVALID_ARGUMENT, f"the message is not a valid {request_type.__name__}"
            except RequestError as error:
                code, details = _STATUSES.get(error.status, grpc.StatusCode.INTERNAL), str(error)
            finally:
                self.calls_in_flight -= 1
            await context.abort(code, details.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore"))

        return serve

    def _has_key(self, authorization: str) -> bool:
        if not self._api_key:
            return True
        scheme, _, key = authorization.partition(" ")
        given, wanted = (text.encode(errors="surrogateescape") for text in (key, self._api_key))
        return hmac.compare_digest(given, wanted) and scheme.lower() == "bearer"
