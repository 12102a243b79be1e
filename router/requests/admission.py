"""Admits a call or refuses it, and counts the slots of --max-concurrent-requests."""

import asyncio
from collections.abc import Sequence

from lockstep.proto.settings import RouterSettings
from lockstep.router.engine.fleet import Fleet
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.errors import InvalidRequest, Overloaded, Unavailable
from lockstep.router.requests.catalog import Catalog
from lockstep.router.requests.request import Request
from lockstep.router.requests.ticket import Ticket
from lockstep.router.requests.validation import check_request


class Admission:
    def __init__(self, settings: RouterSettings, info: FleetInfo, fleet: Fleet, catalog: Catalog) -> None:
        self._settings, self._info, self._fleet, self._catalog = settings, info, fleet, catalog
        self.max_sequences = settings.limits.max_concurrent_requests * settings.num_replicas
        self._slots_taken = 0  # by sequences being prepared, queued or running
        self._draining = False
        self._idle = asyncio.Event()

    @property
    def healthy(self) -> bool:
        return not self._draining and not self._catalog.paused.abandoned and self._fleet.healthy

    def admit(self, ticket: Ticket, requests: Sequence[Request]) -> None:
        """Checks all but the prompts, and takes a slot for each choice, or for none. Once for each ticket."""
        ticket.checked = True
        for request in requests:
            check_request(request, self._settings, self._info)
            self._catalog.slot_of(request)
        count, replica = sum(request.choices for request in requests), ticket.wanted_replica
        if self._draining:
            raise Unavailable("the server is shutting down")
        if count > self.max_sequences:  # no retry would help
            raise InvalidRequest(
                f"the request needs {count} sequences at once, and the server runs at most {self.max_sequences}"
            )
        if replica is not None and not self._fleet.stats()[replica].alive:
            raise Unavailable(f"replica {replica} is down; try again, or leave out `x-replica`")
        if self._slots_taken + count > self._fleet.max_jobs:
            raise Overloaded()
        ticket.slots = count
        self._slots_taken += count

    def free(self, ticket: Ticket, count: int) -> None:
        ticket.slots -= count
        self._slots_taken -= count
        ticket.wake()
        if not ticket.slots:
            ticket.ended.set()
        if not self._slots_taken:
            self._idle.set()

    async def drain(self) -> None:
        """Refuses new work and waits for the rest. Raises TimeoutError after the drain timeout."""
        self._draining = True
        self._catalog.drain()
        if self._slots_taken:
            self._idle.clear()
            await asyncio.wait_for(self._idle.wait(), self._settings.drain_timeout_s)
