"""The router's parts over a scripted engine, so that each test decides exactly when a token arrives."""

import asyncio
import dataclasses

from lockstep.proto.identity import Identity
from lockstep.proto.settings import BatchLimits, ModelSettings, RouterSettings
from lockstep.router.chat.reply import Chats
from lockstep.router.engine.loaded_weights import LoadedWeights
from lockstep.router.engine.messages import NewTokens
from lockstep.router.engine.replica import FleetInfo
from lockstep.router.errors import RequestError
from lockstep.router.observability.metrics import Metrics
from lockstep.router.observability.reporter import Origin, Reporter
from lockstep.router.requests.caller import Caller
from lockstep.router.requests.parts import Parts
from lockstep.router.requests.request import Request

SETTINGS = RouterSettings(
    instance_id="test", model=ModelSettings(model_id="m", path="."), limits=BatchLimits(max_concurrent_requests=4)
)


INFO = FleetInfo(
    device_type="cpu",
    device_name="cpu",
    dtype="bfloat16",
    identity=Identity(weights="n"),
    vocab_size=49152,
    sliding_window=None,
    max_input_tokens=50_000,
    max_total_tokens=50_001,
    max_batch_prefill_tokens=512,
    max_batch_total_tokens=60_000,
    max_batch_size=4,
)


class ScriptedFleet:
    max_jobs = 4
    healthy = True
    loaded = LoadedWeights({})

    def __init__(self):
        self.jobs = {}  # each with how many tokens it has had
        self.outbox = asyncio.Queue()
        self.receive = self.outbox.get

    def submit(self, job):
        self.jobs[job] = 0

    def abort(self, job):
        del self.jobs[job]


class Rig:
    def __init__(self, text, settings=SETTINGS, **info):
        self.fleet, self.metrics, self.tokenizer = ScriptedFleet(), Metrics(), text.tokenizer
        self.metrics.start(100, 100, list)
        self.parts = Parts(settings, text, self.fleet, dataclasses.replace(INFO, **info), Reporter(self.metrics))
        self.streams, self.budget, self.chats = self.parts.streams, self.parts.budget, Chats(self.parts)
        self._runner = asyncio.Runner()
        self.run = self._runner.run
        self._serving = self._runner.get_loop().create_task(self.streams.run())

    def close(self):
        self.run(asyncio.sleep(0))
        self.parts.close()
        self._runner.close()

    def open(self):
        return self.streams.open(Origin("test", generates=True), Caller())

    async def submit(self, *requests):
        ticket = self.open()
        try:
            await self.parts.starter.start(ticket, requests)
        except BaseException as error:
            ticket.error = error if isinstance(error, RequestError) else None
            self.streams.close(ticket)
            raise
        return ticket

    def start(self, prompt="Hi", **fields):
        return self.run(self.submit(Request(prompt=prompt, **fields)))

    def job(self, prompt="Hi", **fields):
        return self.start(prompt, **fields).generations[0].job

    def send(self, *messages):
        self.fleet.outbox.put_nowait(messages)
        self.run(asyncio.sleep(0))

    def feed(self, ticket, text, choice=0, per_step=1):
        """As the engine would, which knows of EOS and of the length, and not of stop strings."""
        job, messages = ticket.generations[choice].job, []
        for index, token_id in enumerate(self.tokenizer.encode(text, False)):
            if index % per_step == 0:
                messages.append(NewTokens(job, [], None))
            messages[-1].rows.append((token_id, -1.0, ()))
            self.fleet.jobs[job] += 1
            if self.fleet.jobs[job] == job.max_new_tokens or token_id in job.eos_ids:
                messages[-1].finish_reason = "length" if self.fleet.jobs[job] == job.max_new_tokens else "eos_token"
                break
        self.send(*messages)

    def text(self, ticket):
        return self.run(ticket.finished())[0].text()
