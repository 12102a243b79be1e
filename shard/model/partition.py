"""Which heads and output columns each rank computes. Every weight is split by output, so no sum crosses ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from lockstep.kernels.integer import SCHEMES
from lockstep.kernels.layouts import DeltaHeads, Heads
from lockstep.proto.runtime.errors import StartupError
from lockstep.shard.model.spec import AttentionSpec, DeltaSpec, ModelSpec

Gather = Callable[[Tensor, int, int, Tensor], None]  # (buffer, start, stop, live): see `devices/collectives.py`
PANEL_COLUMNS = 32  # the kernels' tiles are whole on multiples of this


@dataclass(frozen=True)
class Partition:
    config: ModelSpec
    rank: int = 0
    world_size: int = 1

    def __post_init__(self) -> None:
        config = self.config
        limits = {
            "attention heads": config.num_heads,
            "recurrent heads": config.delta.value_heads if config.delta else self.world_size,
            "hidden columns": config.hidden_size,
            "MLP columns": min(mlp.width for mlp in config.mlps),
            "inputs for each layer": config.layer_inputs.width if config.layer_inputs else self.world_size,
            "tokens in its vocabulary": config.vocab_size,
        }
        for name, count in limits.items():
            if self.world_size > count:
                raise StartupError(
                    f"the model has {count} {name}, too few for {self.world_size} shards; "
                    f"pass --num-shard {count} or less, or use --num-replicas"
                )

    @cached_property
    def query_heads(self) -> range:
        """An even share, unless cutting between KV heads leaves the fullest rank fewer of them to cache."""
        config, ranks = self.config, range(self.world_size)
        even = [_share(config.num_heads, rank, self.world_size) for rank in ranks]
        grouped = [self._whole_groups(rank) for rank in ranks]
        best = min(even, grouped, key=lambda split: max(len(_read_by(heads, self._group)) for heads in split))
        return best[self.rank]

    def kv_heads_of(self, attention: AttentionSpec) -> range:
        """Those that its query heads read. A KV head whose group is cut is held by each rank that has a part."""
        return _read_by(self.query_heads, self.config.num_heads // self.config.kv_shape(attention)[0])

    def heads_of(self, attention: AttentionSpec) -> Heads:
        (num_kv_heads, dim), queries = self.config.kv_shape(attention), self.query_heads
        group = self.config.num_heads // num_kv_heads
        return Heads(len(queries), len(self.kv_heads_of(attention)), dim, group, queries.start % group)

    def delta_heads_of(self, delta: DeltaSpec) -> tuple[range, range]:
        """Its key heads and its value heads."""
        values = _share(delta.value_heads, self.rank, self.world_size)
        return _read_by(values, delta.value_heads // delta.key_heads), values

    def delta_heads(self, delta: DeltaSpec) -> DeltaHeads:
        (keys, values), group = self.delta_heads_of(delta), delta.value_heads // delta.key_heads
        return DeltaHeads(len(values), len(keys), delta.key_dim, delta.value_dim, group, values.start % group)

    def attended_columns(self, attention: AttentionSpec | DeltaSpec) -> range:
        if isinstance(attention, DeltaSpec):
            heads, dim = self.delta_heads_of(attention)[1], attention.value_dim
        else:
            heads, dim = self.query_heads, self.config.kv_shape(attention)[1]
        return range(heads.start * dim, heads.stop * dim)

    def kv_columns(self, attention: AttentionSpec) -> range:
        (_, dim), heads = self.config.kv_shape(attention), self.kv_heads_of(attention)
        return range(heads.start * dim, heads.stop * dim)

    @cached_property
    def hidden(self) -> range:
        return self.columns(self.config.hidden_size)

    @cached_property
    def embedded(self) -> range:
        """The columns of the embedding that it holds: of an integer table, all the blocks that `hidden` touches."""
        own, block = (
            self.hidden,
            SCHEMES[self.config.embedding_format.codes].block if self.config.embedding_format.codes else 1,
        )
        return range(own.start - own.start % block, min(own.stop + -own.stop % block, self.config.hidden_size))

    @cached_property
    def vocab(self) -> range:
        return self.columns(self.config.vocab_size)

    def columns(self, width: int) -> range:
        """The rank's share of `width` outputs, cut between whole panels where there are enough to go round."""
        unit = PANEL_COLUMNS
        while width // unit < self.world_size:
            unit //= 2
        units = _share(-(-width // unit), self.rank, self.world_size)
        return range(units.start * unit, min(units.stop * unit, width))

    @property
    def _group(self) -> int:
        return self.config.num_heads // self.config.num_kv_heads

    def _whole_groups(self, rank: int) -> range:
        """Deal KV heads to ranks or, with more ranks than KV heads, ranks to KV heads."""
        num_kv_heads, group = self.config.num_kv_heads, self._group
        if self.world_size <= num_kv_heads:
            kv_heads = _share(num_kv_heads, rank, self.world_size)
            return range(kv_heads.start * group, kv_heads.stop * group)
        teams = (_share(self.world_size, kv_head, num_kv_heads) for kv_head in range(num_kv_heads))
        kv_head, team = next((kv_head, team) for kv_head, team in enumerate(teams) if rank in team)
        part = _share(group, rank - team.start, len(team))
        return range(kv_head * group + part.start, kv_head * group + part.stop)


def _read_by(query_heads: range, group: int) -> range:
    return range(query_heads.start // group, (query_heads.stop - 1) // group + 1)


def _share(count: int, index: int, parts: int) -> range:
    """Part `index` of `count` things, the earlier parts taking the remainder."""
    size, extra = divmod(count, parts)
    start = index * size + min(index, extra)
    return range(start, start + size + (index < extra))
