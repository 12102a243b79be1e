"""SentencePiece's BPE: merges over characters, with bytes for those that the vocabulary lacks."""

from collections.abc import Container

from lockstep.proto.source.gguf.vocabulary import SPACE, TokenType, Vocabulary
from lockstep.proto.source.interface import Json

_PREPEND_SCHEME = "metaspace.prepend_scheme"
_LONGEST_PIECE = 512  # that SentencePiece can be set to learn. Splitting a piece takes the square of its length


def parts(vocabulary: Vocabulary) -> Json:
    ids, scheme = vocabulary.ids(SPACE), _prepend_scheme(vocabulary)
    normalizers = [*vocabulary.normalizers(), {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}]
    decoders: list[Json] = [
        {"type": "Replace", "pattern": {"String": SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    metaspace = {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": False}
    if scheme == "legacy":
        normalizers.insert(0, {"type": "Prepend", "prepend": SPACE})
    if scheme != "never":
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": metaspace if scheme in ("first", "always") else None,
        "model": {
            "type": "BPE",
            "unk_token": vocabulary.named("unk"),
            "fuse_unk": True,
            "byte_fallback": True,
            "vocab": ids,
            "merges": _merges(vocabulary, ids) if vocabulary.kind == "llama" else vocabulary.array("merges", str),
        },
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _prepend_scheme(vocabulary: Vocabulary) -> str:
    """Where a space is put before text. "legacy" is Llama 2's way: at the start and after each added token."""
    fields = vocabulary.fields
    if not fields.flag("add_space_prefix", vocabulary.kind == "llama" or fields.has(_PREPEND_SCHEME)):
        return "never"
    if fields.has(_PREPEND_SCHEME):
        if (scheme := fields.text(_PREPEND_SCHEME)) not in ("never", "first", "always"):
            raise fields.invalid(_PREPEND_SCHEME, "never, first or always")
        return scheme
    # Most files are older than that key. Mistral's templates write the spaces that follow its control tokens.
    is_mistral = "[INST]" in (vocabulary.tokens[token_id] for token_id in vocabulary.added)
    return "first" if is_mistral or " [INST]" in vocabulary.templates.get("default", "") else "legacy"


def _merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[str]:
    """SentencePiece joins the neighbors that make the best piece, so every way to cut a piece in two is a merge."""
    types, added = vocabulary.types, vocabulary.added
    learned = {piece: index for piece, index in ids.items() if types[index] == TokenType.NORMAL and index not in added}
    scores = vocabulary.per_token("scores", float)
    if len({scores[index] for index in learned.values()} if scores else ()) > 1:
        ranked = sorted(learned, key=lambda piece: (-scores[learned[piece]], -len(piece)))
    else:
        # A file made from tokenizer.json has no scores. Ids are in their order, but that runs of spaces come last.
        ranked = sorted(learned, key=lambda piece: 0 if piece.strip(SPACE) else _LONGEST_PIECE + 1 - len(piece))
    # Added runs of spaces are matched before anything else, and longest first.
    runs = sorted((piece for piece in ids.keys() - learned.keys() if not piece.strip(SPACE)), key=len, reverse=True)
    halves = {piece for piece in (*runs, *ranked) if " " not in piece and len(piece) <= _LONGEST_PIECE}
    return [merge for piece in (*runs, *ranked) if piece in halves for merge in _cuts(piece, halves)]


def _cuts(piece: str, halves: Container[str]) -> list[str]:
    """The longest left half first, since of equal pairs SentencePiece joins the leftmost."""
    places = range(len(piece) - 1, 0, -1)
    return [f"{piece[:at]} {piece[at:]}" for at in places if piece[:at] in halves and piece[at:] in halves]
