"""POST /v1/chat/completions."""

from collections.abc import AsyncGenerator, Iterable, Iterator

from aiohttp import web

from lockstep.router.api.errors import OPENAI_ERRORS
from lockstep.router.api.headers import answer_headers, stream_headers
from lockstep.router.api.openai import replies
from lockstep.router.api.openai.bodies import ChatRequest
from lockstep.router.chat.events import Arguments, CallStart, Event, Reasoning, Text
from lockstep.router.chat.reply import Reply, start_chat
from lockstep.router.http import sse
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.request import DecodedToken
from lockstep.router.text.tokenizer import Tokenizer


async def chat_completions(exchange: Exchange, body: ChatRequest) -> web.StreamResponse:
    service, ticket = exchange.service, exchange.ticket
    ticket.id = f"chatcmpl-{ticket.id}"
    started = await start_chat(service, ticket, body.to_conversation(), body.to_request(service.settings))
    choices = [_ChatChoice(reply, body, service.tokenizer) for reply in started]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = replies.envelope(exchange, kind, None if body.model == "tgi" else body.model)

    if not body.stream:
        generations = await ticket.finished()
        answers = (choice.whole() for choice in choices)
        whole: replies.ChatCompletion = {**head, "choices": answers, "usage": replies.usage(generations)}
        return await exchange.answer(whole, answer_headers(exchange, generations))

    async def rounds() -> AsyncGenerator[Iterable[bytes], None]:
        async for ready in ticket.stream():
            yield (
                sse.frame({**head, "choices": (chunk,)})
                for index, tokens in ready
                for chunk in choices[index].chunks(tokens)
            )
        yield replies.closing_frames(head, ticket.generations, body.include_usage)

    return await exchange.stream(rounds(), stream_headers(exchange, ticket.generations))


class _ChatChoice:
    """One reply as a choice: whole, or as a chunk for each token."""

    def __init__(self, reply: Reply, body: ChatRequest, tokenizer: Tokenizer) -> None:
        self._reply = reply
        self._index = reply.generation.index
        self._opened = False
        self._with_logprobs = bool(body.logprobs)
        self._with_ids = bool(body.return_token_ids)
        self._tokenizer = tokenizer

    def whole(self) -> replies.ChatChoice:
        generation = self._reply.generation
        message, finish_reason = _translate(self._reply.whole())
        for call in message.get("tool_calls", ()):
            del call["index"]
        no_text = None if "tool_calls" in message else ""
        details = self._details(generation.tokens(with_top=True), generation.tokens(), finish_reason)
        return {**details, "message": {"role": "assistant", "content": no_text, **message}}

    def chunks(self, tokens: Iterable[DecodedToken]) -> Iterator[replies.ChatChunkChoice]:
        may_call = self._reply.may_call
        if not self._opened:
            self._opened = True
            # Once, and alone: the `openai` client joins all roles, and counts a first chunk's logprobs twice.
            opening: replies.AssistantMessage = {"role": "assistant", "content": None if may_call else ""}
            yield {"index": self._index, "logprobs": None, "finish_reason": None, "delta": opening}
        for token in tokens:
            delta, finish_reason = _translate(self._reply.read(token.released, token.finish_reason))
            if not may_call:
                delta.setdefault("content", "")
            yield {**self._details((token,), (token,), finish_reason), "delta": delta}

    def _details(
        self, scored: Iterable[DecodedToken], listed: Iterable[DecodedToken], reason: replies.ChoiceEnding | None
    ) -> replies.ChoiceDetails:
        details: replies.ChoiceDetails = {"index": self._index, "logprobs": None, "finish_reason": reason}
        if self._with_logprobs:
            details["logprobs"] = {"content": map(self._scores, scored)}
        if self._with_ids:
            details["token_ids"] = (token.id for token in listed)
        return details

    def _scores(self, token: DecodedToken) -> replies.TokenLogprob:
        return {**self._score(token), "top_logprobs": [self._score(other) for other in token.top]}

    def _score(self, token: DecodedToken) -> replies.TopLogprob:
        raw = self._tokenizer.token_bytes[token.id]
        return {"token": replies.token_name(self._tokenizer, token), "logprob": token.logprob, "bytes": list(raw)}


def _translate(events: list[Event]) -> tuple[replies.AssistantMessage, replies.ChoiceEnding | None]:
    message: replies.AssistantMessage = {}
    finish_reason = None
    for event in events:
        if isinstance(event, Text):
            message["content"] = event.text
        elif isinstance(event, Reasoning):
            message["reasoning"] = message["reasoning_content"] = event.text
        elif isinstance(event, CallStart):
            function = replies.CalledFunction(name=event.name, arguments="")
            call = replies.CalledTool(index=event.index, id=event.id, type="function", function=function)
            message.setdefault("tool_calls", []).append(call)
        elif isinstance(event, Arguments):
            calls = message.setdefault("tool_calls", [{"index": event.index, "function": {"arguments": ""}}])
            calls[-1]["function"]["arguments"] += event.text
        else:
            finish_reason = replies.FINISH_REASONS[event.reason]
    return message, finish_reason


ROUTE = Route(
    "POST",
    "/v1/chat/completions",
    chat_completions,
    "Answer a conversation, as OpenAI's API does",
    body=ChatRequest,
    response=replies.ChatCompletion,
    events=replies.ChatCompletionChunk,
    example={"messages": [{"role": "user", "content": "What is deep learning?"}], "max_tokens": 20},
    error_shape=OPENAI_ERRORS,
    generates=True,
)
