"""The fields that chat, completions and vLLM's token route share, beyond sampling and formats."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from lockstep.proto.settings import RouterSettings
from lockstep.router.api.common.formats import FormatFields
from lockstep.router.api.common.sampling import Count, SamplingFields
from lockstep.router.api.common.screening import Ignored
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.http.bodies import Body, Items, optional
from lockstep.router.limits import MAX_BAD_WORD_CHARS, MAX_BAD_WORDS, MAX_CHOICES, MAX_LOOP_TOKENS
from lockstep.router.requests.request import Loop, Request

CountOrAll = Annotated[int, Field(ge=-1)]
BadWords = Annotated[Items[Annotated[str, Field(max_length=MAX_BAD_WORD_CHARS)]], Field(max_length=MAX_BAD_WORDS)]


class StreamOptions(Body):
    include_usage: bool | None = optional("End with a chunk that has the usage and no choices.")
    continuous_usage_stats: bool | None = optional("With that, every chunk has its choice's usage so far.")


class RepetitionDetection(Body):
    max_pattern_size: Count | None = optional(f"In tokens, and {MAX_LOOP_TOKENS} at most; 0 is off.")
    min_pattern_size: Count | None = optional("In tokens; 1 if unset.")
    min_count: Count | None = optional("How many times in a row the pattern must come; at least 2.")

    def loop(self) -> Loop | None:
        sizes = range(self.min_pattern_size or 1, min(self.max_pattern_size or 0, MAX_LOOP_TOKENS) + 1)
        return Loop(sizes, max(self.min_count or 0, 2)) if sizes else None


class CommonRequest(FormatFields, SamplingFields):
    refused: ClassVar[dict[str, str]] = {
        **SamplingFields.refused,
        "functions": "use `tools`",
        "audio": "this server generates only text",
        "web_search_options": "offer a search function in `tools`, and run it yourself",
        "prompt_embeds": "send text or token ids",
        "logprob_token_ids": "ask for top logprobs, or score a prompt that ends in the token",
        **dict.fromkeys(("grammar", "ebnf"), "use `structured_outputs.grammar`"),
        "regex": "use `structured_outputs.regex`",
    }

    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = optional("Choices. Each reports its own seed.")
    stop: str | Items[str] | None = optional("The text ends before the first of these.")
    stop_token_ids: Items[Count] | None = optional("Each ends the text, as the end-of-text token does.")
    include_stop_str_in_output: bool | None = optional("Keep the stop string, or the stop token, in the text.")
    repetition_detection: RepetitionDetection | None = optional("End a text that repeats a pattern of tokens.")
    allowed_token_ids: Items[Count] | None = optional("Generate only these.")
    bad_words: BadWords | None = optional("The token that would complete one of these is never generated.")
    watermarking: bool | None = optional("As `watermark` on the native routes.")
    truncate_prompt_tokens: CountOrAll | None = optional("Keep this many of the prompt's tokens; -1 is all that fit.")
    truncation_side: Literal["left", "right"] | None = optional("The side that is cut off; `left` if unset.")
    add_special_tokens: bool | None = optional("Add the tokenizer's BOS. If unset, completions do and chat does not.")
    skip_special_tokens: bool | None = optional("If false, the text has the special tokens too, bar end-of-text.")
    prompt_logprobs: CountOrAll | None = optional("Score the prompt, with up to this many alternatives.")
    return_token_ids: bool | None = optional("Adds `token_ids` to each choice, and `prompt_token_ids`.")
    return_tokens_as_token_ids: bool | None = optional("Logprobs name a token as `token_id:42`.")
    stream_options: StreamOptions | None = optional("For `stream`.")

    priority: Ignored = None

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _has_no_tags(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("structural_tag"):
            raise ValueError("`structural_tag` is not supported: use `tools`, or a `grammar`")
        return value

    @field_validator("prompt_logprobs")
    @classmethod
    def _all_as_many(cls, count: int | None) -> int | None:
        return 2**31 if count == -1 else count

    @property
    def include_usage(self) -> bool:
        return bool(self.stream_options and self.stream_options.include_usage)

    @property
    def continuous_usage(self) -> bool:
        return self.include_usage and bool(self.stream_options and self.stream_options.continuous_usage_stats)

    def _request(self, settings: RouterSettings, info: FleetInfo, max_tokens: int | None, top_n: int) -> Request:
        return replace(
            self._sampled(settings, max_tokens, max(top_n, min(self.prompt_logprobs or 0, settings.max_top_n_tokens))),
            choices=self.n or 1,
            add_special_tokens=self.add_special_tokens is not False,
            truncate=self._truncate(info, max_tokens),
            truncate_end=self.truncation_side == "right",
            watermark=bool(self.watermarking),
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ())),
            stop_ids=frozenset(token for token in self.stop_token_ids or () if token < info.vocab_size),
            stop_loop=self.repetition_detection.loop() if self.repetition_detection else None,
            show_stop=bool(self.include_stop_str_in_output),
            keep_special_text=self.skip_special_tokens is False,
            grammar=self.grammar(),
            allowed_ids=tuple(self.allowed_token_ids or ()),
            bad_words=tuple(self.bad_words or ()),
            prompt_logprobs=self.prompt_logprobs is not None,
        )

    def _truncate(self, limits: FleetInfo, max_tokens: int | None) -> int | None:
        if not self.truncate_prompt_tokens:
            return None
        if self.truncate_prompt_tokens > 0:
            return min(self.truncate_prompt_tokens, limits.max_input_tokens)
        room = limits.max_total_tokens - (max_tokens or 1)
        return min(room, limits.max_input_tokens) if room > 0 else None
