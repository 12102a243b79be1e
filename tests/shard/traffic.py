"""Seeded steps that use everything a step can carry."""

import random

import numpy as np

from lockstep.proto.sampling import Sampling
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from tests.shard.harness import numbered

VOCAB_SIZE = 300


def table(sequence):
    """Scattered blocks that no other of 8 sequences has. Sequence 0 starts in the pool's last block."""
    return [64 - sequence - 8 * index for index in range(8)]


def mask_of(allowed):
    flags = np.zeros(-(-VOCAB_SIZE // 32) * 32, bool)
    flags[list(allowed)] = True
    return np.packbits(flags, bitorder="little").tobytes()


def random_chunks(seed, steps=12):
    """For each step, its chunks by sequence: prompts, scored prompts, decodes and drafts."""
    rng = random.Random(seed)
    samplings = [
        Sampling(
            seed=sequence,
            temperature=rng.choice([0.0, 0.8]),
            repetition_penalty=rng.choice([1.0, 1.3]),
            top_n=rng.choice([0, 0, 3]),
            logit_bias=tuple((token, 4.0) for token in rng.sample(range(VOCAB_SIZE), rng.choice([0, 0, 5]))),
        )
        for sequence in range(8)
    ]
    computed = [0] * 8
    for index in range(steps):
        chunks = {}
        for sequence in rng.sample(range(8), 8 if index == 0 else rng.randint(1, 8)):
            length = 24 if index == 0 else rng.choice([1, 1, 1, 3, 8] if index % 2 else [1])
            tokens = [rng.randrange(VOCAB_SIZE) for _ in range(length)]
            sampled = rng.choice([0, 1, 1, min(length, 3)])
            masks = [mask_of(rng.sample(range(VOCAB_SIZE), 9)) for _ in range(sampled * (rng.random() < 0.3))]
            targets = [rng.randrange(VOCAB_SIZE) for _ in range((length - sampled) * (rng.random() < 0.7))]
            start = computed[sequence]
            chunks[sequence] = SyntheticChunk(
                tokens, table(sequence), start, sampled, samplings[sequence], targets, b"".join(masks)
            )
            computed[sequence] += length
        yield chunks


def random_steps(seed):
    return numbered([build_step(list(chunks.values())) for chunks in random_chunks(seed)])


def generation(steps):
    """One sequence whose every token after the prompt is a placeholder, so that any change of order shows."""
    sampling = Sampling(seed=1, temperature=1.0)
    chunks = [SyntheticChunk([5, 6, 7], table(0), sampling=sampling)]
    chunks += [SyntheticChunk([-1], table(0), start=3 + index, sampling=sampling) for index in range(steps - 1)]
    return numbered([build_step([chunk]) for chunk in chunks])
