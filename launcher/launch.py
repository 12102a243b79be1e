"""One launch, from checked flags to its exit. What can fail quickly is done before what takes long."""

import asyncio
import logging
import os
import secrets
import signal
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from lockstep.launcher import settings
from lockstep.launcher.cli import checks
from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.cluster import follower
from lockstep.launcher.cluster.leader import Cluster
from lockstep.launcher.cluster.link import Secret
from lockstep.launcher.host import machine, placement, ports
from lockstep.launcher.host.instance import Instance
from lockstep.launcher.host.machine import Gpus
from lockstep.launcher.host.placement import Layout, Seat
from lockstep.launcher.hub import models
from lockstep.launcher.hub.companions import Companions, find_companions
from lockstep.launcher.hub.contents import Need
from lockstep.launcher.plan import run_planner
from lockstep.launcher.supervise import events
from lockstep.launcher.supervise.child import Child
from lockstep.launcher.supervise.node import LocalNode, Membership
from lockstep.launcher.supervise.process import Process, Spawner
from lockstep.launcher.supervise.signals import Stopper
from lockstep.launcher.supervise.supervisor import Supervisor
from lockstep.proto.control import Serving
from lockstep.proto.release import release
from lockstep.proto.runtime import claims
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ModelSettings
from lockstep.proto.source import open_source
from lockstep.proto.source.task import read_task

log = logging.getLogger(__name__)

_LEADER_EXIT_S = 20.0  # beyond its drain, for node 0 to end the launch


@dataclass(frozen=True)
class _Ports:
    hostname: str
    http: ports.Reservation
    prometheus: ports.Reservation | None
    grpc: ports.Reservation | None  # gRPC binds its own socket, beside this one
    master: ports.Reservation | None


@dataclass(frozen=True)
class _Launch:
    flags: Flags
    layout: Layout
    model: ModelSettings
    companions: Companions
    instance: Instance
    local: LocalNode
    stopper: Stopper


async def launch(flags: Flags, spawner: Spawner, stopper: Stopper) -> None:
    if flags.node_rank:
        spawner.discard_first_shard()
    secret = Secret(flags) if flags.nnodes > 1 else None
    gpus = Gpus() if flags.device == "cpu" else machine.find_gpus(os.environ)
    with ExitStack() as holdings:
        layout, seats = _place(flags, gpus, holdings)
        reserved = None if flags.node_rank else await _reserve_ports(flags, holdings)
        instance = holdings.enter_context(
            Instance(flags.shard_uds_path, flags.model_name, layout.shards, layout.replicas)
        )
        model = await _find_model(flags, layout, gpus, instance)
        companions = await find_companions(flags, model, Need.WEIGHTS)
        shards = [
            settings.shard_settings(flags, model, companions, layout, seat, place)
            for seat, place in zip(seats, layout.ranks_on(flags.node_rank), strict=True)
        ]
        parts = _Launch(
            flags, layout, model, companions, instance, LocalNode(shards, layout, instance, spawner), stopper
        )
        if reserved:
            await _lead(parts, reserved, secret)
        elif secret:
            await _follow(parts, secret)


def _place(flags: Flags, gpus: Gpus, holdings: ExitStack) -> tuple[Layout, list[Seat]]:
    cpus = machine.find_cpus()
    layout = placement.lay_out(flags, placement.choose_device(flags, gpus), cpus, gpus)
    checks.warn_of_unused(flags, layout.device)
    count = len(layout.ranks_on(flags.node_rank))
    if layout.device == "cuda":
        seats = placement.seat_on_gpus(count, flags.threads, gpus)
        log.info("Placing %d shard(s) on %s", count, ", ".join(seat.device for seat in seats))
    else:
        # Long before its shards can claim memory, so that launches that start together leave each other room.
        if announcement := claims.claim(claims.CPU_LAUNCHES + secrets.token_hex(8)):
            holdings.enter_context(announcement)
        seats = placement.seat_on_cpus(count, flags.threads, cpus, holdings)
        pinned = " and ".join(",".join(map(str, seat.cores)) for seat in seats if seat.cores)
        where = f"pinned to cores {pinned}" if pinned else "on shared cores"
        log.info("Placing %d shard(s) of %d thread(s) %s", count, seats[0].threads, where)
    return layout, seats


async def _reserve_ports(flags: Flags, holdings: ExitStack) -> _Ports:
    hostname = ports.listen_address(flags.hostname)
    if flags.update_dir and not flags.api_key and not ports.is_loopback(hostname):
        raise StartupError(
            f"--update-dir would let anyone who reaches {hostname} replace the weights; "
            "set --api-key, or leave --hostname at loopback"
        )

    def reserve(port: int, flag: str, host: str = hostname, host_flag: str = "--hostname") -> ports.Reservation:
        holdings.callback((reservation := ports.reserve(host, port, flag, host_flag)).close)
        return reservation

    http = reserve(flags.port, "--port")
    prometheus = None if flags.prometheus_port is None else reserve(flags.prometheus_port, "--prometheus-port")
    grpc = reserve(flags.grpc_port, "--grpc-port") if flags.grpc_port else None
    if flags.grpc_uds:
        ports.check_socket_is_free(flags.grpc_uds)
    master = None
    if flags.nnodes > 1:
        master = reserve(flags.master_port, "--master-port", await _own_address(flags), "on node 0, --master-addr")
    return _Ports(hostname, http, prometheus, grpc, master)


async def _own_address(flags: Flags) -> str:
    """A pod's name can take a while to appear in DNS."""
    deadline = time.monotonic() + min(flags.startup_timeout, 120)
    while True:
        try:
            address = await asyncio.to_thread(ports.resolve, flags.master_addr)
            break
        except (OSError, UnicodeError) as error:
            if time.monotonic() >= deadline:
                raise StartupError(
                    f"cannot resolve --master-addr {flags.master_addr} ({error}); give node 0's IP address"
                ) from None
            log.warning("--master-addr %s does not resolve yet", flags.master_addr)
            await asyncio.sleep(2)
    if ports.is_wildcard(address):
        raise StartupError(
            f"--master-addr {address} is no address to reach node 0 at; give its address on their network"
        )
    if ports.is_loopback(address):
        log.warning("--master-addr %s is the loopback address %s: other hosts cannot join", flags.master_addr, address)
    return address


async def _find_model(flags: Flags, layout: Layout, gpus: Gpus, instance: Instance) -> ModelSettings:
    need = Need.TOKENIZER if flags.weights_cache_override else Need.WEIGHTS
    if not (found := models.find(flags, need)):
        # Better to hear now than after 100 GB that the family is not supported, or that the model cannot fit.
        if layout.device == "cpu":
            await run_planner(flags, layout, None, run_directory=instance.directory)
        elif all(gpus.sizes):
            await run_planner(flags, layout, min(gpus.sizes), run_directory=instance.directory)
    found = await models.fetch(flags, need, found)
    checks.check_config(flags, open_source(found.path).config(), layout.shards)
    if flags.weights_cache_override:
        files = models.with_other_weights(found, Path(flags.weights_cache_override))
        found = replace(found, path=str(instance.link_model(files)))
    log.info("Successfully downloaded weights for %s: they are in %s", flags.model_id, found.path)
    model = settings.model_settings(flags, found)
    checks.check_task(flags, task := read_task(model))
    checks.warn_of_no_images(flags, model)
    if task.pooling and not open_source(model.path).modules():
        log.warning("%s has no modules.json to say how it pools, so it gets %s pooling", flags.model_id, *task.pooling)
    return model


def _facts(parts: _Launch) -> dict[str, str]:
    """What every node must have in common. Threads, memory and paths may differ."""
    model, layout = parts.model, parts.layout
    flags = {
        "nnodes": layout.nodes,
        "device": layout.device,
        "num_shard": layout.shards,
        "num_replicas": layout.replicas,
        "dtype": model.dtype,
        "quantize": model.quantize,
        "arithmetic": model.arithmetic,
        "draft_model": parts.flags.draft_model,
        "lora_adapters": list(parts.companions.adapters.paths) or None,
        "max_loras": parts.companions.adapters.slots or None,
        "kv_cache_dtype": model.kv_cache_dtype,
        "config_override": sorted(model.config_overrides.items()) or None,
        "no_images": not model.images,
        "max_image_patches": model.max_image_patches,
        "cuda_graphs": parts.flags.cuda_graphs,
        **asdict(settings.batch_limits(parts.flags, parts.model, layout.device)),
        "speculate": parts.flags.speculate,
    }
    del flags["self_draft_if_room"]  # which is no flag, and follows from --speculate
    return {
        "Lockstep version": release(),
        "model (by config and weights)": models.sample_hash(Path(model.path)),
        "model's commit": model.sha or "none (a folder)",
        **{"--" + name.replace("_", "-"): "unset" if value is None else str(value) for name, value in flags.items()},
    }


def _start_router(parts: _Launch, reserved: _Ports, membership: Membership) -> Child:
    log.info("Starting Webserver")
    handed_over = [reservation.bound for reservation in (reserved.http, reserved.prometheus) if reservation]
    descriptors = [bound.fileno() for bound in handed_over]
    router = Child(Process("lockstep.router", pass_fds=descriptors, heeds=[signal.SIGTERM]))
    router.send(
        replace(
            settings.router_settings(parts.flags, parts.model, parts.companions, parts.layout, membership.instance_id),
            secret=membership.secret,
            hostname=reserved.hostname,
            http_fd=reserved.http.bound.fileno(),
            prometheus_fd=reserved.prometheus.bound.fileno() if reserved.prometheus else None,
        )
    )
    for bound in handed_over:  # or the ports would stay open after the router has closed them
        bound.close()
    return router


async def _lead(parts: _Launch, reserved: _Ports, secret: Secret | None) -> None:
    flags, instance = parts.flags, parts.instance
    queue: asyncio.Queue[object] = asyncio.Queue()
    membership = Membership(instance.id)
    if secret and reserved.master:
        membership = Membership(instance.id, reserved.master.bound.getsockname()[0], secret.for_shards(instance.id))
    cluster = Cluster(parts.local, membership, queue.put_nowait)
    if secret and reserved.master:
        await cluster.listen(reserved.master.bound, secret, flags.nnodes, _facts(parts))

    def serving(message: Serving) -> None:
        for reservation in filter(None, (reserved.http, reserved.prometheus, reserved.grpc)):
            reservation.close()  # the kernel guards a port that listens, and a successor may have it once we drain
        instance.publish("serving", url=message.url, fingerprint=message.fingerprint)
        grpc = f", gRPC port {message.grpc_port}" if message.grpc_port else ""
        log.info("Instance %s is serving %s at %s%s", instance.id, flags.model_name, message.url, grpc)

    supervisor = Supervisor(
        parts.layout,
        queue,
        cluster,
        _start_router(parts, reserved, membership),
        startup_timeout_s=flags.startup_timeout,
        drain_timeout_s=flags.graceful_termination_timeout,
        on_serving=serving,
        on_state=instance.publish,
    )
    parts.stopper.drain = supervisor.stop
    failure = None
    try:
        await supervisor.run()
    except Exception as error:
        failure = str(error)
        raise
    finally:
        await cluster.close(failure)


async def _follow(parts: _Launch, secret: Secret) -> None:
    flags = parts.flags
    parts.instance.publish(f"node {flags.node_rank}, joining")
    leader, membership = await follower.join(flags, secret, _facts(parts))
    parts.instance.publish(f"node {flags.node_rank} of {membership.instance_id}")
    working = asyncio.create_task(follower.work(leader, parts.local, membership))

    def leave() -> None:
        # Node 0 may need these shards to finish its requests, so it says when they can go.
        leader.send(events.NodeLeaving(flags.node_rank))
        asyncio.get_running_loop().call_later(flags.graceful_termination_timeout + _LEADER_EXIT_S, working.cancel)

    parts.stopper.drain = leave
    await working
