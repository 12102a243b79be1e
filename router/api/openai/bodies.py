"""The request bodies, in every form that OpenAI's and TGI's clients send, and how they translate. Null means unset."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import AfterValidator, AliasChoices, Field, StringConstraints, model_validator

from lockstep.proto.sampling import MAX_LOGIT_BIASES, Sampling
from lockstep.proto.settings import RouterSettings
from lockstep.router.chat.conversation import Conversation
from lockstep.router.chat.tools import ChatMessage, OfferedTool
from lockstep.router.errors import HttpError, InvalidRequest, RequestError
from lockstep.router.http.bodies import Body, Items, in_range, parse_json
from lockstep.router.limits import MAX_CHOICES, MAX_MESSAGES, MAX_TOOLS
from lockstep.router.requests.request import Request
from lockstep.router.text.grammar import Grammar

JsonObject = dict[str, Any]
Count = Annotated[int, Field(ge=0, lt=2**31)]
TokenIdText = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}$")]
Name = Annotated[str, Field(min_length=1, max_length=256)]


class NamedSchema(Body):
    json_schema: JsonObject = Field(alias="schema")


class ResponseFormat(Body):
    """OpenAI's `text`, `json_object` and `json_schema`, and TGI's `{type, value}`."""

    type: Literal["text", "json_object", "json_schema", "json", "regex"]
    json_schema: NamedSchema | None = None
    value: str | JsonObject | None = None

    @model_validator(mode="after")
    def _has_its_source(self) -> Self:
        if self.type == "regex" and not isinstance(self.value, str):
            raise ValueError("type `regex` needs the pattern as a string in `value`")
        if self.type == "json_schema" and self.json_schema is None and self.value is None:
            raise ValueError("type `json_schema` needs `json_schema.schema`")
        return self

    def grammar(self) -> Grammar | None:
        if self.type == "text":
            return None
        source = self.value
        if self.type == "json_schema" and isinstance(source, dict):
            source = source.get("schema", source)
        if source is None:
            source = self.json_schema.json_schema if self.json_schema else {"type": "object"}
        kind: Literal["regex", "json_schema"] = "regex" if self.type == "regex" else "json_schema"
        return Grammar(kind, source if isinstance(source, str) else json.dumps(source))


class StreamOptions(Body):
    include_usage: bool | None = None


class CommonRequest(Body):
    # Other servers act on these, so ignoring them would quietly give another answer than the client asked for.
    refused: ClassVar[dict[str, str]] = {
        "functions": "use `tools`",
        "audio": "this server generates only text",
        "guided_json": "use `response_format`",
        "guided_regex": "use `response_format`",
        "guided_choice": "use `response_format`",
        "guided_grammar": "use `response_format`",
        "structured_outputs": "use `response_format`",
    }

    model: str | None = Field(None, description="Any name is accepted: a server has one model.")
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = Field(None, description="Choice i is seeded `seed` + i.")
    temperature: Annotated[float, in_range("temperature")] | None = Field(None, description="1 if unset; 0 is greedy.")
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = Field(None, description="0 and -1 are off.")
    typical_p: Annotated[float, in_range("typical_p")] | None = None
    min_p: Annotated[float, in_range("min_p")] | None = Field(None, description="Of the likeliest token's probability.")
    min_tokens: Annotated[int, in_range("min_tokens")] | None = Field(
        None, description="No EOS or stop before this many."
    )
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    frequency_penalty: Annotated[float, in_range("count_penalty")] | None = None
    presence_penalty: Annotated[float, in_range("presence_penalty")] | None = None
    repetition_penalty: Annotated[float, in_range("repetition_penalty")] | None = None
    logit_bias: dict[TokenIdText, Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: str | Items[str] | None = Field(None, description="The text ends before the first of these.")
    ignore_eos: bool | None = None
    response_format: ResponseFormat | None = None
    return_token_ids: bool | None = Field(None, description="Adds `token_ids` to each choice.")
    stream: bool | None = None
    stream_options: StreamOptions | None = None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        for name, remedy in cls.refused.items():
            if data.get(name):
                raise ValueError(f"`{name}` is not supported: {remedy}")
        biases = data.get("logit_bias")
        if biases == []:  # TGI's schema has a list here
            return {**data, "logit_bias": None}
        if isinstance(biases, list) or (isinstance(biases, dict) and len(biases) > MAX_LOGIT_BIASES):
            raise ValueError(f"`logit_bias` must be an object that maps at most {MAX_LOGIT_BIASES} token ids to biases")
        return data

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    def _request(self, max_tokens: int | None, top_n: int) -> Request:
        greedy = self.temperature == 0 or self.top_p == 0
        sampling = Sampling(
            temperature=0.0 if greedy else self.temperature or 1.0,
            top_k=max(self.top_k or 0, 0),
            top_p=self.top_p or 1.0,
            typical_p=self.typical_p or 1.0,
            repetition_penalty=self.repetition_penalty or 1.0,
            count_penalty=self.frequency_penalty or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            logit_bias=tuple(sorted({int(token): bias for token, bias in (self.logit_bias or {}).items()}.items())),
            min_p=self.min_p or 0.0,
            min_tokens=self.min_tokens or 0,
            top_n=top_n,
            raw_logprobs=True,
        )
        return Request(
            choices=self.n or 1,
            max_new_tokens=max_tokens,
            sampling=sampling,
            seed=self.seed,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ())),
            keep_stop_text=False,
            ignore_eos=bool(self.ignore_eos),
            grammar=self.response_format.grammar() if self.response_format else None,
        )


class CompletionRequest(CommonRequest):
    prompt: Annotated[str | Items[Count] | Items[str] | Items[Items[Count]], Field(union_mode="left_to_right")]
    max_tokens: Count | None = Field(None, description="All that fits if unset.")
    best_of: Annotated[int, Field(ge=1)] | None = Field(None, description="Return the `n` likeliest of this many.")
    logprobs: Count | None = Field(None, description="Report logprobs, with this many alternatives.")
    echo: bool | None = Field(None, description="Start the text, and the logprobs, with the prompt's.")
    suffix: str | None = Field(None, description="Refused.")

    def to_requests(self, settings: RouterSettings) -> list[Request]:
        """One for each prompt."""
        prompts = self._prompts(settings.max_client_batch_size)
        request = replace(
            self._request(1 if self.max_tokens == 0 else self.max_tokens, _top_n("logprobs", self.logprobs, settings)),
            choices=self._tries(settings.max_best_of),
            prompt_logprobs=bool(self.echo) and self.logprobs is not None,
            prompt_only=self.max_tokens == 0,
        )
        return [replace(request, prompt=prompt if isinstance(prompt, str) else tuple(prompt)) for prompt in prompts]

    def _prompts(self, most: int) -> list[str | list[int]]:
        if self.suffix:
            message = "Suffix is not supported: put the model's fill-in-the-middle tokens in `prompt`"
            raise HttpError(422, message, "suffix not supported")
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts = cast(list[str | list[int]], self.prompt if several else [self.prompt])
        if len(prompts) > most:
            message = f"Number of prompts exceeds the maximum allowed batch size of {most} (--max-client-batch-size)"
            raise HttpError(422, f"{message}. Given: {len(prompts)}", "batch size exceeded")
        if not all(prompts):
            raise InvalidRequest("`prompt` cannot be empty")
        return prompts

    def _tries(self, most: int) -> int:
        wanted = self.n or 1
        if self.best_of in (None, wanted):
            return wanted
        if not wanted < self.best_of <= most:
            raise InvalidRequest(
                f"`best_of` must be >= `n` ({wanted}) and <= {most} (--max-best-of). Given: {self.best_of}"
            )
        if self.stream:
            raise InvalidRequest("`best_of` above `n` is not supported when streaming")
        return self.best_of


class ContentPart(Body):
    type: str = Field(description="Only `text`: images and audio are refused.")
    text: str | None = None

    @model_validator(mode="after")
    def _is_text(self) -> Self:
        if self.type != "text":
            raise ValueError("only `text` parts are supported; images, audio and files are not served yet")
        if self.text is None:
            raise ValueError("a `text` part needs `text`")
        return self


class FunctionCall(Body):
    name: Name
    arguments: str | JsonObject | None = Field(None, validation_alias=AliasChoices("arguments", "parameters"))


class ToolCall(Body):
    id: str | int | None = None
    function: FunctionCall

    def for_template(self) -> dict[str, Any]:
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            # A call that was cut short is no JSON, and stays the text that it is.
            with suppress(RequestError):
                arguments = parse_json(arguments.encode())
        call = {"type": "function", "function": {"name": self.function.name, "arguments": arguments}}
        return call if self.id is None else {"id": str(self.id), **call}


class Message(Body):
    role: str
    content: str | Items[ContentPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | int | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError("`content` is required, except in an assistant's message")
        return self

    def for_template(self) -> ChatMessage:
        content = self.content or ""
        message: ChatMessage = {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "".join(part.text or "" for part in content),
        }
        for key in ("name", "reasoning_content", "tool_call_id"):
            if (value := getattr(self, key)) is not None:
                message[key] = str(value)
        if self.tool_calls:
            message["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return message


class Function(Body):
    name: Name
    description: str | None = None
    parameters: JsonObject | None = Field(None, validation_alias=AliasChoices("parameters", "arguments"))
    strict: bool | None = Field(None, description="Refuse a schema with keywords that cannot be enforced.")


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedToolChoice(Body):
    function: FunctionName


class ChatRequest(CommonRequest):
    # Each is translated as it is validated, so that a long conversation is in memory once.
    messages: Annotated[
        Items[Annotated[Message, AfterValidator(Message.for_template)]], Field(min_length=1, max_length=MAX_MESSAGES)
    ]
    max_tokens: Annotated[Count, Field(ge=1)] | None = Field(None, description="All that fits if unset.")
    max_completion_tokens: Annotated[Count, Field(ge=1)] | None = Field(None, description="Wins over `max_tokens`.")
    logprobs: bool | None = None
    top_logprobs: Count | None = None
    chat_template_kwargs: JsonObject | None = None
    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: str | NamedToolChoice | None = Field(None, description="`auto`, `none`, `required` or a tool's name.")
    parallel_tool_calls: bool | None = None
    tool_prompt: str | None = Field(None, description="Appended to the last message when tools are offered.")
    separate_reasoning: bool | None = Field(None, description="Moves an opening thought from `content` to `reasoning`.")

    def to_request(self, settings: RouterSettings) -> Request:
        """All but the prompt."""
        top_n = _top_n("top_logprobs", self.top_logprobs, settings)
        return self._request(self.max_completion_tokens or self.max_tokens, top_n if self.logprobs else 0)

    def to_conversation(self) -> Conversation:
        choice = self.tool_choice or "auto"
        modes = {"none": False, "auto": False, "required": True}
        offered = [] if choice == "none" else self.tools or []
        return Conversation(
            messages=cast(list[ChatMessage], self.messages),
            tools=[OfferedTool(**{**vars(tool.function), "strict": bool(tool.function.strict)}) for tool in offered],
            must_call=modes.get(choice, choice) if isinstance(choice, str) else choice.function.name,
            parallel_calls=self.parallel_tool_calls is not False,
            tool_prompt=self.tool_prompt,
            template_variables=self.chat_template_kwargs,
            separate_reasoning=bool(self.separate_reasoning),
        )


def _top_n(field: str, count: int | None, settings: RouterSettings) -> int:
    if count is not None and count > settings.max_top_n_tokens:
        raise InvalidRequest(f"`{field}` must be <= {settings.max_top_n_tokens} (--max-top-n-tokens). Given: {count}")
    return count or 0
