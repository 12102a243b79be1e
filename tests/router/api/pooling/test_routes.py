"""The routes' shapes and refusals, and what each kind of model says of itself."""

import grpc
import pytest

from lockstep.proto.client import Chat, Client
from lockstep.router.api.table import ROUTES_BY_KIND
from tests.router.api.pooling.helpers import answer, by_index, embed
from tests.router.api.test_openapi import fuzz
from tests.support.rpc import TgiClient
from tests.support.sentence_models import QUERY, TEXTS, ragged

SERVERS = {"generation": "tiny", "embedding": "embedder", "reranker": "reranker", "classifier": "classifier"}
[LONG] = ragged(600)


def posts(*kinds):
    return {route.path: route for kind in kinds for route in ROUTES_BY_KIND[kind] if route.method == "POST"}


@pytest.mark.parametrize(
    ("kind", "words"), list(zip(SERVERS, ["generates text", "embedding model", "reranker", "classifier"], strict=True))
)
def test_each_kind_has_its_own_routes_and_names_them_at_the_others(request, kind, words):
    server, served = request.getfixturevalue(SERVERS[kind]), posts(kind)
    described = server.get("/api-doc/openapi.json").json()["paths"]
    assert {path for path, methods in described.items() if "post" in methods} == set(served)
    assert list(server.get("/info").json()["model_type"]) == [kind]
    assert server.get("/health").ok
    for path, route in (posts(*SERVERS) | served).items():
        response = server.post(path, route.example)
        assert response.status_code == (200 if path in served else 400), response.text
        assert path in served or (words in response.text and ", ".join(served) in response.text)
    if kind != "generation":
        assert words in server.post("/", {"inputs": "Once", "parameters": {"max_new_tokens": 5}}).text


def test_grpc_names_the_kind_and_its_calls(tiny, embedder, reranker):
    with TgiClient(f"127.0.0.1:{embedder.grpc_port}") as tgi:
        for server, call, words in [
            (tiny, lambda client: client.embed("a"), "generates text.*lockstep.v1.TextGeneration"),
            (embedder, lambda client: client.generate("a"), "embedding model.*Pooling/Embed"),
            (embedder, lambda client: client.tokenize(Chat([])), "embedding model"),
            (embedder, lambda _: tgi.Warmup(), "embedding model"),
            (reranker, lambda client: client.embed("a"), "reranker.*Pooling/Score"),
        ]:
            with Client(f"127.0.0.1:{server.grpc_port}") as client, pytest.raises(grpc.RpcError, match=words) as error:
                call(client)
            assert error.value.code() == grpc.StatusCode.FAILED_PRECONDITION


def test_info_and_models(embedder, classifier):
    info = embedder.get("/info").json()
    assert info["model_type"]["embedding"].items() >= {"pooling": "mean", "dimensions": 384, "normalize": True}.items()
    assert (info["max_input_length"], info["max_client_batch_size"], info["auto_truncate"]) == (256, 2048, False)
    assert embedder.get("/v1/models").json()["data"][0]["max_model_len"] == 256
    labels = classifier.get("/info").json()["model_type"]["classifier"]["id2label"]
    assert labels == {"0": "sad", "1": "calm", "2": "glad"}


def test_tokenize_gives_what_is_embedded(embedder):
    lists = answer(embedder, "/tokenize", inputs=TEXTS)
    assert (embed(embedder, [[token["id"] for token in each] for each in lists]) == embed(embedder, TEXTS)).all()
    assert lists[0][:2] == [
        {"id": 101, "text": "[CLS]", "special": True, "start": None, "stop": None},
        {"id": 8808, "text": "Cheese", "special": False, "start": 0, "stop": 6},
    ]
    assert answer(embedder, "/tokenize", inputs=TEXTS[0], add_special_tokens=False) == [lists[0][1:-1]]
    assert answer(embedder, "/tokenize", prompt=TEXTS[0])["tokens"] == [token["id"] for token in lists[0]]


def test_ties_go_to_the_lower_index(reranker):
    texts = TEXTS[:2] * 20  # more than a sort handles by insertion
    order = [*range(1, 40, 2), *range(0, 40, 2)]
    ranks = answer(reranker, "/rerank", query=QUERY, texts=texts, return_text=True)
    assert [(each["index"], each["text"]) for each in ranks] == [(index, texts[index]) for index in order]
    for path, extra in (("/v1/rerank", {"document": {"text": TEXTS[1]}}), ("/v2/rerank", {})):
        results = answer(reranker, path, query=QUERY, documents=texts, top_n=3)["results"]
        assert results == [{"index": index, "relevance_score": ranks[0]["score"], **extra} for index in order[:3]]


def test_predict_tells_a_pair_from_a_batch(classifier, reranker):
    one, other, pair = (answer(classifier, "/predict", inputs=each) for each in (QUERY, [TEXTS[0]], [QUERY, TEXTS[0]]))
    assert sum(each["score"] for each in one) == pytest.approx(1) and one != pair
    assert answer(classifier, "/predict", inputs=[[QUERY], [QUERY, TEXTS[0]]]) == [one, pair]
    assert answer(classifier, "/", inputs=[QUERY, TEXTS[0]], parameters={}) == [one, other]
    scores = answer(reranker, "/", inputs=[[QUERY, text] for text in TEXTS], raw_scores=True)
    ranks = answer(reranker, "/", query=QUERY, texts=TEXTS, raw_scores=True)
    assert [each["score"] for [each] in scores] == by_index(ranks)


def test_headers(embedder):
    headers = embedder.post("/embed", {"inputs": ["a", "b c"], "priority": 1}).headers
    assert (headers["x-prompt-tokens"], headers["x-ignored-fields"], headers["x-replica"]) == ("7", "priority", "0")
    assert headers["x-system-fingerprint"] == embedder.get("/info").json()["system_fingerprint"]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/embed", {"inputs": ["a", "b", LONG]}, "`inputs`[2] has"),
        ("/embed", {"inputs": []}, "`inputs` cannot be empty"),
        ("/embed", {"inputs": ["a", None]}, "`inputs[1]` should be"),
        ("/embed", {"inputs": ["a"] * 1_500_000}, "at most 2048"),
        ("/predict", {"inputs": [["a"]] * 2049}, "at most 2048"),
        ("/embed", {"inputs": "a", "prompt_name": "query"}, "no named prompts"),
        ("/embed", {"inputs": "a", "encoding_format": "base64"}, "`encoding_format`"),
        ("/", {"inputs": "a", "parameters": {"dimensions": 385}}, "`dimensions` must be from 1 to the model's 384"),
        ("/", {"inputs": "a", "parameters": {"late_chunking": True}}, "`late_chunking` is not supported"),
        ("/", {"inputs": {"source_sentence": "a", "sentences": ["b", LONG]}}, "`sentences`[1] has"),
        ("/similarity", {"inputs": {"source_sentence": LONG, "sentences": ["b"]}}, "`source_sentence` has"),
        ("/v1/embeddings", {"input": [[101, 102], [5, 6]]}, "`input`[1] is token ids that may be of another"),
        ("/v1/embeddings", {"input": [101, 99_999, 102]}, "`input`[0] has a token id outside"),
        ("/v1/embeddings", {"input": "a", "add_special_tokens": False}, "only for token ids"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "`dimensions`"),
        ("/v1/embeddings", {"input": "a", "input_type": "query"}, "`prompt_name`"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "`embed_dtype`"),
        ("/rerank", {"query": "a", "texts": ["b", LONG]}, "`texts`[1] has"),
        ("/v2/rerank", {"query": "a", "documents": [LONG], "max_tokens_per_doc": 4096}, "`documents`[0] has"),
        ("/v1/rerank", {"query": "a", "documents": [{"title": "b"}]}, "`documents[0].text` is required"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "rank_fields": ["title"]}, "`rank_fields[0]`"),
        ("/v1/rerank", {"query": "a", "documents": ["b"], "top_n": 0}, "`top_n`"),
        ("/predict", {"inputs": ["a", "b", "c"]}, "write a batch as"),
        ("/predict", {"inputs": "a", "raw_scores": True, "function_to_apply": "softmax"}, "not both"),
    ],
)
def test_refusals_name_their_cause(embedder, reranker, path, body, cause):
    response = (embedder if path in posts("embedding") else reranker).post(path, body)
    assert response.status_code == (400 if path == "/v1/embeddings" else 422)
    assert cause in response.text


@pytest.mark.soak
@pytest.mark.parametrize("name", ["embedder", "reranker", "classifier"])
def test_schemathesis(request, name, tmp_path):
    fuzz(request.getfixturevalue(name), tmp_path, "--phases", "examples,fuzzing", "--max-examples", "20")
