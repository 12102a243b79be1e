"""Fixtures over `rig.py`."""

from contextlib import closing

import pytest

from lockstep.router.text.loading import load_text
from tests.router.requests.rig import Rig


@pytest.fixture(scope="session")
def text(real_model):
    text = load_text(real_model)
    with closing(text.templates):
        yield text


@pytest.fixture
def rig(text):
    with closing(Rig(text)) as rig:
        yield rig
