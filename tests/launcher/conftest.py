import tempfile
from pathlib import Path

import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Quick to load, with room for an answer that takes minutes."""
    return write_checkpoint(tmp_path_factory.mktemp("small"), vocab_size=300, max_position_embeddings=65536)


@pytest.fixture(scope="session")
def other_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("other"), seed=1, vocab_size=300, max_position_embeddings=65536)


@pytest.fixture
def short_folder():
    """For socket paths, which pytest's own folders can be too long for."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)
