"""A folder that holds no usable model is refused, with the cause."""

import shutil

import pytest

from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.hub import models
from lockstep.launcher.hub.contents import Need
from lockstep.proto.runtime.errors import StartupError
from tests.launcher.helpers import (
    failure,
    light_server,
)

WEIGHTS = "model.safetensors"


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no config.json"),
        ({"adapter_config.json": "{}"}, "LoRA adapter"),
        ({"model-Q4_K_M.gguf": ""}, "model-Q4_K_M.gguf is truncated"),
        ({"config.json": "{}", "model.gguf": ""}, "model.gguf is truncated"),
        ({"model.gguf.part": ""}, "no .gguf file"),
        ({"config.json": "{}", "model-00002-of-00002.safetensors": ""}, "has 1 of its 2 weight files"),
        ({"config.json": "{}"}, "no .safetensors"),
        ({"config.json": "{}", "pytorch_model.bin": ""}, "only pickled weights"),
        (
            {"config.json": "{}", f"{WEIGHTS}.index.json": '{"weight_map": {"w": "a.safetensors"}}'},
            "lacks a.safetensors",
        ),
        ({"config.json": "{}", f"{WEIGHTS}.index.json": "{"}, "not valid JSON"),
    ],
)
def test_a_folder_that_is_not_a_model(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(StartupError, match=message):
        models.find(Flags(model_id=str(tmp_path)), Need.WEIGHTS)


def test_truncated_weights_are_one_line(small_model, tmp_path):
    shutil.copytree(small_model, tmp_path, dirs_exist_ok=True)
    (tmp_path / WEIGHTS).write_bytes((small_model / WEIGHTS).read_bytes()[:-1000])
    assert WEIGHTS in failure(light_server(tmp_path))
