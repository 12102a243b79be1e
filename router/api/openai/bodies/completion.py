"""The body of a completion."""

from dataclasses import replace
from typing import Annotated, ClassVar, cast

from pydantic import Field

from lockstep.proto.settings import RouterSettings
from lockstep.router.api.common.options import CommonRequest
from lockstep.router.api.common.sampling import Count, checked_top_n
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.errors import HttpError, InvalidRequest
from lockstep.router.http.bodies import Items, optional
from lockstep.router.requests.request import Request


class CompletionRequest(CommonRequest):
    refused: ClassVar[dict[str, str]] = {**CommonRequest.refused, "thinking_token_budget": "it needs a chat route"}

    prompt: str | Items[Count] | Items[str] | Items[Items[Count]] = Field(
        union_mode="left_to_right", description="A text or token ids, or a list of either."
    )
    max_tokens: Count | None = optional("All that fits if unset.")
    best_of: Annotated[int, Field(ge=1)] | None = optional("Return the `n` likeliest of this many.")
    logprobs: Count | None = optional("Report logprobs, with this many alternatives.")
    echo: bool | None = optional("Start the text, and the logprobs, with the prompt's.")
    suffix: str | None = optional("Refused.")

    def to_requests(self, settings: RouterSettings, info: FleetInfo) -> list[Request]:
        """One for each prompt."""
        prompts = self._prompts(settings.max_client_batch_size)
        top_n = checked_top_n("logprobs", self.logprobs, settings)
        request = self._request(settings, info, self.max_tokens, top_n)
        request = replace(
            request,
            choices=self._tries(settings.max_best_of),
            prompt_logprobs=request.prompt_logprobs or (bool(self.echo) and self.logprobs is not None),
            kind="score" if self.max_tokens == 0 else "generate",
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
