"""The seed of each choice. Any of them, sent as a request's own, repeats that choice alone."""

import hashlib
import secrets
import struct

_BITS = 52  # so that a seed survives JavaScript and jq, whose numbers are doubles


def draw_seed() -> int:
    return secrets.randbits(_BITS)


def choice_seed(seed: int, index: int) -> int:
    """Later choices' are hashed, so that requests with neighbouring seeds have no choice in common."""
    seed %= 2**64
    if index == 0:
        return seed
    return int.from_bytes(hashlib.sha256(struct.pack("<QQ", seed, index)).digest(), "little") % 2**_BITS
