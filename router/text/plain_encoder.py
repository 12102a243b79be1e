"""Tokenizes a text that spells control tokens which are not to be read as such."""

import secrets
from collections.abc import Mapping, Sequence
from itertools import product

import tokenizers

Span = tuple[int, int]


class PlainEncoder:
    """The model's tokenizer without its control tokens. The vocabulary is shared, not copied.

    Each real control token is swapped for a stand-in that no client can spell. So the text beside it is stripped,
    normalized and padded by the library, as it is beside the token itself. No result depends on a stand-in's spelling.
    """

    def __init__(self, backend: tokenizers.Tokenizer, control: Mapping[str, int]) -> None:
        self._backend = plain = tokenizers.Tokenizer(backend.model)
        plain.normalizer, plain.pre_tokenizer = backend.normalizer, backend.pre_tokenizer
        plain.post_processor = backend.post_processor
        added = backend.get_added_tokens_decoder()
        ordinary = {token_id: token for token_id, token in sorted(added.items()) if token.content not in control}
        stand_ins = {
            (left, right): tokenizers.AddedToken(
                f"\ue000{secrets.token_hex(16)}", lstrip=left, rstrip=right, normalized=False
            )
            for left, right in product((False, True), repeat=2)
        }
        plain.add_tokens([*ordinary.values(), *stand_ins.values()])
        self._control = control
        self._stand_ins = {text: stand_ins[added[id].lstrip, added[id].rstrip].content for text, id in control.items()}
        self._stand_in_ids = {plain.token_to_id(token.content) for token in stand_ins.values()}
        self._renumbered = {plain.token_to_id(token.content): token_id for token_id, token in ordinary.items()}
        self._unknown = getattr(backend.model, "unk_token", None)

    def encode(self, text: str, control_spans: Sequence[Span]) -> tuple[list[int], list[Span]]:
        parts, position = [], 0
        for start, stop in control_spans:
            parts += [text[position:start], self._stand_ins[text[start:stop]]]
            position = stop
        encoding = self._backend.encode_batch(["".join(parts) + text[position:]], add_special_tokens=False)[0]
        ids: list[int] = []
        spans: list[Span] = []
        tokens, shift = (text[start:stop] for start, stop in control_spans), 0
        for token_id, piece, (start, stop) in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            start += shift
            if token_id in self._stand_in_ids:
                token = next(tokens)
                found = [self._control[token]]
                shift += len(token) - len(self._stand_ins[token])
            elif token_id in self._renumbered:
                found = [self._renumbered[token_id]]
            elif self._control.get(piece) == token_id and piece != self._unknown:  # the vocabulary has it as a word
                found = [each.id for letter in piece for each in self._backend.model.tokenize(letter)]
            else:
                found = [token_id]
            ids += found
            spans += [(start, stop + shift)] * len(found)
        return ids, spans
