"""The sampler's rules, which every backend follows.

A row with a target reports the target's raw logprob and the raw top logprobs. Any other row goes through, in order:

1. Watermark: add `watermark_delta` where `uniform(WATERMARK_SEED, the row's input token, id) < watermark_gamma`.
2. Penalties, for ids seen at positions 0 to the row's own. Repetition: a negative logit times the penalty, any other
   divided by it. Then subtract `frequency_penalty * count / (position + 1)`. Then, counting from `prompt_length` on,
   subtract `count_penalty * count + presence_penalty` where that count is not zero.
3. Logit biases. Logits are then clamped to +-LOGIT_LIMIT, and NaN counts as the lower bound.
4. The grammar mask.
5. Unless greedy (temperature 0): subtract the best logit and divide by the temperature. Min-p keeps the ids with
   exp(logit) >= `min_p`; top-k those that fewer than k others beat; top-p those whose betters hold less than p of the
   mass; typical-p the same, where better means a surprise closer to the entropy. Each sees what the one before left,
   and keeps ties together.
6. The choice is the argmax, ties to the lower id; unless greedy, of logit - log(-log(uniform(seed, position, id))).

Logprobs are the log-softmax of what step 5 left or, with `raw_logprobs`, of the logits as they came. If any of
those is NaN or infinite, the row's own logprob is NaN, which fails its request. Its id is chosen as usual, since the
next step may already be on its way.

`uniform` has no state. With `key = mix64(seed ^ mix64(counter + 1))` and `bits = mix32(mix32(id ^ low32(key)) +
high32(key))`, it is `((bits >> 9) + 0.5) / 2**23`: exact in float32, and strictly inside (0, 1).
"""

from collections.abc import Iterable

import numpy as np

from lockstep.proto.sampling import RECORD_FIELDS

LOGIT_LIMIT = 1e30
WATERMARK_SEED = 15485863
# A mix is: x ^= x >> a; x *= b; x ^= x >> c; x *= d; x ^= x >> e. These are SplitMix64's and MurmurHash3's constants.
MIX64 = (30, 0xBF58476D1CE4E5B9, 27, 0x94D049BB133111EB, 31)
MIX32 = (16, 0x85EBCA6B, 13, 0xC2B2AE35, 16)

RECORD = np.dtype([(name, f"<{code}") for name, code in RECORD_FIELDS.items()])
RECORD_WORDS = RECORD.itemsize // 4


def uniform(seed: int, counter: int, ids: Iterable[int]) -> list[float]:
    """For a few ids on the host, where NumPy's calls would cost more than the arithmetic."""
    key = _mix(seed ^ _mix(counter + 1, MIX64, 64), MIX64, 64)
    return [((_mix(_mix(each ^ key, MIX32, 32) + (key >> 32), MIX32, 32) >> 9) + 0.5) / 2**23 for each in ids]


def _mix(x: int, constants: tuple[int, ...], bits: int) -> int:
    (a, b, c, d, e), mask = constants, (1 << bits) - 1
    x &= mask
    x = (x ^ x >> a) * b & mask
    x = (x ^ x >> c) * d & mask
    return x ^ x >> e
