"""TGI's response bodies. They are plain dicts, typed here for the checker and the OpenAPI document."""

from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import NotRequired

from typing_extensions import TypedDict

from lockstep.router import request
from lockstep.router.api import sse
from lockstep.router.api.native.models import Parameters
from lockstep.router.generation import Generation
from lockstep.router.request import FinishReason, Output


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class Token(PrefillToken):
    special: bool


class SequenceDetails(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: NotRequired[list[list[Token]]]


class BestOfSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: NotRequired[list[BestOfSequence]]


class GenerateResponse(TypedDict):
    generated_text: str
    details: NotRequired[Details]


class StreamDetails(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    input_length: int


class StreamResponse(TypedDict):
    index: int
    token: Token
    top_tokens: NotRequired[list[Token]]
    generated_text: str | None
    details: StreamDetails | None


@dataclass(frozen=True)
class Candidate:
    generation: Generation
    outputs: Sequence[Output]

    @property
    def text(self) -> str:
        return "".join([output.text for output in self.outputs])

    @property
    def mean_logprob(self) -> float:
        return sum(output.token.logprob or 0.0 for output in self.outputs) / len(self.outputs)


async def ranked(generations: Sequence[Generation]) -> list[Candidate]:
    """Waits for them all. The likeliest comes first."""
    candidates = [Candidate(generation, await generation.collect()) for generation in generations]
    return sorted(candidates, key=lambda candidate: -candidate.mean_logprob)


def whole(candidates: Sequence[Candidate], parameters: Parameters, prefix: str) -> GenerateResponse:
    best, *others = candidates
    response: GenerateResponse = {"generated_text": prefix + best.text}
    if parameters.details or parameters.decoder_input_details:
        details: Details = {**_details(best, parameters)}
        if others:
            details["best_of_sequences"] = [
                {"generated_text": prefix + other.text, **_details(other, parameters)} for other in others
            ]
        response["details"] = details
    return response


async def frames(generation: Generation, parameters: Parameters, prefix: str) -> AsyncGenerator[bytes, None]:
    index, texts = 0, [prefix]
    async for outputs in generation:
        batch = []
        for output in outputs:
            index += 1
            texts.append(output.text)
            token = output.token
            event: StreamResponse = {"index": index, "token": _token(token), "generated_text": None, "details": None}
            if token.top:
                event["top_tokens"] = [_token(each) for each in token.top]
            if output.finish_reason is not None:
                event["generated_text"] = "".join(texts)
                if parameters.details:
                    event["details"] = {
                        "finish_reason": output.finish_reason,
                        "generated_tokens": index,
                        "seed": generation.seed,
                        "input_length": len(generation.prompt_ids),
                    }
            batch.append(sse.frame(event))
        yield b"".join(batch)


def _details(candidate: Candidate, parameters: Parameters) -> SequenceDetails:
    generation, outputs = candidate.generation, candidate.outputs
    finish_reason = outputs[-1].finish_reason
    assert finish_reason is not None
    prompt = generation.prompt_tokens
    details: SequenceDetails = {
        "finish_reason": finish_reason,
        "generated_tokens": len(outputs),
        "seed": generation.seed,
        "prefill": [{"id": token.id, "text": token.text, "logprob": token.logprob} for token in prompt],
        "tokens": [_token(output.token) for output in outputs],
    }
    if parameters.top_n_tokens:
        details["top_tokens"] = [[_token(each) for each in output.token.top] for output in outputs]
    return details


def _token(token: request.Token) -> Token:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
