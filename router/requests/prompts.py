"""Text to token ids and back, on worker threads once it is long enough to hold the event loop up."""

import asyncio
import itertools
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from lockstep.router import limits
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.errors import InvalidField
from lockstep.router.requests import validation
from lockstep.router.requests.request import Request
from lockstep.router.requests.ticket import Ticket
from lockstep.router.requests.token_filter import TokenRules
from lockstep.router.text.detokenizer import decode
from lockstep.router.text.tokenizer import WINDOW_CHARS, Pieces, Tokenizer

# Up to here, tokenizing takes less of the event loop's time than waking a thread and being woken by it.
_INLINE_CHARS = 512
_TEXT_COPIES = 6  # of a detokenized text's bytes: up to four as a string, its JSON, and the socket's
_BAD_WORD_BYTES_PER_CHAR = 160  # two spellings, as lists of Python integers

Result = TypeVar("Result")


class Prompts:
    def __init__(self, tokenizer: Tokenizer, info: FleetInfo, threads: int) -> None:
        self.tokenizer = tokenizer
        self.info = info
        self._workers = ThreadPoolExecutor(threads, "tokenize")

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    async def tokenize(self, ticket: Ticket, text: str, add_special_tokens: bool) -> Pieces:
        limit = max(limits.MAX_TOKENIZE_TOKENS, self.info.max_input_tokens)
        pieces = await self._with_text(
            text, lambda: Pieces(text, itertools.islice(self.tokenizer.pieces(text, add_special_tokens), limit + 1))
        )
        if len(pieces) > limit:
            raise InvalidField(f"`inputs` must have at most {limit} tokens to be tokenized; send it in parts")
        ticket.hold.reserve(pieces.held_bytes)
        return pieces

    async def detokenize(self, ticket: Ticket, ids: Sequence[int]) -> str:
        if ids and max(ids) >= self.info.vocab_size:
            raise InvalidField(f"`tokens` has token id {max(ids)}; the model knows 0 to {self.info.vocab_size - 1}")
        spelt = self.tokenizer.token_bytes
        size = await asyncio.wrap_future(self._workers.submit(lambda: sum(len(spelt[id]) for id in ids)))
        ticket.hold.reserve(_TEXT_COPIES * size)
        return await asyncio.wrap_future(self._workers.submit(decode, self.tokenizer, ids))

    async def encode(self, request: Request) -> tuple[Sequence[int], int]:
        """Its ids, and how many tokens may follow them."""
        prompt, most = request.prompt, self.info.max_input_tokens
        if not prompt:
            raise InvalidField("`inputs` cannot be empty")
        ids: Sequence[int]
        first, last = (request.truncate, None) if request.truncate_end else (None, request.truncate)
        if isinstance(prompt, str):
            encode = partial(self.tokenizer.encode, prompt, request.add_special_tokens, last=last)
            ids = (await self._with_text(prompt, partial(encode, limit=most)))[:first]
        else:
            ids = prompt[-last:] if last else prompt[:first]
        counted_all = len(ids) <= most or not isinstance(prompt, str) or len(prompt) <= WINDOW_CHARS
        max_new_tokens = validation.new_token_limit(len(ids), request.max_new_tokens, self.info, counted_all)
        validation.check_ids(ids, self.info.vocab_size)
        return array("i", ids), max_new_tokens

    async def token_rules(self, ticket: Ticket, request: Request) -> TokenRules | None:
        if not request.allowed_ids and not request.bad_words:
            return None
        vocab_size = self.info.vocab_size
        ticket.hold.reserve(vocab_size + _BAD_WORD_BYTES_PER_CHAR * sum(map(len, request.bad_words)))
        return await asyncio.wrap_future(self._workers.submit(TokenRules, request, self.tokenizer, vocab_size))

    async def run(self, chars: int, work: Callable[[], Result]) -> Result:
        """Work on that much text."""
        return work() if chars <= _INLINE_CHARS else await asyncio.wrap_future(self._workers.submit(work))

    async def _with_text(self, text: str, work: Callable[[], Result]) -> Result:
        validation.check_text(text)
        return await self.run(len(text), work)
