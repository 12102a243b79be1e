"""A typed client for Lockstep's gRPC service, sync and async. It needs only grpcio and protobuf.

    with Client("localhost:50051") as client:
        print(client.generate("Once upon a time", max_new_tokens=20).text)

Replies are the messages of lockstep.proto. A failed call raises `grpc.RpcError`, with `code()` and `details()`.
"""

import json
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, Concatenate, Literal, NotRequired, ParamSpec, Self, TypedDict, TypeVar, Unpack, cast

import grpc

from lockstep.proto import lockstep_pb2 as pb
from lockstep.proto.lockstep_pb2_grpc import PoolingStub, TextGenerationStub

__all__ = ["AsyncClient", "Chat", "Client", "Input", "InputOptions", "Message", "Parameters", "Prompt"]

# A long prompt's scores, with their alternatives, outgrow gRPC's default of 4 MB.
_CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]

_Arguments = ParamSpec("_Arguments")
_Reply = TypeVar("_Reply")


class Message(TypedDict):
    role: str
    content: str | Sequence[str | bytes]  # bytes are an image's file
    reasoning: NotRequired[str]


@dataclass(frozen=True)
class Chat:
    """A prompt for the model's chat template to render."""

    messages: Sequence[Message]
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    reasoning_budget: int | None = None
    separate_reasoning: bool | None = None
    template_date: str | None = None  # YYYY-MM-DD


Prompt = str | Chat | Sequence[int]
Input = str | tuple[str, str] | Sequence[int]  # to embed or score: a text, a pair of texts, or token ids


class InputOptions(TypedDict, total=False):
    """The fields of lockstep.proto's `InputOptions`."""

    prompt_name: str
    instruction: str
    truncate: bool
    truncation_side: Literal["left", "right"]
    model: str
    cache_salt: str


class Parameters(TypedDict, total=False):
    """The fields of lockstep.proto's `Parameters`. With none, decoding is greedy."""

    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    typical_p: float
    seed: int
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    logit_bias: Mapping[int, float]
    stop: list[str]
    ignore_eos: bool
    truncate: int
    top_n_tokens: int
    prompt_logprobs: bool
    regex: str
    json_schema: str
    min_p: float
    min_tokens: int
    adapter_id: str
    cache_salt: str


class Client:
    """`target` is `host:port` or `unix:///path`. Every `timeout` is in seconds, for the whole call."""

    def __init__(self, target: str, *, api_key: str | None = None) -> None:
        self._channel = grpc.insecure_channel(target, _CHANNEL_OPTIONS)
        self._stub, self._pooling = TextGenerationStub(self._channel), PoolingStub(self._channel)
        self._metadata = _metadata(api_key)

    def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Yields tokens as they come. Closing the generator ends the generation."""
        call = self._stub.Generate(_generate_request(prompt, parameters), timeout=timeout, metadata=self._metadata)
        try:
            yield from call
        finally:
            call.cancel()

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> pb.GenerateResponse:
        """The whole answer in one message."""
        return _join(self.stream(prompt, timeout=timeout, **parameters))

    def embed(
        self,
        inputs: str | Iterable[Input],
        *,
        dimensions: int | None = None,
        normalize: bool | None = None,
        timeout: float | None = None,
        **options: Unpack[InputOptions],
    ) -> pb.VectorsResponse:
        """A vector for each input. A bare string is one input."""
        request = pb.EmbedRequest(**_pooled(inputs, options), dimensions=dimensions, normalize=normalize)
        return self._pooling.Embed(request, timeout=timeout, metadata=self._metadata)

    def score(
        self,
        inputs: str | Iterable[Input],
        *,
        raw_scores: bool = False,
        timeout: float | None = None,
        **options: Unpack[InputOptions],
    ) -> pb.VectorsResponse:
        """For each input, a score for each label. To rerank, give `(query, document)` for each document."""
        request = pb.ScoreRequest(**_pooled(inputs, options), raw_scores=raw_scores)
        return self._pooling.Score(request, timeout=timeout, metadata=self._metadata)

    def tokenize(self, prompt: str | Chat, *, timeout: float | None = None) -> pb.TokenizeResponse:
        return self._stub.Tokenize(pb.TokenizeRequest(prompt=_prompt(prompt)), timeout=timeout, metadata=self._metadata)

    def info(self, *, timeout: float | None = None) -> pb.InfoResponse:
        return self._stub.Info(pb.InfoRequest(), timeout=timeout, metadata=self._metadata)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _awaited(
    method: Callable[Concatenate[Client, _Arguments], _Reply],
) -> Callable[Concatenate["AsyncClient", _Arguments], Coroutine[Any, Any, _Reply]]:
    """A method that only calls a stub. On an asyncio channel, the stub gives an awaitable of the same reply."""

    @wraps(method)
    async def call(self: Any, /, *arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Reply:
        return await cast(Awaitable[_Reply], method(self, *arguments, **options))

    return call


class AsyncClient:
    """`Client` for asyncio. Make it on the event loop that will use it."""

    def __init__(self, target: str, *, api_key: str | None = None) -> None:
        self._channel = grpc.aio.insecure_channel(target, _CHANNEL_OPTIONS)
        self._stub, self._pooling = TextGenerationStub(self._channel), PoolingStub(self._channel)
        self._metadata = _metadata(api_key)

    async def stream(
        self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> AsyncGenerator[pb.GenerateResponse, None]:
        """Yields tokens as they come. Closing the generator, or cancelling its task, ends the generation."""
        call = self._stub.Generate(_generate_request(prompt, parameters), timeout=timeout, metadata=self._metadata)
        try:
            async for response in call:
                yield response
        finally:
            call.cancel()

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **parameters: Unpack[Parameters]
    ) -> pb.GenerateResponse:
        """The whole answer in one message."""
        return _join([response async for response in self.stream(prompt, timeout=timeout, **parameters)])

    embed = _awaited(Client.embed)
    score = _awaited(Client.score)
    tokenize = _awaited(Client.tokenize)
    info = _awaited(Client.info)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    return () if api_key is None else (("authorization", f"Bearer {api_key}"),)


def _prompt(prompt: Prompt) -> pb.Prompt:
    if isinstance(prompt, str):
        return pb.Prompt(text=prompt)
    if isinstance(prompt, Chat):
        chat = pb.Chat(
            messages=map(_message, prompt.messages),
            template_kwargs_json=json.dumps(dict(prompt.template_kwargs)),
            reasoning_effort=prompt.reasoning_effort,
            reasoning_budget=prompt.reasoning_budget,
            separate_reasoning=prompt.separate_reasoning,
            template_date=prompt.template_date,
        )
        return pb.Prompt(chat=chat)
    return pb.Prompt(token_ids=pb.TokenIds(ids=prompt))


def _message(message: Message) -> pb.Message:
    fields: dict[str, Any] = {**message}
    if not isinstance(fields.get("content"), str | None):
        parts = fields.pop("content")
        fields["parts"] = [pb.Part(text=part) if isinstance(part, str) else pb.Part(image=part) for part in parts]
    return pb.Message(**fields)


def _pooled(inputs: str | Iterable[Input], options: InputOptions) -> dict[str, Any]:
    return {
        "inputs": map(_input, [inputs] if isinstance(inputs, str) else inputs),
        "options": pb.InputOptions(**options),
    }


def _input(given: Any) -> pb.Input:
    match given:
        case str():
            return pb.Input(text=given)
        case [str(first), str(second)]:
            return pb.Input(pair=pb.Pair(first=first, second=second))
    return pb.Input(token_ids=pb.TokenIds(ids=given))


def _generate_request(prompt: Prompt, parameters: Parameters) -> pb.GenerateRequest:
    # protobuf would take a bare string for a list of its characters, and keep only the last of two grammars.
    if isinstance(parameters.get("stop"), str):
        raise TypeError("`stop` must be a list of strings")
    if "regex" in parameters and "json_schema" in parameters:
        raise TypeError("give `regex` or `json_schema`, not both")
    return pb.GenerateRequest(prompt=_prompt(prompt), parameters=pb.Parameters(**parameters))


def _join(responses: Iterable[pb.GenerateResponse]) -> pb.GenerateResponse:
    whole, texts, thoughts = pb.GenerateResponse(), [], []
    for response in responses:
        whole.MergeFrom(response)
        texts.append(response.text)
        thoughts.append(response.reasoning)
    whole.text, whole.reasoning = "".join(texts), "".join(thoughts)
    return whole
