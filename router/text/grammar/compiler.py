"""Checks a request's grammar, and gives each of its sequences a place in a helper process."""

import asyncio
import hashlib
import itertools
from contextlib import suppress

from lockstep.proto.settings import CPU_HELPER_BYTES
from lockstep.router.errors import GenerationError, InvalidRequest
from lockstep.router.limits import HELPER_MEMORY_SHARES
from lockstep.router.text.grammar import Grammar, JsonValue
from lockstep.router.text.grammar.lane import QUICK_S, GrammarState, Lane
from lockstep.router.text.grammar.vocabulary import Vocabulary
from lockstep.router.text.sandbox import Refused
from lockstep.router.text.tokenizer import Tokenizer

GRAMMAR_BYTES_PER_CHAR = 4  # the router keeps only the source

_REMEMBERED_GRAMMARS = 1024
_QUICK_CHECK_CHARS = 64 << 10
_QUICK_LANE_BYTES = 48 << 20  # where there is memory for several, they keep up with a GPU


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, helper_bytes: int = CPU_HELPER_BYTES) -> None:
        self._vocabulary = Vocabulary(tokenizer, vocab_size)
        self._slow_lane = Lane(self._vocabulary, int(HELPER_MEMORY_SHARES["slow grammars"] * helper_bytes))
        quick_bytes = int(HELPER_MEMORY_SHARES["quick grammars"] * helper_bytes)
        count = max(1, quick_bytes // _QUICK_LANE_BYTES)
        self._quick_lanes = [Lane(self._vocabulary, quick_bytes // count, self._slow_lane) for _ in range(count)]
        self._checked: dict[bytes, tuple[float, bool]] = {}  # by digest: seconds to build, and whether it is relaxed
        self._request_ids = itertools.count()

    async def compile(self, grammar: Grammar, count: int = 1) -> list[GrammarState]:
        """A state for each of a request's `count` choices. Close each one that has been asked for masks."""
        if not self._vocabulary.eos_ids:
            raise InvalidRequest("grammar is not supported: the model has no end-of-sequence token")
        bare = grammar.for_helper()
        digest = hashlib.sha256(ascii(bare).encode()).digest()
        checked = self._checked.get(digest)
        if checked is None:
            self._quick_lanes[0].start_helper()  # meanwhile, if this is the first grammar
            checked = await asyncio.wrap_future(self._slow_lane.thread.submit(self._check, bare, digest))
        seconds, relaxed = checked
        lane = self._quick_lane() if seconds < QUICK_S else self._slow_lane
        request_id = next(self._request_ids)
        return [GrammarState(grammar, request_id, lane, self._vocabulary, relaxed) for _ in range(count)]

    async def misfit(self, value: JsonValue) -> str | None:
        """How the value breaks its schema, if it does. As with masks, only the slow lane's limits can fail it."""
        if len(value.schema) + len(value.text) < _QUICK_CHECK_CHARS:
            with suppress(Refused):
                return await self._quick_lane().call("misfit", value.schema, value.text)
        try:
            return await self._slow_lane.call("misfit", value.schema, value.text)
        except Refused as refusal:
            raise GenerationError(f"{value.name} cannot be checked; simplify its schema: {refusal}") from None

    def close(self) -> None:
        for lane in (self._slow_lane, *self._quick_lanes):
            lane.close()

    def _quick_lane(self) -> Lane:
        return min(self._quick_lanes, key=lambda each: len(each.sequence_ids))

    def _check(self, grammar: Grammar, digest: bytes) -> tuple[float, bool]:
        """On the slow lane's thread. A request ahead in its queue may have brought the same grammar."""
        if digest not in self._checked:
            try:
                self._checked[digest] = self._slow_lane.sandbox.call("check", grammar)
            except Refused as refusal:
                raise InvalidRequest(f"grammar is not valid: {refusal}") from None
            if len(self._checked) > _REMEMBERED_GRAMMARS:
                del self._checked[next(iter(self._checked))]
        return self._checked[digest]
