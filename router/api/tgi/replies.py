"""TGI's response bodies. They are dicts, typed here for the checker and the OpenAPI document."""

from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import NotRequired

from typing_extensions import TypedDict

from lockstep.router.api.tgi.bodies import Parameters
from lockstep.router.http import sse
from lockstep.router.requests import request
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.request import FinishReason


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
    prefill: Iterable[PrefillToken]
    tokens: Iterable[Token]
    top_tokens: NotRequired[Iterable[list[Token]]]


class BestOfSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: NotRequired[Iterable[BestOfSequence]]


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


def whole(candidates: Sequence[Generation], parameters: Parameters, prefix: str) -> GenerateResponse:
    best, *others = candidates
    response: GenerateResponse = {"generated_text": prefix + best.transcript.text()}
    if parameters.details or parameters.decoder_input_details:
        details: Details = {**_details(best, parameters)}
        if others:
            details["best_of_sequences"] = (
                {"generated_text": prefix + other.transcript.text(), **_details(other, parameters)} for other in others
            )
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


def _details(generation: Generation, parameters: Parameters) -> SequenceDetails:
    transcript = generation.transcript
    assert transcript.finish_reason is not None
    prompt = transcript.prompt_tokens(alternatives=False)
    details: SequenceDetails = {
        "finish_reason": transcript.finish_reason,
        "generated_tokens": generation.generated_tokens,
        "seed": generation.seed,
        "prefill": ({"id": token.id, "text": token.text, "logprob": token.logprob} for token in prompt),
        "tokens": (_token(output.token) for output in transcript.outputs(alternatives=False)),
    }
    if parameters.top_n_tokens:
        details["top_tokens"] = ([_token(each) for each in output.token.top] for output in transcript.outputs())
    return details


def _token(token: request.Token) -> Token:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
