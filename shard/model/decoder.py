"""The decoder, for every family and device. It only calls ops and gathers on fixed buffers, so it can be captured."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from lockstep.kernels.layouts import Batch, KvCache, Norm, NormKind, Scoring, StateSlots
from lockstep.kernels.ops import Ops
from lockstep.shard.model.lora import Lora
from lockstep.shard.model.partition import Gather, Partition
from lockstep.shard.model.spec import AttentionSpec, DeltaSpec, MlpSpec
from lockstep.shard.model.weights import LayerWeights, ModelWeights
from lockstep.shard.model.workspace import Workspace
from lockstep.shard.weights.loader import Linear

COPY = Norm()


@dataclass(frozen=True)
class RecurrentState:
    """One layer's pools, for `convolve` and for `delta_rule`."""

    history: Tensor
    states: Tensor


@dataclass(frozen=True)
class Extras:
    """What some models need of a step beyond its batch."""

    window_tables: Tensor | None = None
    state_slots: StateSlots | None = None
    adapters: Tensor | None = None  # [tokens, 1]: slots of the `Lora`
    # For multi-token prediction: a final state for each slot of the KV cache, each token's slot, and the one before.
    final_states: tuple[Tensor, Tensor, Tensor] | None = None


NO_EXTRAS = Extras()


class Decoder:
    def __init__(
        self,
        partition: Partition,
        weights: ModelWeights,
        workspace: Workspace,
        ops: Ops,
        gather: Gather | None = None,
        lora: Lora | None = None,
    ) -> None:
        self.config = partition.config
        self.partition = partition
        self.weights = weights
        self.workspace = workspace
        self.ops = ops
        self.lora = lora
        self._all_gather = gather if partition.world_size > 1 else None
        self._adapters: Tensor | None = None  # of the rows that are being computed

    def forward(self, batch: Batch, caches: Sequence[Any], extras: Extras = NO_EXTRAS) -> None:
        """Fill the caches, and stop after the last layer's attention unless final states are kept."""
        space, layers, live, rows = self.workspace, self.weights.layers, batch.num_tokens, len(batch.token_ids)
        windowed = batch if extras.window_tables is None else replace(batch, block_tables=extras.window_tables)
        self._adapters = extras.adapters
        residual, update = space.residual[:rows], self._embed(batch, extras)
        for index, (spec, layer, cache) in enumerate(zip(self.config.layers, layers, caches, strict=True)):
            x = self._add_and_norm(update, residual, layer.attention_norm, live, first=index == 0)
            if isinstance(spec.attention, DeltaSpec):
                attended = self._recur(spec.attention, layer, x, batch, cache, extras.state_slots)
            else:
                attended = self._attend(spec.attention, layer, x, windowed if spec.attention.window else batch, cache)
            if layer is not layers[-1] or extras.final_states:
                update = self._finish_layer(spec.mlp, layer, attended, residual, space.layer_input(index)[:rows], live)
        if extras.final_states:
            states, slots, _ = extras.final_states
            self.ops.put_rows(self._add_and_norm(update, residual, self.weights.norm, live), slots, states, live)

    def logits(self, token_rows: Tensor, count: Tensor, extras: Extras = NO_EXTRAS) -> Tensor:
        """Float32 [rows, vocab] after the given tokens of the last `forward`. The next call overwrites them."""
        config, space, rows = self.config, self.workspace, len(token_rows)
        self._adapters = (
            self.lora.pick(extras.adapters, token_rows, count) if self.lora and extras.adapters is not None else None
        )
        if extras.final_states:
            self.ops.take_rows(space.normed, token_rows, x := space.update[:rows], count)
        else:
            x = self._finish_rows(token_rows, count)
        logits = self._project(x, self.weights.head, space.logits[:rows], count)
        if config.logit_scale != 1 or config.logit_cap:
            self.ops.rescale(logits, config.logit_scale, count, config.logit_cap)
        return logits

    def _finish_rows(self, token_rows: Tensor, count: Tensor) -> Tensor:
        """The rest of the last layer and the final norm, for these tokens alone."""
        carried, rows = self.workspace.carried, len(token_rows)
        for whole, picked in carried:
            if whole.numel():
                self.ops.take_rows(whole, token_rows, picked[:rows], count)
        residual, attended, inputs = (picked[:rows] for _, picked in carried)
        update = self._finish_layer(
            self.config.layers[-1].mlp, self.weights.layers[-1], attended, residual, inputs, count
        )
        return self._add_and_norm(update, residual, self.weights.norm, count)

    def _embed(self, batch: Batch, extras: Extras) -> Tensor:
        ops, weights, space, hidden = self.ops, self.weights, self.workspace, self.partition.hidden
        live, rows = batch.num_tokens, len(batch.token_ids)
        x = space.update[:rows]
        ops.embed(batch.token_ids, weights.embedding.weight, _own(x, self.partition.embedded), live)
        if weights.positions:
            ops.embed(batch.positions, weights.positions.weight, _own(space.normed[:rows], hidden), live)
            ops.add(_own(x, hidden), _own(space.normed[:rows], hidden), live)
        self._gather(x, hidden, live)
        if weights.inputs_embedding:
            self._embed_layer_inputs(batch, x)
        if weights.mtp_join and extras.final_states:
            (states, _, earlier), joined = extras.final_states, space.inner(rows, 2 * x.shape[1])
            embedding, state = joined.tensor_split(2, dim=1)
            ops.norm(x, weights.mtp_embedding_norm, embedding, live)
            ops.take_rows(states, earlier, state, live)
            self._settle(state, weights.mtp_state_norm, live)
            self._project(joined, weights.mtp_join, x, live)
        return self._settle(x, weights.embedding_norm, live, self.config.embedding_scale)

    def _embed_layer_inputs(self, batch: Batch, x: Tensor) -> None:
        """Each layer's own input is a blend of a projection of the embedding and a row of a table."""
        ops, weights, space, live = self.ops, self.weights, self.workspace, batch.num_tokens
        assert self.config.layer_inputs and weights.inputs_embedding and weights.inputs_projection
        width, columns = self.config.layer_inputs.width, self.partition.columns(self.config.layer_inputs_width)
        inputs = self._project(x, weights.inputs_projection, space.layer_inputs[: len(x)], live)
        ops.norm(inputs, weights.inputs_norm, inputs, live, width)
        looked_up = space.projected(len(x), len(columns))
        ops.embed(batch.token_ids, weights.inputs_embedding.weight, looked_up, live)
        ops.rescale(looked_up, math.sqrt(width / 2), live)
        ops.add(_own(inputs, columns), looked_up, live, math.sqrt(1 / 2))
        self._gather(inputs, columns, live)

    def _attend(self, spec: AttentionSpec, layer: LayerWeights, x: Tensor, batch: Batch, cache: KvCache) -> Tensor:
        ops, space, config, live = self.ops, self.workspace, self.config, batch.num_tokens
        heads, columns = self.partition.heads_of(spec), self.partition.attended_columns(spec)
        qkv = self._project_rows(spec, layer, x, live) if spec.norms_rows else self._project_heads(spec, layer, x, live)
        q, out = qkv[:, : len(columns)], space.attended(len(x), config.num_heads * heads.dim)
        if spec.gated:
            qkv, gate = qkv[:, : -len(columns)], qkv[:, -len(columns) :]
        rotary, stores = space.rotary[spec.rope] if spec.rope else None, spec.kv_from is None
        writer = layer if spec.kv_from is None else self.weights.layers[spec.kv_from]
        cache = replace(cache, equalizers=writer.kv_equalizers)
        ops.rope_and_store(qkv, rotary, heads, batch, cache, layer.qk_norm, config.norm_eps, spec.interleaved, stores)
        if config.query_growth:
            ops.take_rows(space.query_scales, batch.positions, space.row_weights[: len(x)], live)
            ops.multiply(q, space.row_weights[: len(x)], live)
        scoring = Scoring(spec.scale, spec.cap, space.slopes, layer.sinks)
        ops.attention(q, heads, batch, cache, _own(out, columns), spec.window, scoring)
        if spec.gated:
            ops.multiply(_own(out, columns), gate, live, sigmoid=True)
        self._gather(out, columns, live)
        return out

    def _recur(
        self,
        spec: DeltaSpec,
        layer: LayerWeights,
        x: Tensor,
        batch: Batch,
        state: RecurrentState,
        slots: StateSlots | None,
    ) -> Tensor:
        """Gated DeltaNet."""
        assert (
            slots
            and layer.delta_gates
            and layer.delta_norm
            and layer.delta_taps is not None
            and layer.delta_rates is not None
        )
        ops, space, live, rows = self.ops, self.workspace, batch.num_tokens, len(x)
        heads, columns = self.partition.delta_heads(spec), self.partition.attended_columns(spec)
        projected = self._multiply(x, layer.qkv, space.projected(rows, heads.channels + len(columns)), live)
        gates = self._multiply(x, layer.delta_gates, space.delta_gates[:rows], live)
        inputs, output_gate = projected.tensor_split([heads.channels], dim=1)
        qkv, out = space.inner(rows, heads.channels), space.attended(rows, self.config.attended_width(spec))
        own = _own(out, columns)
        ops.convolve(inputs, layer.delta_taps, batch, slots, state.history, qkv)
        ops.delta_rule(qkv, gates, layer.delta_rates, heads, batch, slots, state.states, own)
        ops.norm(own, layer.delta_norm, own, live, heads.value_dim)
        for sigmoid in (True, False):  # together, silu
            ops.multiply(own, output_gate, live, sigmoid)
        self._gather(out, columns, live)
        return out

    def _project_heads(self, spec: AttentionSpec, layer: LayerWeights, x: Tensor, live: Tensor) -> Tensor:
        """The rank's own heads, with the norms that `rope_and_store` does not apply."""
        ops, heads = self.ops, self.partition.heads_of(spec)
        qkv = self._multiply(x, layer.qkv, self.workspace.projected(len(x), layer.qkv.weight.out_features), live)
        if spec.clip:
            ops.rescale(qkv, 1.0, live, spec.clip, hard=True)
        q, k, v, _ = qkv.tensor_split([(heads.query + i * heads.kv) * heads.dim for i in range(3)], dim=1)
        value_norm = Norm(NormKind.RMS, self.config.norm_eps) if spec.value_norm and spec.kv_from is None else None
        for part, norm in ((q, layer.q_norm), (k, layer.k_norm), (v, value_norm)):
            if norm:
                ops.norm(part, norm, part, live, heads.dim)
        return qkv

    def _project_rows(self, spec: AttentionSpec, layer: LayerWeights, x: Tensor, live: Tensor) -> Tensor:
        """A norm over all heads needs the gathered row, of which the rank then keeps its own heads."""
        ops, partition, space = self.ops, self.partition, self.workspace
        num_kv_heads, dim = self.config.kv_shape(spec)
        widths = [self.config.num_heads * dim, num_kv_heads * dim, num_kv_heads * dim]
        whole = self._project(x, layer.qkv, space.projected(len(x), sum(widths)), live)
        q, k, v = whole.split(widths, dim=1)
        self._settle(q, layer.q_norm, live)
        self._settle(k, layer.k_norm, live)
        if partition.world_size == 1:
            return whole
        parts = [
            _own(q, partition.attended_columns(spec)),
            *(_own(part, partition.kv_columns(spec)) for part in (k, v)),
        ]
        widths = [part.shape[1] for part in parts]
        qkv = space.inner(len(x), sum(widths))
        for part, target in zip(parts, qkv.split(widths, dim=1), strict=True):
            ops.norm(part, COPY, target, live)
        return qkv

    def _finish_layer(
        self, mlp: MlpSpec, layer: LayerWeights, attended: Tensor, residual: Tensor, own_input: Tensor, live: Tensor
    ) -> Tensor:
        """Add attention's projection to the residual, and return what the rest of the layer adds next."""
        config, update = self.config, self.workspace.update[: len(attended)]
        self._project(attended, layer.output, update, live)
        self._settle(update, layer.attention_post_norm, live, config.residual_scale)
        if config.parallel:
            x = self._norm(residual, layer.mlp_norm, live)
            self.ops.add(residual, update, live)
        else:
            x = self._add_and_norm(update, residual, layer.mlp_norm, live)
        if layer.router:
            self._mixture(mlp, layer, x, residual, update, live)
        else:
            self._mlp(mlp, layer.gate_up, layer.down, x, update, live)
        self._settle(update, layer.mlp_post_norm, live, config.residual_scale)

        if layer.input_gate and layer.input_output:
            x = self._add_and_norm(update, residual, COPY, live)
            gate = self._project(x, layer.input_gate, self.workspace.inner(*own_input.shape), live)
            self.ops.multiply(gate, own_input, live)
            self._settle(self._project(gate, layer.input_output, update, live), layer.input_post_norm, live)
        if layer.scalar is not None:
            for term in (residual, update):
                self.ops.multiply(term, layer.scalar.expand(len(term), 1), live)
        return update

    def _mlp(self, spec: MlpSpec, gate_up: Linear, down: Linear, x: Tensor, out: Tensor, live: Tensor) -> Tensor:
        inner = self._project(x, gate_up, self.workspace.inner(len(x), spec.width), live)
        return self._project(inner, down, out, live)

    def _mixture(
        self, spec: MlpSpec, layer: LayerWeights, x: Tensor, residual: Tensor, out: Tensor, live: Tensor
    ) -> None:
        """The shared expert, if there is one, plus the routed ones."""
        ops, space, rows = self.ops, self.workspace, len(x)
        if spec.shared and layer.shared_gate_up and layer.shared_down:
            self._mlp(spec.shared, layer.shared_gate_up, layer.shared_down, x, space.shared[:rows], live)
            self._settle(space.shared[:rows], layer.shared_post_norm, live)
        if layer.shared_weight:
            self._multiply(x, layer.shared_weight, space.row_weights[:rows], live)
            ops.multiply(space.shared[:rows], space.row_weights[:rows], live, sigmoid=True)
        self._route(spec, layer, self._norm(residual, layer.router_norm, live) if layer.router_norm else x, live)
        x = self._norm(residual, layer.experts_norm, live) if layer.experts_norm else x
        self._settle(self._experts(spec, layer, x, out, live), layer.experts_post_norm, live)
        if spec.shared:
            ops.add(out, space.shared[:rows], live)

    def _route(self, spec: MlpSpec, layer: LayerWeights, x: Tensor, live: Tensor) -> None:
        ops, space, rows = self.ops, self.workspace, len(x)
        scores, chosen, shares = space.router_logits[:rows], space.expert_ids[:rows], space.shares[:rows]
        assert layer.router
        self._multiply(x, layer.router, scores, live)
        ops.route(scores, spec.normalize, chosen, shares, live, layer.ranking_bias, layer.expert_scales)
        self._settle(shares, None, live, spec.scale)

    def _experts(self, spec: MlpSpec, layer: LayerWeights, x: Tensor, out: Tensor, live: Tensor) -> Tensor:
        """Each rank holds a slice of every expert, so the ranks' loads are equal whichever experts are chosen."""
        ops, space, rows = self.ops, self.workspace, len(x)
        columns, hidden, chosen = self.partition.columns(spec.width), self.partition.hidden, space.expert_ids[:rows]
        inner = space.inner(rows, spec.per_token, spec.width)
        ops.expert_matmul(x, layer.gate_up.weight, chosen, _own(inner, columns), live, layer.gate_up.bias)
        self._gather(inner, columns, live)

        outputs = space.projected(rows, spec.per_token, len(hidden))
        ops.expert_matmul(inner, layer.down.weight, chosen, outputs, live, layer.down.bias)
        ops.combine_experts(outputs, space.shares[:rows], _own(out, hidden), live)
        self._gather(out, hidden, live)
        return out

    def _add_and_norm(self, x: Tensor, residual: Tensor, norm: Norm, live: Tensor, first: bool = False) -> Tensor:
        out = self.workspace.normed[: len(x)]
        self.ops.add_norm(x, residual, norm, out, live, first)
        return out

    def _norm(self, x: Tensor, norm: Norm, live: Tensor) -> Tensor:
        out = self.workspace.normed[: len(x)]
        self.ops.norm(x, norm, out, live)
        return out

    def _settle(self, x: Tensor, norm: Norm | None, live: Tensor, scale: float = 1.0) -> Tensor:
        """In place, the norm and the multiplier that some families put after a block."""
        if norm:
            self.ops.norm(x, norm, x, live)
        if scale != 1:
            self.ops.rescale(x, scale, live)
        return x

    def _project(self, x: Tensor, linear: Linear, out: Tensor, live: Tensor) -> Tensor:
        """Compute this rank's columns of the product, and gather the others'."""
        columns = self.partition.columns(out.shape[1])
        self._multiply(x, linear, _own(out, columns), live)
        self._gather(out, columns, live)
        return out

    def _multiply(self, x: Tensor, linear: Linear, out: Tensor, live: Tensor) -> Tensor:
        addend = self.lora.addend(x, linear, self._adapters, live) if self.lora and self._adapters is not None else None
        self.ops.matmul(x, linear.weight, out, live, linear.bias, addend)
        return out

    def _gather(self, buffer: Tensor, columns: range, live: Tensor) -> None:
        if self._all_gather:
            self._all_gather(buffer, columns.start, columns.stop, live)


def _own(buffer: Tensor, columns: range) -> Tensor:
    return buffer[..., columns.start : columns.stop]
