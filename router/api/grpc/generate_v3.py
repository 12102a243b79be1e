"""generate.v3.TextGenerationService: the router poses as a TGI model with one shard."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from lockstep.proto import generate_pb2 as pb
from lockstep.proto.sampling import BLOCK_TOKENS, Sampling
from lockstep.router.api.common.images import read_markdown
from lockstep.router.api.grpc.batches import ClientBatch, ClientBatches, Key, Member, check_distinct
from lockstep.router.api.grpc.gate import COPIES, TOKENS_PER_TURN, Context
from lockstep.router.api.grpc.parts import check_count, read_parts
from lockstep.router.errors import InvalidRequest, Unavailable
from lockstep.router.images.sent import place
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.parts import Parts
from lockstep.router.requests.request import DecodedToken, Request
from lockstep.router.requests.ticket import Ticket
from lockstep.router.text.grammar import Grammar

StepResponse = TypeVar("StepResponse", pb.PrefillResponse, pb.DecodeResponse)
_PARSED_TOKEN_BYTES = 64  # in a message's arrays, which grow by doubling


class TextGenerationService:
    def __init__(self, parts: Parts, batches: ClientBatches, unix_url: str | None, tcp_url: str | None) -> None:
        self._info, self._turns = parts.info, parts.turns
        self._admission, self._starter, self._streams = parts.admission, parts.starter, parts.streams
        self._parts = parts
        self._batches = batches
        self._unix_url = unix_url
        self._tcp_url = tcp_url

    async def Info(self, request: pb.InfoRequest, context: Context, ticket: Ticket) -> pb.InfoResponse:
        info = self._info
        # Chunking, prefix caching and speculation happen here, out of sight: the client must not plan them too.
        return pb.InfoResponse(
            dtype=f"torch.{info.dtype}",
            device_type=info.device_type,
            window_size=info.sliding_window,
            attention_impl="paged",
            block_size=BLOCK_TOKENS,
        )

    async def ServiceDiscovery(
        self, request: pb.ServiceDiscoveryRequest, context: Context, ticket: Ticket
    ) -> pb.ServiceDiscoveryResponse:
        url = self._unix_url if context.peer().startswith("unix") else self._tcp_url
        return pb.ServiceDiscoveryResponse(urls=[url] if url else [])

    async def Health(self, request: pb.HealthRequest, context: Context, ticket: Ticket) -> pb.HealthResponse:
        if not self._admission.healthy:
            raise Unavailable("unhealthy")
        return pb.HealthResponse()

    async def Warmup(self, request: pb.WarmupRequest, context: Context, ticket: Ticket) -> pb.WarmupResponse:
        info = self._info
        total = request.max_total_tokens if request.HasField("max_total_tokens") else info.max_total_tokens
        derived_input = min(info.max_input_tokens, total - 1)
        inputs = request.max_input_tokens if request.HasField("max_input_tokens") else derived_input
        if not (0 < inputs < total <= info.max_total_tokens and inputs <= info.max_input_tokens):
            raise InvalidRequest(
                f"`max_input_tokens` must be 1 to {info.max_input_tokens}, and `max_total_tokens` above it and at most "
                f"{info.max_total_tokens}; launch the server with higher limits for more. Given: {inputs} and {total}"
            )
        return pb.WarmupResponse(
            max_supported_total_tokens=info.max_batch_total_tokens, max_input_tokens=inputs, max_total_tokens=total
        )

    async def ClearCache(
        self, request: pb.ClearCacheRequest, context: Context, ticket: Ticket
    ) -> pb.ClearCacheResponse:
        if request.HasField("id"):
            self._batches.drop((context.peer(), request.id))
        else:
            self._batches.drop_connection(context.peer())
        return pb.ClearCacheResponse()

    async def FilterBatch(
        self, request: pb.FilterBatchRequest, context: Context, ticket: Ticket
    ) -> pb.FilterBatchResponse:
        batch = self._batches.find((context.peer(), request.batch_id))
        if not request.request_ids or not batch.members.keys() >= set(request.request_ids):
            raise InvalidRequest(f"`request_ids` must name one or more requests of batch {request.batch_id}")
        with self._batches.in_use(batch):
            batch.keep(request.request_ids)
            return pb.FilterBatchResponse(batch=_describe(batch))

    async def Prefill(self, request: pb.PrefillRequest, context: Context, ticket: Ticket) -> pb.PrefillResponse:
        started_ns = time.monotonic_ns()
        key = (context.peer(), request.batch.id)
        joined = [(context.peer(), request.cached_batch.id)] if request.HasField("cached_batch") else []
        if key in joined:
            raise InvalidRequest("`batch` and `cached_batch` must have different ids")
        self._batches.check_room(len(request.batch.requests))
        request_ids = [each.id for each in request.batch.requests]
        check_distinct([*request_ids, *(each for old in joined for each in self._batches.find(old).members)])
        asked = read_batch(request.batch, self._parts, ticket)
        members = [Member(self._streams, ticket, each) for each in await self._starter.start(ticket, asked)]
        self._batches.add(key, dict(zip(request_ids, members, strict=True)))
        try:
            return await self._step(ticket, [*joined, key], pb.PrefillResponse(), started_ns)
        except BaseException:
            self._batches.drop(key)
            raise

    async def Decode(self, request: pb.DecodeRequest, context: Context, ticket: Ticket) -> pb.DecodeResponse:
        if not request.batches:
            raise InvalidRequest("`batches` must have at least one batch")
        keys = [(context.peer(), batch.id) for batch in request.batches]
        return await self._step(ticket, keys, pb.DecodeResponse(), time.monotonic_ns())

    async def _step(self, ticket: Ticket, keys: Sequence[Key], response: StepResponse, started_ns: int) -> StepResponse:
        batch = self._batches.merge(keys)
        if len(keys) > 1:
            response.concat_ns = time.monotonic_ns() - started_ns
        with self._batches.in_use(batch):
            members = {request_id: member for request_id, member in batch.members.items() if not member.finished}
            tokens = [await member.step() for member in members.values()]
            response.forward_ns = time.monotonic_ns() - started_ns
            for (request_id, member), token in zip(members.items(), tokens, strict=True):
                await self._fill(ticket, response.generations.add(request_id=request_id), member.generation, token)
            if not all(member.finished for member in members.values()):
                response.batch.CopyFrom(_describe(batch))
        response.total_ns = time.monotonic_ns() - started_ns
        response.decode_ns = response.total_ns - response.forward_ns
        return response

    async def _fill(self, ticket: Ticket, reply: pb.Generation, generation: Generation, token: DecodedToken) -> None:
        reply.tokens.CopyFrom(_tokens([token]))
        if token.top:
            reply.top_tokens.append(_tokens(token.top))
        if token.finish_reason:
            text = pb.GeneratedText(
                text=generation.text(),
                generated_tokens=generation.generated_tokens,
                finish_reason=f"FINISH_REASON_{token.finish_reason}".upper(),
                seed=generation.seed,
            )
            reply.generated_text.CopyFrom(text)
        scored = generation.prompt_tokens()
        while generation.read_tokens == 1 and (some := list(islice(scored, TOKENS_PER_TURN))):
            part = _tokens(some)
            ticket.hold.reserve(COPIES * part.ByteSize() + _PARSED_TOKEN_BYTES * len(some))
            reply.prefill_tokens.MergeFrom(part)
            await self._turns.wait()


def read_batch(batch: pb.Batch, parts: Parts, ticket: Ticket) -> list[Request]:
    if not batch.requests:
        raise InvalidRequest("`batch` must have at least one request")
    check_count(sum(len(each.input_chunks.chunks) for each in batch.requests))
    return [_read(each, f"batch.requests[{at}]", parts, ticket) for at, each in enumerate(batch.requests)]


def _read(given: pb.Request, field: str, parts: Parts, ticket: Ticket) -> Request:
    request, limits = _request(given, parts.info.max_input_tokens), parts.settings.images
    if not (chunks := given.input_chunks.chunks):
        return read_markdown(replace(request, prompt=given.inputs), f"{field}.inputs", limits, ticket.hold)
    prompt, images = place(read_parts(chunks, f"{field}.input_chunks.chunks", bool(limits)))
    return replace(request, prompt=prompt, images=images)


def _request(request: pb.Request, max_input_tokens: int) -> Request:
    """All but the prompt."""
    given, stopping = request.parameters, request.stopping_parameters
    if given.grammar_type not in pb.GrammarType.values():
        raise InvalidRequest(f"`grammar_type` {given.grammar_type} is unknown")
    grammar = None
    if given.grammar_type != pb.GRAMMAR_TYPE_NONE:
        grammar = Grammar("regex" if given.grammar_type == pb.GRAMMAR_TYPE_REGEX else "json_schema", given.grammar)
    temperature, top_p, typical_p = given.temperature or 1.0, given.top_p or 1.0, given.typical_p or 1.0
    sampled = given.do_sample or given.top_k or (temperature, top_p, typical_p) != (1, 1, 1)
    sampling = Sampling(
        temperature=temperature if sampled else 0.0,
        top_k=given.top_k,
        top_p=top_p,
        typical_p=typical_p,
        repetition_penalty=given.repetition_penalty or 1.0,
        frequency_penalty=given.frequency_penalty,
        top_n=request.top_n_tokens,
    )
    return Request(
        adapter_id=request.adapter_id or None,
        add_special_tokens=request.add_special_tokens,
        truncate=min(request.truncate, max_input_tokens) or None,
        max_new_tokens=stopping.max_new_tokens,
        sampling=sampling,
        seed=given.seed,
        watermark=given.watermark,
        stop=tuple(stopping.stop_sequences),
        ignore_eos=stopping.ignore_eos_token,
        grammar=grammar,
        prompt_logprobs=request.prefill_logprobs,
    )


def _tokens(tokens: Sequence[DecodedToken]) -> pb.Tokens:
    return pb.Tokens(
        ids=[token.id for token in tokens],
        logprobs=[math.nan if token.logprob is None else token.logprob for token in tokens],
        texts=[token.text for token in tokens],
        is_special=[token.special for token in tokens],
    )


def _describe(batch: ClientBatch) -> pb.CachedBatch:
    generations = [member.generation for member in batch.members.values()]
    return pb.CachedBatch(
        id=batch.key[1],
        request_ids=batch.members,
        size=len(generations),
        max_tokens=sum(len(each.job.prompt) + each.job.max_new_tokens for each in generations),
        current_tokens=len(generations),
    )
