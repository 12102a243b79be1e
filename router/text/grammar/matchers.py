"""llguidance's matchers, in a helper process.

A matcher's lexer keeps every state that a mask has passed through, up to 100 KB for each token. But a mask depends only
on the grammar and the tokens so far, so matchers are just a cache: any may be dropped, and built again from its tokens
at a fraction of the size. `deep_copy()` shares the lexer, so only the choices of one request are copies of each other.
"""

import ctypes
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from lockstep.router.text.grammar import Grammar
from lockstep.router.text.grammar.source import translate
from lockstep.router.text.grammar.validator import misfit, validator_of
from lockstep.router.text.sandbox_worker import Worker

_CHECK_LIMITS = LLParserLimits(verbose_errors=False)
# What a step spends of these follows the lexer's history, and so the drafts and other traffic. And a lexer that runs
# dry while it looks for forced text gives a wrong mask with no error. So only the kernel's limits apply.
_NEVER = 1 << 40
_RUN_LIMITS = LLParserLimits(
    initial_lexer_fuel=_NEVER,
    step_lexer_fuel=_NEVER,
    step_max_items=_NEVER,
    max_lexer_states=_NEVER,
    max_items_in_row=_NEVER,  # a wide union would pass the check, and meet this one in the middle of a reply
    verbose_errors=False,
)

_BUILD_ALLOWANCE = 4  # times the time limit: whatever passes validation within it can be built
_KEPT_SHARE = 5 / 8  # of the memory limit. The rest is for the next step, and for a table that doubles
_MEASURE_EVERY_S = 0.01  # of work, in which matchers grow by a megabyte or two. A measurement can take a millisecond
_REPLY_AFTER_S = 0.02  # so that a slow sequence does not hold back the masks made before it
_REST = 3  # when matchers do not all fit, they take turns, and rebuilding gets only a quarter of the time
_SHORT_TEXT_BYTES = 64


@dataclass(eq=False)
class _Lexer:
    """One request's compiled grammar. It is freed with the last of its sequences."""

    start: LLMatcher


@dataclass
class _Entry:
    lexer: _Lexer
    matcher: LLMatcher
    position: int
    build_s: float
    masks_s: float = 0.0  # time stands in for memory, which only the process as a whole can measure


class Matchers:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        tokens, special_ids, self._eos_ids = worker.ask("describe")
        self._mask_bytes = (len(tokens) + 31) // 32 * 4  # the library may add a word
        wrapper = TokenizerWrapper(_Spelling(worker, tokens, special_ids, self._eos_ids[0]))
        self._vocabulary = LLTokenizer(wrapper, eos_token=self._eos_ids)
        tokens.clear()
        self._room_bytes = _allocated_bytes() + _KEPT_SHARE * worker.memory_bytes
        self._lexers: WeakValueDictionary[int, _Lexer] = WeakValueDictionary()  # by request
        self._entries: dict[int, _Entry] = {}  # by sequence
        self._measured_at = self._last_build_s = self._resting_until = 0.0

    def check(self, grammar: Grammar) -> tuple[float, bool]:
        """Raises if the grammar cannot be used.

        Gives the processor time that building its matcher takes, and whether it allows more than its schemas do.
        """
        definition, relaxed = translate(grammar)
        failed, messages = LLMatcher.validate_grammar_with_warnings(definition, limits=_CHECK_LIMITS)
        if failed:
            raise ValueError(messages[0])
        # llguidance warns of each keyword that it leaves out, and of token ids, which only compiling checks.
        relaxed = relaxed or any("no tokenizer" not in message for message in messages)
        for each in (grammar, *grammar.parts) if relaxed else ():
            if each.kind == "json_schema" and not each.fragment:
                self._worker.restart_timer()
                validator_of(each.source)  # better refused now than after the reply
        self._worker.restart_timer(_BUILD_ALLOWANCE)
        began = time.thread_time()
        self._mask(self._compile(definition))  # a grammar that nothing satisfies fails here
        return time.thread_time() - began, relaxed

    misfit = staticmethod(misfit)

    def masks(self, ended: list[int], wanted: list[Any]) -> list[tuple[list[bytes] | str | None, float]]:
        """For the first few that are wanted: their masks, an error, or None for "ask again"; and the time taken."""
        for sequence in ended:
            self._entries.pop(sequence, None)
        replies: list[tuple[list[bytes] | str | None, float]] = []
        began = now = time.thread_time()
        for sequence, *rest in wanted:
            if sequence not in self._entries and self._entries and time.monotonic() < self._resting_until:
                replies.append((None, 0.0))
                continue
            before, reply, now = now, self._reply(sequence, *rest), time.thread_time()
            replies.append((reply, now - before))
            if now - self._measured_at > _MEASURE_EVERY_S:
                self._make_room()
                now = self._measured_at = time.thread_time()
            if now - began > _REPLY_AFTER_S:
                break
        return replies

    def _reply(
        self, sequence: int, request: int, start: int, tokens: list[int], drafts: list[int]
    ) -> list[bytes] | str:
        """`tokens` are the sequence's from position `start` on."""
        was_shared = request in self._lexers
        try:
            entry = self._entries.get(sequence) or self._build(sequence, request)
            began = time.thread_time()
            self._consume(entry.matcher, tokens[entry.position - start :])
            entry.position = start + len(tokens)
            masks = [self._mask(entry.matcher)]
        except ValueError as error:
            self._forget(request)
            # Only an error that the sequence meets by itself, with a new lexer, is its own.
            return self._reply(sequence, request, start, tokens, []) if was_shared else str(error)
        try:
            self._look_ahead(entry.matcher, drafts, masks)
        except ValueError:
            self._forget(request)
        entry.masks_s += time.thread_time() - began
        return masks

    def _build(self, sequence: int, request: int) -> _Entry:
        began = time.thread_time()
        lexer = self._lexers.get(request)
        if lexer is None:
            self._worker.restart_timer(2 * _BUILD_ALLOWANCE)  # it passed the check, and must not fail by a hair now
            definition, _ = translate(self._worker.ask("grammar", sequence))
            lexer = self._lexers[request] = _Lexer(self._compile(definition))
        matcher, tokens = lexer.start.deep_copy(), self._worker.ask("tokens", sequence)
        self._consume(matcher, tokens)
        self._last_build_s = time.thread_time() - began
        entry = self._entries[sequence] = _Entry(lexer, matcher, len(tokens), self._last_build_s)
        return entry

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._vocabulary, grammar, log_level=0, limits=_RUN_LIMITS)

    def _consume(self, matcher: LLMatcher, tokens: Sequence[int]) -> None:
        for token_id in tokens:
            self._worker.restart_timer()  # for each token, so that a replay fails only where a step would
            matcher.consume_token(token_id)

    def _mask(self, matcher: LLMatcher) -> bytes:
        self._worker.restart_timer()
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(matcher.get_error()[:1000])
        return mask[: self._mask_bytes]

    def _look_ahead(self, matcher: LLMatcher, drafts: list[int], masks: list[bytes]) -> None:
        ahead = None
        for draft in drafts:
            if draft in self._eos_ids or not masks[-1][draft >> 3] >> (draft & 7) & 1:
                break
            ahead = ahead or matcher.deep_copy()
            self._consume(ahead, [draft])
            masks.append(self._mask(ahead))

    def _forget(self, request: int) -> None:
        """An error can spoil a lexer for all who share it."""
        lexer = self._lexers.pop(request, None)
        self._entries = {key: entry for key, entry in self._entries.items() if entry.lexer is not lexer}

    def _make_room(self) -> None:
        entries = self._entries
        if len(entries) == 1 and all(entry.masks_s < entry.build_s for entry in entries.values()):
            return  # it has hardly grown, and would only come back as large
        while entries and _allocated_bytes() > self._room_bytes:
            del entries[max(entries, key=lambda key: entries[key].build_s + entries[key].masks_s)]
            self._resting_until = time.monotonic() + _REST * self._last_build_s


class _Spelling:
    """What TokenizerWrapper wraps."""

    bos_token_id = None

    def __init__(self, worker: Worker, tokens: list[bytes], special_ids: list[int], eos_id: int) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id = tokens, special_ids, eos_id
        self._ask = partial(worker.ask, "spell")
        self._ask_once = lru_cache(1024)(self._ask)

    def __call__(self, data: bytes) -> list[int]:
        return self._ask_once(data) if len(data) <= _SHORT_TEXT_BYTES else self._ask(data)


class _Mallinfo(ctypes.Structure):
    _NAMES = ("arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost")
    _fields_ = tuple((name, ctypes.c_int) for name in _NAMES)


_mallinfo = ctypes.CDLL(None).mallinfo
_mallinfo.restype = _Mallinfo


def _allocated_bytes() -> int:
    """Unlike the resident size, this falls as soon as a matcher is dropped."""
    info = _mallinfo()
    return info.uordblks + info.hblkhd
