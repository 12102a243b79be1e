"""Real checkpoints that embed or rerank, and texts for them."""

import random

from huggingface_hub import snapshot_download

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
REVISIONS = {
    MINILM: "1110a243fdf4706b3f48f1d95db1a4f5529b4d41",
    RERANKER: "233902d25c440f23af6f7d6e94d2946bac0bee0a",
    "sentence-transformers/all-mpnet-base-v2": "e8c3b32edf5434bc2275fc9bab85f82640a19130",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
    "intfloat/e5-small-v2": "ffb93f3bd4047442299a41ebb6fa998a38507c52",
}

QUERY = "How many people live in Berlin?"
TEXTS = [
    "Cheese is made from milk.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "Berlin is well known for its museums.",
    "",
    "  Spaces,\ttabs and\nline breaks.  ",
    "Größe, naïveté, 東京の人口, Москва and 🙂",
    "a [SEP] b </s> [MASK]",
    "def f(x): return x ** 2  # SQUARE",
]


def download(name):
    patterns = ["*.json", "*.txt", "*.model", "model.safetensors"]
    others = ["onnx/*", "openvino/*"]
    return snapshot_download(name, revision=REVISIONS[name], allow_patterns=patterns, ignore_patterns=others)


def ragged(*lengths):
    """Texts of so many words."""
    words, rng = " ".join(TEXTS[:3]).split(), random.Random(7)
    return [" ".join(rng.choices(words, k=length)) for length in lengths]
