"""lockstep.v1.TextGeneration."""

from datetime import date
from itertools import chain

from lockstep.proto import lockstep_pb2 as pb
from lockstep.proto.release import VERSION
from lockstep.proto.sampling import Sampling
from lockstep.router.api.common.content import as_role
from lockstep.router.api.grpc.gate import ID_BYTES, TOKENS_PER_TURN, Context, write_in_parts, wrong_kind
from lockstep.router.api.grpc.parts import check_count, read_parts
from lockstep.router.api.kinds import dimensions, kind_of
from lockstep.router.chat.conversation import Conversation
from lockstep.router.chat.events import Reasoning, Text
from lockstep.router.chat.messages import Message as ChatMessage
from lockstep.router.chat.messages import joined, plain
from lockstep.router.chat.reply import Chats, Reply, read_replies
from lockstep.router.errors import InvalidRequest, RequestError
from lockstep.router.http.bodies import held_bytes, parse_json
from lockstep.router.limits import MAX_MESSAGES
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.parts import Parts
from lockstep.router.requests.request import DecodedToken, Request
from lockstep.router.requests.ticket import Ticket
from lockstep.router.text.grammar import Grammar


class TextGeneration:
    def __init__(self, parts: Parts, chats: Chats) -> None:
        self._settings, self._info, self._turns, self._catalog = parts.settings, parts.info, parts.turns, parts.catalog
        self._prompts, self._starter, self._chats = parts.prompts, parts.starter, chats
        self._pooler, self._kind = parts.pooler, kind_of(parts.info.task)

    async def start(self, request: pb.GenerateRequest, ticket: Ticket) -> list[Reply]:
        """Gives a chat's reply, and nothing for any other prompt."""
        prompt = request.prompt
        ticket.hold.reserve(ID_BYTES * len(prompt.token_ids.ids))
        asked = _request(tuple(prompt.token_ids.ids) or prompt.text, request.parameters)
        if prompt.HasField("chat"):
            return await self._chats.start(ticket, await self._conversation(prompt.chat, ticket), asked)
        if not prompt.WhichOneof("kind"):
            raise InvalidRequest("`prompt` needs one of `text`, `chat` and `token_ids`")
        await self._starter.start(ticket, [asked])
        return []

    async def Generate(self, request: pb.GenerateRequest, context: Context, ticket: Ticket) -> None:
        replies = await self.start(request, ticket)
        [generation] = ticket.generations
        scored = generation.prompt_tokens(with_top=True)  # used up by the first message
        async for at_hand in read_replies(ticket, replies):
            _, tokens, told = zip(*at_hand, strict=True)
            events = list(chain.from_iterable(told))
            response = pb.GenerateResponse(
                tokens=map(_token, tokens),
                text="".join([event.text for event in events if isinstance(event, Text)]),
                reasoning="".join([event.text for event in events if isinstance(event, Reasoning)]),
                finish=_finish(generation, replies) if tokens[-1].finish_reason else None,
            )
            count = TOKENS_PER_TURN // (1 + request.parameters.top_n_tokens)
            await write_in_parts(context, ticket, self._turns, response, "prompt_tokens", map(_token, scored), count)

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context, ticket: Ticket) -> None:
        prompt = request.prompt
        if prompt.HasField("chat"):
            if self._kind != "generation":
                raise wrong_kind(self._kind, "a `chat`")
            asked = await self._chats.render(ticket, await self._conversation(prompt.chat, ticket), Request())
        elif not prompt.HasField("text"):
            raise InvalidRequest("`prompt` must be `text` or `chat` to be tokenized")
        elif self._kind != "generation":
            text, is_framed = await self._pooler.text_of(ticket, prompt.text, None)
            asked = Request(prompt=text, add_special_tokens=is_framed)
        else:
            asked = Request(prompt=prompt.text)
        pieces = await self._prompts.pieces(ticket, asked)
        spans = (pb.TokenizeResponse.Span(id=piece.id, start=piece.start, stop=piece.stop) for piece in pieces)
        await write_in_parts(
            context, ticket, self._turns, pb.TokenizeResponse(text=pieces.text), "tokens", spans, TOKENS_PER_TURN
        )

    async def Info(self, request: pb.InfoRequest, context: Context, ticket: Ticket) -> pb.InfoResponse:
        settings, task = self._settings, self._info.task
        return pb.InfoResponse(
            model_id=settings.model_name,
            model_sha=settings.model.sha,
            version=VERSION,
            system_fingerprint=self._catalog.fingerprint,
            max_input_tokens=self._info.max_input_tokens,
            max_total_tokens=self._info.max_total_tokens,
            max_concurrent_requests=settings.limits.max_concurrent_requests,
            max_stop_sequences=settings.max_stop_sequences,
            max_top_n_tokens=settings.max_top_n_tokens,
            num_replicas=settings.num_replicas,
            num_shards=settings.num_shards,
            model_type=self._kind,
            dimensions=dimensions(task, self._info.vector_width) if task.kind == "embed" else 0,
            labels=task.labels,
            max_images=settings.images.max_images if settings.images else 0,
        )

    async def _conversation(self, chat: pb.Chat, ticket: Ticket) -> Conversation:
        await self._turns.wait()
        try:
            variables = parse_json(chat.template_kwargs_json.encode() or b"{}")
        except RequestError:
            variables = None
        if not isinstance(variables, dict):
            raise InvalidRequest("`template_kwargs_json` must be a JSON object of ordinary size and depth")
        try:
            day = date.fromisoformat(chat.template_date) if chat.template_date else None
        except ValueError:
            raise InvalidRequest("`template_date` must be a day, as YYYY-MM-DD") from None
        sent = chat.messages[: MAX_MESSAGES + 1]  # one too many is enough to be refused
        check_count(sum(len(each.parts) for each in sent))
        messages = [self._message(each, f"messages[{index}]") for index, each in enumerate(sent)]
        ticket.hold.reserve(held_bytes([messages, variables]))
        return Conversation(
            messages=messages,
            template_variables=variables,
            date=day,
            reasoning_effort=chat.reasoning_effort or None,
            reasoning_budget=chat.reasoning_budget if chat.HasField("reasoning_budget") else None,
            separate_reasoning=chat.separate_reasoning if chat.HasField("separate_reasoning") else None,
        )

    def _message(self, given: pb.Message, field: str) -> ChatMessage:
        parts = (given.content, *read_parts(given.parts, f"{field}.parts", bool(self._settings.images)))
        content = joined((plain(part) if isinstance(part, str) else (part,) for part in parts), "")
        return ChatMessage(as_role(given.role), content, given.reasoning or None)


def _request(prompt: str | tuple[int, ...], given: pb.Parameters) -> Request:
    sampling = Sampling(
        temperature=given.temperature,
        top_k=given.top_k,
        top_p=given.top_p if given.HasField("top_p") else 1.0,
        typical_p=given.typical_p if given.HasField("typical_p") else 1.0,
        repetition_penalty=given.repetition_penalty if given.HasField("repetition_penalty") else 1.0,
        count_penalty=given.frequency_penalty,
        presence_penalty=given.presence_penalty,
        logit_bias=tuple(sorted(given.logit_bias.items())),
        min_p=given.min_p,
        min_tokens=given.min_tokens,
        top_n=given.top_n_tokens,
        raw_logprobs=True,
    )
    grammar = given.WhichOneof("grammar")
    return Request(
        prompt=prompt,
        adapter_id=given.adapter_id or None,
        cache_salt=given.cache_salt,
        truncate=given.truncate if given.HasField("truncate") else None,
        max_new_tokens=given.max_new_tokens if given.HasField("max_new_tokens") else None,
        sampling=sampling,
        seed=given.seed if given.HasField("seed") else None,
        stop=tuple(given.stop),
        keep_stop_text=False,
        ignore_eos=given.ignore_eos,
        grammar=Grammar(grammar, getattr(given, grammar)) if grammar else None,
        prompt_logprobs=given.prompt_logprobs,
    )


def _token(token: DecodedToken) -> pb.Token:
    top = map(_token, token.top) if token.top else None
    return pb.Token(id=token.id, text=token.text, logprob=token.logprob, special=token.special, top=top)


def _finish(generation: Generation, replies: list[Reply]) -> pb.Finish:
    return pb.Finish(
        reason=f"FINISH_REASON_{generation.finish_reason}".upper(),
        prompt_tokens=len(generation.job.prompt),
        generated_tokens=generation.generated_tokens,
        cached_tokens=generation.cached_tokens,
        seed=generation.seed,
        system_fingerprint=generation.job.weights.fingerprint,
        reasoning_tokens=sum(reply.reasoning_tokens for reply in replies),
    )
