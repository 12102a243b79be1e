"""The table of a step's inputs, as `shard.proto` declares it, and the packing of a step by that table."""

from array import array
from typing import Any

from lockstep.proto.sampling import Sampling
from lockstep.proto.shard_pb2 import Input, Step

STEP_PIXEL_BYTES = 2 << 20  # the most pixels in one step, unless they are those of one unit

Column = list[int] | bytes  # the entries of one input for all chunks, packed already or not
FIELDS: dict[str, Input] = {
    field.name: row for field in Step.DESCRIPTOR.fields for _, row in field.GetOptions().ListFields()
}
_ABSENT = {name: row.absent for name, row in FIELDS.items() if row.HasField("absent")}


def pack_step(number: int, samplings: list[Sampling], columns: dict[str, Any]) -> Step:
    """Takes a `Column` for each name in the table, bar the records and logit biases, which come from `samplings`."""
    columns["sampling"] = b"".join([sampling.record for sampling in samplings])
    if [sampling for sampling in samplings if sampling.logit_bias or sampling.min_tokens]:
        chunks = zip(samplings, columns["starts"], columns["lengths"], strict=True)
        biases = [sampling.biases_after(start + length) for sampling, start, length in chunks]
        columns["bias_counts"] = [len(pairs) for pairs in biases]
        columns["bias_ids"] = [token for pairs in biases for token, _ in pairs]
        columns["bias_values"] = array("f", [value for pairs in biases for _, value in pairs]).tobytes()
    step = Step(number=number)
    for name, column in columns.items():
        if isinstance(column, bytes):
            setattr(step, name, column)
        elif name not in _ABSENT or column.count(_ABSENT[name]) < len(column):
            setattr(step, name, array("i", column).tobytes())
    return step
