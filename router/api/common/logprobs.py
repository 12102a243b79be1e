"""Tokens and their logprobs, in each of the shapes that OpenAI's and vLLM's clients read."""

from collections.abc import Iterable
from dataclasses import dataclass

from typing_extensions import TypedDict

from lockstep.router.requests.generation import Generation
from lockstep.router.requests.proof import own_text
from lockstep.router.requests.request import DecodedToken
from lockstep.router.text.tokenizer import Tokenizer


class PromptLogprob(TypedDict):
    logprob: float | None
    rank: int | None
    decoded_token: str


PromptLogprobs = Iterable[dict[str, PromptLogprob] | None]  # for each position, by token id


class TopLogprob(TypedDict):
    token: str
    logprob: float | None
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: Iterable[TokenLogprob]


@dataclass(frozen=True)
class Logprobs:
    tokenizer: Tokenizer
    top_n: int  # a token has more alternatives than this if the prompt's were to have more
    named_by_id: bool = False

    def name(self, token: DecodedToken) -> str:
        return f"token_id:{token.id}" if self.named_by_id else own_text(self.tokenizer, token.id)

    def with_bytes(self, token: DecodedToken) -> TokenLogprob:
        return {**self._score(token), "top_logprobs": [self._score(other) for other in token.top[: self.top_n]]}

    def of_text(self, token: DecodedToken, part: str) -> TokenLogprob:
        """Where only a part of the token is in the text, as at a stop string, it is given as that part."""
        entry = self.with_bytes(token)
        if len(part) < len(self.tokenizer.token_text[token.id] or ""):
            entry["token"], entry["bytes"] = part, list(part.encode())
        return entry

    def by_name(self, token: DecodedToken) -> dict[str, float | None]:
        """Best first, and as at OpenAI always with the token itself. Of two ids with one text, the better stays."""
        scores: dict[str, float | None] = {}
        for each in (*token.top[: self.top_n], token):
            scores.setdefault(self.name(each), each.logprob)
        return scores

    def of_prompt(self, generation: Generation, top_n: int) -> PromptLogprobs:
        """The token itself comes first. Its rank is known only if it is among the alternatives."""
        for token in generation.prompt_tokens(with_top=True):
            ranks = {each.id: rank for rank, each in enumerate(token.top, 1)}
            scores = {
                str(each.id): PromptLogprob(logprob=each.logprob, rank=ranks.get(each.id), decoded_token=each.text)
                for each in (token, *token.top[:top_n])
            }
            yield None if token.logprob is None else scores

    def _score(self, token: DecodedToken) -> TopLogprob:
        return {
            "token": self.name(token),
            "logprob": token.logprob,
            "bytes": list(self.tokenizer.token_bytes[token.id]),
        }
