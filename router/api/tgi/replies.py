"""TGI's response bodies. They are dicts, typed here for the checker and the OpenAPI document."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NotRequired

from typing_extensions import TypedDict

from lockstep.router.api.tgi.bodies import Parameters
from lockstep.router.http import sse
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.request import DecodedToken, FinishReason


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
    response: GenerateResponse = {"generated_text": prefix + best.text()}
    if parameters.details or parameters.decoder_input_details:
        details: Details = {**_details(best, parameters)}
        if others:
            details["best_of_sequences"] = (
                {"generated_text": prefix + other.text(), **_details(other, parameters)} for other in others
            )
        response["details"] = details
    return response


def frames(generation: Generation, tokens: list[DecodedToken], parameters: Parameters, prefix: str) -> Iterator[bytes]:
    """For the tokens that were read last."""
    for index, token in enumerate(tokens, generation.read_tokens - len(tokens) + 1):
        event: StreamResponse = {"index": index, "token": _token(token), "generated_text": None, "details": None}
        if token.top:
            event["top_tokens"] = [_token(each) for each in token.top]
        if token.finish_reason is not None:
            event["generated_text"] = prefix + generation.text()
            if parameters.details:
                event["details"] = {
                    "finish_reason": token.finish_reason,
                    "generated_tokens": index,
                    "seed": generation.seed,
                    "input_length": len(generation.job.prompt),
                }
        yield sse.frame(event)


def _details(generation: Generation, parameters: Parameters) -> SequenceDetails:
    assert generation.finish_reason is not None
    details: SequenceDetails = {
        "finish_reason": generation.finish_reason,
        "generated_tokens": generation.generated_tokens,
        "seed": generation.seed,
        "prefill": ({"id": each.id, "text": each.text, "logprob": each.logprob} for each in generation.prompt_tokens()),
        "tokens": map(_token, generation.tokens()),
    }
    if parameters.top_n_tokens:
        details["top_tokens"] = ([_token(each) for each in token.top] for token in generation.tokens(with_top=True))
    return details


def _token(token: DecodedToken) -> Token:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
