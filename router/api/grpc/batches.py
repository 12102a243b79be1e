"""The batches that generate.v3 clients hold.

The engine knows nothing of them. Their requests run like any other, and each step hands out a token that may be
waiting already.
"""

import asyncio
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from lockstep.router.errors import InvalidRequest, Overloaded, RequestError
from lockstep.router.requests.generation import Generation
from lockstep.router.requests.request import DecodedToken
from lockstep.router.requests.streams import Streams
from lockstep.router.requests.ticket import Ticket

Key = tuple[str, int]  # the connection, and the id that it chose


class UnknownBatch(RequestError):
    status = 404


class BusyBatch(RequestError):
    status = 409


class Member:
    """A request of a batch. It keeps the ticket of the call that brought it open until it is closed."""

    def __init__(self, streams: Streams, ticket: Ticket, generation: Generation) -> None:
        ticket.keepers += 1
        self.generation = generation
        self.finished = False
        self._streams = streams
        self._ticket = ticket

    async def step(self) -> DecodedToken:
        while not (tokens := self.generation.read(1)):
            if self._ticket.error:
                raise self._ticket.error
            if self.generation.ended_at:
                raise UnknownBatch("the batch was cleared during this call")
            await self._ticket.changed()
        self.finished = tokens[0].finish_reason is not None
        return tokens[0]

    def close(self) -> None:
        self._streams.abort(self._ticket, self.generation)
        self._streams.close(self._ticket)


class ClientBatch:
    def __init__(self, key: Key, members: dict[int, Member]) -> None:
        self.key = key
        self.members = members  # by request id
        self.expiry: asyncio.TimerHandle | None = None  # None while a call has the batch

    def keep(self, request_ids: Iterable[int]) -> None:
        kept = {request_id: self.members.pop(request_id) for request_id in dict.fromkeys(request_ids)}
        for member in self.members.values():
            member.close()
        self.members = kept


class ClientBatches:
    def __init__(self, max_requests: int, idle_s: float) -> None:
        self._max_requests = max_requests
        self._idle_s = idle_s
        self._batches: dict[Key, ClientBatch] = {}

    def __len__(self) -> int:
        return len(self._batches)

    def check_room(self, count: int) -> None:
        """A finished request frees its place in the engine, but its tokens wait here until they are fetched."""
        held = sum(len(batch.members) for batch in self._batches.values())
        if held and held + count > self._max_requests:
            raise Overloaded()

    def add(self, key: Key, members: dict[int, Member]) -> None:
        """As in TGI, it replaces an earlier batch with its id."""
        self.drop(key)
        self._batches[key] = ClientBatch(key, members)
        self._arm(self._batches[key])

    def find(self, key: Key) -> ClientBatch:
        batch = self._batches.get(key)
        if batch is None:
            raise UnknownBatch(
                f"Batch ID {key[1]} not found in cache: it has ended, belongs to another connection, "
                f"or went unused for {self._idle_s:g} s"
            )
        if batch.expiry is None:
            raise BusyBatch(f"batch {key[1]} is in use by another call")
        return batch

    def merge(self, keys: Sequence[Key]) -> ClientBatch:
        """Into the first. If they cannot be merged, nothing changes."""
        first, *others = batches = [self.find(key) for key in keys]
        check_distinct([request_id for batch in batches for request_id in batch.members])
        for other in others:
            first.members |= other.members
            other.members = {}
            self.drop(other.key)
        return first

    @contextmanager
    def in_use(self, batch: ClientBatch) -> Iterator[None]:
        """A call that fails or is cancelled has lost tokens, so it takes the batch with it."""
        assert batch.expiry is not None
        batch.expiry.cancel()
        batch.expiry = None
        goes_on = False
        try:
            yield
            goes_on = not all(member.finished for member in batch.members.values())
        finally:
            if self._batches.get(batch.key) is batch:
                if goes_on:
                    self._arm(batch)
                else:
                    self.drop(batch.key)

    def drop(self, key: Key) -> None:
        if batch := self._batches.pop(key, None):
            if batch.expiry:
                batch.expiry.cancel()
            batch.keep(())

    def drop_connection(self, peer: str) -> None:
        for key in [key for key in self._batches if key[0] == peer]:
            self.drop(key)

    def expire_after(self, idle_s: float) -> None:
        self._idle_s = idle_s
        for batch in self._batches.values():
            if batch.expiry:
                batch.expiry.cancel()
                self._arm(batch)

    def _arm(self, batch: ClientBatch) -> None:
        batch.expiry = asyncio.get_running_loop().call_later(self._idle_s, self.drop, batch.key)


def check_distinct(request_ids: Sequence[int]) -> None:
    if len(set(request_ids)) < len(request_ids):
        raise InvalidRequest("two requests of a batch have the same id")
