"""Decides what each step of an encoder computes. An input runs whole in one step, and nothing of it is kept."""

from collections import OrderedDict

from lockstep.router.scheduling.budget import PromptBudget
from lockstep.router.scheduling.cache import Cache
from lockstep.router.scheduling.pool import BlockPool
from lockstep.router.scheduling.scheduler import Policy, Scheduler
from lockstep.router.scheduling.sequence import Chunk, Sequence, Step
from lockstep.router.scheduling.speculator import Speculator


class EncoderScheduler(Scheduler):
    """Requests take turns, an input each, and steps are kept short. So a query never waits for a whole large request.

    The longest input must fit in a step.
    """

    def __init__(self, policy: Policy) -> None:
        cache = Cache(BlockPool(1), caching=False)
        super().__init__(cache, policy, Speculator(cache, [], 0))
        self._turns: OrderedDict[int, dict[Sequence, None]] = OrderedDict()  # the waiting inputs of each request

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        assert sequence.pooling is not None
        super().add(sequence, first=first)
        self._turns.setdefault(sequence.pooling.request, OrderedDict())[sequence] = None
        if first:
            self._turns.move_to_end(sequence.pooling.request, last=False)

    def release(self, sequence: Sequence) -> None:
        if sequence in self._waiting:
            self._dequeue(sequence)
        super().release(sequence)

    def _advance_prompts(self, step: Step, budget: PromptBudget) -> None:
        """An input that does not fit is the first of the next step, so none starves."""
        tokens, cost = self._policy.max_step_tokens, budget.beside_streams
        while self._turns and len(step.chunks) < self._policy.max_sequences:
            request, inputs = next(iter(self._turns.items()))
            sequence = next(iter(inputs))
            length = len(sequence.tokens)
            if step.chunks and (length > tokens or cost <= 0):
                return
            tokens -= length
            cost -= budget.cost(0, length, False)
            self._turns.move_to_end(request)
            self._dequeue(sequence)
            self._running[sequence] = None
            sequence.last_step, sequence.served = step.number, True
            step.chunks.append(chunk := Chunk(sequence, 0, length, 1))
            step.prompts.append(chunk)
            step.token_ids += sequence.tokens

    def _dequeue(self, sequence: Sequence) -> None:
        assert sequence.pooling is not None
        inputs = self._turns[sequence.pooling.request]
        del self._waiting[sequence], inputs[sequence]
        if not inputs:
            del self._turns[sequence.pooling.request]
