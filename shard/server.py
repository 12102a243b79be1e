"""The gRPC service of `shard.proto`: who may call, and in which order steps run."""

import hmac
import os
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote

import grpc

from lockstep.proto import shard_pb2 as pb
from lockstep.proto import shard_pb2_grpc
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ShardSettings
from lockstep.shard.devices.device import Device
from lockstep.shard.execution.inputs import MalformedStep
from lockstep.shard.execution.runner import Runner
from lockstep.shard.updates import Updater

Outcome = TypeVar("Outcome")
WarmUp = Callable[[pb.Capacity], tuple[Runner, pb.WarmupResponse]]

# Two streams hold a thread each for good. The others keep `Health` answering during warm-up or a stuck step.
HANDLER_THREADS = 8
SERVER_OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # the capacity bounds a step; its masks alone can pass the default
    ("grpc.max_send_message_length", -1),
    ("grpc.so_reuseport", 0),  # with it, two launches could share a port
    ("grpc.http2.bdp_probe", 0),  # its pings wake both ends for nothing
    ("grpc.http2.lookahead_bytes", 1 << 22),  # the next step can arrive whole while this one runs
    ("grpc.enable_channelz", 0),
)


class ShardService(shard_pb2_grpc.ShardServicer):
    def __init__(
        self,
        settings: ShardSettings,
        device: Device,
        info: pb.InfoResponse,
        warm_up: WarmUp,
        updater: Updater,
        fail: Callable[[str, Exception], None],
    ) -> None:
        """`fail` is told what was being done when the rank broke. It ends the process: the others wait on this one."""
        self._settings, self._device, self._info = settings, device, info
        self._warm_up, self._updater, self._fail = warm_up, updater, fail
        self._warming = threading.Lock()  # taken once and never released
        self._runner: Runner | None = None
        self._turn = threading.Condition(threading.Lock())
        self._steps_started = 0

    def Info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.InfoResponse:
        return self._info

    def Health(self, request: pb.HealthRequest, context: grpc.ServicerContext) -> pb.HealthResponse:
        return pb.HealthResponse(steps_started=self._steps_started)

    def Warmup(self, request: pb.WarmupRequest, context: grpc.ServicerContext) -> pb.WarmupResponse:
        for field in pb.Capacity.DESCRIPTOR.fields:
            asked, planned = getattr(request.capacity, field.name), getattr(self._info.capacity, field.name)
            least = min(2 if field.name in ("num_blocks", "max_total_tokens") else 1, planned)
            least *= field.name != "max_draft_tokens"  # another node may have had no room for the drafter
            if not least <= asked <= planned:
                context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"{field.name} is {asked}, not {least} to {planned}")
        if not self._warming.acquire(blocking=False):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard has been warmed up already")
        try:
            self._runner, response = self._warm_up(request.capacity)
        except Exception as error:
            self._fail("warm-up", error)
            raise
        return response

    def Stage(self, request: pb.Change, context: grpc.ServicerContext) -> pb.Staged:
        assert self._runner
        try:
            return pb.Staged(digest=self._updater.stage(request, self._runner.model))
        except StartupError as error:
            return _refusal(error)

    def Apply(self, request: pb.Change, context: grpc.ServicerContext) -> pb.Staged:
        assert self._runner
        try:
            return pb.Staged(digest=self._updater.apply(request, self._runner.model, self._turn))
        except StartupError as error:
            return _refusal(error)
        except Exception as error:
            self._fail("an update", error)
            raise

    def Prefill(self, steps: Iterator[pb.Step], context: grpc.ServicerContext) -> Iterator[pb.StepResult]:
        try:
            yield from (self._run_here if self._device.synchronous else self._run_ahead)(steps, context)
        except _NotWarm:
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this shard has no KV cache yet: call Warmup first")
        except MalformedStep as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except _Abandoned:
            return

    Decode = Prefill  # a step's size decides whether a graph replays it

    def _run_here(self, steps: Iterator[pb.Step], context: grpc.ServicerContext) -> Iterator[pb.StepResult]:
        """The kernels need every core, so no other thread is woken for a step."""
        for step in steps:
            yield self._answer(self._in_turn(step, context, Runner.run))

    def _run_ahead(self, steps: Iterator[pb.Step], context: grpc.ServicerContext) -> Iterator[pb.StepResult]:
        """One thread launches steps as they arrive, and another waits for them, so the device is never left idle."""
        launched: queue.SimpleQueue[Callable[[], pb.StepResult] | Exception] = queue.SimpleQueue()

        def launch_all() -> None:
            self._device.bind_thread()
            try:
                for step in steps:
                    launched.put(self._in_turn(step, context, Runner.launch))
                raise _Abandoned
            except Exception as error:
                launched.put(error)

        threading.Thread(target=launch_all, name="launches", daemon=True).start()
        while not isinstance(result := launched.get(), Exception):
            yield self._answer(self._await(result))
        raise result

    def _in_turn(
        self, step: pb.Step, context: grpc.ServicerContext, start: Callable[[Runner, pb.Step], Outcome]
    ) -> Outcome:
        if (runner := self._runner) is None:
            raise _NotWarm
        number = step.number
        with self._turn:
            while number > self._steps_started:
                if not context.is_active():
                    raise _Abandoned
                self._turn.wait(timeout=1)
            if number < self._steps_started:
                raise MalformedStep(f"step {number} has run already; the next is {self._steps_started}")
            self._steps_started += 1
            try:
                outcome = start(runner, step)
            except MalformedStep:
                self._steps_started -= 1
                raise
            except Exception as error:
                self._fail(f"step {number}", error)
                raise
            self._turn.notify_all()
        return outcome

    def _await(self, result: Callable[[], pb.StepResult]) -> pb.StepResult:
        try:
            return result()
        except Exception as error:
            self._fail("waiting for a step", error)
            raise

    def _answer(self, result: pb.StepResult) -> pb.StepResult:
        return pb.StepResult(number=result.number, can_draft=result.can_draft) if self._settings.rank else result


def _refusal(error: StartupError) -> pb.Staged:
    return pb.Staged(refusal=str(error).encode(errors="replace").decode())


class _NotWarm(Exception):
    pass


class _Abandoned(Exception):
    """The caller has no more steps, or is gone."""


class _Gate(grpc.ServerInterceptor):
    """Turns a stranger away by the call's metadata, before any message of it is read."""

    def __init__(self, settings: ShardSettings) -> None:
        self._required = [("lockstep-instance", settings.instance_id, "this shard belongs to another launch")]
        if settings.secret is not None:
            self._required.append(("lockstep-secret", settings.secret, "this shard needs the launch's shared secret"))

    def intercept_service(self, continuation: Callable[..., Any], call: grpc.HandlerCallDetails) -> Any:
        given = dict(call.invocation_metadata)
        for key, expected, refusal in self._required:
            if not hmac.compare_digest(str(given.get(key, "")).encode(), expected.encode()):
                return grpc.stream_stream_rpc_method_handler(partial(_deny, refusal))
        return continuation(call)


def _deny(refusal: str, requests: object, context: grpc.ServicerContext) -> None:
    context.abort(grpc.StatusCode.PERMISSION_DENIED, refusal)


def serve(service: ShardService, settings: ShardSettings, device: Device) -> tuple[grpc.Server, str]:
    """Start serving, and return the target to dial."""
    handlers = ThreadPoolExecutor(HANDLER_THREADS, "shard", initializer=device.bind_thread)
    server = grpc.server(handlers, interceptors=[_Gate(settings)], options=SERVER_OPTIONS)
    shard_pb2_grpc.add_ShardServicer_to_server(service, server)
    if (host := settings.bind_host) is None:
        address = "unix:" + quote(os.fsencode(f"{settings.run_dir}/shard-{settings.rank}"))  # gRPC reads it as a URI
        remedy = "use a short, writable --shard-uds-path"
    else:
        if settings.secret is None:
            raise StartupError("a shard serves over TCP only with a shared secret: see docs/scaling.md")
        address = f"[{host}]:0" if ":" in host else f"{host}:0"
        remedy = "check that --master-addr is reached through an address of this node"
    try:
        port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"cannot listen on {address}: {remedy}") from error
    server.start()
    return server, address if host is None else f"{address.removesuffix(':0')}:{port}"
