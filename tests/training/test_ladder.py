"""The ladder, against a model of a run with seeded faults and restarts."""

import itertools
import random

import msgspec
import pytest

from muster.training import _ladder
from muster.training._ladder import Journal, Trouble

STEPS = 600


class Model:
    """A checkpoint is the list of batches that it was trained on."""

    def __init__(self, seed, is_bad, max_skips=1000):
        self.random, self.is_bad, self.max_skips = random.Random(seed), is_bad, max_skips
        self.journal, self.trained, self.kinds, self.turns = Journal(), [], [], 0
        self.on_hand = []

    def run(self):
        """Returns whether it has finished."""
        while (step := len(self.trained)) < STEPS:
            self.turns += 1
            assert self.turns < 20 * STEPS, "it spins"
            batch = self.journal.batch_of(step)
            if not self.is_bad(self.trained, batch):
                self.trained.append(batch)
                fallbacks = [n for n in self.on_hand if n % 100 == 0 and step - n < 200]
                self.on_hand = sorted({*fallbacks, *self.on_hand[-1:], step})
                continue
            kind, journal, _ = _ladder.decide(
                self.journal, Trouble(step, step, "bad"), self.on_hand or [-1], self.max_skips
            )
            assert journal.serial == self.journal.serial + 1
            self.journal = msgspec.json.decode(msgspec.json.encode(journal), type=Journal)
            self.kinds.append(kind)
            assert len(journal.skipped) <= self.max_skips
            if kind != "stop":
                del self.trained[journal.base + 1 :]
                self.on_hand = [n for n in self.on_hand if n <= journal.base]
            assert self.trained == [journal.batch_of(n) for n in range(len(self.trained))]
            if kind == "stop":
                return False
        return True


@pytest.mark.parametrize("seed", range(20))
def test_only_the_batches_that_are_always_bad_are_skipped(seed):
    dice = random.Random(seed)
    starts = dice.sample(range(0, STEPS, 20), dice.randrange(20))
    bad = {start + n for start in starts for n in range(dice.choice([1, 1, 2, 8]))}
    transient = set(dice.sample(range(STEPS), dice.randrange(200)))

    def is_bad(_, batch):
        once = batch in transient
        transient.discard(batch)
        return once or batch in bad

    model = Model(seed, is_bad)
    assert model.run() and set(model.journal.skipped) == bad
    assert model.trained == [b for b in range(STEPS + len(bad)) if b not in bad]


@pytest.mark.parametrize("seed", range(20))
def test_damage_that_shows_up_to_100_steps_later_is_undone(seed):
    dice = random.Random(seed)
    cause, delay = dice.randrange(1, 450), dice.randrange(1, 100)

    def is_bad(trained, _):
        return cause in trained[: max(0, len(trained) + 1 - delay)]

    model = Model(seed, is_bad)
    assert model.run() and cause not in model.trained
    assert model.kinds.count("go back") == 1 and len(model.journal.skipped) <= 200 + 9
    assert len(model.journal.skips) == 1


@pytest.mark.parametrize("step", [0, 1, 2, 99, 100, 350])
def test_a_step_that_no_batch_passes_stops_the_run_and_a_restart_skips_no_more(step):
    model = Model(0, lambda trained, _: len(trained) == step)
    assert not model.run() and len(model.trained) == step
    skipped, turns = model.journal.skipped, model.turns
    assert all(batch < max(model.trained, default=0) for batch in skipped)
    assert not model.run() and model.journal.skipped == skipped and model.turns == turns + 2
    model.is_bad = lambda *_: False
    assert model.run()


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("rate", [0.02, 0.3, 0.7, 0.95])
def test_faults_at_random_never_make_it_spin_or_skip_too_much(seed, rate):
    dice = random.Random(seed)
    model = Model(seed, lambda *_: dice.random() < rate, max_skips=dice.choice([0, 3, 150, 1000]))
    has_finished = model.run()
    assert has_finished == ("stop" not in model.kinds)
    assert not set(model.trained) & set(model.journal.skipped)


def test_faults_that_wander_among_the_steps_after_a_checkpoint_do_not_spin():
    journal, kinds = Journal(), []
    for step in itertools.islice(itertools.cycle([305, 303, 304]), 30):
        kind, journal, _ = _ladder.decide(journal, Trouble(step, step, "bad"), [200, 300], 1000)
        kinds.append(kind)
    assert [kind for kind in kinds if kind != "replay"][:2] == ["go back", "stop"]
