"""The fields that choose tokens. Every HTTP API but TGI's takes them, so one seed gives one answer through each."""

from datetime import date
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from lockstep.proto.sampling import MAX_LOGIT_BIASES, Sampling
from lockstep.proto.settings import RouterSettings
from lockstep.router.api.common.screening import ScreenedBody
from lockstep.router.errors import InvalidRequest
from lockstep.router.http.bodies import JsonObject, in_range, optional
from lockstep.router.requests.request import Request

Count = Annotated[int, Field(ge=0, lt=2**31)]
AtLeastOne = Annotated[Count, Field(ge=1)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
TokenIdText = Annotated[str, StringConstraints(pattern=r"^[0-9]{1,9}$")]
Day = Annotated[date, BeforeValidator(lambda day: date.fromisoformat(day) if isinstance(day, str) else day)]


class SamplingFields(ScreenedBody):
    # Fields that would change the answer on another server, each with its remedy.
    refused: ClassVar[dict[str, str]] = {
        "chat_template": "a request cannot replace the template; launch with --chat-template",
        "moderation": "no moderation model is served",
        "use_beam_search": "sample several answers with `n` or `best_of`",
        "lora_path": "name a loaded adapter in `model`",
        **dict.fromkeys(("logits_processors", "custom_logit_processor"), "use `logit_bias` or a structured output"),
        **dict.fromkeys(
            ("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a", "no_repeat_ngram_size"),
            "use `top_p`, `min_p` or the penalties",
        ),
    }
    takes_model_defaults: ClassVar[bool] = True  # those of generation_config.json

    model: str | None = optional("A name from /v1/models. Any will do without adapters or --served-model-name.")
    temperature: Annotated[float, in_range("temperature")] | None = optional("1 if unset; 0 is greedy.")
    top_p: Annotated[float, Field(ge=0, le=1)] | None = optional("Keep the likeliest tokens, up to this mass.")
    top_k: Annotated[int, Field(ge=-1)] | None = optional("Keep this many of the likeliest tokens; 0 and -1 are off.")
    typical_p: Annotated[float, in_range("typical_p")] | None = optional("Keep the most typical, up to this mass.")
    min_p: Annotated[float, in_range("min_p")] | None = optional("Of the likeliest token's probability.")
    min_tokens: Annotated[int, in_range("min_tokens")] | None = optional("No EOS or stop before this many.")
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = optional("Drawn if unset; the reply has it.")
    frequency_penalty: Annotated[float, in_range("count_penalty")] | None = optional("For each time in the output.")
    presence_penalty: Annotated[float, in_range("presence_penalty")] | None = optional("Once, if in the output.")
    repetition_penalty: Annotated[float, in_range("repetition_penalty")] | None = optional("Over prompt and output.")
    logit_bias: dict[TokenIdText, Annotated[float, Field(ge=-100, le=100)]] | None = optional("Added, by token id.")
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] | None = optional(
        "With processed_logprobs, they are those that were sampled from: after temperature, penalties and filters."
    )
    ignore_eos: bool | None = optional("Generate past the end-of-text token.")
    return_proof: bool | None = optional("Adds `lockstep`: the token ids, logprobs, seeds, date and release.")
    stream: bool | None = optional("Answer with server-sent events.")
    cache_salt: str | None = optional("Only requests with the same salt and credentials share cached prefixes.")

    @model_validator(mode="before")
    @classmethod
    def _read_biases(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        biases = data.get("logit_bias")
        if biases == []:  # TGI's schema has a list here
            return {**data, "logit_bias": None}
        if isinstance(biases, list) or (isinstance(biases, dict) and len(biases) > MAX_LOGIT_BIASES):
            raise ValueError(f"`logit_bias` must be an object that maps at most {MAX_LOGIT_BIASES} token ids to biases")
        return data

    def _sampled(self, settings: RouterSettings, max_tokens: int | None, top_n: int = 0) -> Request:
        defaults = settings.sampling_defaults if self.takes_model_defaults else {}

        def value(name: str, neutral: float) -> Any:
            return defaults.get(name, neutral) if (given := getattr(self, name)) is None else given

        top_p = value("top_p", 1.0)
        sampling = Sampling(
            temperature=value("temperature", 1.0) if top_p else 0.0,
            top_k=max(value("top_k", 0), 0),
            top_p=top_p or 1.0,
            typical_p=value("typical_p", 1.0),
            min_p=value("min_p", 0.0),
            repetition_penalty=value("repetition_penalty", 1.0),
            count_penalty=self.frequency_penalty or 0.0,
            presence_penalty=self.presence_penalty or 0.0,
            logit_bias=tuple(sorted({int(token): bias for token, bias in (self.logit_bias or {}).items()}.items())),
            min_tokens=self.min_tokens or 0,
            top_n=top_n,
            raw_logprobs=(self.logprobs_mode or settings.logprobs_mode) != "processed_logprobs",
        )
        return Request(
            model=self.model,
            cache_salt=self.cache_salt,
            max_new_tokens=max_tokens,
            sampling=sampling,
            seed=self.seed,
            return_proof=bool(self.return_proof),
            keep_stop_text=False,
            ignore_eos=bool(self.ignore_eos),
        )


class ChatFields(SamplingFields):
    separate_reasoning: bool | None = optional("If false, the thought stays in the text, with its tags.")
    chat_template_kwargs: JsonObject | None = optional("Variables for the chat template, such as `enable_thinking`.")
    template_date: Day | None = optional("What the template takes for today, as YYYY-MM-DD. If unset, the day in UTC.")


def checked_top_n(field: str, count: int | None, settings: RouterSettings) -> int:
    if count is not None and count > settings.max_top_n_tokens:
        raise InvalidRequest(f"`{field}` must be <= {settings.max_top_n_tokens} (--max-top-n-tokens). Given: {count}")
    return count or 0
