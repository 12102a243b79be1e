"""The model's vocabulary as llguidance needs it."""

from llguidance import LLTokenizer, TokenizerWrapper

from lockstep.router.text.tokenizer import Tokenizer


def build_vocabulary(tokenizer: Tokenizer, vocab_size: int, eos_ids: list[int]) -> LLTokenizer:
    """From the detokenizer's own bytes. Given tokenizer.json, the library would load a second tokenizer."""
    spelling = TokenizerWrapper(_Spelling(tokenizer, vocab_size, eos_ids[0]))
    # Each of the two calls holds the GIL, so the event loop gets a turn between them.
    return LLTokenizer(spelling, eos_token=eos_ids, slices=[]).with_slices(LLTokenizer.general_slices())


class _Spelling:
    """What TokenizerWrapper wraps. Special tokens, and added tags such as `<tool_call>`, match only by their id."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_id: int) -> None:
        tags = {token_id for token_id, text in tokenizer.added_tokens.items() if text[0] == "<" and text[-1] == ">"}
        self.eos_token_id = eos_id
        self.tokens = [tokenizer.bytes_of(token_id) for token_id in range(vocab_size)]
        self.special_token_ids = sorted(token_id for token_id in tags | tokenizer.special_ids if token_id < vocab_size)
        self._tokenizer = tokenizer
        self._no_text = tags | tokenizer.special_ids
        self._byte_ids = {data[0]: token_id for token_id, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, data: bytes) -> list[int]:
        """The usual tokens for text in the middle of an answer, or its single bytes if those spell something else."""
        text = data.decode(errors="replace")
        ids = self._tokenizer.encode(f"\n{text}" if self._tokenizer.pads_first_word else text, False)
        spelled = b""
        for start in reversed(range(len(ids))):
            if ids[start] in self._no_text or ids[start] >= len(self.tokens):
                break
            spelled = self.tokens[ids[start]] + spelled
            if spelled == data:
                return ids[start:]
        return [self._byte_ids[byte] for byte in data if byte in self._byte_ids]
