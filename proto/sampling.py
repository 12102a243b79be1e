"""How a sequence's tokens are chosen, and the fixed-size record in which that travels to the sampling kernels."""

import struct
from dataclasses import dataclass, field, fields
from functools import cached_property

BLOCK_TOKENS = 16
MAX_TOP_N = 20
MAX_LOGIT_BIASES = 300


@dataclass(frozen=True)
class Sampling:
    """The defaults are greedy and neutral. Field order is record order: the seed, then one 32-bit word each."""

    seed: int = 0
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0  # over prompt and output
    frequency_penalty: float = 0.0  # TGI's: times count / length, over prompt and output
    count_penalty: float = 0.0  # OpenAI's frequency penalty: times count, over the output
    presence_penalty: float = 0.0  # OpenAI's: once, over the output
    watermark_gamma: float = 0.0
    watermark_delta: float = 0.0  # 0 is off
    top_n: int = 0
    raw_logprobs: bool = False  # report logprobs from before the warpers
    prompt_length: int = 0  # where the output starts
    logit_bias: tuple[tuple[int, float], ...] = field(default=(), metadata={"in_record": False})

    @cached_property
    def record(self) -> bytes:
        return RECORD.pack(*(getattr(self, name) for name in RECORD_FIELDS))


_FIELDS = [item for item in fields(Sampling) if item.metadata.get("in_record", True)]
RECORD_FIELDS = tuple(item.name for item in _FIELDS)
RECORD = struct.Struct("<Q" + "".join("f" if item.type is float else "i" for item in _FIELDS[1:]))


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_TOKENS)
