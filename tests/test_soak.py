from benchmarks.soak import run_soak_test


def test_random_empty_and_longest_actions_stay_in_bounds(tiny_model):
    assert [
        step_count for step_count, _ in run_soak_test(tiny_model, 4096, env_count=128, report_count=2)
    ] == [2048, 4096]
