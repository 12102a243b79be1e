"""A few steps through real shard processes, warm-up and self-test included."""

from contextlib import ExitStack

from lockstep.proto.control import Listening
from lockstep.proto.settings import BatchLimits
from tests.shard import harness

LIMITS = BatchLimits(max_total_tokens=32, max_batch_total_tokens=96, max_batch_prefill_tokens=12, max_batch_size=2)
MIXED_TYPES = {"token_embd|attn_v|ffn_up": "Q6_K", "": "Q4_K"}  # of a GGUF file, within its projections too


def serve(model, steps, device, world_size=1, limits=LIMITS, **changes):
    module = "tests.support.interpreter" if device == "interpreter" else "lockstep.shard"
    with ExitStack() as stack:
        run_dir = stack.enter_context(harness.short_folder())
        settings = harness.settings_for(model, run_dir, limits, device=device, world_size=world_size, **changes)
        stubs = []
        for process in stack.enter_context(harness.processes(settings, module)):
            message = process.channel.receive()
            assert isinstance(message, Listening), message
            stubs.append(stack.enter_context(harness.dial(message.address)))
        harness.warm(stubs)
        streams = [harness.call(stub.Prefill, iter(steps)) for stub in stubs]
        return [list(stream) for stream in streams][0]  # noqa: RUF015 (every rank must finish)
