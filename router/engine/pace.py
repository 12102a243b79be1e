"""Learns what a replica's steps cost, and turns that into their size and the moment to plan each."""

from lockstep.router.scheduling.budget import MIN_CHUNK_TOKENS, PromptBudget, keys_attended
from lockstep.router.scheduling.sequence import Step

# How long running streams may wait for a step that carries a prompt. Shorter is smoother, but each step reads all the
# weights and so slows the prompt.
_PAUSE_S = {"cpu": 0.5, "cuda": 0.05}
# An encoder's steps are all about this long, since a query may arrive during any. But each reads all the weights.
_ENCODER_STEP_S, _ENCODER_STEP_TOKENS = 0.025, 512
# What the terms of `_work` cost against the first, until steps have shown better: for a small model on a CPU, and for
# 8B parameters on an H100.
_FIRST_GUESS = {"cpu": (1, 1 / 4, 1 / 2048, 1 / 256, 1), "cuda": (1, 1 / 16, 1 / 16384, 1 / 512, 1)}
# With no stream running, a step costs up to this many full steps with no context. Whoever arrives waits that long.
_FULL_STEPS_ALONE = 2
# The prices hold only near what has been seen, so a step costs at most twice the largest so far, or twice this.
_FIRST_COST = 512
# Behind a step this long, planning ahead hides under 1%, and would make whoever arrives meanwhile wait a step more.
_LONG_STEP_S = 0.15
_SHORT_STEP_S = 0.01  # too short to be worth a timer
_LATE = 0.6  # of a step; what is left covers a wrong estimate


class Pace:
    def __init__(
        self,
        device_type: str,
        tokens_per_second: float,
        free_rows: int,
        step_tokens: int,
        step_timeout_s: float,
        encoder: bool = False,
        stage_seconds: tuple[float, float] = (0.0, 0.0),
    ) -> None:
        """`stage_seconds` is what a stage of the tower took at warm-up, for each pixel and for each pair of them."""
        per_pixel, per_pair = (seconds * tokens_per_second for seconds in stage_seconds)
        self._at_warm_up = PromptBudget(alone=0, beside_streams=0, most=0, per_pixel=per_pixel, per_pixel_pair=per_pair)
        self._pause_s = _ENCODER_STEP_S if encoder else _PAUSE_S[device_type]
        self._least_pause = _ENCODER_STEP_TOKENS if encoder else 0
        self._guess = _FIRST_GUESS[device_type]
        self._longest_s = step_timeout_s / 4  # a healthy step must never look stuck
        self._free_rows = free_rows
        self._step_tokens = step_tokens
        self._least = max(MIN_CHUNK_TOKENS, 2 * free_rows)  # below this a step's time says little about its arithmetic
        self._largest_cost: float = _FIRST_COST
        self._set_prices([share / tokens_per_second for share in self._guess])

    def observe(self, step: Step, seconds: float) -> None:
        """Corrects the prices by a step that prefilled, each by as much as its term weighs in that step."""
        work, prices = self._work(step), self._prices
        expected_s = _dot(work, prices)
        if expected_s < 0.75 * self._least * prices[0]:  # a step of the least size must count, or it would stay so
            return
        self._largest_cost = max(self._largest_cost, expected_s / prices[0])
        if seconds > expected_s:
            # Slow down at once. A price that has fallen to nothing must be able to rise again.
            error_s = seconds - expected_s
            scales = [max(price, share * prices[0]) for price, share in zip(prices, self._guess, strict=True)]
        else:
            error_s, scales = (seconds - expected_s) / 2, prices
        slopes = [scale * scale * amount for scale, amount in zip(scales, work, strict=True)]
        gain = error_s / _dot(slopes, work)
        self._set_prices([price + gain * slope for price, slope in zip(prices, slopes, strict=True)])

    def look_ahead_after(self, step: Step, arrivals_likely: bool) -> float | None:
        """How many seconds into that step to plan the next, or None to wait for its result."""
        if step.prefills:
            seconds = _dot(self._work(step), self._prices)
        else:
            seconds = max(len(step.token_ids), self._free_rows) * self._prices[0]
        if seconds > _LONG_STEP_S:
            return None
        return seconds * _LATE if arrivals_likely and seconds > _SHORT_STEP_S else 0

    def _work(self, step: Step) -> list[float]:
        """Rows; rows that get logits; keys that prompt tokens attend to; keys that streams read; the tower's stages."""
        running = step.chunks[: len(step.chunks) - len(step.prompts)]
        return [
            max(len(step.token_ids), self._free_rows) if step.chunks else 0,
            step.result_rows,
            sum(keys_attended(chunk.start, chunk.length) for chunk in step.prompts),
            sum(chunk.start for chunk in running),
            sum(len(each.stages) * self._at_warm_up.stage_cost(each.unit) for each in step.encodes),
        ]

    def _set_prices(self, prices: list[float]) -> None:
        self._prices = row_s, score_s, key_s, _, tower_s = prices
        most = max(self._least, self._longest_s / row_s)
        alone = min(most, max(self._least, min(_FULL_STEPS_ALONE * self._step_tokens, 2 * self._largest_cost)))
        self.budget = PromptBudget(
            alone=alone,
            beside_streams=min(alone, max(self._least, self._least_pause, self._pause_s / row_s)),
            most=most,
            per_key=key_s / row_s,
            per_score=score_s / row_s,
            per_pixel=self._at_warm_up.per_pixel * tower_s / row_s,
            per_pixel_pair=self._at_warm_up.per_pixel_pair * tower_s / row_s,
        )


def _dot(left: list[float], right: list[float]) -> float:
    return sum(a * b for a, b in zip(left, right, strict=True))
