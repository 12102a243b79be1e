"""Structured output: compiles grammars, and says which tokens one allows next."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

from llguidance import LLMatcher, LLTokenizer

from lockstep.router.errors import GenerationError, InvalidRequest
from lockstep.router.limits import GRAMMAR_SECONDS
from lockstep.router.requests.request import Grammar
from lockstep.router.text.grammar.source import PARSER_LIMITS
from lockstep.router.text.grammar.vocabulary import build_vocabulary
from lockstep.router.text.sandbox import Refused, Sandbox
from lockstep.router.text.tokenizer import Tokenizer

_CACHED_GRAMMARS = 16
_CACHED_CHARS = 256 << 10
COMPILED_BYTES_A_CHAR = 16  # about what a matcher takes for its source


class GrammarState:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, eos_ids: frozenset[int], vocab_size: int) -> None:
        self._matcher = matcher
        self._eos_ids = eos_ids
        self._mask_bytes = (vocab_size + 31) // 32 * 4  # the library may add a word

    def advance(self, token_id: int) -> None:
        if not self._matcher.consume_token(token_id):
            raise self._failure()

    def masks(self, drafts: Sequence[int]) -> list[bytes]:
        """The tokens allowed next, then those allowed after each draft for as long as the drafts are allowed."""
        masks = [self._matcher.compute_bitmask()[: self._mask_bytes]]
        if self._matcher.is_error():
            raise self._failure()
        ahead = None
        for draft in drafts:
            if draft in self._eos_ids or not masks[-1][draft >> 3] >> (draft & 7) & 1:
                break
            # On a copy, because a rollback does not undo an error, and a draft must not change the answer.
            ahead = ahead or self._matcher.deep_copy()
            ahead.consume_token(draft)
            mask = ahead.compute_bitmask()[: self._mask_bytes]
            if ahead.is_error():
                break
            masks.append(mask)
        return masks

    def _failure(self) -> GenerationError:
        return GenerationError(
            f"the grammar cannot be followed further; simplify it: {self._matcher.get_error()[:300]}"
        )


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._sandbox = Sandbox("lockstep.router.text.grammar.source:translate", GRAMMAR_SECONDS)
        self._thread = ThreadPoolExecutor(1, "grammar")
        self._unused: dict[Grammar, LLMatcher] = {}  # by last use; each sequence gets a copy

    async def compile(self, grammar: Grammar) -> GrammarState:
        matcher = self._unused.get(grammar)
        if matcher is None:
            try:
                translated = await self._sandbox.call(grammar.kind, grammar.source)
            except Refused as refusal:
                raise InvalidRequest(f"grammar is not valid: {refusal}") from None
            matcher = await asyncio.wrap_future(self._thread.submit(self._build_matcher, translated))
        self._unused.pop(grammar, None)
        self._unused[grammar] = matcher
        while len(self._unused) > _CACHED_GRAMMARS or sum(len(each.source) for each in self._unused) > _CACHED_CHARS:
            del self._unused[next(iter(self._unused))]
        return GrammarState(matcher.deep_copy(), self._tokenizer.eos_ids, self._vocab_size)

    def close(self) -> None:
        self._sandbox.close()
        self._thread.shutdown(cancel_futures=True)

    def _build_matcher(self, translated: str) -> LLMatcher:
        matcher = LLMatcher(self._vocabulary, translated, log_level=0, limits=PARSER_LIMITS)
        matcher.compute_bitmask()  # a grammar that nothing satisfies fails here, before the request is admitted
        if matcher.is_error():
            raise InvalidRequest(f"grammar is not valid: {matcher.get_error()[:1000]}")
        return matcher

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        eos_ids = sorted(token_id for token_id in self._tokenizer.eos_ids if token_id < self._vocab_size)
        if not eos_ids:
            raise InvalidRequest("grammar is not supported: the model has no end-of-sequence token")
        return build_vocabulary(self._tokenizer, self._vocab_size, eos_ids)
