"""Fixtures that many folders share. A launch takes seconds, so share a server wherever a test leaves it unharmed."""

import os
import signal

import pytest

# Otherwise the hub's client contacts the hub to build its User-Agent, even for a server on loopback.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["LANGSMITH_TRACING"] = "false"

# Under nohup, servers would inherit an ignored SIGHUP. A handler is not inherited.
if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # the golden hashes are of these files


@pytest.fixture(scope="session")
def real_model():
    """The folder of the one real checkpoint that the tests use."""
    from huggingface_hub import snapshot_download

    patterns = {"allow_patterns": ["*.json", "model.safetensors"], "ignore_patterns": ["*/*"]}
    return snapshot_download(REAL_MODEL, revision=REAL_REVISION, **patterns)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random two-layer Llama with SmolLM2's tokenizer and chat template."""
    from tests.support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny(tiny_model):
    from tests.support.server import SMALL_CACHE, Server

    with Server(tiny_model, "--grpc-port", "0", *SMALL_CACHE) as server:
        yield server


@pytest.fixture(scope="session")
def real(real_model):
    from tests.support.server import Server

    with Server(real_model, "--grpc-port", "0") as server:
        yield server


def _serve(model):
    """For one module at a time: each launch that lasts claims memory, and leaves later ones less."""
    from tests.support.server import Server

    with Server(model, "--grpc-port", "0") as server:
        yield server
    assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def embedder():
    from tests.support.sentence_models import MINILM, download

    yield from _serve(download(MINILM))


@pytest.fixture(scope="module")
def reranker():
    from tests.support.sentence_models import RERANKER, download

    yield from _serve(download(RERANKER))


@pytest.fixture(scope="session")
def classifier_model(tmp_path_factory):
    """A random one-layer BERT with three labels, and MiniLM's tokenizer."""
    import torch
    from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

    from tests.support.sentence_models import MINILM, download

    torch.manual_seed(0)
    folder, sizes = tmp_path_factory.mktemp("classifier"), {"hidden_size": 64, "intermediate_size": 128}
    labels = dict(enumerate(("sad", "calm", "glad")))
    config = BertConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, initializer_range=0.2, id2label=labels)
    BertForSequenceClassification(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(download(MINILM)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def classifier(classifier_model):
    yield from _serve(classifier_model)
