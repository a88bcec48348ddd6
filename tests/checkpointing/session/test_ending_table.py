"""The decision on how a manager ends, for every input."""

import itertools
import math

import pytest

from muster.checkpointing._session import Situation, decide_ending

TIMEOUT, STORE_TIMEOUT, STALL = 300, 900, 30
FOR_EVER = math.inf

# The first row that matches counts. Its columns are the fields of `Situation`: has a store, has
# peers, is signalled, has a stop step, has gone bad, is needed. A dot matches both values.
TABLE = [
    ("exit", "y.....", ("last upload", 0, FOR_EVER, True)),
    ("exit", "n.....", ("last upload", 0, FOR_EVER, False)),
    ("close", "yyyn..", ("last upload", 0, FOR_EVER, False)),
    ("close", "......", ("flush", 0, FOR_EVER, False)),
    ("close in error", "yyyn..", ("last upload", 2, FOR_EVER, False)),
    ("close in error", "......", ("flush", 0, FOR_EVER, False)),
    ("error", "y.yy..", ("last upload", STALL, TIMEOUT, True)),
    ("error", "y.yn..", ("last upload", 2, TIMEOUT, True)),
    ("error", "..nynn", ("abandon", STALL, 8, False)),
    ("error", "..nnnn", ("abandon", 2, 8, False)),
    ("error", "y.ny..", ("last upload", STALL, STORE_TIMEOUT, True)),
    ("error", "y.nn..", ("last upload", 2, STORE_TIMEOUT, True)),
    ("error", "n.yy..", ("abandon", STALL, 8, True)),
    ("error", "n.yn..", ("abandon", 2, 8, True)),
    ("error", "n.ny..", ("abandon", STALL, 8, False)),
    ("error", "n.nn..", ("abandon", 2, 8, False)),
]


@pytest.mark.parametrize("cause", dict.fromkeys(row[0] for row in TABLE))
def test_every_situation_has_its_ending(cause):
    for facts in itertools.product("yn", repeat=len(Situation._fields) - 2):
        expected = next(
            ending
            for own, pattern, ending in TABLE
            if own == cause and all(p in (".", f) for p, f in zip(pattern, facts, strict=True))
        )
        now = Situation(cause, *(fact == "y" for fact in facts))
        assert decide_ending(now, TIMEOUT, STORE_TIMEOUT, STALL) == expected, now
        assert decide_ending(now._replace(hands_over=True)) == ("hand over", 0, FOR_EVER, True)
