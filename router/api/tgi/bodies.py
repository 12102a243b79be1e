"""TGI's request bodies, and how they translate. Limits that depend on flags or the model are admission's to check."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field

from lockstep.proto.sampling import Sampling
from lockstep.router.api.common.formats import ResponseFormat
from lockstep.router.api.common.images import read_markdown
from lockstep.router.errors import InvalidRequest
from lockstep.router.http.bodies import Body, Items, in_range, optional
from lockstep.router.http.routes import Exchange
from lockstep.router.requests.request import Request

AtLeastOne = Annotated[int, Field(ge=1)]
Count = Annotated[int, Field(ge=0)]


class Parameters(Body):
    do_sample: bool = Field(
        default=False, description="Sampling is also on when a temperature, top-k, top-p or typical-p acts."
    )
    temperature: Annotated[float, Field(gt=0)] | None = optional("Divides the logits.")
    top_k: AtLeastOne | None = optional("Keep this many of the likeliest tokens.")
    top_p: Annotated[float, in_range("top_p")] | None = optional("Keep the likeliest tokens, up to this mass.")
    typical_p: Annotated[float, in_range("typical_p")] | None = optional("Keep the most typical, up to this mass.")
    repetition_penalty: Annotated[float, in_range("repetition_penalty")] | None = optional("Over prompt and output.")
    frequency_penalty: Annotated[float, in_range("frequency_penalty")] | None = optional("Times a token's share.")
    min_p: Annotated[float, in_range("min_p")] | None = optional("Of the likeliest token's probability.")
    min_tokens: Annotated[int, in_range("min_tokens")] | None = optional("No EOS or stop before this many.")
    watermark: bool = Field(default=False, description="Favour a green list of tokens, as --watermark-gamma sets it.")
    seed: Annotated[int, Field(ge=0, lt=2**64)] | None = optional("Random if unset.")
    best_of: Count | None = optional("Return the likeliest of this many samples.")
    max_new_tokens: AtLeastOne | None = optional("All that fits if unset.")
    stop: Items[str] = Field(default=[], description="The text ends with the first of these.")
    truncate: AtLeastOne | None = optional("Keep this many of the prompt's last tokens.")
    grammar: ResponseFormat | None = optional("A regex or a JSON schema that the text must match.")
    return_full_text: bool | None = optional("Start `generated_text` with the prompt.")
    details: bool = Field(default=False, description="Report the tokens, their logprobs and why the text ended.")
    decoder_input_details: bool = Field(default=False, description="Report the prompt's logprobs. Implies `details`.")
    top_n_tokens: Count | None = optional("Report this many alternatives with each token.")
    adapter_id: str | None = optional("The LoRA adapter to use, by its name.")
    cache_salt: str | None = optional("Only requests with the same salt and credentials share cached prefixes.")

    @property
    def samples(self) -> bool:
        processors = (self.temperature, self.top_p, self.typical_p)
        return self.do_sample or self.top_k is not None or any(value not in (None, 1) for value in processors)


class GenerateRequest(Body):
    inputs: Annotated[
        str, Field(min_length=1, description="The prompt. An image is `![](URL)`, for a model that reads them.")
    ]
    parameters: Parameters = Field(
        default_factory=lambda: Parameters(do_sample=True),
        description="As in TGI, leaving this out samples, and `{}` is greedy.",
    )
    cache_salt: str | None = optional("As `parameters.cache_salt`.")
    return_proof: bool | None = optional("Adds `lockstep`: the token ids, logprobs, seeds and release.")

    @property
    def prefix(self) -> str:
        """What `generated_text` starts with."""
        return self.inputs if self.parameters.return_full_text else ""

    def with_inputs(self, exchange: Exchange, request: Request, field: str = "inputs") -> Request:
        return read_markdown(
            replace(request, prompt=self.inputs), field, exchange.settings.images, exchange.ticket.hold
        )

    def to_request(self, exchange: Exchange, streamed: bool = False, field: str = "inputs") -> Request:
        given = self.parameters
        if streamed and given.decoder_input_details:
            raise InvalidRequest("`decoder_input_details` == true is not supported when streaming tokens")
        sampling = Sampling(
            temperature=(given.temperature or 1.0) if given.samples else 0.0,
            top_k=given.top_k or 0,
            top_p=given.top_p or 1.0,
            typical_p=given.typical_p or 1.0,
            repetition_penalty=given.repetition_penalty or 1.0,
            frequency_penalty=given.frequency_penalty or 0.0,
            min_p=given.min_p or 0.0,
            min_tokens=given.min_tokens or 0,
            top_n=given.top_n_tokens or 0,
        )
        request = Request(
            adapter_id=given.adapter_id,
            cache_salt=given.cache_salt or self.cache_salt,
            choices=self._candidates(exchange.settings.max_best_of, streamed),
            truncate=given.truncate,
            max_new_tokens=given.max_new_tokens,
            sampling=sampling,
            seed=given.seed,
            return_proof=bool(self.return_proof),
            watermark=given.watermark,
            stop=tuple(given.stop),
            grammar=given.grammar.grammar() if given.grammar else None,
            prompt_logprobs=given.decoder_input_details,
        )
        return self.with_inputs(exchange, request, field)

    def _candidates(self, max_best_of: int, streamed: bool) -> int:
        best_of = self.parameters.best_of or 1
        if best_of == 1:
            return 1
        if best_of > max_best_of:
            raise InvalidRequest(f"`best_of` must be > 0 and <= {max_best_of}. Given: {best_of}")
        if streamed:
            raise InvalidRequest("`best_of` != 1 is not supported when streaming tokens")
        if not self.parameters.samples:
            raise InvalidRequest("you must use sampling when `best_of` is > 1")
        if self.parameters.seed is not None and not self.return_proof:  # TGI's rule, but a replay needs a seed
            raise InvalidRequest("`seed` must not be set when `best_of` > 1")
        return best_of


class CompatGenerateRequest(GenerateRequest):
    stream: bool = Field(default=False, description="Answer as /generate_stream does.")
