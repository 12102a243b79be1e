"""A card without one: the CPU's kernels behind a queue, with captures that replay recorded calls and no Python.

Nothing runs before a fence is waited for. So a result read too early, a staging buffer reused too soon, a scalar baked
into a capture or a buffer that has moved each changes the answer, as it would on a GPU.
"""

import threading
from collections import deque
from functools import partial

import torch

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.kernels.testing.checked import CheckedOps


class QueuedOps:
    device = torch.device("cpu")
    activation_dtype = torch.float32
    skips_padding = False

    def __init__(self):
        self._backend = CheckedOps(CpuOps())
        self.reserve, self.pack = self._backend.reserve, self._backend.pack
        self._allocated = []
        self.queue = deque()
        self.eager_calls = 0

    def empty(self, shape, dtype):
        self._allocated.append(self._backend.empty(shape, dtype))
        return self._allocated[-1]

    def holds(self, tensor):
        return any(0 <= tensor.data_ptr() - each.data_ptr() < each.nbytes for each in self._allocated)

    def __getattr__(self, op):
        def enqueue(*arguments, **options):
            self.eager_calls += 1
            self.queue.append(partial(getattr(self._backend, op), *arguments, **options))

        return enqueue

    def capture(self, step):
        queue, self.queue = self.queue, deque()
        step()
        record, self.queue = self.queue, queue
        return lambda: queue.extend(record)


class Card:
    name = backend = "test card"
    synchronous = False

    def __init__(self):
        self.ops = QueuedOps()
        self.uploads = []  # their bytes
        self.running = threading.Event()  # clear it to stall the card
        self.running.set()
        self._pinned = []
        self._draining = threading.Lock()

    def bind_thread(self):
        pass

    def pinned(self, num_bytes):
        self._pinned.append(torch.empty(num_bytes, dtype=torch.uint8))
        return self._pinned[-1]

    def copy(self, source, target):
        if not (self._is_pinned(target) or self.ops.holds(source)):
            assert self._is_pinned(source), "a copy from pageable memory would wait for the step before"
            self.uploads.append(source.nbytes)
        self.ops.queue.append(partial(target.copy_, source))

    def fence(self):
        reached = threading.Event()
        self.ops.queue.append(reached.set)

        def wait():
            self.running.wait()
            with self._draining:
                while not reached.is_set():
                    self.ops.queue.popleft()()

        return wait

    def connect(self, store):
        return None

    def self_test(self, check):
        pass

    def _is_pinned(self, tensor):
        return any(tensor.untyped_storage().data_ptr() == buffer.data_ptr() for buffer in self._pinned)
