"""Fixtures over `rig.py`."""

import tempfile

import pytest

from tests.router.engine.rig import Rig


@pytest.fixture
def rig():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket's path must be short
        yield Rig(folder)
