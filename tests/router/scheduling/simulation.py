"""Drives a scheduler against the paged model, with no I/O, and checks its books after every move."""

from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, chain

from lockstep.proto import shard_pb2
from lockstep.proto.sampling import BLOCK_TOKENS, Sampling, blocks_for
from lockstep.router.engine.wire import ResultRows, encode_step
from lockstep.router.scheduling.budget import PromptBudget
from lockstep.router.scheduling.cache import Cache
from lockstep.router.scheduling.draft_model import DraftModel
from lockstep.router.scheduling.groups import StateGroup, WindowGroup
from lockstep.router.scheduling.ngrams import Ngrams
from lockstep.router.scheduling.pictures import Pictures
from lockstep.router.scheduling.pool import ROOT, BlockPool
from lockstep.router.scheduling.row_store import RowStore
from lockstep.router.scheduling.scheduler import Policy, Scheduler
from lockstep.router.scheduling.self_draft import SelfDraft
from lockstep.router.scheduling.sequence import Sequence
from lockstep.router.scheduling.speculator import Report, Speculator
from lockstep.router.scheduling.tower import Tower
from tests.router.engine.doubles import PagedModel, ints, kv_of, lone_answer, lone_scores, masks_after
from tests.router.engine.towers import STAGES, lone_shifts

UNBOUNDED = PromptBudget(alone=2**30, beside_streams=2**30, most=2**30)


@dataclass
class Client:
    prompt: list
    count: int  # where it stops, which may be before the limit that the scheduler knows
    seed: int
    constrained: bool
    scored: bool
    sequence: Sequence
    weights: int
    answer: list = field(default_factory=list)
    scores: list = field(default_factory=list)
    cancelled: bool = False


def check_shifts(step, message):
    expected = []
    for chunk in step.chunks:
        stop, pictures = chunk.start + chunk.length, chunk.sequence.pictures.placements
        expected += (
            [x for _, _, x in lone_shifts(stop, pictures)[chunk.start : stop]] if pictures else [0] * chunk.length
        )
    assert (ints(message.width_shifts) or [0] * len(expected)) == expected


class Simulation:
    def __init__(self, blocks=64, budget=UNBOUNDED, window=None, window_blocks=0, slots=0, draft_tokens=0, **policy):
        caching, speculate = policy.pop("prefix_caching", True), policy.pop("speculate", 0)
        copy = policy.pop("copy", False)
        self.tower = Tower(RowStore(policy.pop("stored_rows", 0) + 1, caching), STAGES)
        self.policy = Policy(**{"max_step_tokens": 64, "max_sequences": 16, **policy})
        self.pool = BlockPool(blocks + 1)
        self.window_pool, self.state_pool = BlockPool(window_blocks + 1), BlockPool(slots + 1)
        self.windows, self.states = WindowGroup(self.window_pool, window), StateGroup(self.state_pool, caching)
        cache = Cache(self.pool, [self.windows] * bool(window) + [self.states] * bool(slots), caching)
        self.ngrams = Ngrams()
        self.draft_model = DraftModel("model", self.pool, 0.05, 16, draft_tokens, self.policy.max_sequences)
        self.copy = SelfDraft(16, self.policy.max_sequences)
        sources = [self.ngrams] * bool(speculate) + [self.draft_model] * bool(draft_tokens) + [self.copy] * copy
        self.speculator = Speculator(cache, sources, speculate)
        self.scheduler = Scheduler(cache, self.policy, self.speculator, self.tower)
        self.model = PagedModel(blocks + 1, window, recurrent=slots > 0, stride=self.policy.max_sequences)
        self.budget = budget
        self.clients = {}
        self.in_flight = deque()  # (step, its message, the blocks that it names, those that it writes)
        self.steps = []
        self.recalled_rows = 0
        self.change = None  # the slot and the weights of a load that is waiting
        self.roots = {ROOT: 0}  # the weights that each names
        self.delayed_changes = 0  # times that only the steps of clients who had left held one up

    def add(self, prompt, count, *, slack=0, constrained=False, scored=False, adapter=0, pictures=()):
        seed = len(self.clients)
        unscored = range(len(prompt) - 1 if scored else 0)
        length = len(prompt) + count + slack
        weights = self.model.weights_with(adapter)
        self.roots[root := (weights << 32).to_bytes(len(ROOT))] = weights
        options = {"unscored": unscored, "constrained": constrained, "adapter": adapter, "root": root}
        sequence = Sequence(prompt, length, Sampling(seed=seed), pictures=Pictures(pictures), **options)
        client = self.clients[sequence] = Client(prompt, count, seed, constrained, scored, sequence, weights)
        self.scheduler.add(sequence)
        return client

    def cancel(self, client):
        client.cancelled |= not client.sequence.released
        self.scheduler.release(client.sequence)
        self.check_books()

    def users(self, slot):
        clients = self.clients.values()
        return [each for each in clients if not each.sequence.released and slot in (0, each.sequence.adapter)]

    def try_change(self):
        """As the router does it. The model runs a step at its commit, so those in flight would see the change."""
        slot, weights = self.change
        if self.users(slot):
            return
        if self.scheduler.reads(slot):
            self.delayed_changes += 1
        else:
            self.model.loaded[slot], self.change = weights, None

    def give_masks(self, chosen=lambda: True):
        for sequence in [*self.scheduler.running, *self.scheduler.waiting]:
            if sequence.constrained and not sequence.masks and chosen():
                sequence.masks = masks_after(sequence.tokens[-1], sequence.draft)

    def plan(self):
        step = self.scheduler.plan(self.budget)
        if step:
            assert len(step.token_ids) == sum(chunk.length for chunk in step.chunks) <= self.policy.max_step_tokens
            assert len({chunk.sequence for chunk in step.chunks}) == len(step.chunks) <= self.policy.max_sequences
            named = {block for chunk in step.chunks for block in chunk.sequence.blocks}
            written = set()
            for chunk in step.chunks:
                assert len(chunk.sequence.blocks) == blocks_for(chunk.start + chunk.length)
                assert chunk.start + chunk.length < chunk.sequence.max_length, "a row past the last token"
                written.update(chunk.sequence.blocks[chunk.start // BLOCK_TOKENS :])
            for chunk in [chunk for each in step.draft_passes for chunk in each.chunks if not step.chunks]:
                named.update(chunk.sequence.blocks)
                written.add(chunk.sequence.blocks[chunk.start // BLOCK_TOKENS])
            message = shard_pb2.Step.FromString(encode_step(step))
            for each, packed in zip(step.draft_passes, message.draft_passes, strict=True):
                check_shifts(each, packed)
            self.in_flight.append((step, message, named, written))
            self.steps.append(step)
        self.check_books()
        return step

    def commit(self):
        planned, message, _, _ = self.in_flight.popleft()
        rows = ResultRows(self.model.run(message))
        assert len(rows.token_ids) == planned.result_rows
        self.copy.observe(planned, Report(True, 0.1 * len(rows.chances) or 1, rows.chances))
        assert self.scheduler.commit(rows.token_ids, rows.drafts, rows.take) is planned
        pairs = list(zip(rows.token_ids, rows.logprobs, strict=True))
        for chunk in planned.chunks:
            client, scored = self.clients[chunk.sequence], len(chunk.scored)
            if not chunk.sequence.released:
                recalled = list(chain(*chunk.recalled))
                client.scores += [row[1] for row in recalled + pairs[:scored]]
                self.recalled_rows += len(recalled)
                client.answer = (client.answer + pairs[scored : scored + chunk.kept])[: client.count]
                if len(client.answer) == client.count and not chunk.sequence.unscored:
                    self.scheduler.release(chunk.sequence)
            del pairs[: scored + chunk.sampled]
        self.check_books()

    def turn(self):
        """As the driver does it."""
        self.give_masks()
        while self.plan():
            pass
        assert self.in_flight, "there is work, yet nothing can be planned"
        self.commit()

    def finish(self):
        while self.in_flight or self.scheduler.running or self.scheduler.waiting:
            self.turn()
        assert all(pool.available == pool.total for pool in (self.pool, self.window_pool, self.state_pool))
        assert not (self.windows.held or self.states.held), "a group still has a sequence that ended"
        assert not (self.speculator.proposals or self.ngrams.states or self.draft_model.states or self.copy.states)
        assert not (self.scheduler._cache.scores._recalled or self.scheduler._cache.scores._computed)
        assert not (self.tower._held or self.tower._queue or self.tower._short_of_rows)
        self.check_cache()
        for client in self.clients.values():
            count = len(client.answer) if client.cancelled else client.count
            given = client.weights, client.sequence.pictures.placements
            assert client.answer == lone_answer(client.prompt, count, client.seed, client.constrained, *given)
            if client.answer or not client.cancelled:
                assert client.scores == (lone_scores(client.prompt, *given) if client.scored else [])
        return self

    @property
    def prompt_rows(self):
        return sum(chunk.length for step in self.steps for chunk in step.prompts)

    @property
    def encoded_units(self):
        return sum(each.stages.stop == STAGES for step in self.steps for each in step.encodes)

    def check_books(self):
        if (store := self.tower.store).total:
            entries = store._entries.values()
            assert sorted(chain(store._free, *(each.rows for each in entries))) == list(range(1, store.total + 1))
            assert store.available == store.total - sum(len(each.rows) for each in entries if each.holders)
        pool = self.pool
        holders = self.check_holders(pool, [sequence.blocks for sequence in self.clients])
        if self.model.window:
            self.check_holders(self.window_pool, [held.blocks for held in self.windows.held.values()])
        if self.model.recurrent:
            self.check_holders(
                self.state_pool, [(held.slot, *held.saves.values()) for held in self.states.held.values()]
            )
        assert not any(sequence.blocks for sequence in self.scheduler._waiting)
        cached = set(pool._blocks.values())
        for _, _, named, written in self.in_flight:
            assert named <= holders.keys(), "freed while a step names it"
            assert all(holders[block] == 1 for block in written), "shared while written"
            assert not written & cached, "cached before it is written"

    def check_holders(self, pool, tables):
        holders = Counter(block for table in tables for block in table if block)
        assert sorted([*holders, *pool._free, *pool._evictable]) == list(range(1, pool.total + 1)), "leaked or twice"
        assert all(pool._holders[block] == count for block, count in holders.items())
        return holders

    def check_cache(self):
        """Whatever a prompt could find in the cache holds the KV of that prompt."""
        known = {root: (0, weights) for root, weights in self.roots.items()}  # each prefix's last KV, by its name
        # A name is given out after those before it.
        for key in sorted(self.pool._blocks, key=lambda key: (key[: len(ROOT)] not in self.roots, key)):
            name, tokens, block = key[: len(ROOT)], ints(key[len(ROOT) :]), self.pool._blocks[key]
            if name in known and len(tokens) == BLOCK_TOKENS:  # the answers check those with pictures
                last, weights = known[name]
                expected = list(accumulate(tokens, partial(kv_of, weights=weights), initial=last))[1:]
                assert self.model.kv[block].tolist() == expected, "the cache is poisoned"
                known[self.pool._names[block]] = expected[-1], weights
