"""What one sequence has produced. It is kept packed, and becomes text only as it is read."""

from array import array
from collections.abc import Iterator, Sequence

from lockstep.router.engine.scores import Scores, Top
from lockstep.router.errors import RequestError
from lockstep.router.requests.request import FinishReason, Output, Request, Token
from lockstep.router.text.detokenizer import Detokenizer
from lockstep.router.text.stops import StopMatcher
from lockstep.router.text.tokenizer import Tokenizer


class Transcript:
    """Each reading starts from the beginning. One without `alternatives` leaves `Token.top` empty, and is faster."""

    def __init__(
        self, request: Request, prompt_ids: Sequence[int], prompt_scores: Scores, tokenizer: Tokenizer
    ) -> None:
        self.ids = array("i")
        self.scores = Scores(request.sampling.top_n)
        self.finish_reason: FinishReason | None = None  # of the last token
        self._request = request
        self._prompt_ids = prompt_ids
        self._prompt_scores = prompt_scores
        self._tokenizer = tokenizer
        self._loss: RequestError | None = None

    def text(self) -> str:
        return "".join([output.text for output in self.outputs(alternatives=False)])

    def mean_logprob(self) -> float:
        self._check_kept()
        return sum(self.scores.logprobs) / len(self.scores)

    def outputs(self, alternatives: bool = True) -> Iterator[Output]:
        """A reading that stops short of the end also gets the tokens that come later."""
        request, tokenizer, ids, scores = self._request, self._tokenizer, self.ids, self.scores
        detokenizer = Detokenizer(tokenizer, after=self._prompt_ids)
        stops = StopMatcher(request.stop) if request.stop and not request.keep_stop_text else None
        hidden_ids = tokenizer.eos_ids if request.keep_special_text else tokenizer.special_ids
        with_top = alternatives and request.sampling.top_n
        for row, token_id in enumerate(ids):
            token = self._token(detokenizer, token_id, scores.logprobs[row], scores.top(row) if with_top else ())
            finish_reason = self.finish_reason if row + 1 == len(ids) else None
            hidden = token_id in hidden_ids
            if stops:
                text = stops.push(token.text, hidden) + (stops.flush() if finish_reason else "")
            else:
                text = "" if hidden else token.text
            yield Output(token, text, finish_reason)
        self._check_kept()

    def prompt_tokens(self, alternatives: bool = True) -> Iterator[Token]:
        """The prompt with its logprobs, or nothing if they were not asked for. Read it after the first output."""
        if not self._request.prompt_logprobs:
            return
        detokenizer, scores = Detokenizer(self._tokenizer), self._prompt_scores
        with_top = alternatives and self._request.sampling.top_n
        yield self._token(detokenizer, self._prompt_ids[0], None, ())
        for row in range(len(self._prompt_ids) - 1):
            self._check_kept()
            top = scores.top(row) if with_top else ()
            yield self._token(detokenizer, self._prompt_ids[row + 1], scores.logprobs[row], top)

    def discard(self, cause: RequestError) -> None:
        """Frees it. Every reading raises `cause`, those under way too."""
        self._loss = cause
        del self.ids[:]
        self.scores.clear()
        self._prompt_scores.clear()

    def _check_kept(self) -> None:
        if self._loss:
            raise self._loss

    def _token(self, detokenizer: Detokenizer, token_id: int, logprob: float | None, top: Top) -> Token:
        special = self._tokenizer.special_ids
        others = tuple(Token(id, detokenizer.peek(id), value, id in special) for id, value in top) if top else ()
        return Token(token_id, detokenizer.push(token_id), logprob, token_id in special, others)
