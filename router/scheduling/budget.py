"""What prompt tokens cost, and how much of that a step may carry."""

from bisect import bisect_right
from dataclasses import dataclass

from lockstep.router.scheduling.units import Unit

# However long the context, a smaller chunk would spend its step reading the weights and the KV cache.
MIN_CHUNK_TOKENS = 32


@dataclass(frozen=True, kw_only=True)
class PromptBudget:
    """The unit is the cost of a token with no context."""

    alone: float
    beside_streams: float
    most: float  # what no step may pass, even for the sake of a whole prompt or a chunk of the least size
    per_key: float = 0.0  # for each earlier token that a token attends to
    per_score: float = 0.0  # for a token's logprob
    # For a stage of the tower: for each of a unit's pixels, and for each pair of them.
    per_pixel: float = 0.0
    per_pixel_pair: float = 0.0

    def cost(self, start: int, length: int, scored: bool) -> float:
        return length * (1 + self.per_score * scored) + self.per_key * keys_attended(start, length)

    def stage_cost(self, unit: Unit) -> float:
        """At least a token's, since a stage of any size launches a layer's ops."""
        pixels = unit.height * unit.width
        return max(1.0, pixels * (self.per_pixel + self.per_pixel_pair * pixels))

    def tokens_within(self, cost: float, start: int, length: int, scored: bool) -> int:
        """How many of those tokens that pays for."""
        if self.cost(start, length, scored) <= cost:
            return length
        return bisect_right(range(1, length), cost, key=lambda count: self.cost(start, count, scored))


@dataclass(slots=True)
class Room:
    """What is left of one step for prompts."""

    budget: PromptBudget
    tokens: int
    cost: float
    least: int = 0  # the first chunk may have this many tokens, though they cost more

    @property
    def is_full(self) -> bool:
        return self.tokens <= 0 or (self.cost < 1 and not self.least)

    def fit(self, start: int, length: int, scored: bool) -> int:
        """How many of those tokens there is room for."""
        budget, length = self.budget, min(length, self.tokens)
        count = budget.tokens_within(self.cost, start, length, scored)
        if count < (least := min(self.least, length)):
            return max(1, budget.tokens_within(budget.most, start, least, scored))
        return count

    def take(self, start: int, length: int, scored: bool) -> None:
        self.tokens -= length
        self.cost -= self.budget.cost(start, length, scored)
        self.least = 0


def keys_attended(start: int, length: int) -> float:
    return length * (start + length / 2)
