"""POST /inference/v1/generate: vLLM's route for token ids in and token ids out."""

from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace
from typing import ClassVar, NotRequired

from aiohttp import web
from pydantic import Field
from typing_extensions import TypedDict

from lockstep.proto.settings import RouterSettings
from lockstep.router.api.common.choices import FINISH_REASONS, ChoiceDetails, Usage, usage
from lockstep.router.api.common.logprobs import Logprobs, PromptLogprobs
from lockstep.router.api.common.options import CommonRequest, StreamOptions
from lockstep.router.api.common.sampling import AtLeastOne, Count, checked_top_n
from lockstep.router.api.common.screening import Ignored
from lockstep.router.api.errors import OPENAI_ERRORS
from lockstep.router.api.headers import answer_headers, name_ignored, stream_headers
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.http import sse
from lockstep.router.http.bodies import Body, Items, optional
from lockstep.router.http.routes import Exchange, Route
from lockstep.router.requests.request import DecodedToken, FinishReason, Request
from lockstep.router.requests.starter import Starter


class SamplingParams(CommonRequest):
    takes_model_defaults: ClassVar[bool] = False  # a trainer must get the distribution that it asked for

    max_tokens: AtLeastOne | None = optional("All that fits if unset.")
    logprobs: Count | None = optional("Report logprobs, with this many alternatives.")

    def to_request(self, settings: RouterSettings, info: FleetInfo) -> Request:
        return self._request(settings, info, self.max_tokens, checked_top_n("logprobs", self.logprobs, settings))


class TokensRequest(Body):
    token_ids: Items[Count] = Field(description="The prompt, taken as it is.")
    sampling_params: SamplingParams = Field(default_factory=SamplingParams, description="As in a completion.")
    model: str | None = optional("An adapter's name, or the model's.")
    request_id: str | None = Field(default=None, max_length=256, description="Repeated in the answer.")
    stream: bool | None = optional("Answer with server-sent events.")
    stream_options: StreamOptions | None = optional("For `stream`.")
    features: None = Field(default=None, description="Refused: send images to a route that takes text.")
    cache_salt: str | None = optional("As in a completion.")
    priority: Ignored = None


class TokensAnswer(TypedDict):
    request_id: str
    system_fingerprint: str
    seed: int | None
    choices: Iterable[ChoiceDetails]
    prompt_logprobs: NotRequired[PromptLogprobs]
    usage: NotRequired[Usage]


async def generate(exchange: Exchange, body: TokensRequest, starter: Starter) -> web.StreamResponse:
    ticket, given = exchange.ticket, body.sampling_params
    name_ignored(exchange, [*given.ignored(), *["priority"] * bool(body.priority)])
    request = replace(
        given.to_request(exchange.settings, exchange.info),
        prompt=tuple(body.token_ids),
        model=body.model or given.model,
        cache_salt=body.cache_salt or given.cache_salt,
    )
    generations = await starter.start(ticket, [request])
    scores = Logprobs(exchange.tokenizer, given.logprobs or 0, named_by_id=True)
    head = {"request_id": body.request_id or ticket.id, "system_fingerprint": ticket.fingerprint, "seed": ticket.seed}
    scored = {}  # goes into the answer, or its first chunk
    if given.prompt_logprobs is not None:
        scored["prompt_logprobs"] = scores.of_prompt(generations[0], given.prompt_logprobs)

    def choice(
        index: int, tokens: Iterable[DecodedToken], again: Iterable[DecodedToken], reason: FinishReason | None
    ) -> ChoiceDetails:
        details: ChoiceDetails = {
            "index": index,
            "token_ids": (token.id for token in tokens),
            "logprobs": None if given.logprobs is None else {"content": map(scores.with_bytes, again)},
            "finish_reason": FINISH_REASONS[reason],
        }
        if reason:
            details["seed"] = generations[index].seed
        return details

    if not body.stream:
        await ticket.finished()
        choices = (
            choice(each.index, each.tokens(), each.tokens(with_top=True), each.finish_reason) for each in generations
        )
        whole = {**head, "choices": choices, "usage": usage(generations), **scored}
        return await exchange.answer(whole, answer_headers(exchange, generations))

    async def rounds() -> AsyncGenerator[Iterable[bytes], None]:
        async for ready in ticket.stream():
            for index, tokens in ready:
                yield sse.frame_parts(
                    {**head, "choices": [choice(index, tokens, tokens, tokens[-1].finish_reason)], **scored}
                )
                scored.clear()
        with_usage = body.stream_options and body.stream_options.include_usage
        yield [
            *([sse.frame({**head, "choices": [], "usage": usage(generations)})] if with_usage else []),
            sse.DONE,
        ]

    return await exchange.stream(rounds(), stream_headers(exchange, generations))


ROUTE = Route(
    "POST",
    "/inference/v1/generate",
    generate,
    "Continue token ids with token ids, as vLLM's API does",
    body=TokensRequest,
    response=TokensAnswer,
    events=TokensAnswer,
    example={"token_ids": [1, 2, 3], "sampling_params": {"max_tokens": 20, "logprobs": 0}},
    error_shape=OPENAI_ERRORS,
    generates=True,
)
