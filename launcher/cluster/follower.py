"""The launcher of a node other than 0: it joins node 0, then starts and ends shards as it is told."""

import asyncio
import logging

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.cluster import link
from lockstep.launcher.cluster.link import Link, Secret
from lockstep.launcher.supervise import events
from lockstep.launcher.supervise.node import LocalNode, Membership
from lockstep.proto.runtime.errors import StartupError

log = logging.getLogger(__name__)

_RETRY_S = 0.5
_CONNECT_TIMEOUT_S = 10.0


async def join(flags: Flags, secret: Secret, facts: dict[str, str]) -> tuple[Link, Membership]:
    """Waits for node 0, which may still be downloading, or not have a name in DNS yet."""
    where = f"{flags.master_addr} port {flags.master_port}"
    log.info("Joining node 0 at %s", where)
    deadline = asyncio.get_running_loop().time() + flags.startup_timeout
    while True:
        try:
            connecting = asyncio.open_connection(flags.master_addr, flags.master_port)
            leader = Link(*await asyncio.wait_for(connecting, _CONNECT_TIMEOUT_S))
            break
        except (OSError, UnicodeError) as error:
            if asyncio.get_running_loop().time() >= deadline:
                raise StartupError(
                    f"node 0 did not answer at {where} within {flags.startup_timeout:g} s ({error or 'timed out'}); "
                    "check --master-addr and --master-port, or raise --startup-timeout"
                ) from None
            await asyncio.sleep(_RETRY_S)
    try:
        instance_id = await asyncio.wait_for(_greet(leader, flags.node_rank, secret, facts), link.HANDSHAKE_TIMEOUT_S)
    except TimeoutError:
        instance_id = None
    if instance_id is None:
        raise StartupError(f"what listens at {where} is not node 0 of this launch; check --master-port and the secret")
    log.info("Joined instance %s as node %d", instance_id, flags.node_rank)
    return leader, Membership(instance_id, leader.local_host, secret.for_shards(instance_id))


async def _greet(leader: Link, node: int, secret: Secret, facts: dict[str, str]) -> str | None:
    challenge, nonce = await leader.receive(), link.nonce()
    if not isinstance(challenge, link.Challenge):
        return None
    leader.send(link.Hello(node, facts, nonce, secret.sign("hello", challenge.nonce, nonce, node, facts)))
    match await leader.receive():
        case link.Refused(reason):
            raise StartupError(f"node 0 refused this node: {reason}")
        case link.Welcome(instance_id, proof) if secret.verify(proof, "welcome", challenge.nonce, nonce, instance_id):
            return instance_id
    return None


async def work(leader: Link, local: LocalNode, membership: Membership) -> None:
    """Returns when node 0 stops cleanly."""

    def report(event: object) -> None:
        if isinstance(event, events.RankEnded):
            log.warning("%s", event.reason)
        leader.send(event)

    try:
        while not isinstance(order := await leader.receive(), events.Shutdown):
            if order is None:
                raise StartupError("the connection to node 0 is lost; launch this node again once node 0 is back")
            local.obey(order, membership, report)
        if order.error:
            raise StartupError(f"node 0 has stopped: {order.error}")
    finally:
        await local.close()
        leader.close()
