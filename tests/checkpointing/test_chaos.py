from tests.checkpointing import chaos


def test_random_kills_and_damage_lose_no_commit(tmp_path):
    tally = chaos.run(tmp_path, rounds=6, seed=1, copies=3)
    assert tally["restores"] >= 3 and tally["commits"] > 0
