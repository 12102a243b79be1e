"""Runs a drafter's passes for as long as its drafts are likely to be kept.

A draft is the token with the best logit after the request's own noise. The model draws the same one unless the
drafter's error exceeds that token's margin over the next best.
"""

import math
from array import array
from collections.abc import Iterator
from time import perf_counter_ns

import numpy as np

from lockstep.kernels.sampling import RECORD, uniform
from lockstep.proto.shard_pb2 import Step, StepResult

RIVALS = 8  # the likeliest tokens, among which the next best is sought
ERROR = 0.75  # of a difference between two of a 4-bit copy's logits: the scale of a Laplace distribution


def draft_while_sure(step: Step, passes: Iterator[StepResult], stride: int) -> StepResult:
    """`passes` runs the next of `step.draft_passes` when it is asked. Every rank has the logits, and so stops alike."""
    result, started_ns = StepResult(number=step.number, can_draft=True), perf_counter_ns()
    all_right: list[float] = []  # for each chunk of the last pass, the chance that all its drafts are
    for each in step.draft_passes:
        before = [all_right[(-1 - token) % stride] if all_right else 1.0 for token in array("i", each.token_ids)]
        if sum(before) < each.least_chance:
            break
        records = np.frombuffer(each.sampling, RECORD).copy()
        records["top_n"], records["raw_logprobs"] = RIVALS, False
        each.sampling = records.tobytes()
        drafted = next(passes)
        chances = [1 - 0.5 * math.exp(-margin / ERROR) for margin in _margins(each, records, drafted)]
        all_right = [earlier * chance for earlier, chance in zip(before, chances, strict=True)]
        result.drafts.append(drafted.token_ids)
        result.draft_chances.append(array("f", chances).tobytes())
    result.forward_ns = perf_counter_ns() - started_ns
    return result


def _margins(step: Step, records: np.ndarray, result: StepResult) -> Iterator[float]:
    """In logits, for a pass of one token a chunk. Where the logits are not finite, there is none."""
    top_ids, top_logprobs = array("i", result.top_ids), array("f", result.top_logprobs)
    chosen = zip(array("i", result.token_ids), array("f", result.logprobs), array("i", step.starts), strict=True)
    for row, (token, logprob, position) in enumerate(chosen):
        top = slice(row * RIVALS, (row + 1) * RIVALS)
        scores = dict(zip(top_ids[top], top_logprobs[top], strict=True)) | {token: logprob}
        if temperature := float(records[row]["temperature"]):
            noise = uniform(int(records[row]["seed"]), position, scores)
            scores = {
                each: temperature * (scores[each] - math.log(-math.log(u)))
                for each, u in zip(scores, noise, strict=True)
            }
        margin = scores.pop(token) - max(scores.values())
        yield margin if margin > 0 else 0.0
