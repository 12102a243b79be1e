from lockstep.router.scheduling.speculator import DraftSource, Proposal
from tests.router.engine.doubles import VOCAB_SIZE, lone_answer
from tests.router.scheduling.simulation import Simulation

PROMPT = [0, 1, 2]
TEXT = PROMPT + [token for token, _ in lone_answer(PROMPT, 41, seed=0)]


class Scripted(DraftSource):
    """Knows the answer, and is off by `error` in every draft."""

    name = "scripted"

    def __init__(self, rate, error):
        self.rate, self.error, self.kept, self.states = rate, error, [], {}

    def propose(self, sequence, limit, spare_rows, running):
        draft = [(token + self.error) % VOCAB_SIZE for token in TEXT[len(sequence.tokens) :][:limit]]
        return Proposal(self, len(draft), self.rate, draft)

    def learn(self, chunk):
        self.kept.append(chunk.kept)


def run(*sources):
    simulation = Simulation(speculate=3, free_rows=8)
    simulation.speculator.sources = sources
    simulation.add(PROMPT, 41)
    while simulation.plan():
        simulation.commit()
    simulation.finish()


def test_the_source_with_the_best_rate_drafts_and_it_alone_learns():
    wrong, right = Scripted(2, error=1), Scripted(3, error=0)
    run(wrong, right)
    assert (wrong.kept, right.kept) == ([], [4] * 10)


def test_a_source_that_is_always_wrong_changes_no_answer():
    wrong, right = Scripted(3, error=1), Scripted(2, error=0)
    run(wrong, right)
    assert (wrong.kept, right.kept) == ([1] * 40, [])
