"""What replays an answer and shows that it is the same, whichever API gave it."""

from collections.abc import Iterable

from typing_extensions import TypedDict

from lockstep.proto.release import VERSION, commit
from lockstep.router.engine.messages import Weights
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.ticket import Ticket
from lockstep.router.text.tokenizer import Tokenizer


class Provenance(TypedDict):
    """Who gave an answer. It is the whole proof of one that generates nothing."""

    release: str
    commit: str | None
    fingerprint: str
    identity: dict[str, str]


class ServerProof(Provenance):
    """The server's part of `lockstep.proto.results.Proof`. The tokens are read as they are sent."""

    seeds: list[int | None]
    template_date: str | None
    tokens: Iterable[Iterable[tuple[int, float | None, str]]]
    texts: Iterable[str]
    finish_reasons: list[str | None]
    images: dict[str, str]


def provenance(weights: Weights) -> Provenance:
    identity = weights.identity.parts()
    return {"release": VERSION, "commit": commit(), "fingerprint": weights.fingerprint, "identity": identity}


def proof(ticket: Ticket, tokenizer: Tokenizer) -> ServerProof:
    """Of every generation, as far as it has got."""

    def tokens(generation: Generation) -> Iterable[tuple[int, float | None, str]]:
        return ((token.id, token.logprob, own_text(tokenizer, token.id)) for token in generation.tokens())

    return {
        "seeds": [generation.seed for generation in ticket.generations],
        "template_date": ticket.template_date.isoformat() if ticket.template_date else None,
        **provenance(ticket.generations[0].job.weights),
        "tokens": map(tokens, ticket.generations),
        "texts": (generation.text() for generation in ticket.generations),
        "finish_reasons": [generation.finish_reason for generation in ticket.generations],
        "images": ticket.fetched,
    }


def own_text(tokenizer: Tokenizer, token_id: int) -> str:
    """A token's text, whatever its context. As at OpenAI, part of a character is spelt `bytes:\\xe2\\x80`."""
    if (text := tokenizer.token_text[token_id]) is not None:
        return text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in tokenizer.token_bytes[token_id])
