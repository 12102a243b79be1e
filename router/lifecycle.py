"""The router from start to exit: wires the parts together, opens the ports when it can serve, and drains."""

import asyncio
import gc
import logging
import signal
import socket
import threading
from contextlib import AsyncExitStack, suppress

from lockstep.proto.control import Changed, Channel, ReplicaLost, ReplicaStarted, Serving
from lockstep.proto.release import VERSION, commit
from lockstep.proto.settings import MTP, SELF, RouterSettings
from lockstep.proto.source.task import read_task
from lockstep.router.api import table
from lockstep.router.chat.reply import Chats
from lockstep.router.engine.fleet import Fleet
from lockstep.router.errors import Unavailable
from lockstep.router.http.connections import Connections
from lockstep.router.http.server import HttpServer, claim_connections
from lockstep.router.observability.metrics import Metrics
from lockstep.router.observability.reporter import Reporter, Tracer
from lockstep.router.requests.catalog import Catalog
from lockstep.router.requests.parts import Parts
from lockstep.router.requests.pooler import import_libraries
from lockstep.router.requests.siblings import Siblings
from lockstep.router.text.loading import check_same_vocabulary, load_text

log = logging.getLogger(__name__)

_FLUSH_S = 5.0  # for clients to take what was generated for them, once generating has ended
_YOUNG_OBJECTS = 20_000  # the default, 700, collects several times a step under load


class Router:
    def __init__(self, settings: RouterSettings, channel: Channel) -> None:
        self._settings = settings
        self._channel = channel
        self._stopping = asyncio.Event()
        self._cleanup = AsyncExitStack()

    async def run(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        async with self._cleanup:
            starting = asyncio.create_task(self._start())
            stopped = asyncio.create_task(self._stopping.wait())
            await asyncio.wait([starting, stopped], return_when=asyncio.FIRST_COMPLETED)
            if not starting.done():
                starting.cancel()
                await asyncio.wait([starting])
                return
            starting.result()
            await stopped
            log.info("Draining: finishing the requests in flight")

    async def _start(self) -> None:
        """Each part registers its own end, and they end in reverse: drain, flush, close the ports, then the rest."""
        settings = self._settings
        # All this happens while the shards load.
        task = read_task(settings.model)
        text = load_text(
            settings.model.path,
            settings.tokenizer_config_path,
            settings.helper_bytes,
            settings.model.config_overrides,
            settings.chat_template or task.chat_template,
            task.lower_case,
        )
        self._cleanup.callback(text.templates.close)
        if settings.draft_model and settings.draft_model.model_id not in (MTP, SELF):
            check_same_vocabulary(settings.model, settings.draft_model)
        siblings = Siblings(settings, text, task)
        table.build_validators(task)
        if task.kind != "generate":
            import_libraries()
        commit()  # read now, while the checkout is the one that was imported
        metrics = Metrics()
        reporter = Reporter(metrics, self._tracer())
        serves_grpc = settings.grpc_port is not None or settings.grpc_uds is not None
        if serves_grpc:
            from lockstep.router.api.grpc.server import RpcServer

        fleet = Fleet(settings, self._channel.send, metrics, task)
        self._cleanup.push_async_callback(fleet.close)
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._listen_to_launcher, args=(loop, fleet), name="control", daemon=True).start()
        info = await fleet.ready()

        metrics.start(info.max_input_tokens, info.max_total_tokens, fleet.stats)
        parts = Parts(settings, text, fleet, info, reporter)
        chats = Chats(parts)
        metrics.watch_budget(lambda: parts.budget.held_bytes)
        if recorder := parts.recorder:
            metrics.watch_recording(lambda: recorder.counts)
        parts.catalog.check_siblings = siblings.check
        self._report_changes(parts.catalog, fleet, metrics)
        self._cleanup.callback(parts.close)
        self._cleanup.callback(asyncio.create_task(parts.streams.run()).cancel)
        # What exists now stays, and a full collection over it would stall every stream.
        gc.freeze()
        gc.set_threshold(_YOUNG_OBJECTS)

        http = HttpServer(Connections(claim_connections(parts.admission.max_sequences), parts.budget, metrics))
        # The HTTP port stays open while draining, so that probes and new requests get a 503 and not a reset.
        self._cleanup.push_async_callback(http.close, _FLUSH_S)
        self._cleanup.push_async_callback(parts.streams.drain)
        grpc_port = None
        if serves_grpc:
            rpc = RpcServer(parts, chats)
            await rpc.listen()
            self._cleanup.push_async_callback(rpc.stop, settings.drain_timeout_s + _FLUSH_S)
            grpc_port = rpc.port
        if settings.prometheus_fd is not None:
            url = await http.listen(_inherited(settings.prometheus_fd), table.metrics_port(parts, metrics))
            log.info("Metrics are at %s/metrics", url)
        url = await http.listen(_inherited(settings.http_fd), table.main_port(parts, chats, metrics))
        self._channel.send(Serving(url, grpc_port, parts.catalog.fingerprint))
        log.info("Connected: %s", url)
        if task.kind == "generate":
            self._cleanup.callback(asyncio.create_task(_probe(chats)).cancel)

    def _report_changes(self, catalog: Catalog, fleet: Fleet, metrics: Metrics) -> None:
        """To the metrics, and through the launcher to `lockstep ps`."""
        served = {"model_id": self._settings.model_name, "fingerprint": catalog.fingerprint, "version": VERSION}

        def report() -> None:
            metrics.describe(**served | {"fingerprint": catalog.fingerprint})
            with suppress(ConnectionError):  # the drain goes on if the launcher is gone
                self._channel.send(Changed(catalog.fingerprint, catalog.paused.active, fleet.without_weights))

        catalog.on_change = fleet.loaded.on_join = report
        metrics.watch_pause(lambda: catalog.paused.active, lambda: catalog.held + fleet.parked)
        metrics.advertise(self._settings.model_name, catalog.adapters, self._settings.adapters.slots)
        metrics.describe(**served)
        log.info("Loaded", extra={"fields": served})

    def _tracer(self) -> Tracer | None:
        if not self._settings.otlp_endpoint:
            return None
        from lockstep.router.observability.traces import Traces

        traces = Traces(self._settings.otlp_endpoint, self._settings)
        self._cleanup.callback(traces.close)
        return traces.record

    def _listen_to_launcher(self, loop: asyncio.AbstractEventLoop, fleet: Fleet) -> None:
        with suppress(RuntimeError):  # the loop has closed
            while (message := self._channel.receive()) is not None:
                loop.call_soon_threadsafe(_deliver, message, fleet)
            loop.call_soon_threadsafe(self._stopping.set)


async def _probe(chats: Chats) -> None:
    """Once the port is open, so that the template's helper takes no time from the launch."""
    with suppress(Unavailable):  # the first chat tries again
        await chats.prompter()


def _deliver(message: ReplicaStarted | ReplicaLost, fleet: Fleet) -> None:
    if isinstance(message, ReplicaStarted):
        fleet.replica_started(message)
    else:
        fleet.replica_lost(message)


def _inherited(descriptor: int) -> socket.socket:
    bound = socket.socket(fileno=descriptor)
    bound.set_inheritable(False)
    return bound
