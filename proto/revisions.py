"""The fingerprint, and the revisions of Lockstep's own code that enter it in place of the release's version.

Raise a revision when a change can give any request other ids or logprobs. `tests/golden/` stores no new hash for an old
answer until "cpu" or "router" has risen.
"""

import hashlib
import re

REVISIONS = {
    "cpu": 1,  # the C++ kernels, and all of the shard that feeds them
    "cuda": 1,  # the Triton kernels, likewise
    "router": 1,  # what a request becomes: prompt ids, sampling record, grammar masks and where it ends
}
INTEGER_NUMERICS = "; arithmetic=integer"  # ends a shard's description of what decides its bits


def fingerprint(numerics: str, *others: object) -> str:
    in_float = _named((numerics.removesuffix(INTEGER_NUMERICS), *others))
    return in_integers(in_float) if numerics.endswith(INTEGER_NUMERICS) else in_float


def with_weights(numerics: str, digest: str) -> str:
    return re.sub(r"(?<=; weights=)\w+", digest, numerics)


def in_integers(float_fingerprint: str) -> str:
    """The same launch's with integer arithmetic. Two fingerprints thus show when that is all they differ in."""
    return _named((float_fingerprint, INTEGER_NUMERICS))


def _named(deciding: tuple[object, ...]) -> str:
    return f"fp_{hashlib.sha256(repr(deciding).encode()).hexdigest()[:16]}"
