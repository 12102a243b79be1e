"""Every stated limit that no flag sets. Each lies well above what real requests bring."""

from dataclasses import dataclass

MAX_STOP_CHARS = 1024  # in one stop string
MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
MAX_CHOICES = 128  # `n` on the OpenAI routes

# Text that waits for a tokenizer or template worker. Past this the server is overloaded.
MAX_WAITING_TEXT_CHARS = 16 << 20
# What one call of the tokenize routes may return, unless the model takes longer prompts.
MAX_TOKENIZE_TOKENS = 1 << 18

# Templates are rendered, and grammars followed, in helper processes that the kernel holds to these. The times are
# processor time, so a busy machine refuses nothing that an idle one accepts.
HELPER_MEMORY_SHARES = {"small template": 0.05, "large template": 0.35, "quick grammars": 0.2, "slow grammars": 0.4}
HELPER_STALL_SECONDS = 4.0  # without an answer or any processor time, after which a helper is replaced
TEMPLATE_SECONDS = 2.0
MAX_TEMPLATE_OUTPUT_CHARS = 8 << 20
GRAMMAR_SECONDS = 2.0
MAX_GRAMMAR_CHARS = 512 << 10  # of a regex, schema or Lark grammar
MAX_JSON_WHITESPACE = 40  # between two tokens of constrained JSON; unbounded, a model may never stop

# What requests may hold in the router together. A GPU launch's host memory is plentiful, and not planned.
MAX_HELD_BYTES = {"cpu": 64 << 20, "cuda": 1 << 30}
HELD_BYTES_A_KV_TOKEN = 256  # on top, so that a sequence of any allowed length fits with the longest top lists
SMALL_HOLD_BYTES = 32 << 10

# Tokens, their alternatives included, that a stream may pile up while its reader has stalled.
MAX_UNREAD_TOKENS = 16_384

# HTTP. The number of connections and the bytes in flight grow with --max-concurrent-requests and --payload-limit.
MAX_CONNECTIONS = 1024
MAX_HEADER_BYTES = 32 << 10
HEADER_SECONDS = 20.0
BODY_SECONDS = 60.0
IDLE_SECONDS = 650.0  # longer than load balancers keep theirs, so that it is they who close
STALLED_READER_SECONDS = 60.0
MAX_UNSENT_BYTES = 32 << 20  # over all connections
MAX_BODY_BYTES_IN_FLIGHT = 32 << 20
SMALL_BODY_BYTES = 16 << 10  # this much of each body is not counted as in flight
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 100_000

# How long a generate.v3 batch is kept after the last call that used it.
BATCH_IDLE_SECONDS = 60.0
DRAINING_BATCH_IDLE_SECONDS = 2.0
MAX_GRPC_CONNECTIONS = 1024
SPARE_GRPC_CALLS = 1024  # open at once, beyond one for each request that the replicas admit


@dataclass(frozen=True)
class TokenLimits:
    """The limits that the flags left open, as the memory plan resolved them."""

    max_input_tokens: int
    max_total_tokens: int
    max_concurrent_requests: int  # for one replica
    vocab_size: int
