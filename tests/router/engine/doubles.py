"""A stand-in for a shard that speaks the real protocol, with a model whose every answer depends on every KV slot."""

import threading
import zlib
from array import array
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc

from lockstep.proto import shard_pb2, shard_pb2_grpc
from lockstep.proto.sampling import BLOCK_TOKENS, RECORD, RECORD_FIELDS
from tests.router.engine.towers import STAGES, PagedTower, lone_extras

VOCAB_SIZE = 4  # so that prompts share prefixes and n-grams recur
INSTANCE = "test-instance"
UNWRITTEN = 0xDEADBEEF


def kv_of(previous, token, weights=0):
    """`weights` is a number that stands for the model's and its adapter's."""
    return zlib.crc32(bytes([token]), previous ^ weights)


def logprob_of(context, token):
    """Exact in float32."""
    return -(zlib.crc32(bytes([token]), context) % 2**20) / 2**10


def choose(context, last_token, seed, allowed):
    """Mostly a function of the last token, as text is, so that drafts are often but not always right."""
    draw = zlib.crc32(seed.to_bytes(8), context) >> 4
    return allowed[(last_token + 1 if draw % 8 else draw // 8) % len(allowed)]


def allowed_after(token):
    """The tests' grammar: no token twice in a row."""
    return [other for other in range(VOCAB_SIZE) if other != token]


def mask_of(allowed):
    return sum(1 << token for token in allowed).to_bytes(4, "little")


def masks_after(token, drafts):
    masks = [mask_of(allowed_after(token))]
    for draft in drafts:
        if draft == token:
            break
        masks.append(mask_of(allowed_after(token := draft)))
    return masks


def context_of(tokens, weights=0, extras=None):
    history = array("I", [0])
    for token, extra in zip(tokens, extras or [0] * len(tokens), strict=False):
        history.append(kv_of(history[-1], token, weights ^ extra))
    return zlib.crc32(history[1:])


def lone_answer(prompt, count, seed, constrained=False, weights=0, pictures=()):
    """The (id, logprob) pairs that the model gives with no paging at all."""
    tokens, answer = list(prompt), []
    extras = lone_extras(len(prompt) + count, pictures, weights)
    for _ in range(count):
        context = context_of(tokens, weights, extras)
        token = choose(context, tokens[-1], seed, allowed_after(tokens[-1]) if constrained else range(VOCAB_SIZE))
        answer.append((token, logprob_of(context, token)))
        tokens.append(token)
    return answer


def lone_scores(prompt, weights=0, pictures=()):
    extras = lone_extras(len(prompt), pictures, weights)
    return [logprob_of(context_of(prompt[:index], weights, extras), prompt[index]) for index in range(1, len(prompt))]


def ints(data):
    return array("i", data).tolist()


class PagedModel:
    """Runs encoded steps, and asserts what `shard.proto` asks of them."""

    def __init__(self, num_blocks, window=None, recurrent=False, stride=0):
        self.stride, self.draft_kv, self.draft_rows = stride, {}, 0
        self.kv = [array("I", [UNWRITTEN] * BLOCK_TOKENS) for _ in range(num_blocks)]
        self.window, self.window_kv = window, {}
        self.recurrent, self.states = recurrent, {0: 0}
        self.loaded = Counter()  # the weights, by slot
        self.tower = PagedTower()
        self.steps = 0
        self._samples = []

    def weights_with(self, slot):
        return self.loaded[0] + (self.loaded[slot] if slot else 0)

    def run(self, step):
        assert step.number == self.steps
        self.steps += 1
        extras = self.tower.run(step, self.weights_with)
        if step.draft_passes and not step.token_ids:
            return self._draft_apart(step)
        known = dict(enumerate(self._samples))
        drafts = [self._draft(each, known, number) for number, each in enumerate(step.draft_passes, start=1)]
        tokens = [known[-1 - token] if token < 0 else token for token in ints(step.token_ids)]
        assert None not in tokens, "a placeholder for a chunk that sampled nothing"
        targets = ints(step.targets) or [-1] * len(tokens)
        blocks, masks, masked = ints(step.blocks), ints(step.masks), ints(step.masked)
        window_blocks, sources, saves = ints(step.window_blocks), ints(step.state_sources), ints(step.state_targets)
        records = [dict(zip(RECORD_FIELDS, values, strict=True)) for values in RECORD.iter_unpack(step.sampling)]
        rows, self._samples = [], []
        shapes = zip(ints(step.starts), ints(step.lengths), ints(step.sampled_rows), records, strict=True)
        for index, (start, length, sampled, record) in enumerate(shapes):
            stop = start + length
            weights = self.weights_with(ints(step.adapters)[index] if step.adapters else 0)
            width = -(-stop // BLOCK_TOKENS)
            table, blocks = blocks[:width], blocks[width:]
            assert len(set(table)) == width and 0 not in table
            history = array("I", b"".join(self.kv[block] for block in table))[:start]
            window_table, window_blocks = window_blocks[:width], window_blocks[width:]
            if self.recurrent:
                assert self.states[sources[index]] == (history[-1] if history else 0), "another prefix's state"
            for position in range(start, stop):
                token, target = tokens.pop(0), targets.pop(0)
                history.append(kv_of(history[-1] if history else 0, token, weights ^ extras.pop(0)))
                self.kv[table[position // BLOCK_TOKENS]][position % BLOCK_TOKENS] = history[-1]
                if self.recurrent and (slot := saves.pop(0)):
                    self.states[slot] = history[-1]
                if position >= stop - sampled:
                    assert target < 0
                    mask = masks.pop(0) if masked and masked[index] else -1
                    allowed = [each for each in range(VOCAB_SIZE) if mask >> each & 1]
                    target = choose(zlib.crc32(history), token, record["seed"], allowed)
                if target >= 0:
                    rows.append((target, logprob_of(zlib.crc32(history), target)))
            if self.window:
                self._slide(window_table, history, start)
            self._samples.append(rows[-1][0] if sampled else None)
        assert not (tokens or blocks or masks)
        width = max(record["top_n"] for record in records) if records else 0
        return shard_pb2.StepResult(
            number=step.number,
            token_ids=array("i", [token for token, _ in rows]).tobytes(),
            logprobs=array("f", [logprob for _, logprob in rows]).tobytes(),
            # The row's own token comes first, and nothing else is allowed.
            drafts=drafts,
            top_width=width,
            top_ids=array("i", [-1 if rank else token for token, _ in rows for rank in range(width)]).tobytes(),
            top_logprobs=array("f", [logprob for _, logprob in rows for _ in range(width)]).tobytes(),
        )

    def _draft_apart(self, step):
        """A copy that spoils the model's own KV where it writes, and stops after a draft of the last token id."""
        known, result, self._samples = {}, shard_pb2.StepResult(number=step.number), []
        slots = [(block, place) for block in set(ints(step.draft_passes[0].blocks)) for place in range(BLOCK_TOKENS)]
        self.draft_kv = {(block, place): self.kv[block][place] for block, place in slots}
        for number, each in enumerate(step.draft_passes, start=1):
            result.drafts.append(drafts := self._draft(each, known, number))
            result.draft_chances.append(array("f", [0.75] * len(ints(drafts))).tobytes())
            if ints(drafts)[0] == VOCAB_SIZE - 1:
                break
        for (block, place), kv in self.draft_kv.items():
            if self.kv[block][place] != kv:
                self.kv[block][place] = UNWRITTEN
        return result

    def _draft(self, step, known, number):
        """A draft model that is right unless it lacks some of its KV, or one time in four."""
        tokens = [known[-1 - token] if token < 0 else token for token in ints(step.token_ids)]
        blocks, samples = ints(step.blocks), array("i")
        self.draft_rows += len(tokens)
        shapes = zip(
            ints(step.starts),
            ints(step.lengths),
            ints(step.sampled_rows),
            RECORD.iter_unpack(step.sampling),
            strict=True,
        )
        for index, (start, length, sampled, (seed, *_)) in enumerate(shapes):
            slots = [(blocks[place // BLOCK_TOKENS], place % BLOCK_TOKENS) for place in range(start + length)]
            del blocks[: -(-len(slots) // BLOCK_TOKENS)]
            history = array("I", [self.draft_kv[slot] for slot in slots[:start]])
            for slot in slots[start:]:
                history.append(kv_of(history[-1] if history else 0, token := tokens.pop(0)))
                self.draft_kv[slot] = history[-1]
            if sampled:
                right = choose(zlib.crc32(history), token, seed, range(VOCAB_SIZE))
                samples.append(right if history[-1] % 4 else (right + 1) % VOCAB_SIZE)
                known[number * self.stride + index] = samples[-1]
        assert not (tokens or blocks)
        return samples.tobytes()

    def _slide(self, table, history, start):
        """As a layer does it: writes the whole chunk, then reads."""
        reach = range(max(0, start - self.window + 1), len(history))
        slots = {position: (table[position // BLOCK_TOKENS], position % BLOCK_TOKENS) for position in reach}
        self.window_kv.update((slots[position], history[position]) for position in range(start, len(history)))
        assert all(slot[0] and self.window_kv[slot] == history[position] for position, slot in slots.items())


class ShardDouble(shard_pb2_grpc.ShardServicer):
    """One rank, on real gRPC. A test holds it at a step with `stop_at`, or freezes it whole with `responsive`."""

    def __init__(self, path, rank=0, world_size=1, weights="double", speed=1e6, **capacity):
        capacity = {
            "num_blocks": 257,
            "max_input_tokens": 1023,
            "max_total_tokens": 1024,
            "max_step_tokens": 64,
            "max_step_sequences": 32,
            "stored_rows": 65,
            "tower_stages": STAGES,
            **capacity,
        }
        self.address = f"unix:{path}"
        self.info = shard_pb2.InfoResponse(
            rank=rank,
            world_size=world_size,
            device_type="cpu",
            identity={"weights": weights},
            vocab_size=VOCAB_SIZE,
            capacity=shard_pb2.Capacity(**capacity),
        )
        self.warmed_with = None
        self.steps = []  # (method, step), as they were run
        self.held = False  # a step waits at the limit
        self.tamper = lambda result: result
        self.responsive = threading.Event()
        self.responsive.set()
        self._speed = speed
        self._limit = None
        self._dead = False
        self._turn = threading.Condition()
        self._server = grpc.server(ThreadPoolExecutor(8))
        shard_pb2_grpc.add_ShardServicer_to_server(self, self._server)
        self._server.add_insecure_port(self.address)
        self._server.start()

    def stop_at(self, number):
        """Runs no step from that number on; None lets them go."""
        with self._turn:
            self._limit, self.held = number, False
            self._turn.notify_all()

    def kill(self):
        stopped = self._server.stop(None)
        with self._turn:
            self._dead = True
            self._turn.notify_all()
        self.responsive.set()
        stopped.wait()

    def Info(self, request, context):
        self._admit(context)
        return self.info

    def Warmup(self, request, context):
        self._admit(context)
        self.warmed_with = request.capacity
        self._model = PagedModel(request.capacity.num_blocks)
        return shard_pb2.WarmupResponse(prefill_tokens_per_second=self._speed, free_rows=16, stage_seconds_linear=1.0)

    def Stage(self, request, context):
        return shard_pb2.Staged(digest=request.folder)

    def Apply(self, request, context):
        """A folder's name is its weights."""
        self._model.loaded[request.slot] = int(request.folder)
        return self.Stage(request, context)

    def Health(self, request, context):
        self._admit(context)
        self.responsive.wait()
        return shard_pb2.HealthResponse(steps_started=len(self.steps))

    def Prefill(self, steps, context):
        return self._serve("prefill", steps, context)

    def Decode(self, steps, context):
        return self._serve("decode", steps, context)

    def _admit(self, context):
        if dict(context.invocation_metadata()).get("lockstep-instance") != INSTANCE:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, "this shard belongs to another launch")

    def _serve(self, method, steps, context):
        self._admit(context)
        for step in steps:
            with self._turn:
                while not self._dead and (step.number != len(self.steps) or step.number == self._limit):
                    self.held |= step.number == self._limit
                    self._turn.wait()
                if self._dead:
                    return
                result = self._model.run(step)
                self.steps.append((method, step))
                self._turn.notify_all()
            yield self.tamper(shard_pb2.StepResult(number=step.number) if self.info.rank else result)
