"""How far a spare job runs ahead. tests/cli/test_run.py has the restarts themselves."""

import zipfile

import pytest

from muster.launcher import _internal as _launcher
from muster.runtime._spare import Point
from tests.helpers import ONE_DEVICE, write_script

MARK = "import os; open(os.environ['MARKS'], 'a').write(__name__ + ' ')\n"


def job(arguments, held_at=None, lines=None, **environment):
    output = (lambda _, line: lines.append(line)) if lines is not None else print
    return _launcher.LocalJob(
        [*map(str, arguments)], 1, output, ONE_DEVICE | environment, held_at=held_at
    )


@pytest.fixture
def ahead(tmp_path, monkeypatch):
    """Returns the modules that a spare runs before its release, and those after it."""
    libraries = tmp_path / "installed"
    libraries.mkdir()
    for name in ("installed/chex", "installed/einops", "installed/own", "tqdm"):
        (tmp_path / f"{name}.py").write_text(MARK)
    marks = tmp_path / "marks"
    marks.touch()
    monkeypatch.chdir(tmp_path)

    def ahead(*arguments):
        with job(arguments, Point.IMPORTS, MARKS=str(marks), PYTHONPATH=str(libraries)) as spare:
            assert spare.wait_until_held(60)
            early = marks.read_text().split()
            assert spare.release() and spare.wait(60) is None
        return early, marks.read_text().split()[len(early) :]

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


def test_a_spare_keeps_its_lines_and_one_that_has_failed_is_not_released(tmp_path):
    lines = []
    script = write_script(tmp_path, "import os.absent")
    with job([script], Point.IMPORTS, lines) as spare:
        assert not spare.wait_until_held(60) and not lines
        assert not spare.release()
    assert lines[-1].startswith("ModuleNotFoundError: No module named 'os.absent'")


TRAINER = """
    import os, sys, jax
    from muster import checkpointing, runtime

    jax.default_backend = lambda: sys.argv[1]
    for call in sys.argv[2:]:
        {"initialize": runtime.initialize, "devices": jax.devices}[call]()
        open(f"{__file__}.{call}", "w").close()
    with checkpointing.CheckpointManager(f"{__file__}.local") as manager:
        manager.save(0, {"x": 0})
    """


@pytest.mark.parametrize(
    ("arguments", "furthest"),
    [
        (["cpu"], Point.MANAGER),
        (["gpu", "initialize", "devices"], Point.INITIALIZE),
        (["gpu", "devices", "initialize"], None),
        (["gpu"], None),
    ],
)
def test_a_spare_is_never_let_at_accelerators_that_are_in_use(tmp_path, arguments, furthest):
    with job([write_script(tmp_path, TRAINER), *arguments]) as running:
        assert running.wait_until_under_way(60) == furthest
        assert running.wait(60) is None


@pytest.mark.parametrize(
    ("point", "done"), [(Point.INITIALIZE, set()), (Point.MANAGER, {".initialize"})]
)
def test_a_spare_stops_short_of_the_call_that_holds_it(tmp_path, point, done):
    with job([write_script(tmp_path, TRAINER), "cpu", "initialize"], point) as spare:
        assert spare.wait_until_held(60)
        assert {path.suffix for path in tmp_path.glob("script.py.*")} == done
        assert spare.release() and spare.wait(60) is None
    assert (tmp_path / "script.py.local").is_dir()
