"""A drafter's passes on a real runner."""

from dataclasses import replace

import torch

from lockstep.proto.settings import SELF, ModelSettings
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from tests.shard.card import Card
from tests.shard.harness import LIMITS, Loaded, ids, settings_for
from tests.support.server import wait_until

PROMPT = list(range(3, 13))


def runner_with(drafter, model, device=None, **changes):
    draft = ModelSettings(model_id=drafter, path=str(model))
    return Loaded(
        settings_for(model, limits=replace(LIMITS, speculate=2), draft_model=draft, **changes), device
    ).runner()


def test_a_gpu_checks_the_drafts_of_the_passes_in_the_same_step(small_model):
    runner = runner_with("small", small_model, Card(), cuda_graphs=(1,))
    first, second = (-1 - index * runner.shape.sequences for index in (1, 2))
    step = build_step([SyntheticChunk([*PROMPT, first, second], [1], sampled_rows=3)])
    step.draft_passes.extend(
        map(build_step, ([SyntheticChunk(PROMPT, [1])], [SyntheticChunk([first], [1], len(PROMPT))]))
    )
    result = runner.run(step)
    drafts = [int.from_bytes(each, "little") for each in result.drafts]
    known = runner.run(build_step([SyntheticChunk([*PROMPT, *drafts], [2], sampled_rows=3)]))
    assert len(drafts) == 2 and (ids(result), result.logprobs) == (ids(known), known.logprobs)


def test_the_copys_logits_are_the_models_and_those_of_the_first_tokens_are_the_closest(small_model):
    runner = runner_with(SELF, small_model)
    wait_until(lambda: runner.chores, "the copy")
    step = build_step([SyntheticChunk(PROMPT, [1])])
    runner.run(step)
    hidden, errors = torch.randn(8, runner.model.config.hidden_size, generator=torch.Generator().manual_seed(0)), []
    for each in (runner, runner.drafter):
        rows = each.model._step(*each._views(8, 1, False))
        errors.append(
            each.model.blueprint.head(hidden, replace(rows, live=torch.tensor([8], dtype=torch.int32))).clone()
        )
    error = (errors[1] - errors[0]).abs() / errors[0].std()
    assert error[:, :32].mean() < 0.02 < error[:, -32:].mean() < 0.1
