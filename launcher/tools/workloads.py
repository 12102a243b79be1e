"""The shapes of load that `lockstep bench` sends, and the seeded text that fills them."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

from lockstep.launcher.clients.words import random_text


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Lengths are ranges, both ends included. A rate replaces the concurrency: requests then arrive regardless."""

    name: str = "custom"
    input_tokens: tuple[int, int] = (128, 128)
    output_tokens: tuple[int, int] = (64, 64)
    shared_tokens: int = 0  # a prefix before every request's own input
    sampled: bool = False
    requests: int = 3
    concurrency: int = 1
    rate: float | None = None  # requests a second, as a Poisson process

    @property
    def load(self) -> str:
        return f"{self.rate:g}/s" if self.rate else str(self.concurrency)

    def bodies(self, seed: int | str) -> list[dict[str, Any]]:
        """The seed chooses the words alone, so every run does the same amount of work."""
        words, lengths = random.Random(f"{self.name} {self.load} {seed}"), random.Random(self.name)
        prefix = [random_text(words, self.shared_tokens)] if self.shared_tokens else []
        return [
            {
                "prompt": " ".join([*prefix, random_text(words, lengths.randint(*self.input_tokens))]),
                "max_tokens": lengths.randint(*self.output_tokens),
                "ignore_eos": True,
                **({"temperature": 0.8, "top_p": 0.95, "seed": index} if self.sampled else {"temperature": 0}),
            }
            for index in range(self.requests)
        ]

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
