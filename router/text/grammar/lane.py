"""The router's side of one grammar helper: gathers the sequences that want masks, and asks for them together."""

import asyncio
import itertools
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from lockstep.router.errors import GenerationError
from lockstep.router.limits import GRAMMAR_SECONDS
from lockstep.router.text.grammar import Grammar
from lockstep.router.text.grammar.budget import ThoughtCounter
from lockstep.router.text.grammar.vocabulary import Vocabulary
from lockstep.router.text.sandbox import Refused, Sandbox

QUICK_S = 0.05  # of processor time: a sequence that takes longer for one token leaves a quick lane
_QUICK_LIMIT_S = 0.25  # and one that takes this long is not waited for
_ASK_AGAIN_S = 0.005

_sequence_ids = itertools.count()


class GrammarState:
    """One sequence's place in its grammar. It is all here, so a helper can be replaced at any moment."""

    def __init__(self, grammar: Grammar, request_id: int, lane: "Lane", vocabulary: Vocabulary, relaxed: bool) -> None:
        self.grammar = grammar
        self.relaxed = relaxed  # the masks allow more than the grammar's schemas do
        self.request_id = request_id
        self.id = next(_sequence_ids)
        self.tokens = array("i")
        self.delivered = 0  # how many of them the helper is known to have seen
        self.lane = lane
        self.thought = ThoughtCounter(grammar.budget, vocabulary) if grammar.budget else None

    def advance(self, token_id: int) -> None:
        self.tokens.append(token_id)
        if self.thought:
            self.thought.advance(token_id)

    def masks(self, drafts: Sequence[int]) -> asyncio.Future[list[bytes]]:
        """The tokens allowed next, then those allowed after each draft for as long as the drafts are allowed."""
        future = asyncio.get_running_loop().create_future()
        self.lane.enqueue(_Wish(self, list(self.thought.within_budget(drafts) if self.thought else drafts), future))
        return future

    def close(self) -> None:
        """Masks that are still wanted never come. Safe to repeat."""
        self.lane.release(self)


@dataclass
class _Wish:
    state: GrammarState
    drafts: list[int]
    future: asyncio.Future[list[bytes]]
    alone: bool = False  # it was in a call that passed a limit, and now gets one of its own


class Lane:
    """A quick lane hands whatever is slow or fails to the slow one. Only there can a grammar fail its request."""

    def __init__(self, vocabulary: Vocabulary, memory_bytes: int, slow_lane: "Lane | None" = None) -> None:
        self.sequence_ids: set[int] = set()  # of those that have asked for masks, and not ended
        self._slow_lane = slow_lane
        self._host = _Host(vocabulary)
        target = "lockstep.router.text.grammar.matchers:Matchers"
        seconds = _QUICK_LIMIT_S if slow_lane else GRAMMAR_SECONDS
        self.sandbox = Sandbox("grammar", target, seconds, memory_bytes, self._host)
        self.thread = ThreadPoolExecutor(1, "grammars")  # all calls to the sandbox go through it
        self._wishes: list[_Wish] = []
        self._ended: list[int] = []
        self._task: asyncio.Task[None] | None = None

    def start_helper(self) -> None:
        self.thread.submit(self.sandbox.call, "masks", [], [])

    async def call(self, method: str, *arguments: Any) -> Any:
        return await asyncio.wrap_future(self.thread.submit(self.sandbox.call, method, *arguments))

    def enqueue(self, wish: _Wish) -> None:
        self.sequence_ids.add(wish.state.id)
        self._wishes.append(wish)
        self._wake()

    def release(self, state: GrammarState) -> None:
        if state.id in self.sequence_ids:
            self.sequence_ids.remove(state.id)
            self._ended.append(state.id)
            self._wake()

    def close(self) -> None:
        self.sequence_ids.clear()
        self._ended.clear()
        self.sandbox.close()
        self.thread.shutdown(cancel_futures=True)

    def _wake(self) -> None:
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._serve())

    async def _serve(self) -> None:
        while (batch := self._take_batch()) or self._ended:
            ended, self._ended = self._ended, []
            self._host.states = {wish.state.id: wish.state for wish in batch}
            try:
                replies = await self.call("masks", ended, [_describe(wish) for wish in batch])
            except Refused as refusal:
                replies = [(str(refusal), 0.0)] if batch and batch[0].alone else []
                for wish in batch:
                    wish.alone, wish.drafts = True, []
            except Exception as error:
                for wish in filter(self._is_wanted, batch):
                    wish.future.set_exception(error)
                continue
            finally:
                self._host.states = {}
            left = [wish for wish, reply in zip(batch, replies, strict=False) if not self._settle(wish, *reply)]
            if replies and len(left) == len(batch):
                await asyncio.sleep(_ASK_AGAIN_S)
            self._wishes[:0] = left + batch[len(replies) :]

    def _take_batch(self) -> list[_Wish]:
        wishes = list(filter(self._is_wanted, self._wishes))
        count = 1 if wishes and wishes[0].alone else len(wishes)
        self._wishes = wishes[count:]
        return wishes[:count]

    def _is_wanted(self, wish: _Wish) -> bool:
        return wish.state.id in self.sequence_ids and not wish.future.done()

    def _settle(self, wish: _Wish, reply: list[bytes] | str | None, seconds: float) -> bool:
        """Whether the wish leaves this lane's queue."""
        state = wish.state
        if not self._is_wanted(wish):
            return True
        if reply is None:
            return False
        if self._slow_lane and (isinstance(reply, str) or seconds > QUICK_S):
            self.release(state)
            state.lane = self._slow_lane
        if isinstance(reply, list):
            state.delivered = len(state.tokens)
            wish.future.set_result(state.thought.narrow(reply) if state.thought else reply)
        elif self._slow_lane:
            self._slow_lane.enqueue(_Wish(state, [], wish.future))
        else:
            wish.future.set_exception(GenerationError(f"the grammar cannot be followed; simplify it: {reply[:300]}"))
        return True


def _describe(wish: _Wish) -> tuple[Any, ...]:
    state = wish.state
    return state.id, state.request_id, state.delivered, state.tokens[state.delivered :].tolist(), wish.drafts


class _Host:
    """What the helper may ask during a call. This runs on the lane's thread."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.states: dict[int, GrammarState] = {}  # those of the call
        self.spell = vocabulary.spell
        self._vocabulary = vocabulary

    def describe(self) -> tuple[list[bytes], list[int], list[int]]:
        vocabulary = self._vocabulary
        return vocabulary.tokens, sorted(vocabulary.special_ids), vocabulary.eos_ids

    def grammar(self, sequence: int) -> Grammar:
        return self.states[sequence].grammar.for_helper()

    def tokens(self, sequence: int) -> "array[int]":
        return self.states[sequence].tokens
