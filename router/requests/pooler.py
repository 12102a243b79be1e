"""Embeds, reranks and classifies: turns a request's inputs into the engine's pool jobs, and gathers their vectors."""

from lockstep.router.requests.pool_request import Pooled, PoolRequest
from lockstep.router.requests.ticket import Ticket


class Pooler:
    async def run(self, ticket: Ticket, request: PoolRequest) -> Pooled:
        """Admits the request, and waits for all its vectors. Raises RequestError."""
        raise NotImplementedError
