"""What --record stores of a call that has ended, whichever API brought it."""

import time
from functools import partial

from lockstep.router.recording.call import Call, Choice, Sent
from lockstep.router.recording.recorder import Take
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.proof import provenance
from lockstep.router.requests.ticket import Ticket


def record(ticket: Ticket, take: Take) -> None:
    """A call that was refused generated nothing, and leaves no line."""
    if ticket.generations:
        if any(each.discarded for each in ticket.generations):
            take.lose("too_large", "its answer outgrew the router's memory budget")
        take.finish(partial(_call, ticket, take))
    take.release()


def _call(ticket: Ticket, take: Take, request: Sent) -> Call:
    generations = ticket.generations
    cuts = (ticket.replay and ticket.replay.max_tokens) or [None] * len(generations)
    choices = [_choice(each, take.streamed, cut) for each, cut in zip(generations, cuts, strict=False)]
    is_whole = all(each.finish_reason for each in choices) and (take.streamed or take.answered)
    error = None if is_whole else ticket.error
    return Call(
        id=ticket.origin.request_id or ticket.id,
        request=request,
        reply=take.reply if is_whole else (),
        streamed=take.streamed,
        ending="finished" if is_whole else "failed" if error else "cut",
        error=str(error) if error else None,
        ended_at=time.time(),
        seed=ticket.seed,
        prompt_seeds=[each.job.sampling.seed for each in generations if each.index == 0],
        template_date=ticket.template_date.isoformat() if ticket.template_date else None,
        provenance=dict(provenance(generations[0].job.weights)),
        images=ticket.fetched,
        choices=choices,
    )


def _choice(generation: Generation, streamed: bool, cut: int | None) -> Choice:
    """`cut` is where a replay had it end, which its request alone would not."""
    count = generation.read_tokens if streamed else generation.generated_tokens - generation.unverified
    reason = generation.finish_reason if count == generation.generated_tokens else None
    if reason == "length" and count == cut:
        reason = None
    return Choice(generation.seed, *generation.first(count), reason)
