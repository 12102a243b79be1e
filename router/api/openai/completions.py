"""POST /v1/completions."""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from functools import cache
from itertools import chain

from aiohttp import web

from lockstep.router.api.common.choices import FINISH_REASONS, usage
from lockstep.router.api.common.images import read_markdown
from lockstep.router.api.common.logprobs import Logprobs
from lockstep.router.api.errors import OPENAI_ERRORS
from lockstep.router.api.headers import answer_headers, name_ignored, stream_headers
from lockstep.router.api.openai import replies
from lockstep.router.api.openai.bodies.completion import CompletionRequest
from lockstep.router.http import sse
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.generation import Generation, ranked
from lockstep.router.requests.request import DecodedToken, FinishReason
from lockstep.router.requests.starter import Starter
from lockstep.router.text.detokenizer import decode
from lockstep.router.text.tokenizer import Tokenizer

Reading = Callable[[bool], Iterable[DecodedToken]]  # the same tokens at each call; told whether `top` is needed


async def completions(exchange: Exchange, body: CompletionRequest, starter: Starter) -> web.StreamResponse:
    ticket = exchange.ticket
    ticket.id = f"cmpl-{ticket.id}"
    requests = [
        read_markdown(
            request,
            f"prompt[{index}]" if isinstance(body.prompt, list) else "prompt",
            exchange.settings.images,
            ticket.hold,
        )
        for index, request in enumerate(body.to_requests(exchange.settings, exchange.info))
    ]
    name_ignored(exchange, body.ignored())
    generations = await starter.start(ticket, requests)
    head = replies.envelope(exchange, "text_completion")
    as_text = cache(lambda prompt: prompt if isinstance(prompt, str) else decode(exchange.tokenizer, prompt))

    def choice(index: int, generation: Generation) -> _CompletionChoice:
        echo = as_text(generation.request.prompt) if body.echo else None
        return _CompletionChoice(index, body, exchange.tokenizer, generation, echo)

    if not body.stream:
        kept = _best(await ticket.finished(), requests[0].choices, body.n or 1)
        answers = (choice(index, each).whole() for index, each in enumerate(kept))
        whole: replies.Completion = {**head, "choices": answers, "usage": usage(generations)}
        return await exchange.answer(whole, answer_headers(exchange, generations))

    choices = [choice(index, each) for index, each in enumerate(generations)]

    def frames(ready: Iterable[tuple[int, Iterable[DecodedToken | None]]]) -> Iterator[bytes]:
        for index, tokens in ready:
            for token in tokens:
                with_prompt = not choices[index].opened and (
                    body.echo or body.return_token_ids or body.prompt_logprobs is not None
                )
                chunk = {**head, "choices": (choices[index].chunk(token) if token else choices[index].whole(),)}
                # TGI's clients look for it in a choice's last chunk.
                if ((not token or token.finish_reason) and not body.include_usage) or body.continuous_usage:
                    chunk["usage"] = usage([generations[index]])
                if with_prompt:
                    yield from sse.frame_parts(chunk)
                else:
                    yield sse.frame(chunk)

    async def rounds() -> AsyncGenerator[Iterable[bytes], None]:
        async for ready in ticket.stream():
            yield frames(ready)
        if requests[0].kind == "score":  # then a choice is one chunk, with no token
            yield frames((index, [None]) for index in range(len(choices)))
        yield replies.closing_frames(head, usage(generations) if body.include_usage else None)

    return await exchange.stream(rounds(), stream_headers(exchange, generations))


def _best(generations: list[Generation], tries: int, wanted: int) -> list[Generation]:
    """Of each prompt's `tries` answers, the `wanted` with the highest mean logprob."""
    if tries == wanted:
        return generations
    starts = range(0, len(generations), tries)
    return [each for start in starts for each in ranked(generations[start : start + tries])[:wanted]]


class _CompletionChoice:
    """One generation as a choice: whole, or as a chunk for each token. Encode each chunk before asking for the next."""

    def __init__(
        self, index: int, body: CompletionRequest, tokenizer: Tokenizer, generation: Generation, echo: str | None
    ) -> None:
        self.opened = False
        self._echo = echo
        self._generation = generation
        self._index = index
        self._scores = Logprobs(tokenizer, body.logprobs or 0, bool(body.return_tokens_as_token_ids))
        self._prompt_top = body.prompt_logprobs
        self._with_logprobs = body.logprobs is not None
        self._with_ids = bool(body.return_token_ids)
        self._offset = 0  # of the next token in the choice's whole text

    def whole(self) -> replies.CompletionChoice:
        generation = self._generation
        return self._render(generation.text(), generation.tokens, generation.finish_reason)

    def chunk(self, token: DecodedToken) -> replies.CompletionChoice:
        return self._render(token.released, lambda _: (token,), token.finish_reason)

    def _render(self, text: str, output: Reading, finish_reason: FinishReason | None) -> replies.CompletionChoice:
        first, self.opened = not self.opened, True
        echo = self._echo if first else None
        choice: replies.CompletionChoice = {
            "index": self._index,
            "text": echo + text if echo else text,
            "logprobs": None,
            "finish_reason": FINISH_REASONS[finish_reason],
        }
        if finish_reason:
            choice["seed"] = self._generation.seed
        if self._with_logprobs:
            choice["logprobs"] = self._logprobs(echo, output)
        if self._with_ids:
            choice["token_ids"] = (token.id for token in output(False))
        if first and self._with_ids:
            choice["prompt_token_ids"] = iter(self._generation.job.prompt)
        if first and self._prompt_top is not None:
            choice["prompt_logprobs"] = self._scores.of_prompt(self._generation, self._prompt_top)
        return choice

    def _logprobs(self, echo: str | None, output: Reading) -> replies.CompletionLogprobs:
        def tokens(with_top: bool = False) -> Iterator[DecodedToken]:
            return chain(() if echo is None else self._generation.prompt_tokens(with_top), output(with_top))

        return {
            "tokens": map(self._scores.name, tokens()),
            "token_logprobs": (token.logprob for token in tokens()),
            "top_logprobs": (None if token.logprob is None else self._scores.by_name(token) for token in tokens(True)),
            "text_offset": self._offsets(echo, output(False)),
        }

    def _offsets(self, echo: str | None, output: Iterable[DecodedToken]) -> Iterator[int]:
        if echo is not None:
            for token in self._generation.prompt_tokens():
                yield self._offset
                # A special token that the tokenizer added, such as BOS, is not in the text.
                if not token.special or echo.startswith(token.text, self._offset):
                    self._offset = min(self._offset + len(token.text), len(echo))
            self._offset = len(echo)
        for token in output:
            yield self._offset
            self._offset += 0 if token.special else len(token.text)


ROUTE = Route(
    "POST",
    "/v1/completions",
    completions,
    "Continue or score a text, as OpenAI's API does",
    body=CompletionRequest,
    response=replies.Completion,
    events=replies.Completion,
    example={"prompt": "Deep learning is", "max_tokens": 20},
    error_shape=OPENAI_ERRORS,
    generates=True,
)
