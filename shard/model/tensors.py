"""The one list of a rank's weights, for the loader and the planner. It follows from the config alone."""

from dataclasses import replace

from lockstep.kernels.layouts import Activation
from lockstep.shard.model.families import FAMILIES
from lockstep.shard.model.partition import Partition
from lockstep.shard.weights.sources import MatrixSource, Rows, Source, VectorSource


def all_sources(partition: Partition) -> list[Source]:
    """Each once: a tied head that is unquantized and on one rank equals the embedding, and one weight serves both."""
    layers = (layer_sources(partition, index) for index in range(len(partition.config.layers)))
    return list(dict.fromkeys(source for group in (outer_sources(partition), *layers) for source in group.values()))


def outer_sources(partition: Partition) -> dict[str, Source]:
    """By the fields of `ModelWeights`."""
    config, names = partition.config, FAMILIES[partition.config.family].names
    hidden, vocab = config.hidden_size, config.vocab_size
    # Of two tied tensors, safetensors' own `save_model` keeps the head.
    table = Rows(names["embedding"], vocab, range(vocab), names["head"] if config.tied else None)
    head = replace(table, taken=partition.vocab) if config.tied else Rows(names["head"], vocab, partition.vocab)
    return {
        "embedding": MatrixSource((table,), hidden, partition.hidden, config.formats.plain),
        "norm": VectorSource((names["norm"],), hidden),
        "head": MatrixSource((head,), hidden, range(hidden), config.formats.at_load),
    }


def layer_sources(partition: Partition, index: int) -> dict[str, Source]:
    """By the fields of `LayerWeights`."""
    config, formats = partition.config, partition.config.formats
    attention, mlp = config.layers[index].attention, config.layers[index].mlp
    hidden, query, kv = config.hidden_size, config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim

    def name(role: str, expert: int = 0) -> str:
        return FAMILIES[config.family].names[role].format(layer=index, expert=expert)

    def projection(parts: list[Rows], width: int, bias: bool, experts: int | None = None) -> MatrixSource:
        published = formats.as_published(part.module for part in parts)
        format = published or formats.at_load
        return MatrixSource(tuple(parts), width, range(width), format, bool(published), bias, num_experts=experts)

    qkv = [Rows(name("q"), query, partition.query), *(Rows(name(role), kv, partition.kv) for role in ("k", "v"))]
    prefix, experts, inner = (
        "expert_" if mlp.num_experts else "",
        range(mlp.num_experts or 1),
        partition.columns(mlp.width),
    )
    gate_up = [Rows(name(prefix + role, expert), mlp.width, inner) for expert in experts for role in ("gate", "up")]
    down = [Rows(name(prefix + "down", expert), hidden, partition.hidden) for expert in experts]
    sources: dict[str, Source] = {
        "attention_norm": VectorSource((name("attention_norm"),), hidden),
        "qkv": projection(qkv, hidden, attention.qkv_bias),
        "output": projection([Rows(name("o"), hidden, partition.hidden)], query, attention.output_bias),
        "mlp_norm": VectorSource((name("mlp_norm"),), hidden),
        "gate_up": replace(projection(gate_up, hidden, mlp.bias, mlp.num_experts), activation=Activation.SWIGLU),
        "down": projection(down, mlp.width, mlp.bias, mlp.num_experts),
    }
    if attention.qk_norm:
        sources["qk_norm"] = VectorSource((name("q_norm"), name("k_norm")), config.head_dim)
    if mlp.num_experts:
        # Every rank routes for itself, and never with quantized weights: a small error there picks another expert.
        scores = Rows(name("router"), mlp.num_experts, experts)
        sources["router"] = MatrixSource((scores,), hidden, range(hidden), formats.plain)
    return sources
