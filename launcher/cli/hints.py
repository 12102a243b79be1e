"""What to tell someone who brings a flag of vLLM, SGLang or llama.cpp."""

_OURS = {
    "--model-id": "--model --model-path --hf-repo --hf-file",
    "--hostname": "--host",
    "--num-shard": "--tensor-parallel-size --tp-size --tp",
    "--num-replicas": "--data-parallel-size --dp-size --dp",
    "--max-total-tokens": "--max-model-len --context-length --ctx-size",
    "--max-batch-size": "--max-num-seqs --max-running-requests --parallel",
    "--max-batch-prefill-tokens": "--max-num-batched-tokens --chunked-prefill-size",
    "--max-batch-total-tokens": "--kv-cache-memory-bytes --num-gpu-blocks-override",
    "--cuda-memory-fraction": "--gpu-memory-utilization --mem-fraction-static",
    "--cuda-graphs 0": "--enforce-eager",
    "--quantize": "--quantization",
    "--draft-model": "--model-draft --hf-repo-draft",
    "--device": "--n-gpu-layers --gpu-layers",
    "--speculate": "--speculative-config --num-speculative-tokens",
    "--huggingface-hub-cache": "--download-dir",
    "--lora-adapters": "--enable-lora --lora-modules",
    "--config-override": "--hf-overrides",
    "--max-top-n-tokens": "--max-logprobs",
    "--cors-allow-origin": "--allowed-origins",
    "--otlp-endpoint": "--otlp-traces-endpoint",
    "--served-model-name": "--alias",
    "--max-images": "--limit-mm-per-prompt",
    "--no-images": "--language-model-only --no-mmproj",
    "--allowed-image-host": "--allowed-media-domains",
}
_OTHERS = {
    "leave it out: tool calls are always parsed, in the chat template's format unless --tool-call-format names one": (
        "--enable-auto-tool-choice --tool-call-parser --jinja"
    ),
    "leave it out: a thought is always returned apart, unless you pass --raw-reasoning": (
        "--reasoning-parser --enable-reasoning"
    ),
    "leave it out: that is always on": (
        "--enable-prefix-caching --enable-chunked-prefill --async-scheduling --enable-prompt-tokens-details "
        "--enable-request-id-headers --enable-deterministic-inference"
    ),
    "set PREFIX_CACHING=0": "--no-enable-prefix-caching",
    "set LOG_LEVEL, as docs/observability.md shows": (
        "--disable-log-requests --enable-log-requests --disable-log-stats --uvicorn-log-level"
    ),
    "leave it out: give `seed` in each request": "--seed",
    "leave it out: a GGUF serves only text; for images, serve the model's safetensors": "--mmproj",
    "leave it out: the checkpoint's files decide that": "--tokenizer-mode --config-format --load-format",
    "leave it out: there is one implementation": (
        "--attention-backend --guided-decoding-backend --distributed-executor-backend --compilation-config "
        "--block-size --chat-template-content-format"
    ),
    "leave it out: a preempted request is computed again": "--swap-space",
    "use --num-shard, which splits every layer and expert, with --nnodes for several hosts": (
        "--pipeline-parallel-size --enable-expert-parallel"
    ),
}

HINTS = {
    theirs: hint
    for hint, names in (
        {f"Lockstep's flag for that is {ours}": names for ours, names in _OURS.items()} | _OTHERS
    ).items()
    for theirs in names.split()
}
