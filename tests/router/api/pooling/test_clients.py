"""Other people's clients, unchanged."""

import asyncio

import cohere
import grpc
import numpy as np
import openai
import pytest
import tiktoken
import transformers
from huggingface_hub import InferenceClient
from langchain_huggingface import HuggingFaceEndpointEmbeddings
from langchain_openai import OpenAIEmbeddings

from lockstep.proto.client import AsyncClient, Client
from lockstep.proto.lockstep_pb2 import EmbedRequest
from tests.router.api.pooling.helpers import answer, by_index, embed, same_bits
from tests.support.checkpoints import write_checkpoint
from tests.support.sentence_models import MINILM, QUERY, TEXTS, download, ragged
from tests.support.server import Server


@pytest.fixture(scope="module")
def vectors(embedder):
    return np.concatenate([embed(embedder, text) for text in TEXTS])


def test_openai(embedder, connect, vectors):
    create = connect(embedder).embeddings.create
    ids = transformers.AutoTokenizer.from_pretrained(download(MINILM))(TEXTS).input_ids
    bare = {"input": [each[1:-1] for each in ids], "extra_body": {"add_special_tokens": True}}
    for fields in ({"input": TEXTS}, {"input": TEXTS, "encoding_format": "float"}, {"input": ids}, bare):
        reply = create(model="any", **fields)
        assert same_bits([each.embedding for each in reply.data], vectors)
        assert [each.index for each in reply.data] == list(range(len(TEXTS)))
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    for one in (TEXTS[0], ids[0]):
        assert same_bits(create(model="any", input=one).data[0].embedding, vectors[0])

    short = create(model="any", input=TEXTS[0], dimensions=32).data[0].embedding
    assert short == pytest.approx(vectors[0, :32] / np.linalg.norm(vectors[0, :32]), abs=1e-6)
    with pytest.raises(openai.BadRequestError, match=r"`input`\[1\] has \d+ tokens") as refusal:
        create(model="any", input=ragged(3, 400))
    assert refusal.value.code == "context_length_exceeded"


def langchain(server, **options):
    return OpenAIEmbeddings(base_url=f"{server.url}/v1", api_key="-", max_retries=0, **options)


def test_langchain_sends_a_thousand_texts_at_once(embedder, vectors):
    embeddings = langchain(embedder, check_embedding_ctx_length=False)
    assert same_bits(embeddings.embed_query(TEXTS[1]), vectors[1])
    # Whitespace makes the body as large as long texts would, and costs no tokens.
    texts = [TEXTS[0] + " " * 3000] * embeddings.chunk_size
    assert same_bits(embeddings.embed_documents(texts), [vectors[0]] * len(texts))


def test_langchains_default_of_tiktokens_ids_is_refused_with_the_remedy(embedder, monkeypatch):
    """tiktoken would download its vocabulary, so it gets one whose every id is also one of the model's."""
    ranks = {bytes([byte]): byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "encoding_for_model", lambda _: encoding)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        langchain(embedder).embed_query("The cat sat.")


def test_ids_are_not_trusted_for_a_first_token_that_tiktoken_has_too(tmp_path, connect):
    with Server(write_checkpoint(tmp_path, architectures=["LlamaModel"], tokenizer="sentencepiece")) as server:
        create, ids = connect(server).embeddings.create, [answer(server, "/tokenize", prompt="Hi")["tokens"]]
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            create(model="any", input=ids)
        found = create(model="any", input=ids, extra_body={"add_special_tokens": False}).data[0].embedding
        for given in ("Hi", ids):
            assert same_bits(answer(server, "/v1/embeddings", input=given)["data"][0]["embedding"], found)


def test_langchains_endpoint_class(embedder, vectors):
    embeddings = HuggingFaceEndpointEmbeddings()  # it refuses a URL for `model`
    embeddings.client = InferenceClient(embedder.url)
    assert same_bits(embeddings.embed_documents(TEXTS), vectors)
    assert same_bits(embeddings.embed_query(TEXTS[0]), vectors[0])


def test_inference_client_embeds_and_compares(embedder, vectors):
    client = InferenceClient(embedder.url)
    assert same_bits(client.feature_extraction(TEXTS), vectors)
    assert same_bits(InferenceClient(f"{embedder.url}/embed").feature_extraction(TEXTS[0]), vectors[:1])
    assert np.linalg.norm(client.feature_extraction(TEXTS[0], normalize=False)) > 2
    assert client.feature_extraction(TEXTS, dimensions=8).shape == (len(TEXTS), 8)
    [long] = ragged(400)
    left, right = (
        client.feature_extraction(long, truncate=True, truncation_direction=end) for end in ("left", "right")
    )
    assert not same_bits(left, right) and same_bits(right, embed(embedder, long, truncate=True))
    assert client.sentence_similarity(TEXTS[1], TEXTS) == pytest.approx(vectors @ vectors[1], abs=1e-6)


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"function_to_apply": "none"}, {"function_to_apply": "sigmoid"}])
def test_inference_client_classifies_as_the_pipeline_does(classifier, classifier_model, options):
    pipeline = transformers.pipeline("text-classification", str(classifier_model), device="cpu")
    expected = pipeline(QUERY, **{"top_k": None, **options})
    for url in (classifier.url, f"{classifier.url}/predict"):
        found = InferenceClient(url).text_classification(QUERY, **options)
        assert [each.label for each in found] == [each["label"] for each in expected]
        assert [each.score for each in found] == pytest.approx([each["score"] for each in expected], abs=0.02)


def test_cohere(reranker):
    ranks = answer(reranker, "/rerank", query=QUERY, texts=TEXTS)
    expected = [(each["index"], each["score"]) for each in ranks]
    assert expected[0][0] == 1 and all(0 < score < 1 for _, score in expected)
    with cohere.ClientV2("-", base_url=reranker.url) as client:
        results = client.rerank(model="any", query=QUERY, documents=TEXTS, top_n=3).results
        assert [(each.index, each.relevance_score) for each in results] == expected[:3]
        clipped = client.rerank(model="any", query=QUERY, documents=[TEXTS[2] + " no" * 600], max_tokens_per_doc=8)
        assert clipped.results[0].relevance_score == dict(expected)[2]
    with cohere.Client("-", base_url=reranker.url) as client:
        documents = [{"text": text, "source": str(index)} for index, text in enumerate(TEXTS)]
        results = client.rerank(query=QUERY, documents=documents, return_documents=True).results
        assert [(each.index, each.relevance_score) for each in results] == expected
        assert (results[0].document.text, results[0].document.source) == (TEXTS[1], "1")


def test_the_grpc_client(embedder, reranker, vectors):
    target, many = f"127.0.0.1:{embedder.grpc_port}", 50  # enough for a reply in several parts
    with Client(target) as client:
        reply, info = client.embed(TEXTS * many), client.info()
        assert same_bits([each.values for each in reply.vectors], np.tile(vectors, (many, 1)))
        assert (info.model_type, info.dimensions) == ("embedding", 384)
        assert reply.system_fingerprint == info.system_fingerprint
        ids = [token.id for token in client.tokenize(TEXTS[0]).tokens]
        assert client.embed([ids]).vectors[0] == reply.vectors[0] and reply.vectors[0].tokens == len(ids)

    async def cut():
        async with AsyncClient(target) as client:
            return await client.embed(
                *ragged(400), dimensions=8, normalize=False, truncate=True, truncation_side="left"
            )

    expected = embed(embedder, ragged(400), dimensions=8, normalize=False, truncate=True, truncation_direction="Left")
    assert same_bits([each.values for each in asyncio.run(cut()).vectors], expected)

    with Client(f"127.0.0.1:{reranker.grpc_port}") as client:
        scores = [each.values[0] for each in client.score([(QUERY, text) for text in TEXTS], raw_scores=True).vectors]
    assert same_bits(scores, by_index(answer(reranker, "/rerank", query=QUERY, texts=TEXTS, raw_scores=True)))


def test_a_large_grpc_message_of_empty_inputs_is_refused_before_it_is_parsed(embedder):
    empty = EmbedRequest(inputs=[{}]).SerializeToString()
    with grpc.insecure_channel(f"127.0.0.1:{embedder.grpc_port}") as channel, pytest.raises(grpc.RpcError) as refusal:
        list(channel.unary_stream("/lockstep.v1.Pooling/Embed")(empty * 1_500_000))
    assert "at most 100000 fields" in refusal.value.details()
