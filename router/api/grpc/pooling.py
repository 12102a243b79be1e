"""lockstep.v1.Pooling."""

from dataclasses import replace
from itertools import islice

from lockstep.proto import lockstep_pb2 as pb
from lockstep.router.api.grpc.gate import ID_BYTES, Context, write_in_parts
from lockstep.router.errors import InvalidRequest
from lockstep.router.limits import MAX_POOL_INPUTS
from lockstep.router.requests.parts import Parts
from lockstep.router.requests.pool_request import Input, Pair, Pooled, PoolRequest
from lockstep.router.requests.ticket import Ticket

_FLOATS_PER_TURN = 1 << 16


class Pooling:
    def __init__(self, parts: Parts) -> None:
        self._pooler, self._turns = parts.pooler, parts.turns

    async def Embed(self, request: pb.EmbedRequest, context: Context, ticket: Ticket) -> None:
        asked = replace(
            _request(request, ticket),
            dimensions=request.dimensions if request.HasField("dimensions") else None,
            normalize=request.normalize if request.HasField("normalize") else None,
        )
        await self._write(context, ticket, await self._pooler.run(ticket, asked))

    async def Score(self, request: pb.ScoreRequest, context: Context, ticket: Ticket) -> None:
        asked = replace(_request(request, ticket), activation="none" if request.raw_scores else None)
        await self._write(context, ticket, await self._pooler.run(ticket, asked))

    async def _write(self, context: Context, ticket: Ticket, pooled: Pooled) -> None:
        rows = zip(pooled.vectors, pooled.token_counts, strict=True)
        vectors = (pb.Vector(values=values.tolist(), tokens=tokens) for values, tokens in rows)
        count = max(_FLOATS_PER_TURN // pooled.vectors.shape[1], 1)
        head = pb.VectorsResponse(vectors=islice(vectors, count), system_fingerprint=pooled.weights.fingerprint)
        await write_in_parts(context, ticket, self._turns, head, "vectors", vectors, count)


def _request(request: pb.EmbedRequest | pb.ScoreRequest, ticket: Ticket) -> PoolRequest:
    given, options = request.inputs[: MAX_POOL_INPUTS + 1], request.options  # one too many is enough to be refused
    ticket.hold.reserve(ID_BYTES * sum(len(each.token_ids.ids) for each in given))
    if options.truncation_side not in ("", "left", "right"):
        raise InvalidRequest("`truncation_side` must be `left` or `right`")
    return PoolRequest(
        inputs=[_input(index, each) for index, each in enumerate(given)],
        model=options.model or None,
        cache_salt=options.cache_salt or None,
        prompt_name=options.prompt_name or None,
        prompt=options.instruction if options.HasField("instruction") else None,
        truncate=options.truncate,
        truncation_side="left" if options.truncation_side == "left" else "right" if options.truncation_side else None,
    )


def _input(index: int, given: pb.Input) -> Input:
    match given.WhichOneof("kind"):
        case "text":
            return given.text
        case "token_ids":
            return list(given.token_ids.ids)
        case "pair":
            return Pair(given.pair.first, given.pair.second)
    raise InvalidRequest(f"`inputs`[{index}] needs one of `text`, `token_ids` and `pair`")
