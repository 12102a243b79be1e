"""When a launch reads images, and what it plans for them."""

import logging
import os
import shutil
from contextlib import closing
from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from lockstep.launcher.cli import checks
from lockstep.launcher.cli.flags import Flags
from lockstep.launcher.host.placement import Layout
from lockstep.launcher.hub.companions import Companions
from lockstep.launcher.settings import model_settings, router_settings
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import AdapterSettings, ModelSettings
from lockstep.proto.source.task import Task
from lockstep.router.requests.siblings import Siblings
from lockstep.router.text.loading import load_text


def launch(folder, **environ):
    flags = Flags.read({"model_id": "m"}, environ)
    checks.check_flags(flags)
    model = model_settings(flags, ModelSettings(model_id="m", path=str(folder)))
    checks.warn_of_no_images(flags, model)
    return router_settings(flags, model, Companions(None, AdapterSettings()), Layout("cpu", 1, 1, 1), "id")


def test_the_body_limit_grows_only_where_images_are_read(folder, caplog):
    reading = launch(folder, ALLOWED_IMAGE_HOST="a.test, *.b.test")
    assert (reading.payload_limit, reading.images.hosts, caplog.text) == (40_000_000, ("a.test", "*.b.test"), "")
    with caplog.at_level(logging.WARNING):
        text = launch(folder, NO_IMAGES="true", MAX_IMAGES="2")
    assert (text.payload_limit, text.images) == (2_000_000, None)
    assert caplog.messages == ["MAX_IMAGES is ignored: this launch reads no images"]


@pytest.mark.parametrize("lacking", ["weights", "processor"])
def test_a_model_without_a_whole_tower_serves_text(folder, tmp_path, caplog, lacking):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    if lacking == "weights":
        tensors = load_file(folder / "model.safetensors")
        save_file(
            {name: each for name, each in tensors.items() if "vision" not in name}, tmp_path / "model.safetensors"
        )
    else:
        (tmp_path / "preprocessor_config.json").unlink()
    assert launch(tmp_path).images is None
    assert "Serving text only" in caplog.text


def test_new_weights_may_not_bring_another_processor(folder, tmp_path):
    settings = replace(launch(folder), adapters=AdapterSettings(update_dir=str(tmp_path)))
    text, new = load_text(folder), shutil.copytree(folder, tmp_path / "new")
    with closing(text.templates):
        (siblings := Siblings(settings, text, Task())).check(new)
        (new / "preprocessor_config.json").write_text('{"image_mean": 0.1}')
        with pytest.raises(StartupError, match="another image processor"):
            siblings.check(new)


def test_a_chat_template_may_come_through_a_pipe(folder):
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as pipe:
        pipe.write("{{ messages }}")
        pipe.close()
        assert launch(folder, CHAT_TEMPLATE=f"/dev/fd/{reader}").chat_template == "{{ messages }}"
