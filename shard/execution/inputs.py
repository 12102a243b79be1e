"""A step's inputs: one static buffer of int32 words, the views that ops read, and the packing of a `Step` into it."""

from dataclasses import dataclass
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch, LogitRows, StateSlots
from lockstep.kernels.sampling import RECORD_WORDS
from lockstep.proto.sampling import BLOCK_TOKENS, MAX_LOGIT_BIASES, MAX_TOP_N, RECORD_FIELDS, blocks_for
from lockstep.proto.shard_pb2 import Capacity, Input, Step
from lockstep.proto.steps import FIELDS
from lockstep.shard.model.step import Extras

# Triton compiles a kernel anew for a pointer of another alignment, so every view starts on a 16-byte boundary.
ALIGN_WORDS = 4
FEW_BLOCKS = 1024  # Python scans this many in the time that a NumPy call takes once the weights have flushed the caches
TOP_N_WORD = list(RECORD_FIELDS).index("top_n") + 1  # the seed takes two words
FIRST_LARGE = Input.BLOCK  # inputs of this kind and the later ones are mostly empty space
ENCODER_INPUTS = ("token_ids", "lengths", "token_types", "skipped_rows")
SAMPLER_INPUTS = ("sampling", "masked", "masks", "bias_counts", "bias_ids", "bias_values")
SHIFTS = ("time_shifts", "height_shifts", "width_shifts")


class MalformedStep(ValueError):
    """The step contradicts itself or the capacity. Nothing of it has run."""


@dataclass(frozen=True)
class StepShape:
    """The largest step."""

    tokens: int
    sequences: int
    positions: int
    logit_rows: int  # a pass of the head; a multiple of ALIGN_WORDS unless one pass takes every token
    vocab_size: int
    sampled_rows: int  # drafts included
    windowed: bool = False  # some layers have the window's pool
    recurrent: bool = False
    adapter_slots: int = 0
    final_states: bool = False  # are kept, for an MTP head
    draft_passes: int = 0  # the most that a draft model runs before a step
    # Of a model that reads images: which of the `Extras` for them it has.
    stored_rows: bool = False
    lookaheads: bool = False
    shifts: bool = False
    # Of a model that embeds or classifies. Its head has one pass, with a row for each sequence.
    vector_width: int = 0
    encoder: bool = False
    token_types: int = 0
    pad_id: int | None = None  # that positions skip

    @property
    def rows(self) -> int:
        """The most that the head computes in a step."""
        return self.sequences if self.vector_width else self.tokens

    @property
    def mask_words(self) -> int:
        return -(-self.vocab_size // 32)

    @property
    def known_tokens(self) -> int:
        """That placeholders can name: the last step's samples, then those of each pass of the draft model."""
        return self.sequences * (1 + self.draft_passes)

    def inputs(self) -> dict[str, Input]:
        """The rows of the table that this model reads."""
        if self.encoder:
            return {name: FIELDS[name] for name in ENCODER_INPUTS if self.token_types or name != "token_types"}
        has_pool = {"window_blocks": self.windowed, "state_slots": self.recurrent}
        has_pool |= {"token_types": False, "pooled_tokens": False}
        unread = [*SAMPLER_INPUTS * bool(self.vector_width), *SHIFTS * (not self.shifts)]
        unread += [name for name in ("stored_rows", "lookaheads") if not getattr(self, name)]
        return {name: field for name, field in FIELDS.items() if has_pool.get(field.below, True) and name not in unread}

    def words(self, tokens: int, sequences: int, blocks: int, biases: int, masks: int) -> tuple[int, ...]:
        """The size of an input, for each value of `Input.Per`."""
        return sequences, sequences * RECORD_WORDS, tokens, blocks, biases, masks * self.mask_words

    def fields(self) -> dict[str, slice]:
        """What the shard derives, then the inputs as they come. An upload takes only the used part of a large one."""
        sizes = {
            "num_tokens": 1,
            "num_sequences": 1,
            "pass_rows": -(-self.tokens // self.logit_rows) * ALIGN_WORDS,
            "table_starts": self.sequences,
            **dict.fromkeys(("query_starts", "bias_starts"), self.sequences + 1),
            **dict.fromkeys(("positions", "sequences", "row_tokens", "row_targets", "row_masks"), self.tokens),
            "token_adapters": self.tokens * bool(self.adapter_slots),
            **dict.fromkeys(("slots", "earlier_slots"), self.tokens * self.final_states),
            "stored_rows": self.tokens * self.stored_rows,
            "lookaheads": self.tokens * self.lookaheads,
            "shifts": self.tokens * len(SHIFTS) * self.shifts,
            **dict.fromkeys(["blocks"] * self.encoder, 0),
        }
        blocks, biases = self.sequences * blocks_for(self.positions), self.sequences * MAX_LOGIT_BIASES
        most = self.words(self.tokens, self.sequences, blocks, biases, self.sampled_rows)
        inputs = sorted(self.inputs().items(), key=lambda item: item[1].per)
        sizes |= {name: most[field.per] for name, field in inputs if not field.on_host}
        fields, start = {}, 0
        for name, size in sizes.items():
            fields[name] = slice(start, start + size)
            start += -(-size // ALIGN_WORDS) * ALIGN_WORDS
        return fields

    @property
    def input_words(self) -> int:
        return max(part.stop for part in self.fields().values())


class Inputs:
    """The device's side."""

    def __init__(self, shape: StepShape, words: Tensor) -> None:
        self._shape, self.words = shape, words
        self._views = {name: words[part] for name, part in shape.fields().items()}

    def batch(self, tokens: int, sequences: int) -> Batch:
        views = self._views
        return Batch(
            num_tokens=views["num_tokens"],
            num_sequences=views["num_sequences"],
            token_ids=views["token_ids"][:tokens],
            positions=views["positions"][:tokens],
            sequences=views["sequences"][:tokens],
            query_starts=views["query_starts"][: sequences + 1],
            block_tables=views["blocks"],
            table_starts=views["table_starts"][:sequences],
        )

    def extras(self, tokens: int, sequences: int, adapted: bool, store: Tensor | None) -> Extras:
        shape, views = self._shape, self._views
        return Extras(
            views["window_blocks"] if shape.windowed else None,
            StateSlots(views["state_sources"][:sequences], views["state_targets"][:tokens])
            if shape.recurrent
            else None,
            views["token_adapters"][:tokens, None] if adapted else None,
            (views["slots"][:tokens], views["earlier_slots"][:tokens]) if shape.final_states else None,
            views["token_types"][:tokens] if shape.token_types else None,
            views["skipped_rows"][:sequences] if shape.encoder else None,
            store,
            views["stored_rows"][:tokens] if shape.stored_rows else None,
            views["lookaheads"][:tokens] if shape.lookaheads else None,
            views["shifts"].view(-1, len(SHIFTS))[:tokens] if shape.shifts else None,
        )

    def picked_rows(self, rows: slice) -> tuple[Tensor, Tensor]:
        """The tokens that one pass of the head reads, and their count."""
        count = rows.start // self._shape.logit_rows * ALIGN_WORDS
        return self._views["row_tokens"][rows], self._views["pass_rows"][count : count + 1]

    def logit_rows(self, rows: slice, sequences: int) -> LogitRows:
        views, (tokens, count) = self._views, self.picked_rows(rows)
        return LogitRows(
            count=count,
            tokens=tokens,
            targets=views["row_targets"][rows],
            masked=views["row_masks"][rows],
            masks=views["masks"].view(-1, self._shape.mask_words),
            records=views["sampling"].view(-1, RECORD_WORDS)[:sequences],
            bias_starts=views["bias_starts"][: sequences + 1],
            bias_ids=views["bias_ids"],
            bias_values=views["bias_values"].view(torch.float32),
        )


@dataclass(slots=True)
class Packed:
    tokens: int
    sequences: int
    rows: int  # scored or sampled
    top_width: int
    adapted: bool
    parts: list[slice]  # of the buffer: all that the step reads


class Packer:
    """The host's side. A decode step is a dozen memoryview copies, which cost less than a few NumPy calls."""

    def __init__(self, shape: StepShape, capacity: Capacity, words: Tensor) -> None:
        self._shape = shape
        counts = {each.name: getattr(capacity, each.name) for each in Capacity.DESCRIPTOR.fields}
        counts |= {"vocab_size": shape.vocab_size, "adapter_slots": shape.adapter_slots}
        counts |= {"token_types": shape.token_types, "pooled_tokens": shape.positions + 1}
        self._inputs = [
            (name, field.per, field.HasField("absent"), counts[field.below] if field.below else None, field.on_host)
            for name, field in shape.inputs().items()
        ]
        self._fields = fields = shape.fields()
        self._arrays = {name: words.numpy()[part] for name, part in fields.items()}
        self._views = {name: array.data for name, array in self._arrays.items()}
        self._counting = np.arange(shape.tokens + 1, dtype=np.int32).data
        self._zeros = np.zeros(shape.tokens + 1, np.int32).data
        self._unscored = np.full(shape.tokens, -1, np.int32).data
        self._ones = np.ones(shape.sequences, np.int32).tobytes()
        self._reads_images = shape.stored_rows or shape.shifts
        self._had_images = False  # their inputs are zeros until a step has any

    def pack(self, step: Step) -> Packed:
        shape, views = self._shape, self._views
        token_ids, starts, lengths = as_words(step.token_ids), as_words(step.starts), as_words(step.lengths)
        tokens, sequences = len(token_ids), len(starts)
        self._check_size(tokens, sequences)
        if len(lengths) != sequences:
            raise MalformedStep(f"lengths must have {sequences} entries")
        blocks = self._pack_table_starts(starts, lengths, tokens)
        biases, masks = self._pack_bias_starts(step, sequences), self._count_masks(step) if step.masked else 0
        parts = self._copy_inputs(step, shape.words(tokens, sequences, blocks, biases, masks))
        if min(token_ids) < -shape.known_tokens or max(token_ids) >= shape.vocab_size:
            raise MalformedStep(f"a token id is outside the vocabulary of {shape.vocab_size}")
        top_width = (
            0 if shape.vector_width else max(views["sampling"][TOP_N_WORD : sequences * RECORD_WORDS : RECORD_WORDS])
        )
        if not 0 <= top_width <= MAX_TOP_N:
            raise MalformedStep(f"top_n is {top_width}; the most is {MAX_TOP_N}")

        views["num_tokens"][0], views["num_sequences"][0] = tokens, sequences
        if tokens == sequences and self._ones.startswith(step.sampled_rows) and not (step.targets or masks):
            rows = self._pack_single_tokens(starts)
        else:
            rows = self._pack_chunks(step)
        if rows > shape.rows:
            raise MalformedStep(f"a step pools at most {shape.rows} rows")
        views["pass_rows"][0] = min(rows, shape.logit_rows)
        for index in range(1, -(-rows // shape.logit_rows)):
            views["pass_rows"][index * ALIGN_WORDS] = min(rows - index * shape.logit_rows, shape.logit_rows)
        if step.adapters:
            self._arrays["token_adapters"][:tokens] = _array(step.adapters).repeat(_array(step.lengths))
        if shape.final_states:
            self._pack_slots(tokens)
        if self._reads_images:
            self._pack_images(step, tokens)
        return Packed(tokens, sequences, rows, top_width, bool(step.adapters), parts)

    def _check_size(self, tokens: int, sequences: int) -> None:
        shape = self._shape
        if not (0 < sequences <= shape.sequences and tokens <= shape.tokens):
            raise MalformedStep(
                f"{tokens} tokens in {sequences} chunks; the most is {shape.tokens} in {shape.sequences}"
            )

    def _copy_inputs(self, step: Step, words: tuple[int, ...]) -> list[slice]:
        """Checks each input against its row of the table. Gives the parts of the buffer that are in use."""
        parts: list[slice] = []
        for name, per, optional, pool, on_host in self._inputs:
            packed, count = getattr(step, name), words[per]
            if not packed and (optional or not count):
                continue
            if len(packed) != 4 * count:
                raise MalformedStep(f"{name} must have {count} entries")
            # On a GPU, nothing else stands between a wrong id and another buffer's memory.
            if pool is not None and largest(packed) >= pool:
                raise MalformedStep(f"one of {name} is outside the pool of {pool}")
            if not on_host:
                self._views[name][:count] = memoryview(packed).cast("i")
                if per >= FIRST_LARGE:
                    start = self._fields[name].start
                    parts.append(slice(start if parts else 0, start + count))  # the small ones go with the first
        return parts

    def _pack_table_starts(self, starts: memoryview, lengths: memoryview, tokens: int) -> int:
        table_starts, positions, taken = self._views["table_starts"], self._shape.positions, 0
        for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            if start < 0 or length < 1 or start + length > positions:
                raise MalformedStep(f"a chunk of {length} tokens starts at {start}; a sequence has at most {positions}")
            table_starts[index] = taken
            taken += blocks_for(start + length)
            tokens -= length
        if tokens:
            raise MalformedStep("the chunks' lengths do not add up to the token ids")
        return taken

    def _pack_single_tokens(self, starts: memoryview) -> int:
        views, count = self._views, len(starts)
        views["positions"][:count] = starts
        views["query_starts"][: count + 1] = self._counting[: count + 1]
        views["sequences"][:count] = views["row_tokens"][:count] = self._counting[:count]
        views["row_targets"][:count] = self._unscored[:count]
        views["row_masks"][:count] = self._zeros[:count]
        return count

    def _pack_chunks(self, step: Step) -> int:
        arrays = self._arrays
        starts, lengths, sampled_rows = _array(step.starts), _array(step.lengths), _array(step.sampled_rows)
        if ((sampled_rows < 0) | (sampled_rows > lengths)).any():
            raise MalformedStep("a chunk has more sampled rows than tokens")
        ends = lengths.cumsum()
        tokens = np.arange(ends[-1])
        owners = np.arange(len(starts)).repeat(lengths)
        arrays["query_starts"][0] = 0
        arrays["query_starts"][1 : len(ends) + 1] = ends
        arrays["sequences"][: len(tokens)] = owners
        arrays["positions"][: len(tokens)] = tokens + (starts + lengths - ends)[owners]

        sampled = tokens >= (ends - sampled_rows)[owners]
        targets = _array(step.targets) if step.targets else np.full(len(tokens), -1)
        if targets.max() >= self._shape.vocab_size or (targets[sampled] >= 0).any():
            raise MalformedStep("targets must be one id in the vocabulary for each token, and -1 for a sampled one")
        rows = (sampled | (targets >= 0)).nonzero()[0]
        arrays["row_tokens"][: len(rows)] = rows
        arrays["row_targets"][: len(rows)] = targets[rows]

        has_masks = _array(step.masked) != 0 if step.masked else np.zeros(len(starts), bool)
        masked = (sampled & has_masks[owners])[rows]
        arrays["row_masks"][: len(rows)] = masked * masked.cumsum()
        return len(rows)

    def _pack_slots(self, tokens: int) -> None:
        arrays = self._arrays
        positions, tables = arrays["positions"][:tokens], arrays["table_starts"][arrays["sequences"][:tokens]]
        for name, places in (("slots", positions), ("earlier_slots", np.maximum(positions - 1, 0))):
            arrays[name][:tokens] = (
                arrays["blocks"][tables + places // BLOCK_TOKENS] * BLOCK_TOKENS + places % BLOCK_TOKENS
            )

    def _pack_images(self, step: Step, tokens: int) -> None:
        shape, arrays = self._shape, self._arrays
        if self._had_images:
            for name in ("stored_rows", "lookaheads", "shifts"):
                arrays[name].fill(0)
        self._had_images = bool(
            step.stored_rows or step.lookaheads or step.time_shifts or step.height_shifts or step.width_shifts
        )
        if not self._had_images:
            return
        if shape.stored_rows and step.stored_rows:
            arrays["stored_rows"][:tokens] = _array(step.stored_rows)
        if shape.lookaheads and step.lookaheads:
            arrays["lookaheads"][:tokens] = lookaheads = _array(step.lookaheads)
            last_seen, ends = np.arange(tokens) + lookaheads, arrays["query_starts"][arrays["sequences"][:tokens] + 1]
            if lookaheads.min() < 0 or (last_seen >= ends).any() or (np.diff(last_seen) < 0).any():
                raise MalformedStep("a token looks beyond its chunk, or further than a later one")
        if shape.shifts:
            shifts = arrays["shifts"].reshape(-1, len(SHIFTS))[:tokens]
            for axis, name in enumerate(SHIFTS):
                shifts[:, axis] = _array(packed) if (packed := getattr(step, name)) else 0
            if (shifts + arrays["positions"][:tokens, None]).view(np.uint32).max() >= shape.positions:
                raise MalformedStep(f"a shifted position is outside the {shape.positions} that a sequence has")

    def _pack_bias_starts(self, step: Step, sequences: int) -> int:
        if not step.bias_counts:
            self._views["bias_starts"][: sequences + 1] = self._zeros[: sequences + 1]
            return 0
        counts = _array(step.bias_counts)
        if len(counts) != sequences or largest(step.bias_counts) > MAX_LOGIT_BIASES:
            raise MalformedStep(f"bias_counts must count the bias ids, at most {MAX_LOGIT_BIASES} a chunk")
        self._arrays["bias_starts"][0] = 0
        self._arrays["bias_starts"][1 : sequences + 1] = counts.cumsum()
        return self._views["bias_starts"][sequences]

    def _count_masks(self, step: Step) -> int:
        masks = sum(compress(as_words(step.sampled_rows), as_words(step.masked)))
        if not 0 <= masks <= self._shape.sampled_rows:
            raise MalformedStep(f"a step has at most {self._shape.sampled_rows} masks")
        return masks


def largest(packed: bytes) -> int:
    """A negative entry counts as huge."""
    unsigned = memoryview(packed).cast("I")
    return max(unsigned) if len(unsigned) < FEW_BLOCKS else int(np.asarray(unsigned).max())


def as_words(packed: bytes) -> memoryview:
    if len(packed) % 4:
        raise MalformedStep("an array is not a whole number of 32-bit words")
    return memoryview(packed).cast("i")


def _array(packed: bytes) -> np.ndarray:
    return np.frombuffer(as_words(packed), np.int32)
