from lockstep.router.engine.pace import Pace


def test_the_chunk_beside_streams_follows_the_measured_speed():
    pace = Pace("cpu", 450, free_rows=12, step_timeout_s=120)
    assert pace.budget.beside_streams == 224
    assert pace.budget.alone > 8192
    pace.observe(224, 1.0)
    assert pace.budget.beside_streams == 112
    pace.observe(3, 1.0)  # too small to say anything
    assert pace.budget.beside_streams == 112
    assert Pace("cuda", 40_000, free_rows=128, step_timeout_s=120).budget.beside_streams == 2000


def test_no_step_of_a_slow_model_is_planned_to_miss_its_deadline():
    assert Pace("cpu", 4, free_rows=12, step_timeout_s=120).budget.alone <= 120


def test_the_next_step_is_planned_at_once_late_or_not_ahead_at_all():
    cpu, gpu = Pace("cpu", 450, free_rows=12, step_timeout_s=120), Pace("cuda", 40_000, 128, 120)
    assert cpu.look_ahead_after(8, arrivals_likely=False) == 0
    assert 0 < cpu.look_ahead_after(8, arrivals_likely=True) < 12 / 450
    assert cpu.look_ahead_after(224, arrivals_likely=True) is None
    assert gpu.look_ahead_after(256, arrivals_likely=True) == 0
