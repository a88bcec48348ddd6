"""How far a spare job runs ahead. `test_one_machine.py` has the restarts themselves."""

import re
import zipfile

import pytest

from tests.helpers import write_script

# On a cluster, a spare gets MUSTER_PROCESS_ID only when it takes over.
MARK = (
    "import os; when = 'late' if 'MUSTER_PROCESS_ID' in os.environ else 'early'; "
    "open(f\"{os.environ['MARKS']}/{when}\", 'a').write(__name__ + ' ')\n"
)
CLUSTER = ["--rendezvous", "job", "--address", "127.0.0.1"]


@pytest.fixture
def ahead(tmp_path, monkeypatch, cli):
    """Returns the modules that a spare runs before it takes over, and those after.

    A host of a cluster starts a spare while it waits for the first attempt.
    """
    libraries = tmp_path / "installed"
    libraries.mkdir()
    for name in ("installed/chex", "installed/einops", "installed/own", "tqdm"):
        (tmp_path / f"{name}.py").write_text(MARK)
    marks = tmp_path / "early", tmp_path / "late"
    for path in marks:
        path.touch()
    monkeypatch.chdir(tmp_path)

    def ahead(*arguments):
        result = cli("run", *CLUSTER, *arguments, MARKS=str(tmp_path), PYTHONPATH=str(libraries))
        assert (result.returncode, result.stderr) == (0, "")
        return tuple(path.read_text().split() for path in marks)

    return ahead


@pytest.mark.parametrize(
    ("opening", "early", "late"),
    [
        ("'Doc.'\nfrom __future__ import annotations\nimport chex", ["chex"], []),
        ("import sys, chex\nfrom einops import *", ["chex", "einops"], []),
        ("import chex, os\nos.environ['X'] = '1'\nimport einops", ["chex"], ["einops"]),
        ("import chex\nimport own\nimport einops", ["chex"], ["own", "einops"]),
        ("import chex, own", [], ["chex", "own"]),
        ("import tqdm\nimport chex", [], ["tqdm", "chex"]),  # The user's own, beside the script.
        ("if True:\n    import chex", [], ["chex"]),
    ],
)
def test_only_opening_imports_of_libraries_run_early(tmp_path, ahead, opening, early, late):
    script = write_script(tmp_path, f"{opening}\n{MARK}")
    assert ahead(script) == (early, [*late, "__main__"])


@pytest.mark.parametrize(("module", "file"), [("p.train", "train.py"), ("p", "__main__.py")])
@pytest.mark.parametrize(
    ("package", "early"),
    [(None, ["einops"]), ("import chex", ["chex", "einops"]), ("import chex\nx = 1", ["chex"])],
)
def test_a_modules_packages_come_first(tmp_path, ahead, module, file, package, early):
    (tmp_path / "p").mkdir()
    (tmp_path / "p" / file).write_text(f"import einops\n{MARK}")
    if package:
        (tmp_path / "p" / "__init__.py").write_text(package)
    before, after = ahead("-m", module)
    assert before == early and (before + after)[-2:] == ["einops", "__main__"]


@pytest.mark.parametrize("arguments", [["script.py"], ["-m", "script"]])
def test_a_spares_workers_find_the_scripts_own_classes(tmp_path, ahead, arguments):
    write_script(
        tmp_path,
        """
        import multiprocessing, chex

        class Batch:
            pass

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                assert isinstance(pool.apply_async(Batch).get(30), Batch)
        """,
    )
    assert ahead(*arguments)[0] == ["chex"]


def test_a_zip_application_that_executes_itself_again(tmp_path, ahead):
    with zipfile.ZipFile(tmp_path / "app.pyz", "w") as archive:
        again = "os.execve(sys.executable, sys.orig_argv, os.environ | {'AGAIN': ''})"
        archive.writestr("__main__.py", f"{MARK}import sys\n'AGAIN' in os.environ or {again}")
    assert ahead("app.pyz") == ([], ["__main__", "__main__"])


def test_a_spare_that_fails_while_its_host_waits_is_shown_and_does_not_take_over(tmp_path, cli):
    (tmp_path / "chex.py").write_text(
        "import os\nif 'MUSTER_PROCESS_ID' not in os.environ:\n    import os.absent"
    )
    (tmp_path / "own").mkdir()
    script = write_script(tmp_path / "own", "import chex\nprint('trained')")
    # The job waits three host timeouts for a second host, and by then the spare has failed.
    flags = ["--hosts", "1:2", "--host-timeout", "1", "--address", "127.0.0.1"]
    result = cli("run", "--rendezvous", tmp_path / "job", *flags, script, PYTHONPATH=str(tmp_path))
    *_, error, last = result.stdout.splitlines()
    assert error.startswith("[0] ModuleNotFoundError: No module named 'os.absent'")
    assert (result.returncode, last) == (0, "[0] trained")
    assert "the spare job has ended. This host starts afresh." in result.stderr


# The first attempt saves, waits until any spare has come to rest, and prints how far that got.
TRAINER = """
    import os, pathlib, sys, time
    import jax, psutil
    from muster import checkpointing, runtime

    attempt, root = os.environ["MUSTER_RESTART_COUNT"], pathlib.Path(__file__).parent
    back_end, last_call, *calls = sys.argv[1:]
    jax.default_backend = lambda: back_end

    def note(call):
        with open(root / f"calls-{attempt}", "a") as calls:
            print(call, file=calls)

    def calls_of_spare():
        return (root / "calls-1").read_text().split() if (root / "calls-1").exists() else []

    def at_rest(process):
        before = process.cpu_times()
        time.sleep(0.3)
        return process.cpu_times() == before and process.status() == psutil.STATUS_SLEEPING

    for call in calls:
        note(call)
        {"initialize": runtime.initialize, "devices": jax.devices}[call]()
    note("manager")
    with checkpointing.CheckpointManager(root / f"local-{attempt}") as manager:
        note("save")
        manager.save(0, {"x": 0})
    if attempt == "0":
        deadline = time.monotonic() + 60
        while last_call and last_call not in calls_of_spare() and time.monotonic() < deadline:
            time.sleep(0.02)
        time.sleep(0.6 * (not last_call))  # The launcher looks for a save four times a second.
        siblings = set(psutil.Process().parent().children()) - {psutil.Process()}
        living = [other for other in siblings if other.status() != psutil.STATUS_ZOMBIE]
        spares = [other for other in living if __file__ in other.cmdline()]
        while not all(map(at_rest, spares)) and time.monotonic() < deadline:
            pass
        print("ran:", len(spares), *calls_of_spare())
        sys.exit(len(spares))
    print("ran:", *calls_of_spare())
    """


@pytest.mark.parametrize(
    ("back_end", "calls", "early"),
    [
        ("cpu", ["initialize"], ["initialize", "manager"]),
        ("gpu", ["initialize", "devices"], ["initialize"]),
        ("gpu", ["devices", "initialize"], []),
        ("gpu", [], []),
    ],
)
def test_a_spare_stops_short_of_the_manager_and_of_accelerators_that_are_in_use(
    tmp_path, cli, back_end, calls, early
):
    """`early` has the calls that a spare begins. It is held inside the last of them."""
    script = write_script(tmp_path, TRAINER)
    arguments = [back_end, early[-1] if early else "", *calls]
    result = cli("run", "--restarts", "1", "--spare", "setup", script, *arguments)
    before, *after = map(str.split, re.findall("ran: (.*)", result.stdout))
    assert (result.returncode, before) == (0, ["1", *early] if early else ["0"])
    assert after == [[*calls, "manager", "save"]] * bool(early)
