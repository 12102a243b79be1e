"""What every gRPC call goes through: the key check, its ticket, and the turning of refusals into statuses."""

from collections.abc import Awaitable, Callable, Collection, Iterator
from itertools import islice
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from lockstep.router.api.grpc.structure import array_bytes
from lockstep.router.api.kinds import Kind, Served, WrongKind
from lockstep.router.errors import InvalidRequest, RequestError
from lockstep.router.observability.reporter import Origin
from lockstep.router.requests.caller import BEARER, Caller
from lockstep.router.requests.streams import Streams
from lockstep.router.requests.ticket import Ticket
from lockstep.router.requests.turns import Turns

Context = grpc.aio.ServicerContext[Any, Any]

COPIES = 3  # of a message that exist at once: gRPC's, the serialized one, and the parsed one or the parts
ID_BYTES = 40  # a token id as a Python object
TOKENS_PER_TURN = 4096  # that are put into a reply before the event loop runs again
# Clients refuse trailers above 8 KB, and percent-encoding can triple the size.
_MAX_DETAILS_BYTES = 2000
_STATUSES = {
    400: grpc.StatusCode.FAILED_PRECONDITION,
    404: grpc.StatusCode.NOT_FOUND,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}
_ALWAYS = ("lockstep.v1.TextGeneration/Tokenize", "lockstep.v1.TextGeneration/Info")
_SCORING = ("lockstep.v1.Pooling/Score", *_ALWAYS)
# A whole service, or one of its methods.
_SERVED: dict[Kind, tuple[str, ...]] = {
    "generation": ("lockstep.v1.TextGeneration", "generate.v3.TextGenerationService"),
    "embedding": ("lockstep.v1.Pooling/Embed", *_ALWAYS),
    "reranker": _SCORING,
    "classifier": _SCORING,
}


class Gate:
    """Serves a servicer's methods, each called as `method(request, context, ticket)`.

    One that streams calls `context.write`, and the others return their reply. A reply is a message, or its bytes.
    """

    def __init__(
        self, streams: Streams, kind: Kind, api_keys: Collection[str], is_refused: Callable[[str], bool]
    ) -> None:
        """`is_refused` is asked about each call's peer."""
        self.calls_in_flight = 0
        self._streams = streams
        self._kind = kind
        self._api_keys = api_keys
        self._is_refused = is_refused

    def handler(
        self, service: ServiceDescriptor, servicer: object, generating: Collection[str]
    ) -> grpc.GenericRpcHandler:
        # On the wire a unary reply is a stream of one. Written as that, it stays in the budget until it has left.
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            method.name: grpc.unary_stream_rpc_method_handler(
                self._guard(method, getattr(servicer, method.name), method.name in generating),
                response_serializer=lambda reply: reply.SerializeToString() if isinstance(reply, Message) else reply,
            )
            for method in service.methods
        }
        return grpc.method_handlers_generic_handler(service.full_name, methods)

    def _guard(
        self, method: MethodDescriptor, behaviour: Callable[..., Awaitable[Any]], generates: bool
    ) -> Callable[[bytes, Context], Awaitable[None]]:
        request_type = GetMessageClass(method.input_type)
        service = method.containing_service.full_name
        path = f"{service}/{method.name}"
        is_served = not {service, path}.isdisjoint(_SERVED[self._kind])

        async def serve(raw: bytes, context: Context) -> None:
            metadata = {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}
            if self._is_refused(context.peer()):
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, "connect through the path of --grpc-uds")
            if self._api_keys and not BEARER.has_one_of(self._api_keys, metadata):
                await context.abort(grpc.StatusCode.UNAUTHENTICATED, "send the metadata `authorization: Bearer KEY`")
            ticket = self._streams.open(Origin.of(f"grpc/{method.name}", generates, metadata), Caller.of(metadata))
            self.calls_in_flight += 1
            try:
                if not is_served:
                    raise wrong_kind(self._kind, path)
                ticket.hold.reserve(COPIES * len(raw))
                # Parsed here, since gRPC would answer a malformed message with UNKNOWN and log a traceback.
                try:
                    arrays = array_bytes(raw, method.input_type)
                    if self._kind == "generation":  # the other kinds' payload limit is meant for ids
                        ticket.hold.reserve(arrays)
                    request = request_type.FromString(raw)
                except DecodeError:
                    raise InvalidRequest(f"the message is not a valid {request_type.__name__}") from None
                if ticket.take:
                    ticket.take.keep_request(f"/{path}", raw, is_protobuf=True)
                    ticket.take.streamed = True
                if (reply := await behaviour(request, context, ticket)) is not None:
                    await context.write(reply)
                return
            except RequestError as error:
                ticket.error = error
                code, details = _STATUSES.get(error.status, grpc.StatusCode.INTERNAL), str(error)
            finally:
                self._streams.close(ticket)
                self.calls_in_flight -= 1
            await context.abort(code, details.encode(errors="replace")[:_MAX_DETAILS_BYTES].decode(errors="ignore"))

        return serve


def wrong_kind(kind: Kind, wanted: str) -> WrongKind:
    return Served(kind, _SERVED[kind]).refusal(wanted)


async def write_in_parts(
    context: Context, ticket: Ticket, turns: Turns, head: Message, field: str, items: Iterator[Message], count: int
) -> None:
    """Sends `head` with the items in that repeated field, and holds it in the budget until it has left.

    Serialized messages merge when they are joined, so only `count` items are ever objects.
    """
    parts, held = [], 0
    while True:
        parts.append(head.SerializeToString())
        ticket.hold.reserve(COPIES * len(parts[-1]))
        held += COPIES * len(parts[-1])
        if not (some := list(islice(items, count))):
            break
        head = type(head)(**{field: some})
        await turns.wait()
    await context.write(b"".join(parts))
    ticket.hold.reserve(-held)
