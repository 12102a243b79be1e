"""Measures the router against a shard that answers at once: `python -m benchmarks.router`."""

import argparse
from pathlib import Path

from benchmarks.router import bursts, recording, scheduling, streaming

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def report_scheduling(steps: int) -> None:
    print("| Sequences per step | Waiting | Cached blocks | Scheduling, ms per step | Encoding, ms per step |")
    print("|---|---|---|---|---|")
    for waiting, cached_blocks in ((256, 1_000), (2_560, 1_000), (256, 100_000), (2_560, 100_000)):
        cost = scheduling.measure(256, waiting, cached_blocks, steps)
        print(
            f"| {cost.sequences:.0f} | {waiting:,} | {cost.cached_blocks:,} "
            f"| {cost.scheduling_ms:.2f} | {cost.encoding_ms:.2f} |",
            flush=True,
        )


def report_streaming(model_path: str, new_tokens: int, idle_s: float) -> None:
    print("| Route | Streams | Tokens per second | Router CPU, us per token | Planning | Commit | Text, HTTP, loop |")
    print("|---|---|---|---|---|---|---|")
    with streaming.running_router(model_path) as router:
        for route in streaming.ROUTES:
            streaming.measure(router, route, 16, 16)
            for streams in (1, 256):
                rate = streaming.measure(router, route, streams, new_tokens)
                rest_us = rate.total_us - rate.planning_us - rate.commit_us
                print(
                    f"| {route} | {streams} | {rate.tokens_per_second:,.0f} | {rate.total_us:.1f} "
                    f"| {rate.planning_us:.1f} | {rate.commit_us:.1f} | {rest_us:.1f} |",
                    flush=True,
                )
        print(f"\nIdle, the router takes {streaming.idle_share(router, idle_s):.2%} of a core.")


def report_recording(model_path: str, new_tokens: int, rounds: int) -> None:
    print(
        "| Route | Tokens per second | With --record | Router CPU, us per token | With --record | Its writer | Lost |"
    )
    print("|---|---|---|---|---|---|---|")
    for route, cost in recording.measure(model_path, 256, new_tokens, rounds).items():
        print(
            f"| {route} | {cost.plain.tokens_per_second:,.0f} | {cost.recorded.tokens_per_second:,.0f} "
            f"| {cost.plain.total_us:.2f} | {cost.recorded.total_us:.2f} | {cost.writer_us:.2f} | {cost.lost} |"
        )


def report_bursts(model_path: str) -> None:
    print("| 100 bodies of 10,000 messages | Slowest /health, s | Most router CPU during one, s | Statuses |")
    print("|---|---|---|---|")
    with streaming.running_router(model_path) as router:
        for conversation in bursts.CONVERSATIONS:
            waits = bursts.measure(router, conversation)
            statuses = ", ".join(f"{count} x {status}" for status, count in sorted(waits.statuses.items()))
            print(f"| {conversation} | {waits.slowest_s:.2f} | {waits.busiest_s:.2f} | {statuses} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=DEFAULT_MODEL, help="a hub id or a folder, for its tokenizer")
    parser.add_argument("--steps", type=int, default=1000, help="timed for each row; also the tokens of a stream")
    parser.add_argument("--idle-seconds", type=float, default=8.0)
    parser.add_argument("--record", type=int, metavar="ROUNDS", help="measure only what --record costs")
    arguments = parser.parse_args()
    model_path = arguments.model_id
    if not Path(model_path).is_dir():
        from huggingface_hub import snapshot_download

        model_path = snapshot_download(model_path, allow_patterns=["*.json"], ignore_patterns=["*/*"])
    if arguments.record:
        report_recording(model_path, arguments.steps, arguments.record)
        return
    report_scheduling(arguments.steps)
    print()
    report_streaming(model_path, arguments.steps, arguments.idle_seconds)
    print()
    report_bursts(model_path)


if __name__ == "__main__":
    main()
