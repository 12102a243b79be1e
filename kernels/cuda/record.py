"""What both halves of the sampler need: a request's settings, and its noise."""

# Triton reads an annotation as an order to specialize, so kernels annotate only their constants.
# ruff: noqa: ANN001, ANN201, ANN202
# mypy: allow-untyped-defs, disable-error-code="annotation-unchecked"

import triton
import triton.language as tl

from lockstep.kernels import sampling

MIX64 = tl.constexpr(sampling.MIX64)
MIX32 = tl.constexpr(sampling.MIX32)
RECORD_WORDS = tl.constexpr(sampling.RECORD_WORDS)
# Constants, so that they are part of the compile cache's key.
NAMES = tl.constexpr(sampling.RECORD.names)
KINDS = tl.constexpr("".join(sampling.RECORD[name].kind for name in sampling.RECORD.names or ()))


@triton.constexpr_function
def _index(names, name):
    return list(names).index(name)


@triton.jit
def setting(record, NAME: tl.constexpr):
    """The seed comes first, and takes two words. Every other field takes one."""
    INDEX: tl.constexpr = _index(NAMES, NAME)
    if INDEX == 0:
        return tl.load(record).to(tl.uint32).to(tl.uint64) | (tl.load(record + 1).to(tl.uint32).to(tl.uint64) << 32)
    elif KINDS[INDEX] == "f":
        return tl.load(record + INDEX + 1).to(tl.float32, bitcast=True)
    else:
        return tl.load(record + INDEX + 1)


@triton.jit
def _mix(x, MIX: tl.constexpr):
    x = (x ^ (x >> MIX[0])) * MIX[1]
    x = (x ^ (x >> MIX[2])) * MIX[3]
    return x ^ (x >> MIX[4])


@triton.jit
def noise_key(seed, counter):
    return _mix(_mix((counter + 1).to(tl.uint64), MIX64) ^ seed, MIX64)


@triton.jit
def uniform(key, ids):
    bits = _mix(_mix(ids.to(tl.uint32) ^ key.to(tl.uint32), MIX32) + (key >> 32).to(tl.uint32), MIX32)
    return ((bits >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)
