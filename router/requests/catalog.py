"""The model and its adapters by name, and changes to them while serving.

A change holds new requests back and waits for the running ones, so no answer mixes two sets of weights.
"""

import asyncio
import logging
import os
from collections import Counter
from collections.abc import Callable, Collection, Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

from lockstep.proto.identity import Identity
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import RouterSettings
from lockstep.proto.shard_pb2 import Change
from lockstep.router.engine.loaded_weights import LoadedWeights
from lockstep.router.engine.messages import Weights
from lockstep.router.errors import InvalidRequest, Unavailable, UnknownModel
from lockstep.router.requests.pause import Pause
from lockstep.router.requests.request import Request

log = logging.getLogger(__name__)


class Catalog:
    def __init__(self, settings: RouterSettings, loaded: LoadedWeights, identity: Identity) -> None:
        """`identity` has the parts that the model's files and the shards decide."""
        self._settings, self._loaded = settings, loaded
        defaults = [*sorted(settings.sampling_defaults.items()), ("logprobs_mode", settings.logprobs_mode)]
        self._launched = replace(
            identity,
            tool_call_format=settings.tool_call_format or "",
            sampling_defaults=", ".join(f"{name} {value}" for name, value in defaults),
            watermark=f"gamma {settings.watermark_gamma}, delta {settings.watermark_delta}",
        )
        self.adapters = {name: slot for slot, name in enumerate(settings.adapters.paths, start=1)}
        self._own_names = settings.served_names or (settings.model.model_id, "tgi")
        self._had_adapters = bool(self.adapters)
        self.on_change: Callable[[], object] = lambda: None
        self.check_siblings: Callable[[Path], object] = lambda folder: None
        self.paused = Pause()
        self.held = 0  # sequences that wait for a pause or a change to end
        self._users = Counter[int]()  # jobs, by slot
        self._draining = False
        self._closed: int | None = None  # the slot that is being changed; 0 closes every one
        self._one_change = asyncio.Lock()
        self._news = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()

    def slot_of(self, request: Request) -> int:
        if request.adapter_id and not self._settings.adapters.slots:
            raise InvalidRequest(
                "`adapter_id` is given, but the server has no adapters; launch it with --lora-adapters"
            )
        name = request.adapter_id or request.model
        self.check_name(name, exact=bool(request.adapter_id) or self._had_adapters)
        return self.adapters.get(name or "", 0)

    def check_name(self, name: str | None, exact: bool = False) -> None:
        """Unless `exact`, any name means a model that was given none, as in TGI."""
        known = name in self.adapters or name in self._own_names
        if name and not known and (exact or self._settings.served_names):
            raise UnknownModel(f"There is no model or adapter named {name[:256]!r}; GET /v1/models lists them")

    def weights(self, slot: int = 0) -> Weights:
        loads = self._loaded.loads
        identity = replace(self._launched, weights=loads[0].digest) if 0 in loads else self._launched
        return Weights(replace(identity, adapter=loads[slot].digest) if slot else identity, slot)

    @property
    def fingerprint(self) -> str:
        return self.weights().fingerprint

    async def wait_for(self, requests: Collection[Request]) -> None:
        """Until their weights may be used. Call `use` before waiting for anything else."""
        count = sum(request.choices for request in requests)
        self.held += count
        try:
            while self.paused.active or (
                self._closed is not None and self._closed in (0, *map(self.slot_of, requests))
            ):
                self._check_not_draining()
                await self._news.wait()
        finally:
            self.held -= count

    def use(self, weights: Weights, count: int) -> None:
        """A negative count gives them back."""
        self._users[weights.adapter] += count
        if not self._users[weights.adapter]:
            self._announce()

    async def pause(self) -> None:
        """Holds new requests back, and returns once the running ones have finished."""
        self._check_not_draining()
        self._set_paused(True)
        with self.paused.attended():
            while self.paused.active and self._users.total():
                await self._news.wait()
        self._check_not_draining()

    def resume(self) -> None:
        self._set_paused(False)

    def drain(self) -> None:
        """The server is shutting down. Requests that a pause held start, and whatever else would wait is refused."""
        self._draining = True
        self.resume()

    async def update_weights(self, folder: str) -> None:
        await self._in_turn(self._load(0, folder))

    async def load_adapter(self, name: str, folder: str) -> None:
        await self._in_turn(self._load_adapter(name, folder))

    async def unload_adapter(self, name: str) -> None:
        await self._in_turn(self._unload_adapter(name))

    async def _in_turn(self, change: Coroutine[Any, Any, None]) -> None:
        """A change that has begun goes on if its caller leaves."""

        async def run() -> None:
            with self.paused.attended():
                async with self._one_change:
                    try:
                        await change
                    finally:
                        self._closed = None
                        self._announce()
                        self.on_change()

        self._tasks.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._tasks.discard)
        await asyncio.shield(task)

    async def _load_adapter(self, name: str, folder: str) -> None:
        if name in self._own_names:
            raise InvalidRequest(f"{name!r} names the model itself; give the adapter another name")
        room = self._settings.adapters.slots
        slot = self.adapters.get(name) or min(set(range(1, room + 1)) - set(self.adapters.values()), default=0)
        if not slot:
            raise InvalidRequest(f"there is room for {room} adapters; unload one, or launch with a larger --max-loras")
        await self._load(slot, folder)
        self.adapters[name], self._had_adapters = slot, True

    async def _unload_adapter(self, name: str) -> None:
        if name not in self.adapters:
            raise UnknownModel(f"There is no adapter named {name[:256]!r}; GET /v1/models lists them")
        slot = self.adapters.pop(name)
        await self._close(slot)
        del self._loaded.loads[slot]

    async def _load(self, slot: int, folder: str) -> None:
        path = os.path.realpath(os.path.join(self._settings.adapters.update_dir or "", folder))
        self._check_not_draining()
        load = await self._loaded.stage(Change(folder=path, slot=slot))
        if not slot:
            try:
                await asyncio.to_thread(self.check_siblings, Path(path))
            except StartupError as error:
                raise InvalidRequest(str(error)) from None
        await self._close(slot)
        await self._loaded.apply(load)
        log.info(
            "Loaded new weights", extra={"fields": {"folder": path, "fingerprint": self.weights(slot).fingerprint}}
        )

    async def _close(self, slot: int) -> None:
        self._closed = slot
        while self._users[slot] if slot else self._users.total():
            self._check_not_draining()
            await self._news.wait()

    def _set_paused(self, active: bool) -> None:
        self.paused.set(active)
        self._announce()
        self.on_change()

    def _check_not_draining(self) -> None:
        if self._draining:
            raise Unavailable("the server is shutting down")

    def _announce(self) -> None:
        self._news.set()
        self._news.clear()
