"""Steps and their results as `shard.proto` packs them."""

from array import array

from lockstep.proto import shard_pb2
from lockstep.proto.sampling import blocks_for
from lockstep.router.engine.messages import Row, Top
from lockstep.router.scheduling.sequence import Step


def encode_step(step: Step) -> bytes:
    """Serialized once for all ranks."""
    chunks = step.chunks
    sequences = [chunk.sequence for chunk in chunks]
    message = _tokens_and_sampling(step, b"".join([sequence.blocks for sequence in sequences]))
    if sequences[0].window_blocks:
        message.window_blocks = b"".join([sequence.window_blocks for sequence in sequences])
    if sequences[0].slot:
        message.state_sources, message.state_targets = _state_slots(step)
    if any(chunk.scored for chunk in step.prompts):
        message.targets = _targets(step)
    if step.constrained:
        message.masked = _ints([chunk.sequence.constrained and chunk.sampled > 0 for chunk in chunks])
        message.masks = b"".join([mask for chunk in chunks for mask in chunk.sequence.masks[: chunk.sampled]])
    if any(adapters := [sequence.adapter for sequence in sequences]):
        message.adapters = _ints(adapters)
    for each in step.draft_passes:
        tables = [chunk.sequence.blocks[: blocks_for(chunk.start + chunk.length)] for chunk in each.chunks]
        message.draft_passes.append(_tokens_and_sampling(each, b"".join(tables)))
    return message.SerializeToString()


def _tokens_and_sampling(step: Step, blocks: bytes) -> shard_pb2.Step:
    chunks = step.chunks
    message = shard_pb2.Step(
        number=step.number,
        token_ids=_ints(step.token_ids),
        starts=_ints([chunk.start for chunk in chunks]),
        lengths=_ints([chunk.length for chunk in chunks]),
        sampled_rows=_ints([chunk.sampled for chunk in chunks]),
        sampling=b"".join([chunk.sequence.sampling.record for chunk in chunks]),
        blocks=blocks,
    )
    biases = [chunk.sequence.sampling.biases_after(chunk.start + chunk.length) for chunk in chunks]
    if any(biases):
        message.bias_counts = _ints([len(pairs) for pairs in biases])
        message.bias_ids = _ints([token for pairs in biases for token, _ in pairs])
        message.bias_values = array("f", [value for pairs in biases for _, value in pairs]).tobytes()
    return message


def _targets(step: Step) -> bytes:
    targets = array("i", [-1]) * len(step.token_ids)
    row = 0
    for chunk in step.chunks:
        if scored := chunk.scored:
            first = row + scored.start - chunk.start
            targets[first : first + len(scored)] = chunk.sequence.tokens[scored.start + 1 : scored.stop + 1]
        row += chunk.length
    return targets.tobytes()


def _state_slots(step: Step) -> tuple[bytes, bytes]:
    sources, targets = [], [0] * len(step.token_ids)
    row = 0
    for chunk in step.chunks:
        sequence, start = chunk.sequence, chunk.start
        sources.append(sequence.saves.get(start, sequence.slot) if start else 0)
        targets[row + chunk.length - (chunk.sampled or 1)] = sequence.slot  # after the last token that is no draft
        for position, slot in sequence.saves.items():
            if position > start:
                targets[row + position - start - 1] = slot
        row += chunk.length
    return _ints(sources), _ints(targets)


def _ints(values: list[int]) -> bytes:
    return array("i", values).tobytes()


class ResultRows:
    """A step's result: one row for each scored or sampled token."""

    def __init__(self, result: shard_pb2.StepResult) -> None:
        self.token_ids = array("i", result.token_ids).tolist()
        self.logprobs = array("f", result.logprobs).tolist()
        self.drafts = [array("i", each).tolist() for each in result.drafts]
        self._width = result.top_width
        self._top_ids = array("i", result.top_ids)
        self._top_logprobs = array("f", result.top_logprobs)

    def take(self, start: int, stop: int, top_n: int) -> list[Row]:
        if stop == start + 1 and not top_n:  # as nearly always
            return [(self.token_ids[start], self.logprobs[start], ())]
        rows: list[Row] = []
        for row in range(start, stop):
            top: Top = ()
            if top_n:
                cells = slice(row * self._width, row * self._width + top_n)
                top = list(zip(self._top_ids[cells], self._top_logprobs[cells], strict=True))
            rows.append((self.token_ids[row], self.logprobs[row], top))
        return rows
