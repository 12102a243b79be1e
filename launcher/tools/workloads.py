"""The shapes of load that `lockstep bench` sends, and the seeded text that fills them."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

from lockstep.launcher.clients.words import random_text

# Random words make a model repeat itself, which flatters speculative decoding. These do not.
QUESTIONS = (
    "Why do some lakes freeze in winter while others nearby stay open?",
    "How would you teach a child of eight to read a map?",
    "Write a Python function that finds the longest run of equal items in a list, and explain it.",
    "What should a small bakery weigh before it opens a second shop?",
    "Tell a story about a night-shift nurse who finds a letter in a library book.",
    "How does a bicycle's gearing work, and why does it help on hills?",
    "Draft a polite note that asks a neighbour to trim an overhanging tree.",
    "What changed in people's daily lives when railways arrived?",
    "How do a hash table and a balanced tree differ, and when is each the better choice?",
    "Plan a week of cheap dinners for two vegetarians.",
    "Why does the moon always show us the same face?",
    "What makes a good apology? Give examples.",
)


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Lengths are ranges, both ends included. A rate replaces the concurrency: requests then arrive regardless."""

    name: str = "custom"
    input_tokens: tuple[int, int] = (128, 128)
    output_tokens: tuple[int, int] = (64, 64)
    shared_tokens: int = 0  # a prefix before every request's own input
    sampled: bool = False
    questions: bool = False  # each prompt ends in an ordinary question, and every second one is sampled
    inputs: int = 0  # texts in each request to a model that embeds or scores them. 0: the requests generate
    requests: int = 3
    concurrency: int = 1
    rate: float | None = None  # requests a second, as a Poisson process

    @property
    def load(self) -> str:
        return f"{self.rate:g}/s" if self.rate else str(self.concurrency)

    def bodies(self, seed: int | str) -> list[dict[str, Any]]:
        """The seed chooses the words alone, so every run does the same amount of work."""
        words, lengths, prefix = self._sources(seed)
        asked = itertools.cycle(words.sample(QUESTIONS, len(QUESTIONS)) if self.questions else ())
        bodies = []
        for index in range(self.requests):
            parts = [*prefix, random_text(words, lengths.randint(*self.input_tokens))]
            if self.questions:
                parts.append(f"Question: {next(asked)}\n\nA full answer:")
            sampled = self.sampled or (self.questions and index % 2)
            sampling = {"temperature": 0.8, "top_p": 0.95, "seed": index} if sampled else {"temperature": 0}
            prompt, count = " ".join(filter(None, parts)), lengths.randint(*self.output_tokens)
            bodies.append({"prompt": prompt, "max_tokens": count, "ignore_eos": True, **sampling})
        return bodies

    def batches(self, seed: int | str) -> list[list[str]]:
        """The texts of each request, where there are `inputs`."""
        words, lengths, prefix = self._sources(seed)
        return [
            [" ".join([*prefix, random_text(words, lengths.randint(*self.input_tokens))]) for _ in range(self.inputs)]
            for _ in range(self.requests)
        ]

    def _sources(self, seed: int | str) -> tuple[random.Random, random.Random, list[str]]:
        """Of the words and of the lengths, and the shared prefix if there is one."""
        words = random.Random(f"{self.name} {self.load} {seed}")
        return words, random.Random(self.name), [random_text(words, self.shared_tokens)] if self.shared_tokens else []

    def arrivals(self) -> list[float]:
        """Seconds after the start at which each request is due."""
        if not self.rate:
            return [0.0] * self.requests
        gaps = random.Random(self.name)
        return list(itertools.accumulate((gaps.expovariate(self.rate) for _ in range(self.requests - 1)), initial=0.0))


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(name="single", input_tokens=(32, 32), output_tokens=(96, 96)),
        Workload(name="answers", input_tokens=(0, 0), output_tokens=(96, 96), questions=True, requests=6),
        Workload(name="prefill", input_tokens=(1000, 1000), output_tokens=(1, 1)),
        Workload(name="batch", input_tokens=(30, 220), output_tokens=(32, 96), requests=32, concurrency=16),
        Workload(
            name="chat",
            shared_tokens=600,
            input_tokens=(30, 30),
            output_tokens=(32, 32),
            sampled=True,
            requests=24,
            concurrency=8,
        ),
    )
}

POOLING_WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(name="query", input_tokens=(8, 8), output_tokens=(0, 0), inputs=1, requests=200),
        Workload(name="queries", input_tokens=(4, 20), output_tokens=(0, 0), inputs=1, requests=400, concurrency=16),
        Workload(name="documents", input_tokens=(10, 200), output_tokens=(0, 0), inputs=32, requests=16, concurrency=2),
    )
}
