import shutil
from pathlib import Path

import pytest

from lockstep.router.text.loading import load_text

TEXT_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json", "config.json")


@pytest.fixture(scope="session")
def sentencepiece_model(tmp_path_factory):
    """Like Llama 2's tokenizer: a BOS, a space before the first word, and bytes for what it lacks."""
    from tests.support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("sentencepiece"), vocab_size=2000, tokenizer="sentencepiece")


@pytest.fixture(scope="session", params=["real_model", "sentencepiece_model"])
def folder(request):
    return Path(request.getfixturevalue(request.param))


@pytest.fixture(scope="session")
def tokenizer(folder):
    return load_text(folder).tokenizer


@pytest.fixture(scope="session")
def oracle(folder):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.fixture
def copy(sentencepiece_model, tmp_path):
    """A small model's text files, to edit."""
    for name in TEXT_FILES:
        shutil.copyfile(sentencepiece_model / name, tmp_path / name)
    return tmp_path
