"""A grammar's forced tokens as drafts. They are still sampled, since their logprobs are part of the answer."""

from lockstep.router.scheduling.sequence import Sequence
from lockstep.router.scheduling.speculator import DraftSource, Proposal


class ForcedTokens(DraftSource):
    name = "grammar"

    def __init__(self) -> None:
        self.states = {}

    def propose(self, sequence: Sequence, limit: int, spare_rows: int, running: int) -> None:
        """Nothing is known before the masks have come."""

    def lengthen(self, sequence: Sequence, masks: list[bytes], limit: int) -> Proposal | None:
        """The drafts that the grammar allows, and one more if it allows only that one after them."""
        allowed, bits = sequence.draft[: len(masks) - 1], int.from_bytes(masks[-1], "little")
        if len(allowed) + 1 != len(masks) or len(masks) > limit or bits.bit_count() != 1:
            return None
        longer = [*allowed, bits.bit_length() - 1]
        if sequence.draft[: len(longer)] == longer:  # it was asked about, and has no mask after it, as for an EOS
            return None
        return Proposal(self, len(longer), len(longer) + 1, longer)
