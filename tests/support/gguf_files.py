"""Tiny GGUF files, written by the `gguf` package."""

import gguf
import numpy as np


def write_gguf(path, architecture, metadata, tensors, **options):
    """`metadata` has whole keys. `tensors` maps llama.cpp's names to arrays, or to pairs of blocks and a type's name.

    Blocks are bytes, shaped [..., rows, bytes of a row]. `options` are the writer's, such as split_max_tensors.
    Returns the first file.
    """
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int and value >= 0 else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def quantized(values, kind):
    """For the types that the package can quantize to: BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1 and MXFP4 among them."""
    return gguf.quantize(np.asarray(values, np.float32), gguf.GGMLQuantizationType[kind]), kind
