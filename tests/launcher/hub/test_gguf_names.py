"""Which GGUF a name means: on disk, and in the spellings of llama.cpp and Ollama."""

from pathlib import Path

import numpy as np
import pytest

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.hub import models
from lockstep.launcher.hub.address import OnHub, parse_address
from lockstep.launcher.hub.contents import Need
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.source.gguf.choice import USUAL_TAGS, choose
from tests.support.gguf_files import write_gguf

SPLIT = [f"BF16/M-BF16-0000{i}-of-00002.gguf" for i in (1, 2)]
PUBLISHED = [
    *("README.md", "config.json", "imatrix_unsloth.gguf", "mmproj-F16.gguf", "M.mmproj-Q8_0.gguf", "mtp-M-Q8_0.gguf"),
    *("M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q4_K_XL.gguf", "M-Q6_K.gguf", "M-Q6_K_L.gguf", "M.Q8_0.GGUF", *SPLIT),
    *("m-fp16.gguf", "m-fp16-00001-of-00002.gguf", "m-fp16-00002-of-00002.gguf", "M-IQ4_XS-imatrix.gguf"),
    *("M-1B-Q4_0.gguf", "M-3B-Q4_0.gguf", "M-Q2_K-00002-of-00002.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "parts"),
    [
        (None, ["M-Q4_K_M.gguf"]),
        ("q4_k_m", ["M-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
        ("Q6_K", ["M-Q6_K.gguf"]),
        ("Q8_0", ["M.Q8_0.GGUF"]),
        ("F16", ["m-fp16.gguf"]),
        ("IQ4_XS", ["M-IQ4_XS-imatrix.gguf"]),
        ("3B-Q4_0", ["M-3B-Q4_0.gguf"]),
        ("bf16", SPLIT),
        ("m-bf16-00002-of-00002.gguf", SPLIT),
    ],
)
def test_a_tag_chooses_one_model(tag, parts):
    assert choose("org/repo", PUBLISHED, tag, USUAL_TAGS) == parts


@pytest.mark.parametrize(
    ("tag", "message"),
    [
        ("Q4_K", "no GGUF model named Q4_K; choose one of BF16, .*Q4_K_M, Q6_K, Q6_K_L, UD-Q4_K_M, .* org/repo:BF16"),
        ("Q4_0", "has 2 GGUF models named Q4_0; choose one of M-1B-Q4_0.gguf, M-3B-Q4_0.gguf"),
        ("Q2_K", "lacks M-Q2_K-00001-of-00002.gguf"),
    ],
)
def test_a_tag_that_chooses_none_gets_the_choices(tag, message):
    with pytest.raises(StartupError, match=message):
        choose("org/repo", PUBLISHED, tag, USUAL_TAGS)


@pytest.mark.parametrize(
    ("typed", "tag", "revision"),
    [
        ("org/repo:Q4_K_M", "Q4_K_M", None),
        ("hf.co/org/repo:Q4_K_M", "Q4_K_M", None),
        ("huggingface.co/org/repo:latest", None, None),
        ("https://huggingface.co/org/repo/tree/main", None, None),
        ("org/repo:m.gguf", "m.gguf", None),
        ("hf://org/repo/Q8/m.gguf", "Q8/m.gguf", None),
        ("https://huggingface.co/org/repo/blob/main/m.gguf", "m.gguf", "main"),
        ("https://huggingface.co/org/repo/resolve/refs%2Fpr%2F1/m%2B.gguf?download=true", "m+.gguf", "refs/pr/1"),
    ],
)
def test_the_spellings_of_a_file_on_the_hub(typed, tag, revision):
    assert parse_address(typed) == OnHub("org/repo", tag, revision)


def found(model_id, need=Need.WEIGHTS):
    return Path(models.find(Flags(model_id=str(model_id)), need).path)


def write(path):
    path.parent.mkdir(exist_ok=True)
    return write_gguf(path, "llama", {}, {"norm": np.ones(4, np.float32)})


def test_files_and_folders_as_people_keep_them(tmp_path):
    model = write(tmp_path / "[my] models" / "Small.Q4_K_M.GGUF")
    for beside in ("mmproj-F16.gguf", "._Small.Q4_K_M.GGUF", "config.json", "Large-Q8_0.gguf.part"):
        model.with_name(beside).write_text("{}")
    assert found(model) == found(model.parent) == model
    other = write(model.with_name("Small.Q8_0.gguf"))
    with pytest.raises(StartupError, match="has 2 GGUF models; choose one of Q4_K_M, Q8_0"):
        found(model.parent)
    assert found(f"{model.parent}:q8_0") == other
    model.with_name("model.safetensors").touch()
    assert found(model.parent) == model.parent and found(f"{model.parent}:q8_0") == other
    assert found(blob := write(tmp_path / "blobs" / "sha256-6a0746a1")) == blob


def test_a_link_to_a_part_stands_for_all_of_them(tmp_path):
    tensors = dict.fromkeys("ab", np.ones(4, np.float32))
    first = write_gguf(tmp_path / "m.gguf", "llama", {}, tensors, split_max_tensors=1)
    (tmp_path / "latest").symlink_to(first.name)
    assert found(tmp_path / "latest") == first


def test_what_names_no_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = write(Path("models/a.gguf"))
    Path("link.gguf").symlink_to("blobs/gone")
    for typed, message in [
        *((each, "No such file") for each in ("b.gguf", "models/b.gguf", "models/sub/b.gguf", "/nowhere/b.gguf")),
        ("link.gguf", "links to blobs/gone, which is missing"),
        ("llama3.2:3b", "ollama show --modelfile llama3.2:3b"),
    ]:
        with pytest.raises(StartupError, match=message):
            found(typed)
    for need, message in [(Need.ADAPTER, "the adapter that PEFT saved"), (Need.TOKENIZER, "--weights-cache-override")]:
        for typed in (model, model.parent):
            with pytest.raises(StartupError, match=message):
                found(typed, need)
