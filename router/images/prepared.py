"""An image that is ready for a job, and the cache that spares a conversation's later turns from decoding it again."""

from collections import OrderedDict
from dataclasses import dataclass

from lockstep.proto.source.images.processor import Layout
from lockstep.router.scheduling.units import Unit


@dataclass(frozen=True)
class Prepared:
    layout: Layout
    units: tuple[Unit, ...]

    @property
    def rows(self) -> int:
        return sum(unit.rows for unit in self.units)

    @property
    def held_bytes(self) -> int:
        return sum(len(unit.pixels) for unit in self.units) + 8 * len(self.layout.tokens) + 1024


class PreparedCache:
    """Drops the least recently used."""

    def __init__(self, limit_bytes: int) -> None:
        self._room = limit_bytes
        self._images: OrderedDict[bytes, Prepared] = OrderedDict()

    def get(self, key: bytes) -> Prepared | None:
        if image := self._images.get(key):
            self._images.move_to_end(key)
        return image

    def put(self, key: bytes, image: Prepared) -> None:
        if self._images.setdefault(key, image) is image:
            self._room -= image.held_bytes
        while self._room < 0:
            self._room += self._images.popitem(last=False)[1].held_bytes
