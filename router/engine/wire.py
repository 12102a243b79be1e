"""Steps and their results as `shard.proto` packs them."""

from array import array
from itertools import chain

from lockstep.proto import shard_pb2
from lockstep.proto.sampling import blocks_for
from lockstep.proto.steps import Column, pack_step
from lockstep.router.scheduling.sequence import Chunk, Encode, Row, Step, Top


def encode_step(step: Step) -> bytes:
    """Serialized once for all ranks."""
    chunks = step.chunks
    columns = {"adapters": [chunk.sequence.adapter for chunk in chunks], **step.cache_inputs}
    if step.prompts and any(chunk.scored for chunk in step.prompts):
        columns["targets"] = _targets(step)
    if chunks and chunks[0].sequence.pooling:
        columns |= _pooling_inputs(step)
    if step.prompts and any(chunk.sequence.pictures.whole_tokens for chunk in step.prompts):
        spans = [chunk.sequence.pictures.lookaheads(chunk.start, chunk.start + chunk.length) for chunk in chunks]
        columns["lookaheads"] = list(chain(*spans))
    message = _pack(step, [chunk.sequence.blocks for chunk in chunks], columns)
    if step.encodes:
        message.encodes.extend(map(_pack_encode, step.encodes))
    for each in step.draft_passes:
        tables = [chunk.sequence.blocks[: blocks_for(chunk.start + chunk.length)] for chunk in each.chunks]
        message.draft_passes.append(_pack(each, tables, {**each.cache_inputs}))
        message.draft_passes[-1].least_chance = each.least_chance
    return message.SerializeToString()


def _pack(step: Step, tables: "list[array[int]]", columns: dict[str, Column]) -> shard_pb2.Step:
    chunks = step.chunks
    columns["token_ids"] = step.token_ids
    columns["starts"] = [chunk.start for chunk in chunks]
    columns["lengths"] = [chunk.length for chunk in chunks]
    columns["sampled_rows"] = [chunk.sampled for chunk in chunks]
    columns["blocks"] = b"".join(tables)
    if step.constrained:
        columns["masked"] = [chunk.sequence.constrained and chunk.sampled > 0 for chunk in chunks]
        columns["masks"] = b"".join([mask for chunk in chunks for mask in chunk.sequence.masks[: chunk.sampled]])
    if [chunk for chunk in chunks if chunk.sequence.pictures.has_axes]:
        columns |= _rope_shifts(chunks)
    return pack_step(step.number, [chunk.sequence.sampling for chunk in chunks], columns)


def _pack_encode(encode: Encode) -> shard_pb2.Encode:
    return shard_pb2.Encode(
        first_stage=encode.stages.start,
        stop_stage=encode.stages.stop,
        height=encode.unit.height,
        width=encode.unit.width,
        pixels=encode.pixels,
        rows=encode.rows,
        adapter=encode.sequence.adapter,
    )


def _rope_shifts(chunks: list[Chunk]) -> dict[str, Column]:
    shifts = chain(*[chunk.sequence.pictures.shifts(chunk.start, chunk.start + chunk.length) for chunk in chunks])
    time, height, width = map(list, zip(*shifts, strict=True))
    return {"time_shifts": time, "height_shifts": height, "width_shifts": width}


def _pooling_inputs(step: Step) -> dict[str, Column]:
    """Only an encoder has any, so its chunks are whole inputs."""
    poolings = [(chunk.sequence.pooling, chunk.length) for chunk in step.chunks if chunk.sequence.pooling]
    columns: dict[str, Column] = {"skipped_rows": [each.skipped_rows for each, _ in poolings]}
    if any(each.token_types for each, _ in poolings):
        columns["token_types"] = b"".join([each.token_types or bytes(4 * length) for each, length in poolings])
    return columns


def _targets(step: Step) -> bytes:
    targets = array("i", [-1]) * len(step.token_ids)
    row = 0
    for chunk in step.chunks:
        if scored := chunk.scored:
            first = row + scored.start - chunk.start
            targets[first : first + len(scored)] = chunk.sequence.tokens[scored.start + 1 : scored.stop + 1]
        row += chunk.length
    return targets.tobytes()


class ResultRows:
    """A step's result: one row for each scored or sampled token."""

    def __init__(self, result: shard_pb2.StepResult) -> None:
        self.token_ids = array("i", result.token_ids).tolist()
        self.logprobs = array("f", result.logprobs).tolist()
        self.drafts = [array("i", each).tolist() for each in result.drafts]
        self.chances = [array("f", each).tolist() for each in result.draft_chances]
        self._width = result.top_width
        self._top_ids = array("i", result.top_ids)
        self._top_logprobs = array("f", result.top_logprobs)

    def take(self, start: int, stop: int, top_n: int) -> list[Row]:
        if stop == start + 1 and not top_n:  # as nearly always
            return [(self.token_ids[start], self.logprobs[start], ())]
        return [(self.token_ids[row], self.logprobs[row], self._top(row, top_n)) for row in range(start, stop)]

    def _top(self, row: int, top_n: int) -> Top:
        cells = slice(row * self._width, row * self._width + top_n)
        return list(zip(self._top_ids[cells], self._top_logprobs[cells], strict=True)) if top_n else ()
