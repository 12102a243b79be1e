"""The bounded queue between the calls and the writer. Nothing here waits on the event loop, or raises into a call."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import get_args

from lockstep.proto.results import record_helper_bytes, record_queue_bytes
from lockstep.proto.settings import RouterSettings
from lockstep.router.errors import Unavailable
from lockstep.router.recording.call import Call, Outcome, Sent
from lockstep.router.recording.files import check_folder
from lockstep.router.text.sandbox import OutOfMemory, Refused, Sandbox

log = logging.getLogger(__name__)

_GATHER_S = 0.1  # between batches, since each takes the GIL from the event loop a few times
_BATCH_BYTES = 1 << 20
_HELPER_SECONDS = 60.0  # of processor time for a batch
_CLOSE_S = 10.0  # for what is queued at the end
_WARN_EVERY_S = 60.0
_CALL_BYTES, _CHOICE_BYTES = 4096, 512
_TOKEN_BYTES = 16  # its id and logprob, and more for what its line will take


class Recorder:
    def __init__(self, settings: RouterSettings, token_text: Callable[[int], str], least_queue_bytes: int = 0) -> None:
        assert settings.record
        check_folder(Path(settings.record))
        self.counts: dict[str, int] = dict.fromkeys(get_args(Outcome), 0)
        self.max_call_bytes = record_queue_bytes(settings.payload_limit) // 2
        self._room = max(2 * self.max_call_bytes, least_queue_bytes)
        self._place = settings.record, settings.record_max_bytes
        self._token_text = token_text
        target, memory_bytes = "lockstep.router.recording.writer:Writer", record_helper_bytes(settings.payload_limit)
        self._helper = Sandbox("recording", target, _HELPER_SECONDS, memory_bytes, self, waits=True)
        self._queue: deque[tuple[Call, int]] = deque()
        self._lock = threading.Lock()
        self._queued, self._closing = threading.Event(), threading.Event()
        self._warned_at: dict[Outcome, float] = {}
        self._thread = threading.Thread(target=self._run, name="recording", daemon=True)
        self._thread.start()

    def reserve(self, size: int) -> bool:
        """Whether there was room. A negative size gives it back."""
        with self._lock:
            if fits := size <= self._room:
                self._room -= size
        return fits

    def put(self, call: Call, reserved: int) -> None:
        self._queue.append((call, reserved))
        self._queued.set()

    def count(self, outcome: Outcome, cause: str) -> None:
        with self._lock:
            self.counts[outcome] += 1
        if cause and (now := time.monotonic()) > self._warned_at.get(outcome, -math.inf) + _WARN_EVERY_S:
            self._warned_at[outcome] = now
            log.warning("A request was answered, but not recorded: %s", cause, extra={"fields": dict(self.counts)})

    def close(self) -> None:
        self._closing.set()
        self._queued.set()
        self._thread.join(_CLOSE_S)
        self._helper.close()
        self._thread.join()  # it counts the rest as lost
        if sum(self.counts.values()) > self.counts["written"]:
            log.warning("The recording lacks some requests", extra={"fields": dict(self.counts)})

    def token_texts(self, ids: Sequence[int]) -> list[str]:
        """The writer asks, once for each token."""
        return list(map(self._token_text, ids))

    def _run(self) -> None:
        self._write([])  # starts the helper
        while self._queue or not self._closing.is_set():
            if not self._queue:
                self._queued.wait()
                self._closing.wait(_GATHER_S)
                self._queued.clear()
            self._write_batch()

    def _write_batch(self) -> None:
        calls: list[Call] = []
        size = 0
        while self._queue and (not calls or size + self._queue[0][1] <= _BATCH_BYTES):
            call, reserved = self._queue.popleft()
            calls.append(call)
            size += reserved
        if calls:
            for outcome in self._write(calls):
                self.count(*outcome)
            self.reserve(-size)

    def _write(self, calls: Sequence[Call]) -> list[tuple[Outcome, str]]:
        try:
            outcomes: list[tuple[Outcome, str]] = self._helper.call("write", *self._place, calls)
        except Refused as refusal:
            if len(calls) > 1:  # one of them is to blame
                return [outcome for call in calls for outcome in self._write([call])]
            outcome: Outcome = "too_large" if isinstance(refusal, OutOfMemory) else "write_failed"
            return [(outcome, "its line could not be made")] * len(calls)  # the message may quote the request
        except Unavailable as error:
            return [("write_failed", str(error))] * len(calls)
        return outcomes


class Take:
    """What is kept of a call while it runs, in the recorder's room and not the memory budget, which would refuse it."""

    def __init__(self, recorder: Recorder) -> None:
        self.request: Sent | None = None
        self.reply: list[bytes] = []
        self.streamed = False
        self.answered = False  # all of the reply was handed to the connection
        self._recorder = recorder
        self._reserved = 0
        self._loss: tuple[Outcome, str] | None = None

    def keep_request(self, url: str, body: bytes | bytearray, is_protobuf: bool = False) -> None:
        if self._fits(len(body)):
            self.request = Sent(url, body, is_protobuf)

    def keep_reply(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            if self._fits(len(piece)):
                self.reply.append(piece)
            yield piece
        self.answered = True

    def lose(self, outcome: Outcome, cause: str) -> None:
        self._loss = self._loss or (outcome, cause)
        self.release()

    def finish(self, call: Callable[[Sent], Call]) -> None:
        if self.request:
            made = call(self.request)
            sizes = (_CHOICE_BYTES + _TOKEN_BYTES * len(each.ids) + 4 * len(each.text) for each in made.choices)
            if self._fits(_CALL_BYTES + sum(sizes)):
                self._recorder.put(made, self._reserved)
                self._reserved = 0
        if self._loss:
            self._recorder.count(*self._loss)

    def release(self) -> None:
        self._recorder.reserve(-self._reserved)
        self.request, self.reply, self._reserved = None, [], 0

    def _fits(self, size: int) -> bool:
        if self._loss:
            return False
        if self._reserved + size > (most := self._recorder.max_call_bytes):
            self.lose("too_large", f"it takes more than {most >> 20} MiB with its reply; raise --payload-limit")
        elif not self._recorder.reserve(size):
            self.lose("queue_full", "the queue is full; check the speed of the disk, or raise --payload-limit")
        else:
            self._reserved += size
        return not self._loss
