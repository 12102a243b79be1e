"""Text to token ids and back, on worker threads once it is long enough to hold the event loop up."""

import asyncio
import itertools
import sys
from array import array
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from lockstep.router import limits
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.errors import InvalidField
from lockstep.router.images.expansion import Expanded
from lockstep.router.requests import validation
from lockstep.router.requests.images import Images
from lockstep.router.requests.request import Request
from lockstep.router.requests.ticket import Ticket
from lockstep.router.requests.token_filter import TokenRules
from lockstep.router.scheduling.units import Placement
from lockstep.router.text.detokenizer import decode
from lockstep.router.text.tokenizer import WINDOW_CHARS, Pieces, Tokenizer

# Up to here, tokenizing takes less of the event loop's time than waking a thread and being woken by it.
_INLINE_CHARS = 512
_TEXT_COPIES = 6  # of a detokenized text's bytes: up to four as a string, its JSON, and the socket's
_BAD_WORD_BYTES_PER_CHAR = 160  # two spellings, as lists of Python integers

Result = TypeVar("Result")


class Encoded(NamedTuple):
    ids: Sequence[int]
    max_new_tokens: int  # how many may follow them
    pictures: tuple[Placement, ...] = ()


class Prompts:
    def __init__(self, tokenizer: Tokenizer, info: FleetInfo, threads: int, images: Images | None = None) -> None:
        self.images = images  # None unless the model reads them
        self.tokenizer = tokenizer
        self.info = info
        self._workers = ThreadPoolExecutor(threads, "tokenize")

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
        if self.images:
            self.images.close()

    async def tokenize(self, ticket: Ticket, text: str, add_special_tokens: bool) -> Pieces:
        limit = self._most_pieces
        pieces = await self._with_text(
            text, lambda: Pieces(text, itertools.islice(self.tokenizer.pieces(text, add_special_tokens), limit + 1))
        )
        if len(pieces) > limit:
            raise InvalidField(f"`inputs` must have at most {limit} tokens to be tokenized; send it in parts")
        ticket.hold.reserve(pieces.held_bytes)
        return pieces

    async def pieces(self, ticket: Ticket, request: Request) -> Pieces:
        """Of a request's whole text, with the tokens of its images."""
        text = str(request.prompt)
        if request.images:
            text = (await self._expand(ticket, replace(request, truncate=None), self._most_pieces)).prompt
        return await self.tokenize(ticket, text, request.add_special_tokens)

    async def detokenize(self, ticket: Ticket, ids: Sequence[int]) -> str:
        if ids and max(ids) >= self.info.vocab_size:
            raise InvalidField(f"`tokens` has token id {max(ids)}; the model knows 0 to {self.info.vocab_size - 1}")
        spelt = self.tokenizer.token_bytes
        size = await asyncio.wrap_future(self._workers.submit(lambda: sum(len(spelt[id]) for id in ids)))
        ticket.hold.reserve(_TEXT_COPIES * size)
        return await asyncio.wrap_future(self._workers.submit(decode, self.tokenizer, ids))

    async def encode(self, ticket: Ticket, request: Request) -> Encoded:
        if not request.images:
            return await self._encode(request)
        expanded = await self._expand(ticket, request, self.info.max_input_tokens)
        request = replace(request, prompt=expanded.prompt, truncate=await self._whole_images(request, expanded))
        encoded = await self._encode(request)
        place = partial(self._images.expander.placements, encoded.ids, expanded.images, request.truncate_end)
        return encoded._replace(pictures=await self.run(len(encoded.ids), place))

    async def _encode(self, request: Request) -> Encoded:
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
        return Encoded(array("i", ids), max_new_tokens)

    async def token_rules(self, ticket: Ticket, request: Request) -> TokenRules | None:
        if not request.allowed_ids and not request.bad_words:
            return None
        vocab_size = self.info.vocab_size
        ticket.hold.reserve(vocab_size + _BAD_WORD_BYTES_PER_CHAR * sum(map(len, request.bad_words)))
        return await asyncio.wrap_future(self._workers.submit(TokenRules, request, self.tokenizer, vocab_size))

    async def run(self, chars: int, work: Callable[[], Result]) -> Result:
        """Work on that much text."""
        return work() if chars <= _INLINE_CHARS else await asyncio.wrap_future(self._workers.submit(work))

    @property
    def _most_pieces(self) -> int:
        return max(limits.MAX_TOKENIZE_TOKENS, self.info.max_input_tokens)

    @property
    def _images(self) -> Images:
        assert self.images, "an API hands in images only for a model that reads them"
        return self.images

    async def _expand(self, ticket: Ticket, request: Request, most_tokens: int) -> Expanded:
        text = str(request.prompt)
        validation.check_text(text)
        placed = await self._images.prepare(ticket, request, most_tokens)
        expand = partial(self._images.expander.expand, text, placed, None if request.truncate else most_tokens)
        expanded = await asyncio.wrap_future(self._workers.submit(expand))
        ticket.hold.reserve(sys.getsizeof(expanded.prompt))
        return expanded

    async def _whole_images(self, request: Request, expanded: Expanded) -> int | None:
        """The request's `truncate`, lowered where it would keep a part of an image."""
        if not request.truncate:
            return None
        tokenizer, first = self.tokenizer, request.truncate_end
        framing = (len(tokenizer.opening) + (0 if first else len(tokenizer.closing))) * request.add_special_tokens
        count = partial(self._images.expander.whole_images, expanded, max(request.truncate - framing, 0), first)
        if not (kept := await self.run(len(expanded.prompt), count)):
            raise InvalidField("`truncate` leaves no token, since an image is kept whole or not at all; raise it")
        return framing + kept

    async def _with_text(self, text: str, work: Callable[[], Result]) -> Result:
        validation.check_text(text)
        return await self.run(len(text), work)
