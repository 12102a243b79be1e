"""Holds back the finish of a reply until its JSON is known to fit what its grammar could not enforce."""

from collections.abc import Set

from lockstep.router.errors import GenerationError
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.ticket import Ticket
from lockstep.router.text.grammar import JsonValue
from lockstep.router.text.grammar.compiler import GrammarCompiler


class FormatCheck:
    def __init__(self, grammars: GrammarCompiler, eos_ids: Set[int]) -> None:
        self._grammars = grammars
        self._eos_ids = eos_ids

    def doubtful(self, generation: Generation) -> list[JsonValue]:
        """Those of a finished generation that its grammar does not vouch for. Usually there are none."""
        grammar = generation.request.grammar
        if not grammar or generation.finish_reason == "length":
            return []
        return grammar.values_in(generation.text()) if generation.relaxed or self._was_cut(generation) else []

    async def verify(self, ticket: Ticket, generation: Generation, values: list[JsonValue]) -> None:
        """Raises a RequestError unless they all fit."""
        for value in values:
            if problem := await self._grammars.misfit(value):
                await _after_earlier_choices(ticket, generation)
                if self._was_cut(generation):
                    remedy = "A stop condition ended it: remove `stop`, `stop_token_ids` or `repetition_detection`"
                else:
                    remedy = "That is checked only afterwards: ask for it in the prompt, or try another `seed`"
                raise GenerationError(f"{value.name} does not fit its schema: {problem}. {remedy}")

    def _was_cut(self, generation: Generation) -> bool:
        """A grammar allows an end-of-text token only where its text is whole."""
        return generation.last_id not in self._eos_ids


async def _after_earlier_choices(ticket: Ticket, generation: Generation) -> None:
    """So the error is that of the first choice that has one, in whichever order the choices finish."""
    siblings = [each for each in ticket.generations if each.request is generation.request]
    for each in siblings[: generation.index]:
        while each.ended_at is None:
            await ticket.changed()
