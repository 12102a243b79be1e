"""POST /v1/completions."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import cast

from aiohttp import web

from lockstep.proto.settings import RouterSettings
from lockstep.router.api.headers import answer_headers, stream_headers
from lockstep.router.api.openai import replies
from lockstep.router.api.openai.bodies import CompletionRequest
from lockstep.router.api.openai.common import FINISH_REASONS, envelope, error_frames, stream_frames, token_name, usage
from lockstep.router.api.openai.prompt import base_request, check_top_n, copies
from lockstep.router.errors import InvalidRequest
from lockstep.router.http import sse
from lockstep.router.http.errors import HttpError
from lockstep.router.http.routes import Call
from lockstep.router.requests.generation import Generation, ranked
from lockstep.router.requests.request import FinishReason, Output, Token
from lockstep.router.text.detokenizer import decode
from lockstep.router.text.tokenizer import Tokenizer

Prompt = str | tuple[int, ...]
Reading = Callable[[bool], Iterable[Output]]  # the same outputs at each call; told whether alternatives are needed


async def completions(call: Call, body: CompletionRequest) -> web.StreamResponse:
    service = call.service
    prompts = _prompts(body, service.settings)
    tries = _tries_per_prompt(body, service.settings)
    top_n = check_top_n(service, "logprobs", body.logprobs)
    # The engine always generates a token. With `max_tokens` 0, which scores a prompt, the choice drops it.
    max_tokens = 1 if body.max_tokens == 0 else body.max_tokens
    requests = [base_request(body, prompt, max_tokens, top_n) for prompt in prompts]
    if body.echo and body.logprobs is not None:
        requests = [replace(request, prompt_logprobs=True) for request in requests]
    generations = await call.start([copy for request in requests for copy in copies(request, tries)])
    head = envelope(service, "cmpl", "text_completion")
    characters = sum(len(prompt) for prompt in prompts if isinstance(prompt, str))

    def usage_of(group: Sequence[Generation]) -> replies.Usage:
        return usage(group[::tries], 0 if body.max_tokens == 0 else sum(each.generated_tokens for each in group))

    if not body.stream:
        kept = await _best(generations, tries, body.n or 1)
        choices = (_Choice(index, body, service.tokenizer, each).whole() for index, each in enumerate(kept))
        reply: replies.Completion = {**head, "choices": choices, "usage": usage_of(generations)}
        return await call.answer(reply, answer_headers(service, generations, characters))

    def frames(choice: _Choice, outputs: list[Output]) -> Iterator[bytes]:
        # This runs for every token of every stream.
        for output in outputs:
            with_prompt = choice.echo_due
            chunk = {**head, "choices": (choice.chunk(output),)}
            if output.finish_reason and not body.include_usage:
                chunk["usage"] = usage_of([choice.generation])  # where TGI's clients look for it
            if with_prompt:
                yield from sse.frame_parts(chunk)
            else:
                yield sse.frame(chunk)

    def usage_frame() -> bytes:
        return sse.frame({**head, "choices": [], "usage": usage_of(generations)}) if body.include_usage else b""

    writers = [partial(frames, _Choice(index, body, service.tokenizer, each)) for index, each in enumerate(generations)]
    batches = stream_frames(generations, writers, usage_frame)
    return await call.stream(batches, stream_headers(service, generations, characters), error_frames)


def _prompts(body: CompletionRequest, settings: RouterSettings) -> list[Prompt]:
    if body.suffix:
        message = "Suffix is not supported: put the model's fill-in-the-middle tokens in `prompt`"
        raise HttpError(422, message, "suffix not supported")
    is_batch = isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int)
    prompts = cast(list[str | list[int]], body.prompt if is_batch else [body.prompt])
    if len(prompts) > settings.max_client_batch_size:
        message = (
            f"Number of prompts exceeds the maximum allowed batch size of {settings.max_client_batch_size} "
            f"(--max-client-batch-size). Given: {len(prompts)}"
        )
        raise HttpError(422, message, "batch size exceeded")
    if not all(prompts):
        raise InvalidRequest("`prompt` cannot be empty")
    return [prompt if isinstance(prompt, str) else tuple(prompt) for prompt in prompts]


def _tries_per_prompt(body: CompletionRequest, settings: RouterSettings) -> int:
    wanted = body.n or 1
    if body.best_of in (None, wanted):
        return wanted
    if not wanted < body.best_of <= settings.max_best_of:
        raise InvalidRequest(
            f"`best_of` must be >= `n` ({wanted}) and <= {settings.max_best_of} (--max-best-of). Given: {body.best_of}"
        )
    if body.stream:
        raise InvalidRequest("`best_of` above `n` is not supported when streaming")
    return body.best_of


async def _best(generations: list[Generation], tries: int, wanted: int) -> list[Generation]:
    """Waits for them all. Of each prompt's `tries` answers, the `wanted` with the highest mean logprob."""
    if tries == wanted:
        return [await generation.finished() for generation in generations]
    kept = []
    for start in range(0, len(generations), tries):
        kept += (await ranked(generations[start : start + tries]))[:wanted]
    return kept


class _Choice:
    """One generation as a choice: whole, or as a chunk for each token. Encode each chunk before asking for the next."""

    def __init__(self, index: int, body: CompletionRequest, tokenizer: Tokenizer, generation: Generation) -> None:
        self.generation = generation
        self.echo_due = bool(body.echo)
        self._index = index
        self._tokenizer = tokenizer
        self._drops_outputs = body.max_tokens == 0
        self._with_logprobs = body.logprobs is not None
        self._with_ids = bool(body.return_token_ids)
        self._offset = 0  # of the next token in the choice's whole text

    def whole(self) -> replies.CompletionChoice:
        transcript = self.generation.transcript
        return self._render(transcript.text(), transcript.outputs, transcript.finish_reason)

    def chunk(self, output: Output) -> replies.CompletionChoice:
        return self._render(output.text, lambda _: (output,), output.finish_reason)

    def _render(self, text: str, outputs: Reading, finish_reason: FinishReason | None) -> replies.CompletionChoice:
        if self._drops_outputs:
            text, outputs = "", lambda _: ()
        echoed = self._prompt_text() if self.echo_due else None
        self.echo_due = False
        choice: replies.CompletionChoice = {
            "index": self._index,
            "text": echoed + text if echoed else text,
            "logprobs": None,
            "finish_reason": FINISH_REASONS[finish_reason],
        }
        if self._with_logprobs:
            choice["logprobs"] = self._logprobs(echoed, outputs)
        if self._with_ids:
            choice["token_ids"] = (output.token.id for output in outputs(False))
        return choice

    def _prompt_text(self) -> str:
        prompt = self.generation.request.prompt
        return prompt if isinstance(prompt, str) else decode(self._tokenizer, prompt)

    def _logprobs(self, echoed: str | None, outputs: Reading) -> replies.CompletionLogprobs:
        def tokens(alternatives: bool = False) -> Iterator[Token]:
            prompt = () if echoed is None else self.generation.transcript.prompt_tokens(alternatives)
            return chain(prompt, (output.token for output in outputs(alternatives)))

        return {
            "tokens": (token_name(self._tokenizer, token) for token in tokens()),
            "token_logprobs": (token.logprob for token in tokens()),
            "top_logprobs": (None if token.logprob is None else self._alternatives(token) for token in tokens(True)),
            "text_offset": self._offsets(echoed, outputs(False)),
        }

    def _offsets(self, echoed: str | None, outputs: Iterable[Output]) -> Iterator[int]:
        if echoed is not None:
            for token in self.generation.transcript.prompt_tokens(alternatives=False):
                yield self._offset
                # A special token that the tokenizer added, such as BOS, is not in the text.
                if not token.special or echoed.startswith(token.text, self._offset):
                    self._offset = min(self._offset + len(token.text), len(echoed))
            self._offset = len(echoed)
        for output in outputs:
            yield self._offset
            self._offset += 0 if output.token.special else len(output.token.text)

    def _alternatives(self, token: Token) -> dict[str, float | None]:
        """Best first, and as at OpenAI always with the token itself. Of two ids with one text, the better stays."""
        scores: dict[str, float | None] = {}
        for each in (*token.top, token):
            scores.setdefault(token_name(self._tokenizer, each), each.logprob)
        return scores
