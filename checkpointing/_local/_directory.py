"""A local directory: who is using it, and which runs it holds. See docs/format.md."""

import contextlib
import fcntl
import io
import os
import pathlib
import re
import time
import weakref

import msgspec

from muster.checkpointing._base import CheckpointError
from muster.checkpointing._history import Timeline
from muster.checkpointing._local import _files
from muster.runtime import _internal as _runtime

LIVE = "muster-live"
TIMELINE = "timeline.json"
FINISHED = "finished"  # Marks a run that needs nothing in this directory any more.
SLOT_FILE = re.compile(r"slot-(\d+)-(\d+)\.(own|copies|json|pending|free)")
LOOP_FILE = re.compile(r"loop-(\d+)\.(mark|journal|new)")

_RUN = re.compile(r"muster-run-([0-9a-f]{16})")
_DYING = 1.0  # Seconds for the processes of a job that was just killed to let go.


def local_path(directory: str | os.PathLike[str]) -> pathlib.Path:
    text = os.fspath(directory)
    if not text.strip() or "://" in text:
        raise ValueError(
            f"The local directory must be a path on this host, such as /dev/shm/run, not {text!r}."
        )
    return pathlib.Path(text).expanduser().absolute()


def run_path(directory: pathlib.Path, run: str) -> pathlib.Path:
    return directory / f"muster-run-{run}"


def split_run_path(folder: pathlib.Path) -> tuple[pathlib.Path, str]:
    return folder.parent, folder.name.removeprefix("muster-run-")


def runs_in(directory: pathlib.Path) -> list[str]:
    matches = (_RUN.fullmatch(path.name) for path in directory.iterdir() if not path.is_symlink())
    return sorted(match[1] for match in matches if match)


def run_files(directory: pathlib.Path, run: str) -> list[pathlib.Path]:
    """The files of a run that Muster wrote. Any others are the user's."""
    return _own_files(run_path(directory, run))


def _own_files(folder: pathlib.Path) -> list[pathlib.Path]:
    return [
        path
        for path in folder.iterdir()
        if SLOT_FILE.fullmatch(path.name)
        or LOOP_FILE.fullmatch(path.name)
        or path.name in (TIMELINE, f"{TIMELINE}.new", FINISHED)
    ]


def run_size(directory: pathlib.Path, run: str) -> int:
    return folder_size(run_path(directory, run))


def folder_size(folder: pathlib.Path) -> int:
    """What a run's files take. A data file has holes where its save shares another's pieces."""
    total = 0
    for path in _own_files(folder):
        with contextlib.suppress(FileNotFoundError):  # A live job may have renamed it.
            found = path.lstat()
            total += min(found.st_size, 512 * found.st_blocks)
    return total


def has_commits(directory: pathlib.Path, run: str) -> bool:
    return any(p.suffix == ".json" and p.name != TIMELINE for p in run_files(directory, run))


class TimelineRecord(msgspec.Struct):
    """A run's `timeline.json`."""

    timeline: Timeline
    store: str | None = None  # The path of its persistent directory.


def recorded_timeline(directory: pathlib.Path, run: str) -> TimelineRecord | None:
    with contextlib.suppress(CheckpointError):
        return _files.read_record(run_path(directory, run) / TIMELINE, TimelineRecord)
    return None


def remove_run(directory: pathlib.Path, run: str) -> None:
    # Whatever an interrupted removal leaves still has its mark, and no manifest without its data.
    for path in sorted(
        run_files(directory, run), key=lambda p: (p.name == FINISHED, p.suffix != ".json")
    ):
        path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        run_path(directory, run).rmdir()


def mark_finished(folder: pathlib.Path, is_finished: bool) -> None:
    if not is_finished:
        return (folder / FINISHED).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # The run then keeps its RAM.
        os.close(_files.open_private(folder / FINISHED, os.O_WRONLY | os.O_CREAT))


def is_finished(directory: pathlib.Path, run: str) -> bool:
    return (run_path(directory, run) / FINISHED).exists()


def live_jobs(directory: pathlib.Path) -> dict[pathlib.Path, bool]:
    """Each lease in the directory, and whether a live process holds it."""
    leases = {}
    for path in (directory / LIVE).glob("*.lease"):
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                leases[path] = False
            except BlockingIOError:
                leases[path] = True
    return leases


def live_runs(directory: pathlib.Path) -> set[str]:
    """The runs in use. While a job is still finding out which run it is, that is all of them."""
    names = set()
    for path, live in live_jobs(directory).items():
        with contextlib.suppress(FileNotFoundError):
            names |= {path.read_text()} if live else set()
    return set(runs_in(directory)) if "" in names else names


class Lease:
    """A locked file that says a process is using the directory. It ends when the process does."""

    def __init__(self, directory: pathlib.Path, job: str, process: int) -> None:
        self.directory, self._job = directory, job
        directory.mkdir(0o700, parents=True, exist_ok=True)
        self._path, self._run = directory / LIVE / f"{job}-{process}.lease", ""
        self._file = self._take()
        _leases.add(self)

    def _take(self) -> io.FileIO:
        scratch = self._path.with_suffix(".new")
        file = io.FileIO(_files.open_private(scratch, os.O_RDWR | os.O_CREAT), "r+")
        fcntl.flock(file, fcntl.LOCK_EX)
        scratch.rename(self._path)
        return file

    def mend(self) -> None:
        """Takes the lease again if its file has vanished."""
        with contextlib.suppress(OSError):
            if not (self._file.closed or self._path.exists()):
                old, self._file = self._file, self._take()
                old.close()
                self.name_run(self._run)

    def refuse_others(self) -> None:
        deadline = time.monotonic() + _DYING
        while True:
            found = live_jobs(self.directory)
            others = {p: live for p, live in found.items() if not p.name.startswith(self._job)}
            if not any(others.values()):
                break
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"{self.directory} is in use by another live job, or by a manager that was "
                    "not closed. Stop that one, or give this job its own directories."
                )
            time.sleep(0.05)
        for path in others:
            path.unlink(missing_ok=True)

    def sharers(self) -> list[int]:
        """The processes of this job that see the same directory."""
        leases = (self.directory / LIVE).glob(f"{self._job}-*.lease")
        return sorted(int(path.stem.rpartition("-")[2]) for path in leases)

    def name_run(self, run: str) -> None:
        self._run = run
        with contextlib.suppress(OSError):  # A full disk must not stop a restore.
            self._file.write(run.encode())

    def drop(self) -> None:
        self._file.close()

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()
        self.drop()


_leases: weakref.WeakSet[Lease] = weakref.WeakSet()


@_runtime.on("forked", "leases")
def _drop_leases() -> None:
    """A data loader that outlived a killed job would hold the lock, and refuse the next job."""
    for lease in _leases:
        lease.drop()
