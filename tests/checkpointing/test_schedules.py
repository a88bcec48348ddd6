from tests.checkpointing import schedules


def test_random_schedules_agree_with_the_model(tmp_path):
    tally = schedules.run(tmp_path, range(40))
    assert min(tally[action] for action in ("roll_back", "crash", "wipe", "take_over")) >= 10
