"""What quantization costs: perplexity through the server's prompt logprobs, against the unquantized model's.

    .venv/bin/python -m benchmarks.perplexity
    .venv/bin/python -m benchmarks.perplexity --form int4 --beside model-Q4_0.gguf --beside model-Q4_K_M.gguf

The text is Python's language reference, which ships with the interpreter, so figures compare within one Python version.
Exits 1 if a form is over its limit.
"""

import math
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import typer

from benchmarks.launch import DEFAULT_MODEL, Launch

# Flags, and the largest rise allowed.
FORMS: dict[str, tuple[list[str], float | None]] = {
    "unquantized": ([], None),
    "int8": (["--quantize", "int8"], 0.01),
    "fp8": (["--quantize", "fp8"], 0.03),
    "fp8, e4m3 KV": (["--quantize", "fp8", "--kv-cache-dtype", "fp8_e4m3fn"], 0.05),
    "int4": (["--quantize", "int4"], 0.15),
}
# Prose, with little overlap: some other topics repeat these.
TOPICS = [
    "execmodel",
    "types",
    "objects",
    "function",
    "class",
    "try",
    "comparisons",
    "calls",
    "import",
    "formatstrings",
]


def passages(server: Launch, window: int) -> Iterator[list[int]]:
    for topic in TOPICS:
        # The manual is wrapped and indented for a terminal, and those spaces would be easy tokens.
        text = "\n\n".join(" ".join(paragraph.split()) for paragraph in topics[topic].split("\n\n"))
        ids = [token["id"] for token in server.call("/tokenize", {"inputs": text})]
        yield from (ids[start : start + window] for start in range(0, len(ids) - 1, window))


def score(server: Launch, tokens: int, window: int) -> list[float]:
    """The logprobs of `tokens` tokens, each given those before it in its passage."""
    logprobs: list[float] = []
    for ids in passages(server, window):
        body = {"prompt": ids[: tokens - len(logprobs) + 1], "echo": True, "logprobs": 0, "max_tokens": 0}
        logprobs += server.call("/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"][1:]
        if len(logprobs) == tokens:
            return logprobs
    sys.exit(f"the text has only {len(logprobs)} tokens; lower --tokens")


def main(
    model_id: str = DEFAULT_MODEL,
    tokens: Annotated[int, typer.Option(min=1, help="How many to score.")] = 12_000,
    window: Annotated[int, typer.Option(min=2, help="The longest passage, in tokens.")] = 1024,
    form: Annotated[list[str] | None, typer.Option(help="Measure only these forms, and the unquantized one.")] = None,
    beside: Annotated[list[str] | None, typer.Option(help="A quantized copy of the model, such as a GGUF.")] = None,
) -> None:
    if unknown := set(form or ()) - set(FORMS):
        raise typer.BadParameter(f"there is no form {min(unknown)!r}; choose among {list(FORMS)}")
    wanted = {"unquantized", *(form or FORMS)}
    launches = [(name, Launch(model_id, *flags), limit) for name, (flags, limit) in FORMS.items() if name in wanted]
    launches += [(Path(copy).name, Launch(copy), None) for copy in beside or ()]
    print(f"{model_id}, {tokens:,} tokens of the Python {platform.python_version()} reference\n")
    print("| Form | Perplexity | Change | Limit |\n|---|---|---|---|")
    baseline, passed = None, True
    for name, launch, limit in launches:
        with launch as server:
            perplexity = math.exp(-math.fsum(score(server, tokens, window)) / tokens)
        baseline = baseline or perplexity
        change = perplexity / baseline - 1
        passed &= limit is None or change <= limit
        print(f"| {name} | {perplexity:.3f} | {change:+.2%} | {f'{limit:.0%}' if limit else ''} |", flush=True)
    sys.exit(not passed)


if __name__ == "__main__":
    typer.run(main)
