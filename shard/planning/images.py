"""What a tower adds to the memory plan, and asks of a step."""

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.sampling import BLOCK_TOKENS, blocks_for
from lockstep.proto.shard_pb2 import Capacity
from lockstep.proto.steps import STEP_PIXEL_BYTES
from lockstep.shard.devices.device import Footprint
from lockstep.shard.execution.tower import buffer_bytes
from lockstep.shard.model.vision.tower import Tower, TowerSpec

TOWER_ROW, TOWER_WORKSPACE_ROW, STORE_ROW = "vision tower", "vision workspace", "image rows"
STORED_IMAGES = 16  # of the largest size, unless they take more than the next
STORE_BYTES = {"cpu": 64 << 20, "cuda": 512 << 20}
PIXEL_COPIES = 8  # of a step's pixels: in the messages that are under way, and on their way to the tower


def tower_capacity(tower: Tower, footprint: Footprint) -> Capacity:
    """The store always holds two units, so that one can be encoded while the decoder reads the other."""
    processor = tower.spec.processor
    unit_rows = blocks_for(processor.max_rows) * BLOCK_TOKENS
    affordable = STORE_BYTES[footprint.device_type] // _row_bytes(tower.spec, footprint) // unit_rows
    units = max(min(STORED_IMAGES * processor.max_units, affordable), 2)
    return Capacity(stored_rows=units * unit_rows + 1, tower_stages=len(tower.stages))


def tower_rows(ranks: list[Tower], footprint: Footprint) -> dict[str, int]:
    spec = ranks[0].spec
    messages = PIXEL_COPIES * max(spec.processor.max_unit_bytes, STEP_PIXEL_BYTES) * (footprint.device_type == "cpu")
    arena_bytes = max(each.needs.arena.num_bytes(each.extent) for each in ranks)
    return {
        TOWER_ROW: max(sum(source.num_bytes(footprint.packed_bytes) for source in each.sources) for each in ranks),
        TOWER_WORKSPACE_ROW: arena_bytes + buffer_bytes(spec) + messages,
        STORE_ROW: tower_capacity(ranks[0], footprint).stored_rows * _row_bytes(spec, footprint),
    }


def step_tokens(spec: TowerSpec | None, asked: int | None, usual: int) -> int:
    """Rows that see each other go through the decoder in one step. By default, there is room beside them."""
    together = spec.processor.max_rows if spec and spec.processor.bidirectional else 0
    if asked and asked < together:
        raise StartupError(
            f"--max-batch-prefill-tokens is {asked}, but this model takes an image's {together} tokens in one step; "
            "raise it to that, or pass --no-images"
        )
    return asked or max(usual, together + usual // 4)


def _row_bytes(spec: TowerSpec, footprint: Footprint) -> int:
    return spec.stored_width * footprint.activation_dtype.itemsize
