"""A GGUF's header is read as the `gguf` package reads it, and a bad one is refused by name, in little memory."""

import io
import random
import struct
import tracemalloc
from contextlib import suppress

import gguf
import numpy as np
import pytest

from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.block_types import BY_NUMBER
from lockstep.proto.source.gguf.header import parse_header
from lockstep.proto.source.gguf.parts import read_header
from tests.support.gguf_files import quantized, write_gguf

METADATA = {"llama.eps": 1e-5, "llama.heads": [2, 4], "flag": True, "words": ["", "é", "<|a b|>"], "shift": -3}
TENSORS = {
    "norm": np.ones(7, np.float32),
    "matrix": quantized(np.ones((3, 64)), "Q4_0"),
    "experts": quantized(np.ones((2, 3, 32)), "Q8_0"),
}


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "model.gguf", "llama", METADATA, TENSORS)


def parse(data, claimed_bytes=None):
    return parse_header(io.BytesIO(data), claimed_bytes or len(data), "model.gguf")


def after(data, marker, skipped, code, value):
    """With another value in the field that is `skipped` bytes past a key or a name."""
    start = data.index(marker) + len(marker) + skipped
    return data[:start] + struct.pack(f"<{code}", value) + data[start + struct.calcsize(code) :]


def test_the_types_are_the_packages():
    theirs = {int(kind): (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    assert BY_NUMBER.items() <= theirs.items() and len(BY_NUMBER) >= 34


def test_values_and_tensors_are_the_packages(path):
    header = read_header(path)
    assert header.values == METADATA | {"general.architecture": "llama"}
    assert header.fields("llama.").values == {"eps": 1e-5, "heads": [2, 4]}
    assert [(t.name, t.dtype_name, t.shape, t.offset, t.num_bytes) for t in header.tensors.values()] == [
        (t.name, t.tensor_type.name, tuple(t.shape[::-1]), t.data_offset, t.n_bytes)
        for t in gguf.GGUFReader(path).tensors
    ]
    assert parse(after(path.read_bytes(), b"GGUF", 0, "I", 2)).tensors == header.tensors


def test_a_vocabulary_that_takes_several_reads(tmp_path):
    words = [f"token {i} é" * (i % 7) for i in range(50_000)]
    header = read_header(write_gguf(tmp_path / "model.gguf", "llama", {"words": words, "last": 1}, TENSORS))
    assert header.num_bytes > 2 << 20 and header.values["last"] == 1
    assert header.array("words", str) == words and header.array("absent", int) == []
    with pytest.raises(StartupError, match=r"words in .*model.gguf must be a list of int"):
        header.array("words", int)


def test_a_file_that_is_replaced_is_read_again(path):
    assert read_header(path).values["shift"] == -3
    write_gguf(other := path.with_name("other.gguf"), "llama", METADATA | {"shift": -4}, TENSORS).replace(path)
    assert read_header(path).values["shift"] == -4 and not other.exists()


def test_a_file_that_is_cut_anywhere(path):
    last = read_header(path).tensors["experts"]
    data = path.read_bytes()[: last.offset + last.num_bytes]
    parse(data)
    for length in range(len(data)):
        with pytest.raises(StartupError, match=r"model.gguf is truncated or damaged .* download it again"):
            parse(data[:length])


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ((b"GGUF", 0, "I", 1), "version 1.*convert"),
        ((b"GGUF", 0, "I", 4), "version 4.*upgrade"),
        ((b"GGUF", 4, "Q", 2**40), "claims 1,099,511,627,776 tensors"),
        ((b"GGUF", 12, "Q", 2**64 - 1), "claims .* keys"),
        ((b"GGUF", 20, "Q", 2**31), "header claims at least"),
        ((b"words", 0, "I", 77), "'words' has values of type 77"),
        ((b"words", 8, "Q", 2**31), "claims .* items in 'words'"),
        ((b"words", 16, "Q", 2**64 - 1), "header needs at least"),
        ((b"matrix", 0, "I", 2**31), "dimensions"),
        ((b"matrix", 4, "Q", 65), "not in whole Q4_0 blocks"),
        ((b"matrix", 12, "Q", 2**62), "its tensors need"),
        ((b"matrix", 20, "I", 31), "'matrix' as type 31.*Q4_K_M"),
        ((b"matrix", 24, "Q", 0), "overlap"),
    ],
)
def test_a_claim_is_not_believed_even_of_a_large_file(path, field, message):
    with pytest.raises(StartupError, match=f"model.gguf .*{message}"):
        parse(after(path.read_bytes(), *field), claimed_bytes=2**36)


def test_any_damage_to_a_header_is_refused_or_harmless(path):
    data, generator, size = path.read_bytes(), random.Random(1), read_header(path).num_bytes
    tracemalloc.start()
    try:
        for _ in range(1500):
            start, noise = generator.randrange(size), generator.randbytes(generator.choice([1, 1, 2, 8]))
            with suppress(StartupError):
                header = parse(data[:start] + noise + data[start + len(noise) :])
                assert all(each.offset + each.num_bytes <= len(data) for each in header.tensors.values())
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 270590880\n", "git lfs pull"),
        (b"\n<!doctype html>\n<html>", "is a web page"),
        (b"Invalid username or password.", "not a GGUF file .*Invalid username"),
        (b"tjgg\3\0\0\0", "GGML format"),
        (bytes(4096), "not a GGUF file"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_a_failed_download_leaves(contents, message):
    with pytest.raises(StartupError, match=message):
        parse(contents)


@pytest.mark.parametrize(
    ("architecture", "metadata", "tensors", "options", "message"),
    [
        ("llama", {}, TENSORS, {"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ("llama", {"general.type": "adapter"}, TENSORS, {}, "LoRA adapter"),
        ("clip", {}, TENSORS, {}, "vision tower"),
        ("llama", {}, {}, {}, "no tensors"),
    ],
)
def test_a_gguf_that_is_no_model_for_us(tmp_path, architecture, metadata, tensors, options, message):
    with pytest.raises(StartupError, match=message):
        read_header(write_gguf(tmp_path / "model.gguf", architecture, metadata, tensors, **options))


def test_parts_are_one_model_from_any_of_them(tmp_path):
    write_gguf(tmp_path / "m.gguf", "llama", METADATA, TENSORS, split_max_tensors=2, small_first_shard=True)
    first, second, third = parts = sorted(tmp_path.iterdir())
    for header in map(read_header, parts):
        assert [each.part for each in header.tensors.values()] == [1, 1, 2] and header.values["flag"]
    third.write_bytes(second.read_bytes())
    with pytest.raises(StartupError, match="is part 2 of 3, but its name"):
        read_header(first)
    third.write_bytes(after(second.read_bytes(), b"split.no", 4, "H", 2))
    with pytest.raises(StartupError, match="not from one model"):
        read_header(first)
    third.unlink()
    with pytest.raises(StartupError, match=f"{third.name} is not beside it"):
        read_header(first)
    with pytest.raises(StartupError, match="is part 1 of 3, but its name"):
        read_header(first.rename(tmp_path / "renamed.gguf"))
