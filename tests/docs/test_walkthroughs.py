"""Follows the tutorial and the recipes, with the scripts and commands that their pages show."""

import contextlib
import glob
import io
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest

from muster import checkpointing
from tests.helpers import MUSTER, ONE_DEVICE, ROOT, muster_here, until

SCRIPTS = {
    "tutorial": ["tutorial/train.py", "tutorial/weights.py"],
    "sizing": ["recipes/long_run.py"],
    "everyday": ["recipes/warm_start.py", "recipes/evaluate.py"],
    "watching": ["alert.py"],
    "testing": ["test_recovery.py"],
}


def blocks(page, language):
    text = (ROOT / "docs" / f"{page}.md").read_text()
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page):
    """The arguments of each `muster` command on the page."""
    lines = "".join(blocks(page, "sh")).splitlines()
    return [line.split()[1:] for line in lines if line.startswith("muster ")]


def muster(arguments):
    expanded = [path for word in arguments for path in sorted(glob.glob(word)) or [word]]
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = muster_here(*expanded)
    assert status == 0, output.getvalue()
    return output.getvalue()


@pytest.fixture
def python(tmp_path, monkeypatch, capsys):
    """Runs a script in this process, which saves importing JAX. Returns its output and globals."""
    monkeypatch.chdir(tmp_path)

    def run(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        names = runpy.run_path(str(ROOT / "examples" / script))
        return capsys.readouterr().out, names

    return run


@contextlib.contextmanager
def launched(arguments, log):
    with log.open("w") as output:
        job = subprocess.Popen(
            [*MUSTER, *arguments],
            env=os.environ | ONE_DEVICE,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    with job:
        try:
            yield job
        finally:
            job.kill()
            print(log.read_text(), file=sys.stderr)


def printed(log, pattern):
    return until(lambda: re.search(pattern, log.read_text(), re.DOTALL), timeout=120)


@pytest.mark.parametrize("page", SCRIPTS)
def test_a_page_shows_its_scripts_whole(page):
    for script in SCRIPTS[page]:
        assert (ROOT / "examples" / script).read_text() in blocks(page, "python")


def test_the_tutorial_and_the_rescue_of_its_dead_job(tmp_path, python):
    run, ls, run_with_restarts, stop = commands("tutorial")
    # Each process takes seconds to import JAX, so start only two, and no second spare job.
    run[run.index("-n") + 1] = run_with_restarts[run_with_restarts.index("-n") + 1] = "2"
    run_with_restarts[run_with_restarts.index("--restarts") + 1] = "1"
    shutil.copy(ROOT / "examples" / "tutorial" / "train.py", tmp_path)
    first, second = tmp_path / "first.log", tmp_path / "second.log"

    with launched(run, first) as job:
        printed(first, "step 20:")
        os.kill(int(printed(first, r"\[1\] my pid is (\d+)\n")[1]), signal.SIGKILL)
        assert job.wait(60) == 128 + signal.SIGKILL
    shutil.rmtree("local/host-1")
    listing = muster(ls)
    for command in commands("rescue"):
        muster(command)
    rescued = checkpointing.load("rescued")
    assert rescued.step >= 18
    assert (checkpointing.load("rescued.safetensors").state["w"] == rescued.state["w"]).all()

    with launched(run_with_restarts, second) as job:
        printed(second, rf"\[1\] restored step {rescued.step}, .*'peer': 24")
        printed(second, ": loss")
        os.kill(int(printed(second, r"\[1\] my pid is (\d+)\n")[1]), signal.SIGSTOP)
        printed(second, r"Restart 1 of 1.*: loss")
        answer = muster(stop)
        assert job.wait(60) == 143

    def general(text):
        """Without what varies: numbers, hosts, and where the freeze caught each process."""
        text = re.sub(
            r"process(es)? [\d, -]+ \(\S+\) (is|are)( stopped)? at .*", r"process\3", text
        )
        return re.sub(r"[\d.]*\d", "0", re.sub(" +", " ", text))

    seen = general("".join([first.read_text(), listing, second.read_text(), answer]))
    for line in "".join(blocks("tutorial", "text")).splitlines():
        assert general(line) in seen, line

    output, loaded = python("tutorial/weights.py")
    step, weights = loaded["restored"].step, loaded["restored"].state["w"]
    assert f"Step {step} is" in answer and output.startswith(f"step {step}: [")
    _, plain = python("tutorial/plain.py", "1")
    state = plain["state"]
    for following in range(1, step + 1):
        batch = np.random.default_rng(following).normal(size=(64, 12))
        state, loss = plain["train_step"](state, batch)
        loss.block_until_ready()
    np.testing.assert_allclose(weights, state["w"], atol=1e-4)


def test_a_long_run_is_evaluated_fine_tuned_and_branched(python):
    def head(directory, **which):
        return set(checkpointing.load(directory, **which).state["params"]["head"].flat)

    assert python("recipes/long_run.py")[0].startswith("Saving step 3000 held training up for ")
    scores = re.findall(r"step (\d+): score \1\n", python("recipes/evaluate.py")[0])
    assert scores[0] == "1000" and scores[-1] == "3000"

    assert "params.encoder" in muster(["ls", "checkpoints", "--step", "3000"])
    assert python("recipes/warm_start.py")[0] == "Fine-tuned from step 0 to step 2.\n"
    assert python("recipes/warm_start.py")[0] == "Fine-tuned from step 3 to step 2.\n"
    tuned = checkpointing.load("tuned").state
    encoder = tuned["model"]["encoder"]
    assert encoder.dtype.name == "bfloat16" and (encoder == 376).all()  # 3000 / 8, rounded.
    assert (tuned["head"] == 1 / 8).all()

    (export,) = commands("loop")
    muster(export)
    assert head("checkpoints") == {3000} and head("second-try") == {1000}
    with checkpointing.CheckpointManager("second-local", "second-try") as manager:
        assert manager.restore().step == 1000
