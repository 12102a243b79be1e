"""Turns a replica's measured speed into the size of its steps, and the moment to plan each."""

from lockstep.router.scheduling.scheduler import PromptBudget

# How long running streams may wait for a step that carries a prompt. Shorter is smoother, but each step reads all the
# weights and so slows the prompt.
_CPU_PAUSE_S = 0.5
_GPU_PAUSE_S = 0.05
# Behind a step this long, planning ahead hides under 1%, and would make whoever arrives meanwhile wait a step more.
_LONG_STEP_S = 0.15
_SHORT_STEP_S = 0.01  # too short to be worth a timer
_LATE = 0.6  # of a step; what is left covers a wrong estimate
_MIN_CHUNK = 32
_TILE_ROWS = 16


class Pace:
    def __init__(self, device_type: str, tokens_per_second: float, free_rows: int, step_timeout_s: float) -> None:
        self._pause_s = _CPU_PAUSE_S if device_type == "cpu" else _GPU_PAUSE_S
        self._longest_s = step_timeout_s / 4  # a healthy step must never look stuck
        self._free_rows = free_rows
        self._min_chunk = max(_MIN_CHUNK, 2 * free_rows)  # below this a step's time says little about its arithmetic
        self._set_rate(tokens_per_second)

    def observe(self, tokens: int, seconds: float) -> None:
        """Follows the steps that carry prompts, since a token costs more as contexts grow or the machine gets busy."""
        if tokens >= self._min_chunk and seconds > 0:
            self._set_rate(min(tokens / seconds, (self._rate + tokens / seconds) / 2))  # slow down at once

    def look_ahead_after(self, tokens: int, arrivals_likely: bool) -> float | None:
        """How many seconds into a step of that size to plan the next, or None to wait for its result."""
        seconds = max(tokens, self._free_rows) / self._rate
        if seconds > _LONG_STEP_S:
            return None
        return seconds * _LATE if arrivals_likely and seconds > _SHORT_STEP_S else 0

    def _set_rate(self, tokens_per_second: float) -> None:
        self._rate = tokens_per_second
        alone = self._tokens_in(self._longest_s)
        self.budget = PromptBudget(alone=alone, beside_streams=min(alone, self._tokens_in(self._pause_s)))

    def _tokens_in(self, seconds: float) -> int:
        return max(self._min_chunk, int(self._rate * seconds) // _TILE_ROWS * _TILE_ROWS)
