"""The one list of a rank's weights, for the loader and the planner. It follows from the config alone."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from lockstep.kernels.layouts import Activation, NormKind
from lockstep.shard.model.partition import Partition
from lockstep.shard.model.spec import AttentionSpec, DeltaSpec, MlpSpec
from lockstep.shard.weights.sources import KvEqualizerSource, MatrixSource, NormSource, Rows, Source, VectorSource

Sources = dict[str, Source]


def all_sources(partition: Partition) -> list[Source]:
    """Each once: a tied head that is unquantized and on one rank equals the embedding, and one weight serves both."""
    layers = (layer_sources(partition, index) for index in range(len(partition.config.layers)))
    return list(dict.fromkeys(source for group in (outer_sources(partition), *layers) for source in group.values()))


def outer_sources(partition: Partition) -> Sources:
    """By the fields of `ModelWeights`."""
    config, modules = partition.config, Modules(partition)
    hidden, vocab, plain = config.hidden_size, config.vocab_size, config.formats.plain
    table, head = modules.rows("embedding", vocab), modules.rows("head", vocab, partition.vocab)
    if config.tied:
        # Of two tied tensors, safetensors' own `save_model` keeps the head.
        table = replace(table, fallbacks=(modules.rows("head", vocab),), tied=config.names.of("head"))
        head = replace(
            table, taken=head.taken, fallbacks=(head,), bias_module=head.module if config.head_bias else None
        )
    else:
        remedy = "if its head is its embedding, pass --config-override tie_word_embeddings=true"
        head = replace(head, if_missing=remedy)
    sources: Sources = {
        "embedding": MatrixSource((table,), hidden, partition.embedded, config.embedding_format),
        "norm": modules.norm("norm"),
        "head": MatrixSource((head,), hidden, range(hidden), config.formats.head, bias=config.head_bias),
    }
    if (
        not config.tied
        and (packed := modules.projection([head], hidden, config.head_bias)).published
        and packed.format.groups
    ):
        sources["head"] = packed
    if config.is_mtp:
        sources |= {role: modules.norm(role) for role in ("mtp_embedding_norm", "mtp_state_norm")}
        sources["mtp_join"] = modules.projection([modules.rows("mtp_join", hidden, partition.hidden)], 2 * hidden)
    if config.embedding_norm:
        sources["embedding_norm"] = modules.norm("embedding_norm")
    if (first := config.position_offset) is not None:
        positions = modules.rows("positions", first + config.max_positions, range(first, first + config.max_positions))
        sources["positions"] = MatrixSource((positions,), hidden, partition.hidden, plain)
    if inputs := config.layer_inputs:
        width = config.layer_inputs_width
        table, columns = modules.rows("inputs_embedding", inputs.vocab_size), partition.columns(width)
        sources["inputs_embedding"] = MatrixSource((table,), width, columns, plain)
        sources["inputs_projection"] = modules.projection([modules.rows("inputs_projection", width, columns)], hidden)
        sources["inputs_norm"] = modules.norm(
            "inputs_norm", (inputs.width,), [range(inputs.width)] * len(config.layers)
        )
    return sources


def layer_sources(partition: Partition, index: int) -> Sources:
    """By the fields of `LayerWeights`."""
    config, spec, modules = partition.config, partition.config.layers[index], Modules(partition, index)
    mixer = spec.attention
    sources = _delta_sources(modules, mixer) if isinstance(mixer, DeltaSpec) else _attention_sources(modules, mixer)
    sources |= _expert_sources(modules, spec.mlp) if spec.mlp.num_experts else _mlp_sources(modules, spec.mlp)
    before, after = ("attention_norm", "mlp_norm"), ("attention_post_norm", "mlp_post_norm")
    for role in {"before": before, "after": after, "both": before + after}[config.norm_places]:
        sources[role] = modules.norm(role)
    if inputs := config.layer_inputs:
        gate = modules.rows("input_gate", inputs.width, partition.columns(inputs.width))
        output = modules.rows("input_output", config.hidden_size, partition.hidden)
        sources["input_gate"] = modules.projection([gate], config.hidden_size, activation=inputs.activation)
        sources["input_output"] = modules.projection([output], inputs.width)
        sources["input_post_norm"] = modules.norm("input_post_norm")
    if config.layer_scalars:
        sources["scalar"] = modules.vector("scalar", 1)
    return sources


class Modules:
    """Makes sources of a layer's modules, or of the model's own, by their roles in `names.py`."""

    def __init__(self, partition: Partition, layer: int = 0) -> None:
        self.partition, self.config, self.names, self.layer = partition, partition.config, partition.config.names, layer

    def name(self, role: str) -> str:
        return self.names.of(role, self.layer)[0]

    def has(self, role: str) -> bool:
        return bool(self.names.of(role))

    def rows(self, role: str, total: int, taken: range | None = None) -> Rows:
        in_layer = self.names.of(role, 0) != self.names.of(role, 1)
        transposed = (
            self.names.transposed_experts if role.startswith("experts_") else self.names.transposed and in_layer
        )
        taken = range(total) if taken is None else taken
        first, *others = (Rows(name, total, taken, transposed=transposed) for name in self.names.of(role, self.layer))
        return replace(first, fallbacks=tuple(others))

    def projection(
        self,
        parts: Sequence[Rows],
        width: int,
        bias: bool = False,
        activation: Activation = Activation.NONE,
        experts: int | None = None,
    ) -> MatrixSource:
        modules = (part.of_expert(each) for each in range(experts or 1) for part in parts)
        format, published = self.config.formats.of_projection(modules, width)
        return MatrixSource(tuple(parts), width, range(width), format, published, bias, activation, experts)

    def exact(self, role: str, outputs: int, bias: bool = False) -> MatrixSource:
        """Whole on every rank, and never quantized: a small error in a router picks another expert."""
        hidden = self.config.hidden_size
        return MatrixSource((self.rows(role, outputs),), hidden, range(hidden), self.config.formats.plain, bias=bias)

    def vector(self, role: str, size: int, taken: range | None = None) -> VectorSource:
        return VectorSource((self.name(role),), (size,), (taken,) if taken else None)

    def norm(self, role: str, shape: tuple[int, ...] | None = None, taken: Sequence[range] = ()) -> NormSource:
        config, module = self.config, self.name(role)
        weight = VectorSource((f"{module}.weight",), shape or (config.hidden_size,), tuple(taken) or None)
        bias = replace(weight, tensors=(f"{module}.bias",)) if config.norm_bias else None
        return NormSource(config.norm, config.norm_eps, replace(weight, offset=float(config.zero_centred)), bias)


def _qkv_rows(modules: Modules, spec: AttentionSpec, queries: range) -> dict[str, list[Rows]]:
    """These queries and the rank's keys, values and gates, as far as the layer has them, in its matmul's order."""
    partition, config = modules.partition, modules.config
    (num_kv_heads, dim), num_heads = config.kv_shape(spec), config.num_heads
    group, keys = num_heads // num_kv_heads, partition.kv_heads_of(spec)

    def heads(role: str, total: int, places: Sequence[int]) -> list[Rows]:
        runs = [places] if isinstance(places, range) and places.step == 1 else [[place] for place in places]
        return [modules.rows(role, total * dim, range(run[0] * dim, (run[-1] + 1) * dim)) for run in runs]

    if modules.has("q"):
        v = "k" if spec.values_are_keys else "v"
        rows = {
            "q": heads("q", num_heads, queries),
            "k": heads("k", num_kv_heads, keys),
            "v": heads(v, num_kv_heads, keys),
        }
        if spec.gated:  # each head's gate follows its query
            rows["q"], rows["gate"] = (heads("q", 2 * num_heads, [2 * h + half for h in queries]) for half in (0, 1))
        return rows if spec.kv_from is None else {"q": rows["q"]}
    if modules.names.grouped_qkv:
        places: dict[str, Sequence[int]] = {"q": [head + 2 * (head // group) for head in queries]}
        places |= {role: [head * (group + 2) + group + i for head in keys] for i, role in enumerate("kv")}
    else:
        places = {"q": queries, "k": _shifted(keys, num_heads), "v": _shifted(keys, num_heads + num_kv_heads)}
    return {role: heads("qkv", num_heads + 2 * num_kv_heads, each) for role, each in places.items()}


def _attention_sources(modules: Modules, spec: AttentionSpec) -> Sources:
    partition, config = modules.partition, modules.config
    (num_kv_heads, dim), hidden = config.kv_shape(spec), config.hidden_size
    query, kv = config.num_heads * dim, num_kv_heads * dim
    if spec.norms_rows:
        columns, qkv = partition.columns(query + 2 * kv), []
        for role, first, total in (("q", 0, query), ("k", query, kv), ("v", query + kv, kv)):
            taken = range(max(columns.start - first, 0), min(columns.stop - first, total))
            qkv.append(modules.rows(role, total, taken or range(0)))  # every rank names every module
    else:
        qkv = [part for parts in _qkv_rows(modules, spec, partition.query_heads).values() for part in parts]
    sources: Sources = {
        "qkv": modules.projection(qkv, hidden, spec.qkv_bias),
        "output": modules.projection([modules.rows("o", hidden, partition.hidden)], query, spec.output_bias),
    }
    if config.formats.kv_equalizers and spec.kv_from is None:
        sources["kv_equalizers"] = _kv_equalizer_source(modules, spec)
    if spec.sinks:
        sources["sinks"] = modules.vector("sinks", config.num_heads, partition.query_heads)
    return sources | _qk_norm_sources(modules, spec) if spec.qk_norm else sources


def _kv_equalizer_source(modules: Modules, spec: AttentionSpec) -> KvEqualizerSource:
    config, heads = modules.config, modules.partition.kv_heads_of(spec)
    num_kv_heads, dim = config.kv_shape(spec)
    group = config.num_heads // num_kv_heads
    rows = _qkv_rows(modules, spec, range(heads.start * group, heads.stop * group))
    queries, keys, values = (modules.projection(rows[role], config.hidden_size) for role in "qkv")
    output = modules.projection([modules.rows("o", config.hidden_size)], config.num_heads * dim)
    norms = _qk_norm_sources(Modules(Partition(config), modules.layer), spec).values() if spec.qk_norm else ()
    vectors = [each.weight if isinstance(each, NormSource) else cast(VectorSource, each) for each in norms]
    gains = [replace(each, tensors=(name,)) for each in vectors for name in each.tensors]
    query_gains, key_gains = gains or (None, None)
    rotary_dim = (spec.rope.dim or config.head_dim) if spec.rope else 0
    return KvEqualizerSource(
        queries, keys, values, output, query_gains, key_gains, dim, rotary_dim, spec.interleaved, heads
    )


def _qk_norm_sources(modules: Modules, spec: AttentionSpec) -> Sources:
    partition, config = modules.partition, modules.config
    num_kv_heads, dim = config.kv_shape(spec)
    heads = {"q_norm": (config.num_heads, partition.query_heads), "k_norm": (num_kv_heads, partition.kv_heads_of(spec))}
    if spec.qk_norm_weights == "row":
        return {role: modules.norm(role, (total * dim,)) for role, (total, _) in heads.items()}
    if spec.qk_norm_weights == "by head":
        return {role: modules.norm(role, (total, dim), [own]) for role, (total, own) in heads.items()}
    if config.norm != NormKind.RMS:
        return {role: modules.norm(role, (dim,), [range(dim)] * len(own)) for role, (_, own) in heads.items()}
    roles = ("q_norm", "k_norm" if spec.kv_from is None else "q_norm")
    tensors = tuple(f"{modules.name(role)}.weight" for role in roles)
    return {"qk_norm": VectorSource(tensors, (dim,), offset=float(config.zero_centred))}


def _delta_sources(modules: Modules, spec: DeltaSpec) -> Sources:
    partition, hidden, width = modules.partition, modules.config.hidden_size, modules.config.attended_width(spec)
    (keys, values), key_width = partition.delta_heads_of(spec), spec.key_heads * spec.key_dim
    key_columns, columns = range(keys.start * spec.key_dim, keys.stop * spec.key_dim), partition.attended_columns(spec)
    channels = (key_columns, _shifted(key_columns, key_width), _shifted(columns, 2 * key_width))
    if modules.has("delta_qkv"):
        qkvz = [
            *(modules.rows("delta_qkv", spec.channels, each) for each in channels),
            modules.rows("delta_z", width, columns),
        ]
        gates = [modules.rows(role, spec.value_heads, values) for role in ("delta_b", "delta_a")]
    else:
        qkvz, gates = _delta_rows_by_key_head(modules, spec)
    taps = VectorSource(
        (modules.name("delta_conv1d") + ".weight",), (spec.channels, 1, spec.taps), channels, transposed=True
    )
    gains = VectorSource(
        (modules.name("delta_norm") + ".weight",), (spec.value_dim,), (range(spec.value_dim),) * len(values)
    )
    return {
        "qkv": modules.projection(qkvz, hidden),
        "delta_gates": MatrixSource(tuple(gates), hidden, range(hidden), modules.config.formats.plain),
        "delta_taps": taps,
        "delta_rates": VectorSource(
            (modules.name("delta_A_log"), modules.name("delta_dt_bias")), (spec.value_heads,), (values,)
        ),
        "delta_norm": NormSource(NormKind.RMS, modules.config.norm_eps, gains),
        "output": modules.projection([modules.rows("delta_out_proj", hidden, partition.hidden)], width),
    }


def _delta_rows_by_key_head(modules: Modules, spec: DeltaSpec) -> tuple[list[Rows], list[Rows]]:
    """Qwen3-Next stores each key head's query and key, then its value heads' values, then their output gates."""
    (keys, values), group = modules.partition.delta_heads_of(spec), spec.value_heads // spec.key_heads
    stride = 2 * (spec.key_dim + group * spec.value_dim)

    def rows(role: str, total: int, first: int, count: int) -> Rows:
        return modules.rows(role, total, range(first, first + count))

    places = [[head // group * 2 * group + half * group + head % group for head in values] for half in (0, 1)]
    firsts = [(head * stride + half * spec.key_dim, spec.key_dim) for half in (0, 1) for head in keys]
    firsts += [
        ((place // (2 * group) + 1) * 2 * spec.key_dim + place * spec.value_dim, spec.value_dim)
        for half in places
        for place in half
    ]
    qkvz = [rows("delta_qkvz", spec.key_heads * stride, *each) for each in firsts]
    return qkvz, [rows("delta_ba", 2 * spec.value_heads, place, 1) for half in places for place in half]


def _mlp_sources(modules: Modules, spec: MlpSpec, prefix: str = "") -> Sources:
    partition, hidden, inner = modules.partition, modules.config.hidden_size, modules.partition.columns(spec.width)
    if modules.has(prefix + "up"):
        roles = ("gate", "up") if spec.activation.gated else ("up",)
        gate_up = [modules.rows(prefix + role, spec.width, inner) for role in roles]
    else:
        gate_up = [modules.rows("gate_up", 2 * spec.width, _shifted(inner, first)) for first in (0, spec.width)]
    down = modules.rows(prefix + "down", hidden, partition.hidden)
    return {
        prefix + "gate_up": modules.projection(gate_up, hidden, spec.bias, spec.activation),
        prefix + "down": modules.projection([down], spec.width, spec.bias),
    }


def _expert_sources(modules: Modules, spec: MlpSpec) -> Sources:
    partition, config, count = modules.partition, modules.config, spec.num_experts or 0
    hidden, inner = config.hidden_size, partition.columns(spec.width)
    halves = [_shifted(inner, first) for first in (0, spec.width)]
    if modules.names.transposed_experts:
        halves = [range(2 * inner.start + half, 2 * inner.stop, 2) for half in (0, 1)]
    gate, up = (modules.rows("experts_gate_up", 2 * spec.width, half) for half in halves)
    down = modules.rows("experts_down", hidden, partition.hidden)
    if modules.has("expert_up"):
        gate = replace(modules.rows("expert_gate", spec.width, inner), fallbacks=(gate,))
        up = replace(modules.rows("expert_up", spec.width, inner), fallbacks=(up,))
        down = replace(modules.rows("expert_down", hidden, partition.hidden), fallbacks=(down,))
    sources: Sources = {
        "router": modules.exact("router", count, spec.bias),
        "gate_up": modules.projection([gate, up], hidden, spec.bias, spec.activation, count),
        "down": modules.projection([down], spec.width, spec.bias, experts=count),
    }
    if spec.sigmoid:
        sources["ranking_bias"] = modules.vector("ranking_bias", count)
    if spec.shared:
        sources |= _mlp_sources(modules, spec.shared, "shared_")
    if spec.shared_weight:
        sources["shared_weight"] = modules.exact("shared_weight", 1)
    if spec.own_norms:
        gains = replace(modules.vector("router_gains", hidden), scale=1 / math.sqrt(hidden))
        sources["router_norm"] = NormSource(config.norm, config.norm_eps, gains)
        sources["expert_scales"] = modules.vector("expert_scales", count)
        sources |= {role: modules.norm(role) for role in ("experts_norm", "experts_post_norm", "shared_post_norm")}
    return sources


def _shifted(rows: range, by: int) -> range:
    return range(rows.start + by, rows.stop + by)
