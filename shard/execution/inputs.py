"""A step's inputs: one static buffer of int32 words, the views that ops read, and the packing of a `Step` into it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lockstep.kernels.layouts import Batch, LogitRows, StateSlots
from lockstep.kernels.sampling import RECORD_WORDS
from lockstep.proto.sampling import BLOCK_TOKENS, MAX_LOGIT_BIASES, MAX_TOP_N, RECORD_FIELDS, blocks_for
from lockstep.proto.shard_pb2 import Capacity, Step
from lockstep.shard.model.decoder import Extras

# Triton compiles a kernel anew for a pointer of another alignment, so every view starts on a 16-byte boundary.
ALIGN_WORDS = 4
FEW_BLOCKS = 1024  # Python scans this many in the time that a NumPy call takes once the weights have flushed the caches
TOP_N_WORD = list(RECORD_FIELDS).index("top_n") + 1  # the seed takes two words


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

    @property
    def mask_words(self) -> int:
        return -(-self.vocab_size // 32)

    @property
    def known_tokens(self) -> int:
        """That placeholders can name: the last step's samples, then those of each pass of the draft model."""
        return self.sequences * (1 + self.draft_passes)

    def fields(self) -> dict[str, slice]:
        """The large fields come last, so that an upload can take just the part of each that is in use."""
        sizes = {
            "num_tokens": 1,
            "num_sequences": 1,
            "pass_rows": -(-self.tokens // self.logit_rows) * ALIGN_WORDS,
            "table_starts": self.sequences,
            "query_starts": self.sequences + 1,
            "bias_starts": self.sequences + 1,
            "records": self.sequences * RECORD_WORDS,
            **dict.fromkeys(("token_ids", "positions", "sequences", "row_tokens", "targets", "masked"), self.tokens),
            "state_sources": self.sequences * self.recurrent,
            "state_targets": self.tokens * self.recurrent,
            "adapters": self.tokens * bool(self.adapter_slots),
            **dict.fromkeys(("slots", "earlier_slots"), self.tokens * self.final_states),
            "block_tables": self.sequences * blocks_for(self.positions),
            "window_tables": self.sequences * blocks_for(self.positions) * self.windowed,
            **dict.fromkeys(("bias_ids", "bias_values"), self.sequences * MAX_LOGIT_BIASES),
            "masks": self.sampled_rows * self.mask_words,
        }
        fields, start = {}, 0
        for name, size in sizes.items():
            fields[name] = slice(start, start + size)
            start += -(-size // ALIGN_WORDS) * ALIGN_WORDS
        return fields

    @property
    def input_words(self) -> int:
        return self.fields()["masks"].stop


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
            block_tables=views["block_tables"],
            table_starts=views["table_starts"][:sequences],
        )

    def extras(self, tokens: int, sequences: int, adapted: bool, final_states: Tensor) -> Extras:
        shape, views = self._shape, self._views
        return Extras(
            views["window_tables"] if shape.windowed else None,
            StateSlots(views["state_sources"][:sequences], views["state_targets"][:tokens])
            if shape.recurrent
            else None,
            views["adapters"][:tokens, None] if adapted else None,
            (final_states, views["slots"][:tokens], views["earlier_slots"][:tokens]) if shape.final_states else None,
        )

    def logit_rows(self, rows: slice, sequences: int) -> LogitRows:
        """One pass of the head."""
        views = self._views
        count = rows.start // self._shape.logit_rows * ALIGN_WORDS
        return LogitRows(
            count=views["pass_rows"][count : count + 1],
            tokens=views["row_tokens"][rows],
            targets=views["targets"][rows],
            masked=views["masked"][rows],
            masks=views["masks"].view(-1, self._shape.mask_words),
            records=views["records"].view(-1, RECORD_WORDS)[:sequences],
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
        self._num_blocks, self._window_blocks = capacity.num_blocks, capacity.window_blocks
        self._state_slots = capacity.state_slots
        self._fields = fields = shape.fields()
        self._arrays = {name: words.numpy()[part] for name, part in fields.items()}
        self._views = {name: array.data for name, array in self._arrays.items()}
        self._counting = np.arange(shape.tokens + 1, dtype=np.int32).data
        self._zeros = np.zeros(shape.tokens + 1, np.int32).data
        self._unscored = np.full(shape.tokens, -1, np.int32).data
        self._ones = np.ones(shape.sequences, np.int32).tobytes()

    def pack(self, step: Step) -> Packed:
        shape, views = self._shape, self._views
        token_ids, starts, lengths = _words(step.token_ids), _words(step.starts), _words(step.lengths)
        tokens, sequences = len(token_ids), len(starts)
        if not (0 < sequences <= shape.sequences and tokens <= shape.tokens):
            raise MalformedStep(
                f"{tokens} tokens in {sequences} chunks; the most is {shape.tokens} in {shape.sequences}"
            )
        sampled_rows, records = step.sampled_rows, _words(step.sampling)
        if (len(lengths), len(sampled_rows), len(records)) != (sequences, 4 * sequences, RECORD_WORDS * sequences):
            raise MalformedStep("starts, lengths, sampled_rows and sampling must each have one entry a chunk")
        if min(token_ids, default=0) < -shape.known_tokens or max(token_ids, default=0) >= shape.vocab_size:
            raise MalformedStep(f"a token id is outside the vocabulary of {shape.vocab_size}")
        top_width = max(records[TOP_N_WORD::RECORD_WORDS])
        if not 0 <= top_width <= MAX_TOP_N:
            raise MalformedStep(f"top_n is {top_width}; the most is {MAX_TOP_N}")

        self._pack_table_starts(starts, lengths, step.blocks, tokens)
        views["num_tokens"][0], views["num_sequences"][0] = tokens, sequences
        views["token_ids"][:tokens] = token_ids
        views["records"][: len(records)] = records
        if (
            tokens == sequences
            and self._ones.startswith(sampled_rows)
            and not (step.targets or step.masked or step.masks)
        ):
            rows = self._pack_single_tokens(starts)
        else:
            rows = self._pack_chunks(step)
        views["pass_rows"][0] = min(rows, shape.logit_rows)
        for index in range(1, -(-rows // shape.logit_rows)):
            views["pass_rows"][index * ALIGN_WORDS] = min(rows - index * shape.logit_rows, shape.logit_rows)
        parts = [slice(0, self._put("block_tables", step.blocks).stop)]
        if shape.windowed:
            _check_ids("window_blocks", step.window_blocks, len(step.blocks) // 4, self._window_blocks)
            parts.append(self._put("window_tables", step.window_blocks))
        if shape.recurrent:
            for name, count in (("state_sources", sequences), ("state_targets", tokens)):
                _check_ids(name, getattr(step, name), count, self._state_slots)
                self._put(name, getattr(step, name))
        if step.adapters:
            _check_ids("adapters", step.adapters, sequences, shape.adapter_slots)
            self._arrays["adapters"][:tokens] = _array(step.adapters).repeat(_array(step.lengths))
        if shape.final_states:
            self._pack_slots(tokens)
        if step.masks:
            parts.append(self._put("masks", step.masks))
        if step.bias_counts or step.bias_ids or step.bias_values:
            self._pack_bias_starts(step, sequences)
            parts += [self._put("bias_ids", step.bias_ids), self._put("bias_values", step.bias_values)]
        else:
            views["bias_starts"][: sequences + 1] = self._zeros[: sequences + 1]
        return Packed(tokens, sequences, rows, top_width, bool(step.adapters), parts)

    def _put(self, name: str, packed: bytes) -> slice:
        words, start = _words(packed), self._fields[name].start
        self._views[name][: len(words)] = words
        return slice(start, start + len(words))

    def _pack_table_starts(self, starts: memoryview, lengths: memoryview, packed: bytes, tokens: int) -> None:
        table_starts, positions, taken = self._views["table_starts"], self._shape.positions, 0
        for index, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            if start < 0 or length < 1 or start + length > positions:
                raise MalformedStep(f"a chunk of {length} tokens starts at {start}; a sequence has at most {positions}")
            table_starts[index] = taken
            taken += blocks_for(start + length)
            tokens -= length
        if tokens or 4 * taken != len(packed):
            raise MalformedStep("the chunks' lengths do not add up to the token ids and block tables")
        _check_ids("blocks", packed, taken, self._num_blocks)

    def _pack_single_tokens(self, starts: memoryview) -> int:
        views, count = self._views, len(starts)
        views["positions"][:count] = starts
        views["query_starts"][: count + 1] = self._counting[: count + 1]
        views["sequences"][:count] = views["row_tokens"][:count] = self._counting[:count]
        views["targets"][:count] = self._unscored[:count]
        views["masked"][:count] = self._zeros[:count]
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
        if len(targets) != len(tokens) or targets.max() >= self._shape.vocab_size or (targets[sampled] >= 0).any():
            raise MalformedStep("targets must be one id in the vocabulary for each token, and -1 for a sampled one")
        rows = (sampled | (targets >= 0)).nonzero()[0]
        arrays["row_tokens"][: len(rows)] = rows
        arrays["targets"][: len(rows)] = targets[rows]

        has_masks = _array(step.masked) != 0 if step.masked else np.zeros(len(starts), bool)
        masks = sampled_rows[has_masks].sum() if len(has_masks) == len(starts) else -1
        if len(step.masks) != masks * self._shape.mask_words * 4 or masks > self._shape.sampled_rows:
            raise MalformedStep(
                f"each sampled row of a masked chunk must have one mask, up to {self._shape.sampled_rows}"
            )
        masked = (sampled & has_masks[owners])[rows]
        arrays["masked"][: len(rows)] = masked * masked.cumsum()
        return len(rows)

    def _pack_slots(self, tokens: int) -> None:
        arrays = self._arrays
        positions, tables = arrays["positions"][:tokens], arrays["table_starts"][arrays["sequences"][:tokens]]
        for name, places in (("slots", positions), ("earlier_slots", np.maximum(positions - 1, 0))):
            arrays[name][:tokens] = (
                arrays["block_tables"][tables + places // BLOCK_TOKENS] * BLOCK_TOKENS + places % BLOCK_TOKENS
            )

    def _pack_bias_starts(self, step: Step, sequences: int) -> None:
        counts, ids = _array(step.bias_counts).view(np.uint32), _array(step.bias_ids).view(np.uint32)
        if len(counts) != sequences or counts.max() > MAX_LOGIT_BIASES or counts.sum() != len(ids):
            raise MalformedStep(f"bias_counts must count the bias ids, at most {MAX_LOGIT_BIASES} a chunk")
        if len(step.bias_values) != ids.nbytes or (ids >= self._shape.vocab_size).any():
            raise MalformedStep("each logit bias must be an id in the vocabulary and a value")
        self._arrays["bias_starts"][0] = 0
        self._arrays["bias_starts"][1 : sequences + 1] = counts.cumsum()


def _check_ids(name: str, packed: bytes, count: int, pool: int) -> None:
    """On a GPU, nothing else stands between a wrong id and another buffer's memory."""
    if len(packed) != 4 * count:
        raise MalformedStep(f"{name} must have {count} entries")
    unsigned = memoryview(packed).cast("I")
    if (max(unsigned) if count < FEW_BLOCKS else np.asarray(unsigned).max()) >= pool:
        raise MalformedStep(f"one of {name} is outside the pool of {pool}")


def _words(packed: bytes) -> memoryview:
    if len(packed) % 4:
        raise MalformedStep("an array is not a whole number of 32-bit words")
    return memoryview(packed).cast("i")


def _array(packed: bytes) -> np.ndarray:
    return np.frombuffer(_words(packed), np.int32)
