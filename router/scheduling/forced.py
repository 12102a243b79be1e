"""A grammar's forced tokens as drafts. They are still sampled, since their logprobs are part of the answer."""

FORCED = "grammar"  # their source, in metrics


def with_forced_token(draft: list[int], masks: list[bytes], limit: int) -> list[int] | None:
    """The drafts that the grammar allows and one more, if it allows only that one after them.

    There is a mask for the next token, and one after each draft that is allowed.
    """
    allowed, bits = draft[: len(masks) - 1], int.from_bytes(masks[-1], "little")
    if len(allowed) + 1 != len(masks) or len(masks) > limit or bits.bit_count() != 1:
        return None
    longer = [*allowed, bits.bit_length() - 1]
    # If it was asked about already, it has no mask after it, as for an EOS.
    return None if draft[: len(longer)] == longer else longer
