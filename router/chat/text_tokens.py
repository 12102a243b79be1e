"""Tells which of a reply's tokens make up its text."""

from collections import deque
from collections.abc import Iterable, Iterator

from lockstep.router.chat.reply_parser import ReplyParser
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.request import DecodedToken


class TextTokens:
    def __init__(self, generation: Generation, parser: ReplyParser) -> None:
        self._generation = generation
        self._parser = parser
        self._waiting: deque[DecodedToken] = deque()
        self._position = 0  # of the first of them, in characters
        self._span = 0  # the first of the parser's that it can be in

    def among(self, tokens: Iterable[DecodedToken]) -> Iterator[tuple[DecodedToken, str]]:
        """Each with its part of the text. Hand in every token once it is read. One in doubt comes later."""
        parser, waiting = self._parser, self._waiting
        for token in tokens:
            if not self._generation.hides(token.id):
                waiting.append(token)
            # A token with no text is the start of the next character.
            while waiting and (parser.ended or self._position + max(len(waiting[0].text), 1) <= parser.settled):
                first, start, said = waiting.popleft(), self._position, parser.said
                self._position += len(first.text)
                while self._span + 1 < len(said) and said[self._span].stop <= start:
                    self._span += 1
                if said and (span := said[self._span]).stop > start and span.start < max(self._position, start + 1):
                    yield first, first.text[max(span.start - start, 0) : span.stop - start]
