"""POST /v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import cast

from aiohttp import web

from lockstep.proto.settings import RouterSettings
from lockstep.router.api import sse
from lockstep.router.api.errors import HttpError
from lockstep.router.api.headers import answer_headers, stream_headers
from lockstep.router.api.openai import replies
from lockstep.router.api.openai.common import FINISH_REASONS, envelope, error_frames, stream_frames, token_name, usage
from lockstep.router.api.openai.models import CompletionRequest
from lockstep.router.api.openai.prompt import base_request, check_top_n, copies
from lockstep.router.api.routes import Call
from lockstep.router.errors import InvalidRequest
from lockstep.router.generation import Generation
from lockstep.router.request import Output, Token
from lockstep.router.text.detokenizer import decode
from lockstep.router.text.tokenizer import Tokenizer

Prompt = str | tuple[int, ...]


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
        answers = [(generation, await generation.collect()) for generation in generations]
        choices = [
            _Choice(index, body, service.tokenizer, generation).render(outputs)
            for index, (generation, outputs) in enumerate(_best(answers, tries, body.n or 1))
        ]
        reply: replies.Completion = {**head, "choices": choices, "usage": usage_of(generations)}
        return call.json(reply, answer_headers(service, generations, characters))

    def frames(choice: _Choice, outputs: list[Output]) -> bytes:
        # This runs for every token of every stream.
        events = []
        for output in outputs:
            chunk = {**head, "choices": (choice.render((output,)),)}
            if output.finish_reason and not body.include_usage:
                chunk["usage"] = usage_of([choice.generation])  # where TGI's clients look for it
            events.append(sse.frame(chunk))
        return b"".join(events)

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


def _best(
    answers: list[tuple[Generation, list[Output]]], tries: int, wanted: int
) -> list[tuple[Generation, list[Output]]]:
    """Of each prompt's `tries` answers, the `wanted` with the highest mean logprob."""
    if tries == wanted:
        return answers
    kept = []
    for start in range(0, len(answers), tries):
        group = answers[start : start + tries]
        kept += sorted(group, key=lambda answer: -fmean(output.token.logprob or 0 for output in answer[1]))[:wanted]
    return kept


class _Choice:
    """One generation as a choice. Each call renders the outputs that follow those of the call before."""

    def __init__(self, index: int, body: CompletionRequest, tokenizer: Tokenizer, generation: Generation) -> None:
        self.generation = generation
        self._index = index
        self._tokenizer = tokenizer
        self._echo_due = bool(body.echo)
        self._drops_outputs = body.max_tokens == 0
        self._with_logprobs = body.logprobs is not None
        self._with_ids = bool(body.return_token_ids)
        self._offset = 0  # of the next token in the choice's whole text

    def render(self, outputs: Sequence[Output]) -> replies.CompletionChoice:
        reason = FINISH_REASONS[outputs[-1].finish_reason]
        if self._drops_outputs:
            outputs = ()
        text = outputs[0].text if len(outputs) == 1 else "".join([output.text for output in outputs])
        choice: replies.CompletionChoice = {
            "index": self._index,
            "text": text,
            "logprobs": None,
            "finish_reason": reason,
        }
        echoed = self._prompt_text() if self._echo_due else ""
        if self._with_logprobs:
            choice["logprobs"] = self._logprobs(echoed, outputs)
        if self._with_ids:
            choice["token_ids"] = [output.token.id for output in outputs]
        if self._echo_due:
            choice["text"], self._echo_due = echoed + text, False
        return choice

    def _prompt_text(self) -> str:
        prompt = self.generation.request.prompt
        return prompt if isinstance(prompt, str) else decode(self._tokenizer, prompt)

    def _logprobs(self, echoed: str, outputs: Sequence[Output]) -> replies.CompletionLogprobs:
        tokens = list(self.generation.prompt_tokens) if self._echo_due else []
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            # A special token that the tokenizer added, such as BOS, is not in the text.
            if not token.special or echoed.startswith(token.text, self._offset):
                self._offset = min(self._offset + len(token.text), len(echoed))
        if self._echo_due:
            self._offset = len(echoed)
        for output in outputs:
            tokens.append(output.token)
            offsets.append(self._offset)
            self._offset += 0 if output.token.special else len(output.token.text)
        return {
            "tokens": [token_name(self._tokenizer, token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [None if token.logprob is None else self._alternatives(token) for token in tokens],
            "text_offset": offsets,
        }

    def _alternatives(self, token: Token) -> dict[str, float | None]:
        """Best first, and as at OpenAI always with the token itself. Of two ids with one text, the better stays."""
        scores: dict[str, float | None] = {}
        for each in (*token.top, token):
            scores.setdefault(token_name(self._tokenizer, each), each.logprob)
        return scores
