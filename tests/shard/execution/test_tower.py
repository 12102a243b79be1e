"""A tower's stages beside the decoder's steps: on a queued device, against bad steps, and inside the plan."""

from dataclasses import replace

import pytest

from lockstep.kernels.cpu.ops import CpuOps
from lockstep.proto.runtime.errors import StartupError
from lockstep.proto.settings import ModelSettings
from lockstep.shard import self_test
from lockstep.shard.execution.inputs import MalformedStep, Packer
from lockstep.shard.execution.synthetic import SyntheticChunk, build_step
from lockstep.shard.planning.images import STORE_ROW, TOWER_ROW, TOWER_WORKSPACE_ROW, step_tokens
from lockstep.shard.planning.planner import make_planner
from lockstep.shard.startup import describe
from tests.shard import harness
from tests.shard.card import Card
from tests.support.vision import FIRST_SPECIAL_ID, TILE, draw, encode, write_idefics3

STAGES = 6
ONE, TWO = (draw(TILE, TILE, name) for name in ("one", "two"))
FIRST, SECOND = range(1, 10), range(20, 11, -1)
TEXT = SyntheticChunk([7, 8, 9], [3])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("idefics3"))


def load(model, device=None, **settings):
    return harness.Loaded(harness.settings_for(ModelSettings(model_id="tiny", path=str(model), **settings)), device)


@pytest.fixture(scope="module")
def runner(model):
    return load(model).runner()


def asking_about(rows):
    return SyntheticChunk([*[FIRST_SPECIAL_ID] * 9, 50], [1], stored_rows=[*rows, 0])


def busy_steps():
    """A unit is dropped half way, and the next two share a step with each other and with chunks."""
    return [
        build_step([], encodes=[encode(TWO, FIRST, 0, 3)]),
        build_step([TEXT], encodes=[encode(ONE, FIRST, 0, 2)]),
        build_step([asking_about(FIRST)], encodes=[encode(ONE, FIRST, 2, STAGES), encode(TWO, SECOND, 0, 1)]),
        build_step([TEXT]),
        build_step([asking_about(SECOND)], encodes=[encode(TWO, SECOND, 1, STAGES)]),
    ]


def test_units_keep_their_bits_among_other_work_on_the_host_and_behind_a_queue(model, runner):
    one, two = (
        harness.bits(runner.run(build_step([asking_about(FIRST)], encodes=[encode(pixels, FIRST, 0, STAGES)])))
        for pixels in (ONE, TWO)
    )
    text, nothing = harness.bits(load(model, images=False).runner().run(build_step([TEXT]))), (b"",) * 4
    assert one != two
    assert [harness.bits(runner.run(step)) for step in busy_steps()] == [nothing, text, one, text, two]

    queued, steps = load(model, Card()).runner(), busy_steps()
    results = [each() for batch in (steps[:3], steps[3:]) for each in list(map(queued.launch, batch))]
    assert list(map(harness.bits, results)) == [nothing, text, one, text, two]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"first_stage": 2}, "no unit has stopped at stage 2"),
        ({"stop_stage": STAGES + 1}, "not among the tower's 6"),
        ({"stop_stage": 0}, "not among"),
        ({"height": TILE + 8}, "bytes are not"),
        ({"height": TILE // 2, "width": 2 * TILE}, "not whole squares"),
        ({"height": 2 * TILE, "pixels": 2 * ONE.tobytes()}, "not from 1 to 36 patches"),
        ({"height": 0, "pixels": b""}, "not from 1 to 36 patches"),
        ({"rows": bytes(4)}, "rows must have 9 entries"),
        ({"rows": b"\xff" * 36}, "rows must have 9 entries"),
        ({"adapter": 1}, "outside the pool"),
    ],
)
def test_a_malformed_unit_is_refused(runner, changes, complaint):
    unit = encode(ONE, FIRST, 0, STAGES)
    for name, value in changes.items():
        setattr(unit, name, value)
    with pytest.raises(MalformedStep, match=complaint):
        runner.run(build_step([], encodes=[encode(ONE, FIRST, 0, 1), unit]))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"stored_rows": [0, 1 << 20, 0]}, "outside the pool"),
        ({"lookaheads": [0, 0, 1]}, "beyond its chunk"),
        ({"lookaheads": [2, 0, 0]}, "further than a later one"),
        ({"shifts": [(0, 0, 0), (0, -2, 0), (0, 0, 0)]}, "shifted position"),
        ({"shifts": [(0, 0, 256)] * 3}, "shifted position"),
    ],
)
def test_a_token_that_would_read_out_of_bounds_is_refused(runner, changes, complaint):
    shape = replace(runner.shape, lookaheads=True, shifts=True)
    packer = Packer(shape, runner.capacity, runner.cache.slot_tokens.new_zeros(shape.input_words))
    with pytest.raises(MalformedStep, match=complaint):
        packer.pack(build_step([replace(TEXT, **changes), replace(TEXT, **changes)]))


def test_the_self_test_passes_a_sound_tower_and_stops_one_whose_stages_share_the_decoders_memory(model, monkeypatch):
    loaded = load(model, Card())
    queued = loaded.runner()
    self_test.run(loaded.planner, queued, None, CpuOps())
    residual = queued.tower.tower.residual.tokens.tensor
    run = queued.run
    monkeypatch.setattr(queued, "run", lambda *step, **options: (run(*step, **options), residual.mul_(1.5))[0])
    with pytest.raises(StartupError, match="the vision tower: cutting it into steps"):
        self_test.run(loaded.planner, queued, None, CpuOps())


def test_the_tower_is_in_the_plan_and_the_identity_unless_it_is_left_out(model):
    seeing, blind = load(model), load(model, images=False)
    assert set(seeing.planner.plan().rows) - set(blind.planner.plan().rows) == {
        TOWER_ROW,
        TOWER_WORKSPACE_ROW,
        STORE_ROW,
    }
    assert (seeing.capacity.tower_stages, blind.capacity.tower_stages, blind.capacity.stored_rows) == (STAGES, 0, 0)
    one, other = (describe(each.planner, each.device, each.weights, each.capacity).identity for each in (seeing, blind))
    assert {name for name in one if one[name] != other.get(name)} == {"weights", "tower"}


def test_the_towers_rows_are_not_planned_at_the_decoders_width(tmp_path):
    folder, wide = write_idefics3(tmp_path), {"intermediate_size": 1 << 16, "vision_config.image_size": 256}
    (folder / "preprocessor_config.json").write_text('{"max_image_size": {"longest_edge": 256}}')
    models = (
        ModelSettings(model_id="", path=str(folder), config_overrides=wide, images=each) for each in (True, False)
    )
    seeing, blind = (make_planner(harness.settings_for(each)).plan().rows["workspace"] for each in models)
    assert seeing < 1.01 * blind


def test_four_bits_leave_the_tower_eight(model):
    formats = {
        quantize: {each.format for each in load(model, quantize=quantize).planner.towers[0].projections}
        for quantize in ("int4", "int8", None)
    }
    assert formats["int4"] == formats["int8"] != formats[None]


def test_a_step_has_room_for_rows_that_see_each_other(runner):
    spec = runner.tower.tower.spec
    spec = replace(spec, processor=replace(spec.processor, bidirectional=True, max_rows=1120))
    assert step_tokens(spec, None, 512) > 1120 == step_tokens(spec, 1120, 512)
    with pytest.raises(StartupError, match=r"an image's 1120 tokens in one step.*--no-images"):
        step_tokens(spec, 1119, 512)


def test_tiles_that_are_not_the_towers_are_refused(tmp_path):
    folder = write_idefics3(tmp_path)
    (folder / "preprocessor_config.json").write_text('{"max_image_size": {"longest_edge": 32}}')
    with pytest.raises(StartupError, match=r"vision_config\.image_size .* the processor's tiles"):
        make_planner(harness.settings_for(folder))
