from tests.checkpointing import chaos


def test_kills_pauses_exits_takeovers_and_damage_lose_no_commit(tmp_path):
    tally = chaos.run(tmp_path, rounds=7, seed=1, copies=3)
    assert tally["restores"] >= 4 and all(tally[kind] for kind in ("commits", *chaos.WEIGHTS))
