"""The router's parts over a scripted engine, for a tiny model that reads images."""

from contextlib import ExitStack, closing
from dataclasses import replace

import pytest

from lockstep.proto.settings import ImageSettings, ModelSettings
from lockstep.router.text.loading import load_text
from tests.router.requests.rig import SETTINGS, Rig
from tests.support.vision import write_idefics3


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("images"))


def open_rig(stack, folder, template=None, max_input_tokens=1000, **images):
    text = load_text(folder, chat_template=template)
    stack.callback(text.templates.close)
    model = ModelSettings(model_id="m", path=str(folder))
    settings = replace(SETTINGS, model=model, images=ImageSettings(**{"max_pixels": 1_000_000} | images))
    rig = stack.enter_context(closing(Rig(text, settings, max_input_tokens=max_input_tokens)))
    rig.fleet.max_jobs = 10_000
    return rig


@pytest.fixture(scope="module")
def rig(folder):
    with ExitStack() as stack:
        yield open_rig(stack, folder)


@pytest.fixture
def new_rig(folder):
    with ExitStack() as stack:
        yield lambda **options: open_rig(stack, **{"folder": folder} | options)
