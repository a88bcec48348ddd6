"""Runs a script as `python` would, holds it if it is a spare, and reports to the launcher.

A failed process does not exit: it waits in JAX's shutdown barrier for peers that may be stuck in
a collective. So the launcher is told the moment that the script fails.

This file is run by path and imports no JAX, so that scripts can configure it first.
"""

import ast
import builtins
import contextlib
import fcntl
import importlib.machinery
import importlib.util
import json
import os
import pathlib
import runpy
import select
import sys
import termios
import types
from collections.abc import Iterator

_MODULE = "_muster_bootstrap"  # The name under which `runtime/_link.py` finds this module.
_IMPORTS = 1  # `Point.IMPORTS`, which cannot be imported without JAX.
_PAGE = 4096  # The size of the progress page. The variables that come with the release follow it.

# A spare may import these early, since that cannot disturb the running job.
_LIBRARIES = sys.stdlib_module_names | {
    *("absl", "chex", "einops", "equinox", "etils", "flax", "grain", "haiku", "jax"),
    *("jaxtyping", "ml_collections", "ml_dtypes", "muster", "numpy", "optax", "orbax", "scipy"),
    *("tensorstore", "tqdm", "typing_extensions"),
}


class LauncherLink:
    """A process's link to its launcher: two pipes, and a file that holds its progress page."""

    def __init__(
        self, index: int, reports: int, gate: int, page: int, held_at: int, is_watched: int
    ) -> None:
        self._index, self._gate, self._pid = index, gate, os.getpid()
        self.reports, self.page, self.is_watched = reports, page, is_watched
        self.held_at, self.invited = held_at, False
        self.crash: BaseException | None = None

    def report(self, kind: str, value: object = 0) -> None:
        if os.getpid() == self._pid:  # A forked child has no part in the job.
            os.write(self.reports, f"{self._index} {kind} {json.dumps(value)}\n".encode())

    def reach(self, point: int) -> None:
        if 0 < self.held_at <= point:
            self.report("held")
            gate = select.poll()  # Polling reads nothing, so one byte releases every process.
            gate.register(self._gate, select.POLLIN)
            if not gate.poll()[0][1] & select.POLLIN:  # The launcher has died.
                os._exit(1)
            # Across hosts, a spare learns its place in the job only now.
            os.environ.update(json.loads(os.pread(self.page, _PAGE, _PAGE) or "{}"))
            self.held_at = 0

    def invite(self, furthest: int) -> None:
        self.invited = True
        self.report("invites", furthest)


def _import_libraries(path: str) -> bool:
    """Runs a file's opening imports of libraries, and returns whether it has nothing else.

    Any other statement, or any other module, may set the variables that later imports read.
    """
    for statement in ast.parse(pathlib.Path(path).read_bytes(), path).body:
        match statement:
            case ast.Expr(ast.Constant()):
                continue
            case ast.Import(names) if all(_is_library(alias.name) for alias in names):
                pass
            case ast.ImportFrom(str(module), level=0) if _is_library(module):
                pass
            case _:
                return False
        exec(compile(ast.Module([statement], []), path, "exec"), {})
    return True


def _is_library(module: str) -> bool:
    top = module.partition(".")[0]
    beside_script = importlib.machinery.PathFinder.find_spec(top, sys.path[:1])
    return top in _LIBRARIES and not (beside_script and beside_script.origin)


def _files_of(module: str) -> Iterator[str]:
    """The sources that `python -m module` runs, in order, found without running any."""
    top, *rest = [*module.split("."), "__main__"]
    spec = importlib.util.find_spec(top)
    for name in [*rest, ""]:
        if not spec or (spec.origin and not spec.origin.endswith(".py")):
            return
        if spec.origin:
            yield spec.origin
        places = list(spec.submodule_search_locations or ())
        spec = importlib.machinery.PathFinder.find_spec(name, places)


def _run(arguments: list[str], launcher: LauncherLink) -> None:
    as_module = arguments[0] == "-m"
    sys.argv = arguments[1:] if as_module else arguments
    target = sys.argv[0]
    sys.path.insert(0, os.getcwd() if as_module else os.path.dirname(os.path.realpath(target)))
    is_source = not as_module and target.endswith(".py")
    # Before any import, since some modules, such as multiprocessing, keep a reference to it.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, **({"__file__": target} if is_source else {}))
    if launcher.held_at == _IMPORTS:
        if as_module or is_source:
            all(map(_import_libraries, _files_of(target) if as_module else [target]))
        launcher.reach(_IMPORTS)
        importlib.invalidate_caches()
    if as_module:
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]  # What `python -m` calls.
    elif is_source:
        exec(compile(pathlib.Path(target).read_bytes(), target, "exec"), vars(main))
    else:
        runpy.run_path(target, run_name="__main__")


def _main(arguments: list[str], launcher: LauncherLink) -> None:
    status = 0
    try:
        _run(arguments, launcher)
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
        if not isinstance(request.code, int | None):
            print(request.code, file=sys.stderr)
    except BaseException as error:
        status = 130 if isinstance(error, KeyboardInterrupt) else 1
        launcher.crash = error
        with contextlib.suppress(Exception):
            launcher.report("raises", f"{type(error).__name__}: {error}".removesuffix(": ")[:300])
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
    if status % 256:
        launcher.report("ends", status % 256)
    sys.exit(status)


if __name__ == "__main__":
    sys.modules[_MODULE] = sys.modules[__name__]
    if os.isatty(0):  # Only the shell's foreground job may read from its controlling terminal.
        with contextlib.suppress(OSError):
            fcntl.ioctl(0, termios.TIOCNOTTY)
    launcher = LauncherLink(*map(int, sys.argv[1:7]))
    _main(sys.argv[7:], launcher)
