"""Tokens with their text and logprobs, packed. As Python objects they would take twenty times as much."""

from array import array

from lockstep.router.engine.messages import Row
from lockstep.router.errors import GenerationError, RequestError
from lockstep.router.requests.request import DecodedToken
from lockstep.router.text.detokenizer import Carry, Detokenizer


def token_bytes(top_n: int) -> int:
    """What a token takes here, with its id in the scheduler and the text that it releases."""
    return 32 + (8 + 8 * top_n if top_n else 0)


class Transcript:
    """A prompt or an output. Each token is detokenized as it is appended, and can then be read any number of times."""

    def __init__(self, detokenizer: Detokenizer, top_n: int) -> None:
        self.ids = array("i")
        self.logprobs = array("f")
        self._texts: list[str] = []  # nearly all are the tokenizer's own strings
        self._detokenizer = detokenizer
        self._top_n = top_n
        self._top_ids = array("i")
        self._top_logprobs = array("f")
        self._carries: list[Carry] = []  # what each position's alternatives are decoded after
        self._loss: RequestError | None = None

    def append(self, row: Row) -> str:
        """Gives the token's text. A shard reports logits that are not finite as a logprob of NaN."""
        token_id, logprob, top = row
        if logprob != logprob:
            raise GenerationError(
                "the model's logits are not finite; if it runs in float16, its activations or its KV cache overflowed, "
                "so launch it with --dtype bfloat16; otherwise mend its weights"
            )
        if self._top_n:
            ids, logprobs = zip(*top, strict=True)
            self._top_ids.extend(ids)
            self._top_logprobs.extend(logprobs)
            self._carries.append(self._detokenizer.carry)
        self.ids.append(token_id)
        self.logprobs.append(logprob)
        self._texts.append(text := self._detokenizer.push(token_id))
        return text

    def token(self, index: int, with_top: bool) -> DecodedToken:
        if self._loss:
            raise self._loss
        token_id, detokenizer = self.ids[index], self._detokenizer
        special = detokenizer.special_ids
        token = DecodedToken(token_id, self._texts[index], self.logprobs[index], token_id in special)
        if with_top and self._top_n:
            cells, carry = slice(index * self._top_n, (index + 1) * self._top_n), self._carries[index]
            top = zip(self._top_ids[cells], self._top_logprobs[cells], strict=True)
            token.top = tuple(
                DecodedToken(id, detokenizer.peek(id, carry), logprob, id in special) for id, logprob in top if id >= 0
            )
        return token

    def discard(self, cause: RequestError) -> None:
        """Frees it. Every reading raises `cause`, those under way too, so that no answer is merely shorter."""
        self._loss = cause
        del self.ids[:], self.logprobs[:], self._texts[:], self._top_ids[:], self._top_logprobs[:], self._carries[:]

    def check_kept(self) -> None:
        if self._loss:
            raise self._loss
