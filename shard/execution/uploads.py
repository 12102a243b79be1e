"""Copies from the host to a device, in order with its ops, for inputs that are too rare to be in a step's buffer."""

from collections.abc import Callable, Sequence

from torch import Tensor

from lockstep.shard.devices.device import Device
from lockstep.shard.model.arena import ALIGNMENT


class Uploader:
    def __init__(self, device: Device, targets: Sequence[Tensor]) -> None:
        """`targets` are the most that it will fill at once."""
        self._device = device
        self._pinned = None if device.synchronous else device.pinned(sum(each.nbytes + ALIGNMENT for each in targets))
        self._wait: Callable[[], None] = lambda: None

    def send(self, copies: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each from a source to a target of its shape. It waits for its own earlier copies, and for no later op."""
        if (free := self._pinned) is None:
            for source, target in copies:
                target.copy_(source)
            return
        self._wait()
        for source, target in copies:
            size = target.nbytes
            self._device.copy(free[:size].view(target.dtype).view_as(target).copy_(source), target)
            free = free[size + -size % ALIGNMENT :]
        self._wait = self._device.fence()
