"""The model's vocabulary as llguidance needs it. The helpers ask for this, and so need no tokenizer of their own."""

from functools import cached_property

from lockstep.router.text.tokenizer import Tokenizer


class Vocabulary:
    """Special tokens, and added tags such as `<tool_call>`, match only by their id."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.eos_ids = sorted(token_id for token_id in tokenizer.eos_ids if token_id < size)
        self.special_ids = {token_id for token_id in tokenizer.tag_ids | tokenizer.special_ids if token_id < size}
        self._tokenizer = tokenizer
        self._size = size

    @cached_property
    def tokens(self) -> list[bytes]:
        return [self._tokenizer.bytes_of(token_id) for token_id in range(self._size)]

    def spell(self, data: bytes) -> list[int]:
        """The usual tokens for text in the middle of an answer, or its single bytes if those spell something else."""
        text = data.decode(errors="replace")
        ids = self._tokenizer.encode(f"\n{text}" if self._tokenizer.pads_first_word else text, False)
        spelled = b""
        for start in reversed(range(len(ids))):
            if ids[start] in self.special_ids or ids[start] >= self._size:
                break
            spelled = self.tokens[ids[start]] + spelled
            if spelled == data:
                return ids[start:]
        return [self._byte_ids[byte] for byte in data if byte in self._byte_ids]

    def spell_tag(self, tag: str) -> list[int]:
        token_id = self._tokenizer.token_to_id(tag)
        return self.spell(tag.encode()) if token_id is None else [token_id]

    @cached_property
    def _byte_ids(self) -> dict[int, int]:
        return {data[0]: token_id for token_id, data in enumerate(self.tokens) if len(data) == 1}
