"""Every stated limit that no flag sets. Each lies well above what real requests bring."""

from lockstep.proto.settings import CPU_BUDGET_BYTES

MAX_STOP_CHARS = 1024  # in one stop string
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_CHARS = 128
MAX_LOOP_TOKENS = 256  # the longest repeated run that `repetition_detection` looks for
MAX_MESSAGES = 10_000
MAX_TOOLS = 1024
MAX_CUSTOM_GRAMMAR_CHARS = 32 << 10  # of all the custom tools of a request on Responses
MAX_CHOICES = 128  # `n` on the OpenAI routes
MAX_POOL_INPUTS = 2048  # texts, pairs or lists of ids in one request to embed, rerank or classify, as at OpenAI
MAX_POOL_PROMPT_CHARS = 8192  # of the prompt or instruction that such a request gives for all its inputs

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
MAX_LEXED_CHARS = 4096  # a larger bound on the length of a string is checked once the reply has finished
MAX_JSON_WHITESPACE = 40  # between two tokens of constrained JSON; unbounded, a model may never stop

# Images are decoded in such helpers too.
IMAGE_SECONDS = 5.0
IMAGE_SECONDS_PER_PIXEL = 0.3e-6  # on top, for each pixel of --max-image-pixels
IMAGE_FETCH_SECONDS = 20.0  # by the clock, redirects included
MAX_IMAGE_REDIRECTS = 5
MAX_IMAGE_URL_CHARS = 8192  # of one that is fetched

# The memory budget, for all that requests hold in the router. A GPU launch's host memory is plentiful, and not planned.
BUDGET_BYTES = {"cpu": CPU_BUDGET_BYTES, "cuda": 1 << 30}
BUDGET_BYTES_PER_KV_TOKEN = 256  # on top, so that a sequence of any allowed length fits with its top logprobs
SMALL_REQUEST_BYTES = 32 << 10  # one that holds no more is never refused for memory; the connections bound their number

# HTTP. The number of connections grows with --max-concurrent-requests.
MAX_CONNECTIONS = 1024
MAX_HEADER_BYTES = 32 << 10
HEADER_SECONDS = 20.0
BODY_SECONDS = 60.0
IDLE_SECONDS = 650.0  # longer than load balancers keep theirs, so that it is they who close
STALLED_READER_SECONDS = 60.0
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 100_000
LARGE_BODY_BYTES = 2_000_000  # a larger body or gRPC message is for images, and is checked before it is parsed

# How long a generate.v3 batch is kept after the last call that used it.
BATCH_IDLE_SECONDS = 60.0
DRAINING_BATCH_IDLE_SECONDS = 2.0
MAX_GRPC_CONNECTIONS = 1024
SPARE_GRPC_CALLS = 1024  # open at once, beyond one for each request that the replicas admit
