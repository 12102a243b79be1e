"""POST /v1/chat/completions."""

from collections.abc import Iterable, Iterator
from functools import partial

from aiohttp import web

from lockstep.router.api.headers import answer_headers, stream_headers
from lockstep.router.api.openai import replies
from lockstep.router.api.openai.bodies import ChatRequest
from lockstep.router.api.openai.common import FINISH_REASONS, envelope, error_frames, stream_frames, token_name, usage
from lockstep.router.api.openai.prompt import copies, prepare_chat
from lockstep.router.chat.tool_parser import CallStart, Content, ToolCallParser
from lockstep.router.chat.tools import ToolUse
from lockstep.router.http import sse
from lockstep.router.http.routes import Call
from lockstep.router.requests.request import FinishReason, Output, Token
from lockstep.router.requests.transcript import Transcript
from lockstep.router.text.tokenizer import Tokenizer


async def chat_completions(call: Call, body: ChatRequest) -> web.StreamResponse:
    service = call.service
    chat = await prepare_chat(service, body)
    generations = await call.start(copies(chat.request, body.n or 1))
    choices = [_Choice(index, body, service.tokenizer, chat.tools) for index in range(len(generations))]
    model = None if body.model == "tgi" else body.model

    def total_usage() -> replies.Usage:
        return usage(generations[:1], sum(each.generated_tokens for each in generations))

    if not body.stream:
        answers = map(_Choice.whole, choices, [(await each.finished()).transcript for each in generations])
        head = envelope(service, "chatcmpl", "chat.completion", model)
        reply: replies.ChatCompletion = {**head, "choices": answers, "usage": total_usage()}
        return await call.answer(reply, answer_headers(service, generations, len(chat.text)))

    head = envelope(service, "chatcmpl", "chat.completion.chunk", model)

    def frames(choice: _Choice, outputs: list[Output]) -> list[bytes]:
        return [sse.frame({**head, "choices": (chunk,)}) for chunk in choice.chunks(outputs)]

    def usage_frame() -> bytes:
        return sse.frame({**head, "choices": [], "usage": total_usage()}) if body.include_usage else b""

    batches = stream_frames(generations, [partial(frames, choice) for choice in choices], usage_frame)
    return await call.stream(batches, stream_headers(service, generations, len(chat.text)), error_frames)


class _Choice:
    """One generation as a choice: whole, or as a chunk for each token."""

    def __init__(self, index: int, body: ChatRequest, tokenizer: Tokenizer, tools: ToolUse | None) -> None:
        self._opened = False
        self._index = index
        self._with_logprobs = bool(body.logprobs)
        self._with_ids = bool(body.return_token_ids)
        self._tokenizer = tokenizer
        self._calls = tools and _Calls(tools)

    def whole(self, transcript: Transcript) -> replies.ChatChoice:
        message = self._read(transcript.text(), last=True)
        for call in message.get("tool_calls", ()):
            del call["index"]
        no_text = None if "tool_calls" in message else ""
        ids = (output.token.id for output in transcript.outputs(alternatives=False))
        details = self._details(transcript.outputs(), ids, transcript.finish_reason)
        return {**details, "message": {"role": "assistant", "content": no_text, **message}}

    def chunks(self, outputs: Iterable[Output]) -> Iterator[replies.ChatChunkChoice]:
        if not self._opened:
            self._opened = True
            # Once, and alone: the `openai` client joins all roles, and counts a first chunk's logprobs twice.
            opening: replies.AssistantMessage = {"role": "assistant", "content": None if self._calls else ""}
            yield {"index": self._index, "logprobs": None, "finish_reason": None, "delta": opening}
        for output in outputs:
            delta = self._read(output.text, last=output.finish_reason is not None)
            yield {**self._details((output,), (output.token.id,), output.finish_reason), "delta": delta}

    def _read(self, text: str, last: bool) -> replies.AssistantMessage:
        return self._calls.read(text, last) if self._calls else {"content": text}

    def _details(
        self, outputs: Iterable[Output], ids: Iterable[int], finish_reason: FinishReason | None
    ) -> replies.ChoiceDetails:
        reason = FINISH_REASONS[finish_reason]
        if reason == "stop" and self._calls and self._calls.parser.made_calls:
            reason = "tool_calls"
        details: replies.ChoiceDetails = {"index": self._index, "logprobs": None, "finish_reason": reason}
        if self._with_logprobs:
            details["logprobs"] = {"content": (self._scores(output.token) for output in outputs)}
        if self._with_ids:
            details["token_ids"] = ids
        return details

    def _scores(self, token: Token) -> replies.TokenLogprob:
        return {**self._score(token), "top_logprobs": [self._score(other) for other in token.top]}

    def _score(self, token: Token) -> replies.TopLogprob:
        raw = self._tokenizer.token_bytes[token.id]
        return {"token": token_name(self._tokenizer, token), "logprob": token.logprob, "bytes": list(raw)}


class _Calls:
    """Numbers the calls of one reply and gives them ids."""

    def __init__(self, tools: ToolUse) -> None:
        self.parser = ToolCallParser(tools)
        self._format = tools.format
        self._index = -1

    def read(self, text: str, last: bool) -> replies.AssistantMessage:
        message: replies.AssistantMessage = {}
        for piece in self.parser.feed(text, last):
            if isinstance(piece, Content):
                message["content"] = piece.text
                continue
            calls = message.setdefault("tool_calls", [])
            if isinstance(piece, CallStart):
                self._index += 1
                function = replies.CalledFunction(name=piece.name, arguments="")
                calls.append(
                    {"index": self._index, "id": self._format.new_call_id(), "type": "function", "function": function}
                )
            elif calls:
                calls[-1]["function"]["arguments"] += piece.text
            else:
                calls.append({"index": self._index, "function": {"arguments": piece.text}})
        return message
