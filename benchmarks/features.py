"""What drafts and cached logprobs gain: `python -m benchmarks.features`.

Both sides of a comparison stay up and take turns, so that a shared machine's drift falls on them alike.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import typer

from benchmarks.launch import DEFAULT_MODEL, Launch
from lockstep.launcher.clients.words import random_text
from lockstep.launcher.tools.workloads import WORKLOADS

ANSWER_TOKENS = 96
KEYS = [
    "mentions_a_country_or_city",
    "asks_for_step_by_step_instructions",
    "needs_scientific_background_knowledge",
    "could_be_answered_in_one_sentence",
    "is_suitable_for_young_children",
    "depends_on_recent_events",
    "expresses_a_personal_opinion",
    "should_be_escalated_to_support",
    "contains_programming_terms",
    "would_benefit_from_a_diagram",
]
QUESTIONS = (
    "Why is the sky blue?",
    "How do I make a simple tomato soup?",
    "What is the difference between a list and a tuple in Python?",
    "Suggest a plan for a weekend in Rome.",
    "Explain how vaccines work.",
    "What caused the French Revolution?",
)

app = typer.Typer()


def compare(name: str, plain: Callable[[int], Any], other: Callable[[int], Any], turns: int, same: bool) -> None:
    """Each side does the work of the turn that it is given."""
    ratios = []
    for turn in range(turns):
        answers, times = [], [time.perf_counter()]
        for side in (plain, other):
            answers.append(side(turn))
            times.append(time.perf_counter())
        if same and answers[0] != answers[1]:
            sys.exit(f"{name}: the answers differ")
        ratios.append((times[1] - times[0]) / (times[2] - times[1]))
    print(f"{name}: {statistics.median(ratios):.2f}x the speed ({min(ratios):.2f} to {max(ratios):.2f})", flush=True)


def ask(launch: Launch, temperature: float, turn: int) -> Any:
    messages = [{"role": "user", "content": QUESTIONS[turn]}]
    body = {"messages": messages, "max_tokens": ANSWER_TOKENS, "temperature": temperature, "seed": turn}
    return launch.call("/v1/chat/completions", body | {"logprobs": True, "ignore_eos": True})["choices"]


def fill(launch: Launch, turn: int) -> None:
    """As many tokens as `ask` gets."""
    schema = {"type": "object", "properties": {key: {"type": "boolean"} for key in KEYS}, "required": KEYS}
    body = {"messages": [{"role": "user", "content": QUESTIONS[turn]}], "max_tokens": ANSWER_TOKENS, "temperature": 0}
    reply = launch.call("/v1/chat/completions", body | {"guided_json": schema})
    assert reply["usage"]["completion_tokens"] == ANSWER_TOKENS


def score(launch: Launch, choices: int, turn: int) -> None:
    words = random.Random(f"{choices} {turn}")
    context = random_text(words, 500)
    prompts = [f"{context} {random_text(words, 4)}" for _ in range(choices)]
    launch.call("/v1/completions", {"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 1})


def batch(launch: Launch, turn: int) -> list[Any]:
    workload = WORKLOADS["batch"]
    with ThreadPoolExecutor(workload.concurrency) as pool:
        return [reply["choices"] for reply in pool.map(partial(launch.call, "/v1/completions"), workload.bodies(turn))]


@app.command()
def drafts(model_id: str = DEFAULT_MODEL, draft_model: str = "", speculate: int = 4, rounds: int = 3) -> None:
    """A launch at default flags, or with a draft model, against one with --speculate 0."""
    flags = ["--draft-model", draft_model, "--speculate", str(speculate)] if draft_model else []
    # In this order, since a launch that finds another there may do without its 4-bit copy.
    with Launch(model_id, *flags) as drafting, Launch(model_id, "--speculate", "0") as plain:
        drafting.wait_for_drafter()
        for heat in (0, 0.8):
            sides = partial(ask, plain, heat), partial(ask, drafting, heat)
            compare(f"questions at temperature {heat}", *sides, len(QUESTIONS), same=True)
        if rounds:
            compare("batch", partial(batch, plain), partial(batch, drafting), rounds, same=True)
            compare(
                "tokens of JSON, against free text", partial(ask, plain, 0), partial(fill, drafting), rounds, same=False
            )


@app.command()
def scoring(model_id: str = DEFAULT_MODEL, rounds: int = 5) -> None:
    """Four choices that share 500 tokens, against one."""
    with Launch(model_id) as launch:
        launch.wait_for_drafter()
        compare("scoring four choices", partial(score, launch, 1), partial(score, launch, 4), rounds, same=False)


if __name__ == "__main__":
    app()
