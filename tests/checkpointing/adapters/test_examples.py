"""The examples of docs/from-orbax.md crash, and resume from RAM."""

import runpy
import sys

import pytest

from benchmarks import maxtext_loop
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("name", "total"), [("manager", 30), ("checkpointer", sum(range(30))), ("emergency", 30)]
)
def test_an_example_resumes(tmp_path, monkeypatch, capsys, name, total):
    script = str(ROOT / "examples" / f"orbax_{name}.py")
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path / "store"), str(tmp_path / "local")])

    def crash(step):
        if step == 13:  # Step 12 is committed.
            raise KeyboardInterrupt

    with seams.after_phase("wait", crash), pytest.raises(KeyboardInterrupt):
        runpy.run_path(script)
    runpy.run_path(script)
    assert capsys.readouterr().out == f"Started at step 13, and ended with {total}.0.\n"
    assert s.stored_steps(tmp_path) == [0, 20, 29]


def test_the_page_has_the_changes_that_the_maxtext_script_makes():
    page = (ROOT / "docs" / "from-orbax.md").read_text()
    for _, old, new in maxtext_loop.CHANGES:
        before, after = set(old.splitlines()), set(new.splitlines())
        assert all(f"\n-{line}\n" in page for line in before - after)
        assert all(f"\n+{line}\n" in page for line in after - before)
