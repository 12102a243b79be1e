"""POST /v1/chat/completions."""

from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from itertools import starmap

from aiohttp import web

from lockstep.router.api.common.choices import FINISH_REASONS, ChoiceDetails, ChoiceEnding, Usage, usage
from lockstep.router.api.common.logprobs import Logprobs
from lockstep.router.api.errors import OPENAI_ERRORS
from lockstep.router.api.headers import answer_headers, name_ignored, stream_headers
from lockstep.router.api.openai import replies
from lockstep.router.api.openai.bodies.chat import ChatRequest
from lockstep.router.chat.events import Arguments, CallStart, Event, Reasoning, Text
from lockstep.router.chat.reply import Chats, Reply, read_replies
from lockstep.router.http import sse
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.request import DecodedToken

_LONG_CHOICE_TOKENS = 1000


async def chat_completions(exchange: Exchange, body: ChatRequest, chats: Chats) -> web.StreamResponse:
    ticket = exchange.ticket
    ticket.id = f"chatcmpl-{ticket.id}"
    name_ignored(exchange, body.ignored())
    started = await chats.start(ticket, body.to_conversation(), body.to_request(exchange.settings, exchange.info))
    scores = Logprobs(exchange.tokenizer, body.top_logprobs or 0, bool(body.return_tokens_as_token_ids))
    choices = [_ChatChoice(reply, body, scores) for reply in started]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = replies.envelope(exchange, kind)
    scored: dict[str, object] = {}  # goes into the answer, or its first chunk
    if body.prompt_logprobs is not None:
        scored["prompt_logprobs"] = scores.of_prompt(started[0].generation, body.prompt_logprobs)
    if body.return_token_ids:
        scored["prompt_token_ids"] = iter(started[0].generation.job.prompt)

    if not body.stream:
        generations = await ticket.finished()
        answers = []
        for choice, generation in zip(choices, generations, strict=True):
            if generation.index and generation.generated_tokens > _LONG_CHOICE_TOKENS:
                await exchange.turns.wait()
            answers.append(choice.whole())
        whole = {**head, "choices": answers, "usage": _usage(started), **scored}
        return await exchange.answer(whole, answer_headers(exchange, generations))

    def frames(tokens: Iterable[tuple[int, DecodedToken, list[Event]]]) -> Iterator[bytes]:
        for index, token, events in tokens:
            for choice in choices[index].chunks(token, events):
                chunk = {**head, "choices": (choice,)}
                if body.continuous_usage:
                    chunk["usage"] = _usage([started[index]])
                if scored:
                    yield from sse.frame_parts({**chunk, **scored})
                    scored.clear()
                else:
                    yield sse.frame(chunk)

    async def rounds() -> AsyncGenerator[Iterable[bytes], None]:
        unopened = choices if len(choices) > 1 else []  # the `openai` client needs them to appear in order
        async for tokens in read_replies(ticket, started):
            if unopened:
                yield [sse.frame({**head, "choices": (choice.opening({"content": ""}),)}) for choice in unopened]
                unopened = []
            yield frames(tokens)
        yield replies.closing_frames(head, _usage(started) if body.include_usage else None)

    return await exchange.stream(rounds(), stream_headers(exchange, ticket.generations))


def _usage(read: Sequence[Reply]) -> Usage:
    total = usage([reply.generation for reply in read])
    total["completion_tokens_details"] = {"reasoning_tokens": sum(reply.reasoning_tokens for reply in read)}
    return total


class _ChatChoice:
    """One reply as a choice: whole, or in chunks."""

    def __init__(self, reply: Reply, body: ChatRequest, scores: Logprobs) -> None:
        self._reply = reply
        self._body = body
        self._scores = scores
        self._index = reply.generation.index
        self._opened = False
        self._last_call: int | None = None
        self._unsent: list[DecodedToken] = []

    def whole(self) -> replies.ChatChoice:
        generation = self._reply.generation
        message, finish_reason = self._translate([Text(self._body.echoed), *self._reply.whole()])
        for call in message.get("tool_calls", ()):
            del call["index"]
        no_text = None if "tool_calls" in message else ""
        details = self._details(generation.tokens(with_top=True), generation.tokens(), finish_reason)
        return {**details, "message": {"role": "assistant", "content": no_text, **message}}

    def chunks(self, token: DecodedToken, events: list[Event]) -> Iterator[replies.ChatChunkChoice]:
        """One for each token, except that the tokens that frame a call wait for one that says something.

        Loops written for TGI read `content` from every chunk of a text, and `tool_calls[0]` from every chunk of a call.
        """
        delta, finish_reason = self._translate(events)
        self._unsent.append(token)
        if not delta and not finish_reason and self._reply.may_call:
            return
        if "tool_calls" not in delta and self._last_call is None:
            delta.setdefault("content", "")
        elif not delta and self._last_call is not None:
            delta["tool_calls"] = [{"index": self._last_call, "function": {"arguments": ""}}]
        if not self._opened:
            yield self.opening(delta)
        sent, self._unsent = self._unsent, []
        yield {**self._details(sent, sent, finish_reason), "delta": delta}

    def opening(self, first: replies.AssistantMessage) -> replies.ChatChunkChoice:
        self._opened = True
        return {"index": self._index, "logprobs": None, "finish_reason": None, "delta": self._role(first)}

    def _role(self, first: replies.AssistantMessage) -> replies.AssistantMessage:
        """Once, and with no token: the `openai` client joins all roles, and counts a first chunk's logprobs twice.

        It takes the head of a call that opens the reply from `first`.
        """
        if "tool_calls" not in first or "content" in first or self._body.echoed:
            return {"role": "assistant", "content": self._body.echoed}
        call = first["tool_calls"][0]
        first["tool_calls"][0] = {"index": call["index"], "function": {"arguments": call["function"]["arguments"]}}
        call["function"]["arguments"] = ""
        return {"role": "assistant", "content": None, "tool_calls": [call]}

    def _details(
        self, scored: Iterable[DecodedToken], listed: Iterable[DecodedToken], reason: ChoiceEnding | None
    ) -> ChoiceDetails:
        details: ChoiceDetails = {"index": self._index, "logprobs": None, "finish_reason": reason}
        if reason:
            details["seed"] = self._reply.generation.seed
        if self._body.logprobs and (self._body.return_token_ids or self._scores.named_by_id):
            details["logprobs"] = {"content": map(self._scores.with_bytes, scored)}  # a trainer needs one for each id
        elif self._body.logprobs:
            details["logprobs"] = {"content": starmap(self._scores.of_text, self._reply.text_tokens.among(scored))}
        if self._body.return_token_ids:
            details["token_ids"] = (token.id for token in listed)
        return details

    def _translate(self, events: list[Event]) -> tuple[replies.AssistantMessage, ChoiceEnding | None]:
        message: replies.AssistantMessage = {}
        finish_reason = None
        for event in events:
            if isinstance(event, Text):
                if event.text:
                    message["content"] = (message.get("content") or "") + event.text
            elif isinstance(event, Reasoning):
                if self._body.include_reasoning is not False:
                    message["reasoning"] = message["reasoning_content"] = message.get("reasoning", "") + event.text
            elif isinstance(event, CallStart):
                self._last_call = event.index
                function = replies.CalledFunction(name=event.name, arguments="")
                call = replies.CalledTool(index=event.index, id=event.id, type="function", function=function)
                message.setdefault("tool_calls", []).append(call)
            elif isinstance(event, Arguments):
                calls = message.setdefault("tool_calls", [{"index": event.index, "function": {"arguments": ""}}])
                calls[-1]["function"]["arguments"] += event.text
            else:
                finish_reason = FINISH_REASONS[event.reason]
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
