"""A request's place in one scheduler, and the steps that are planned from such places."""

from array import array
from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY, InitVar, dataclass, field
from typing import NamedTuple

from lockstep.proto.sampling import BLOCK_TOKENS, Sampling, blocks_for
from lockstep.proto.steps import Column
from lockstep.router.scheduling.pictures import NO_PICTURES, Pictures
from lockstep.router.scheduling.pool import ROOT
from lockstep.router.scheduling.units import Unit

Top = Collection[tuple[int, float]]  # ids and logprobs, best first; an id of -1 fills up a list that was cut short
Row = tuple[int, float, Top]  # a token's id, its logprob and the top logprobs at its position


class Pooling(NamedTuple):
    """Of a sequence that ends in a vector, and samples nothing."""

    request: int  # a number that the inputs of one request share
    token_types: bytes = b""  # int32; empty if all are 0
    skipped_rows: int = 0  # its first tokens that the pooling leaves out


@dataclass(eq=False)
class Sequence:
    given: InitVar[Iterable[int]]
    max_length: int  # the prompt's own length if it is only scored; one more if it is pooled
    sampling: Sampling
    _: KW_ONLY
    unscored: range = range(0)  # the positions that have yet to report the logprob of the prompt token after them
    constrained: bool = False
    adapter: int = 0  # its slot, or 0
    root: bytes = ROOT  # the cache's name for its empty prefix, which differs between weights
    pooling: Pooling | None = None
    pictures: Pictures = NO_PICTURES

    def __post_init__(self, given: Iterable[int]) -> None:
        self.tokens = array("i", given)  # the prompt and all committed output
        self.masks: list[bytes] = []  # for the next token and one for each draft; a constrained sequence waits for them
        self.draft: list[int] = []  # the guesses at its next tokens, as soon as they are known

        self.planned = 0  # the tokens whose KV is written, or will be by the steps in flight
        self.blocks = array("i")  # just enough for those
        self.prefix_blocks = 0  # how many of them were taken from the cache or offered to it
        self.prefix_name = self.root  # the cache's name for that prefix
        self.checkpoints: set[int] = set()  # the positions from which a later prompt is likely to go on
        self.decoding = False  # every known token is planned, bar the last one sampled
        self.placeholder = 0  # what stands for its next token while the step that samples it is in flight
        self.last_step = -1
        self.served = False  # a step has had a chunk of it, or run the tower for it
        self.released = False

    def prompt_stop(self) -> int:
        """Where its prompt chunks end. Nothing follows a token at `max_length`, so that one is not computed."""
        return min(len(self.tokens), self.max_length - 1)

    def missing_blocks(self) -> int:
        return blocks_for(len(self.tokens)) - len(self.blocks)

    def key(self, index: int, name: bytes) -> bytes:
        """The cache key of a block, given the name of the prefix before it."""
        start, stop = index * BLOCK_TOKENS, (index + 1) * BLOCK_TOKENS
        key = name + self.tokens[start:stop].tobytes()
        return key + self.pictures.mark(start, stop) if self.pictures.placements else key

    def next_key(self) -> bytes:
        """That of the block after its cached prefix."""
        return self.key(self.prefix_blocks, self.prefix_name)

    def is_past_its_prefix(self) -> bool:
        """Whether it has begun to compute the block of `next_key`."""
        return self.planned > self.prefix_blocks * BLOCK_TOKENS

    def reusable_blocks(self) -> range:
        """Those that it could yet take from the cache."""
        limit = self.prompt_stop() - 1  # logits are not cached, so the last token is always computed
        return range(0) if self.is_past_its_prefix() else range(self.prefix_blocks, limit // BLOCK_TOKENS)


@dataclass(slots=True)
class Chunk:
    """Consecutive tokens of one sequence. In a step's result, its scored rows come before its sampled ones."""

    sequence: Sequence
    start: int
    length: int
    sampled: int  # how many of its last tokens get a sample: 0 mid-prompt, else 1 and its drafts
    scored: range = range(0)  # the positions that report a prompt logprob
    kept: int = 0  # after the commit: how many of the samples are output
    recalled: Collection[Iterable[Row]] = ()  # and the prompt logprobs from the cache, which come before its own


class Encode(NamedTuple):
    """Consecutive stages of the tower on one unit."""

    sequence: Sequence  # the first that asked for it
    unit: Unit
    stages: range
    rows: bytes  # with the last stage: where the unit's rows are stored, as int32

    @property
    def pixels(self) -> bytes:
        """Only the first stage reads them."""
        return b"" if self.stages.start else self.unit.pixels


@dataclass(slots=True)
class Step:
    """Encode it before the scheduler is called again: the block tables and masks are the sequences' own.

    One without chunks only runs the tower, or only its draft passes.
    """

    number: int
    chunks: list[Chunk] = field(default_factory=list)  # running sequences first, then `prompts`
    prompts: list[Chunk] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    encodes: list[Encode] = field(default_factory=list)  # they run before the chunks
    drafts: int = 0
    draft_passes: list["Step"] = field(default_factory=list)
    least_chance: float = 0.0  # of a draft pass: see `shard.proto`
    draft_sources: dict[Sequence, list[str]] = field(default_factory=dict)  # one for each draft
    cache_inputs: dict[str, Column] = field(
        default_factory=dict
    )  # what the cache groups and the tower add to its message
    constrained: bool = False  # some sampled row has a mask
    preempted: int = 0  # sequences that gave way to it

    @property
    def prefills(self) -> bool:
        return bool(self.prompts or self.encodes)

    @property
    def only_drafts(self) -> bool:
        return not (self.chunks or self.encodes)

    @property
    def result_rows(self) -> int:
        decoded = len(self.chunks) - len(self.prompts) + self.drafts
        return decoded + sum(len(chunk.scored) + chunk.sampled for chunk in self.prompts)
