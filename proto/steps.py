"""The table of a step's inputs, as `shard.proto` declares it, and the packing of a step by that table."""

from array import array
from typing import Any, NamedTuple

from lockstep.proto import shard_pb2
from lockstep.proto.sampling import Sampling

Column = list[int] | bytes  # the entries of one input for all chunks, packed already or not


class Field(NamedTuple):
    """A `shard_pb2.Input`, in a form that is quicker to read."""

    per: int
    below: str
    absent: int | None
    on_host: bool


def _read(options: Any) -> Field:
    row = options.Extensions[shard_pb2.input]
    return Field(row.per, row.below, row.absent if row.HasField("absent") else None, row.on_host)


FIELDS = {each.name: _read(each.GetOptions()) for each in shard_pb2.Step.DESCRIPTOR.fields if each.has_options}


def pack_step(number: int, samplings: list[Sampling], columns: dict[str, Any]) -> shard_pb2.Step:
    """Takes a `Column` for each name in the table, bar the records and logit biases, which come from `samplings`."""
    columns["sampling"] = b"".join([sampling.record for sampling in samplings])
    if [sampling for sampling in samplings if sampling.logit_bias or sampling.min_tokens]:
        chunks = zip(samplings, columns["starts"], columns["lengths"], strict=True)
        biases = [sampling.biases_after(start + length) for sampling, start, length in chunks]
        columns["bias_counts"] = [len(pairs) for pairs in biases]
        columns["bias_ids"] = [token for pairs in biases for token, _ in pairs]
        columns["bias_values"] = array("f", [value for pairs in biases for _, value in pairs]).tobytes()
    step = shard_pb2.Step(number=number)
    for name, column in columns.items():
        if isinstance(column, bytes):
            setattr(step, name, column)
        elif (absent := FIELDS[name].absent) is None or column.count(absent) < len(column):
            setattr(step, name, array("i", column).tobytes())
    return step
