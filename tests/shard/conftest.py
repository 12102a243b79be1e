import pytest

from tests.shard.harness import short_folder
from tests.support.checkpoints import write_checkpoint


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("small"), vocab_size=300)


@pytest.fixture(scope="session")
def expert_model(tmp_path_factory):
    """Three KV heads and three panels of hidden columns, so that two ranks split everything unevenly."""
    shape = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}
    return write_checkpoint(tmp_path_factory.mktemp("experts"), "mixtral", vocab_size=300, **shape)


@pytest.fixture
def run_dir():
    with short_folder() as folder:
        yield folder
