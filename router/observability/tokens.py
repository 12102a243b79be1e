"""The token counters. A scrape adds what the running generations have so far, so a token itself costs nothing."""

from collections.abc import Iterator
from typing import Protocol

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

_COUNTERS = (
    ("lockstep_prompt_tokens", "Prompt tokens, cached or computed"),
    ("lockstep_cached_prompt_tokens", "Prompt tokens from the prefix cache"),
    ("lockstep_generated_tokens", "Generated tokens"),
)


class Running(Protocol):
    def usage(self) -> tuple[int, int, int]:
        """Its prompt, cached and generated tokens so far. None of them ever falls."""


class TokenCounters(Collector):
    def __init__(self) -> None:
        self._ended = [0] * len(_COUNTERS)
        self._running: set[Running] = set()

    def follow(self, generation: Running) -> None:
        self._running.add(generation)

    def settle(self, generation: Running) -> None:
        self._running.remove(generation)
        self.add(*generation.usage())

    def add(self, prompt: int, cached: int, generated: int = 0) -> None:
        self._ended = [sum(pair) for pair in zip(self._ended, (prompt, cached, generated), strict=True)]

    def collect(self) -> Iterator[Metric]:
        for (name, meaning), *counts in zip(
            _COUNTERS, self._ended, *(each.usage() for each in self._running), strict=True
        ):
            yield CounterMetricFamily(name, meaning, sum(counts))
