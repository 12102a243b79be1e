"""Real checkpoints through the server, against sentence-transformers in float32."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.router.api.pooling.helpers import answer, by_index
from tests.support.sentence_models import MINILM, QUERY, RERANKER, REVISIONS, TEXTS, download, ragged
from tests.support.server import Server

INPUTS = [*TEXTS, *ragged(1, 17, 60, 150, 700)]  # the last is past every model's limit
FLOAT32 = {"device": "cpu", "model_kwargs": {"dtype": torch.float32}}


def check_embedder(server, name):
    oracle = SentenceTransformer(download(name), **FLOAT32)
    assert server.get("/info").json()["max_input_tokens"] == oracle.max_seq_length
    data = answer(server, "/v1/embeddings", input=INPUTS, truncate=True)["data"]
    error = np.abs(np.array(by_index(data, "embedding")) - oracle.encode(INPUTS, batch_size=1)).max()
    print(f"{name}: components within {error:.1e}")
    assert error < 1e-3


def test_minilm(embedder):
    check_embedder(embedder, MINILM)


@pytest.mark.real
@pytest.mark.parametrize("name", [name for name in REVISIONS if name not in (MINILM, RERANKER)])
def test_other_embedders(name):
    with Server(download(name)) as server:
        check_embedder(server, name)


def test_the_reranker(reranker):
    oracle = CrossEncoder(download(RERANKER), **FLOAT32)
    for query, texts in ((QUERY, INPUTS), (*ragged(300), INPUTS[-2:])):  # the long query is truncated too
        expected = oracle.predict([(query, text) for text in texts], batch_size=1, activation_fn=torch.nn.Identity())
        ranks = answer(reranker, "/rerank", query=query, texts=texts, truncate=True, raw_scores=True)
        error = np.abs(np.array(by_index(ranks)) - expected).max()
        print(f"{RERANKER}: raw scores within {error:.1e}")
        assert error < 0.02
