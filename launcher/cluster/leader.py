"""Node 0's view of all nodes: its own shards, and the launchers that join it at --master-port."""

import asyncio
import logging
import socket
from collections.abc import Callable

from lockstep.launcher.cluster import link
from lockstep.launcher.cluster.link import Link, Secret
from lockstep.launcher.supervise import events
from lockstep.launcher.supervise.node import LocalNode, Membership

log = logging.getLogger(__name__)


class Cluster:
    """A single node is a cluster that never listens."""

    def __init__(self, local: LocalNode, membership: Membership, emit: Callable[[object], None]) -> None:
        self._local = local
        self._membership = membership
        self._emit = emit
        self._links: dict[int, Link] = {}
        self._server: asyncio.Server | None = None
        self._connections: dict[asyncio.Task[None], Link] = {}

    def send(self, node: int, order: events.StartRanks | events.StopRanks | events.Shutdown) -> None:
        if node in self._links:
            self._links[node].send(order)
        elif node == 0 and not isinstance(order, events.Shutdown):
            self._local.obey(order, self._membership, self._emit)

    def stopped_ranks(self, replica: int) -> list[int]:
        return self._local.stopped_ranks(replica)

    async def listen(self, bound: socket.socket, secret: Secret, nodes: int, facts: dict[str, str]) -> None:
        def connected(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            peer = Link(reader, writer)
            task = asyncio.create_task(self._serve(peer, secret, nodes, facts))
            self._connections[task] = peer
            task.add_done_callback(self._connections.pop)

        self._server = await asyncio.start_server(connected, sock=bound)
        log.info("Waiting for %d more node(s) at %s port %d", nodes - 1, *bound.getsockname()[:2])

    async def close(self, error: str | None) -> None:
        if self._server:
            self._server.close()
        for peer in self._links.values():
            peer.send(events.Shutdown(error))
        for peer in self._connections.values():
            peer.close()
        await self._local.close()

    async def _serve(self, peer: Link, secret: Secret, nodes: int, facts: dict[str, str]) -> None:
        try:
            node = await asyncio.wait_for(self._admit(peer, secret, nodes, facts), link.HANDSHAKE_TIMEOUT_S)
        except TimeoutError:
            node = None
        if node is not None:
            log.info("Node %d joined from %s", node, peer.peer_host)
            self._emit(events.NodeJoined(node))
            while event := await peer.receive():
                self._emit(event)
            del self._links[node]
            self._emit(events.NodeLost(node))
        peer.close()

    async def _admit(self, peer: Link, secret: Secret, nodes: int, facts: dict[str, str]) -> int | None:
        peer.send(challenge := link.Challenge(link.nonce()))
        hello = await peer.receive()
        if not isinstance(hello, link.Hello):
            return None  # a port scan or a probe
        if not secret.verify(hello.proof, "hello", challenge.nonce, hello.nonce, hello.node, hello.facts):
            reason = "its secret is not node 0's; give every node the same LOCKSTEP_SECRET or --secret-file"
        elif name := next((name for name in facts if hello.facts.get(name) != facts[name]), None):
            reason = (
                f"its {name} is {hello.facts.get(name)}, but node 0's is {facts[name]}; "
                "give every node the same release, model and flags"
            )
        elif hello.node in self._links or not 0 < hello.node < nodes:
            reason = f"--node-rank {hello.node} has joined already; give each node its own"
        else:
            instance_id = self._membership.instance_id
            peer.send(link.Welcome(instance_id, secret.sign("welcome", challenge.nonce, hello.nonce, instance_id)))
            self._links[hello.node] = peer
            return hello.node
        log.warning("Refused a node at %s: %s", peer.peer_host, reason)
        peer.send(link.Refused(reason))
        return None
