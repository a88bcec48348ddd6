"""What launchers store and send. Times are on `time.time`, and are only ever shown."""

import dataclasses
import hmac
import random
from typing import Literal, TypeVar

import msgspec

from muster.runtime._internal import Notice

FORMAT = 1
SIGNATURE = 64  # Bytes.

PREEMPTED = 143  # The status of a job that is to be started again, as after a SIGTERM.

# A lost host makes the others fail, and so on down the list.
CauseKind = Literal[
    "drained",
    "requested",
    "grow",
    "lost",
    "hang",
    "killed",
    "exited",
    "raised",
    "cut off",
    "failed",
]
CheckState = Literal["passed", "due", "running", "failed"]  # Of `--check`.

_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    least: int
    most: int
    processes: int = 1  # On each host.
    script: str = ""
    arguments: tuple[str, ...] = ()  # Of the script, but for those of this host alone.
    restarts: int = 0
    patience: float = 1800.0  # Seconds for which attempts may fail without a new step.
    grow: bool = False
    alone: bool = False  # The whole job is on this machine, with no rendezvous.
    timeout: float = 3.0  # Seconds of silence after which a host is given up.
    tpu_slice: str = ""
    stall: float = 600.0  # The least seconds without a new step that count as a stall.
    launch: str = ""  # The scheduler's name for this launch of the job, if it has one.

    @property
    def shape(self) -> str:
        """What all launchers of a job must agree on."""
        hosts = f"{self.least}:{self.most}" if self.least < self.most else self.most
        flags = f"--hosts {hosts} -n {self.processes} --host-timeout {self.timeout:g}"
        return f"{flags} {self.script}{self.tpu_slice and ' on the TPU slice '}{self.tpu_slice}"

    @property
    def crowd_timeout(self) -> float:
        """`timeout`, for when all launchers report to one leader, four times in this time each.

        So the leader gets no more than about 4,000 a second, however large the job.
        """
        return max(self.timeout, self.most / 1000)

    @property
    def lease(self) -> float:
        """Seconds without a new beacon after which those outside an attempt take it for dead."""
        return 2 * self.timeout + 3

    @property
    def fence(self) -> float:
        """Seconds without a new beacon after which an attempt stops, if others may replace it."""
        return self.lease - 1

    def jitter(self) -> float:
        """Seconds that keep the launchers of a large job from all writing at once."""
        return random.uniform(0, min(self.most / 100, 10))


class _Record(msgspec.Struct, frozen=True, omit_defaults=True):
    pass


class Host(_Record, frozen=True):
    """One launcher."""

    id: str
    name: str  # Empty in a job on one machine, where no host is ever named or blamed.
    address: str
    port: int


class Cause(_Record, frozen=True):
    """Why an attempt has ended."""

    kind: CauseKind
    text: str
    began: float
    noticed: float
    status: int = 1
    seat: int | None = None  # The host that is to blame.
    host: str | None = None  # Its name.


class Gauges(_Record, frozen=True):
    """What one host's processes know of the run, for the metrics."""

    local: tuple[int, float] | None = None  # The newest step in each tier, and when it was saved.
    stored: tuple[int, float] | None = None
    skipped: int = 0
    saving: float = 0  # Seconds of this attempt.
    healing: float = 0
    ram: int = 0


class Marks(_Record, frozen=True):
    """When an attempt reached each stage on one host, and at which step."""

    restoring: float | None = None
    restored: float | None = None
    restored_step: int | None = None
    stepped: float | None = None  # Its first step.
    caught_up: float | None = None  # Its first step past those of the attempts before.
    progressed: float | None = None  # Its latest step.
    step: int | None = None
    compiling_first: float = 0  # Seconds, before the restore and from then until it caught up.
    compiling_later: float = 0
    gauges: Gauges = Gauges()


class Event(_Record, frozen=True):
    """Something that an operator may want to know. docs/watching.md lists the kinds."""

    event: str
    time: float
    message: str
    step: int | None = None
    host: str | None = None
    process: int | None = None
    cause: CauseKind | None = None  # Of a restart.
    job: str = ""


class LogEntry(_Record, frozen=True):
    """The head of an entry of the log. Each is written once, and ends the one before it."""

    format: int
    job: str
    index: int
    kind: Literal["open", "attempt", "end"]
    time: float
    shape: str
    leader: Host
    launch: str = ""
    text: str = ""  # What every launcher prints.
    attempt: int = -1
    restarts: int = 0
    size: int = 0  # Hosts.
    outsiders: int = 0  # Standbys and absent hosts.
    coordinator: str = ""
    reached: int | None = None  # The highest step of the attempts before.
    status: int = 0
    upload: bool = False  # The attempt does not train. It puts the newest step into the store.
    generation: int = 0  # How often a restart with new code has been asked for.

    @property
    def preempted(self) -> bool:
        """Whether the job has ended, and is meant to go on when it is started again."""
        # In older logs it has status 0, but unlike a finished job it has a text.
        return self.kind == "end" and (
            self.status == PREEMPTED or bool(self.text and not self.status)
        )


class Streak(_Record, frozen=True):
    """Failures in a row with no new step between them."""

    step: int | None
    causes: tuple[Cause, ...]  # The first, and the last two.
    count: int = 0
    seconds: float = 0  # That the attempts after the first failure took, with the pauses.
    restored: int | None = None  # The step from which the last of those went on.
    blameless: bool = False  # The failures went on without the host that was blamed for them.


class Sequel(_Record, frozen=True):
    """What follows an upload."""

    status: int | None  # That of the job's end. With None, it trains on.
    text: str
    seats: tuple[Host, ...] = ()  # Of the last attempt that trained.
    tries: int = 0


class Details(_Record, frozen=True):
    """The rest of an entry. It grows with the job, so only leaders read it."""

    members: tuple[Host, ...] = ()  # By seat. An opening has those of the directory's last job.
    standbys: tuple[Host, ...] = ()  # As this attempt formed.
    absent: tuple[str, ...] = ()  # Hosts of the job that were out of reach then.
    cause: Cause | None = None  # These two are about the attempt before.
    marks: Marks = Marks()
    first_cause: Cause | None = None
    streak: Streak | None = None
    strikes: tuple[tuple[str, float], ...] = ()  # Who was blamed, and when.
    aside: tuple[str, ...] = ()
    stepped: bool = False  # Whether any attempt has made a step.
    sequel: Sequel | None = None
    arguments: bytes = b""  # The script's, encrypted. They tell a stranger how its own differ.


class Beacon(_Record, frozen=True):
    """What a leader writes again and again, to show that it lives."""

    host: Host
    time: float
    gathering: bool
    marks: Marks = Marks()
    standbys: tuple[Host, ...] = ()
    waiting: str = ""


class Seat(_Record, frozen=True):
    number: int
    neighbours: tuple[tuple[int, Host], ...]


class Beat(_Record, frozen=True, tag="Beat"):
    """Between the neighbours in an attempt."""

    notice: Notice = Notice.NONE


class Outcome(_Record, frozen=True):
    """How a host's processes stand in an attempt."""

    done: bool = False  # All have exited with 0, or are parked.
    parked: bool = False  # They have handed over, and wait to be killed.
    stopped: bool = False  # They were told to stop, so the job has not finished.
    holds: bool = False  # This host's RAM may have a step that the store lacks.
    evacuated: bool = False  # Hosts that stay have all of that too.
    cause: Cause | None = None
    error: int = 0  # A digest of what its own processes have raised, if they have.
    on_trial: bool = False  # A batch that has failed before was being tried again.
    diverged: bool = False


class HostReport(_Record, frozen=True, tag="Report"):
    """To the leader, from a launcher that is not just running its processes."""

    state: Literal["running", "stopping", "ready"]
    port: int  # Reserved, in case this host is to run the next coordinator.
    hears: bool  # Packets get through in the other direction, too.
    notice: Notice = Notice.NONE
    notices: dict[int, Notice] = {}  # Of some other seats, which may be gone by now.
    check: CheckState = "passed"
    check_output: str = ""
    outcome: Outcome = Outcome()
    marks: Marks = Marks()


class Lead(_Record, frozen=True, tag="Lead"):
    """From a leader, or from a launcher that has taken over from a silent one."""

    rank: int
    gathering: bool  # The attempt is over: stop the processes.
    asking: bool = False  # It wants a report now.
    waiting: bool = False  # No entry comes soon, so a host that is leaving need not stay for it.
    notices: dict[int, Notice] = {}
    under_way: bool = False  # The job has saved, and a spare may run its set-up.
    order: Literal["leave", "check", None] = None


class EntryNews(_Record, frozen=True, tag="News"):
    entry: LogEntry
    seat: Seat | None


LauncherMessage = Beat | HostReport | Lead | EntryNews


class Envelope(_Record, frozen=True):
    job: str
    index: int  # The latest entry that the sender knows.
    sender: Host
    message: LauncherMessage


def seal(key: bytes, record: _Record) -> bytes:
    """JSON, after a signature that only holders of the key can make."""
    data = msgspec.json.encode(record)
    return _signature(key, data) + data


def unseal(key: bytes | None, sealed: bytes, kind: type[_T]) -> _T | None:
    """None for anything that the key has not signed. Without a key, nothing is checked."""
    signature, data = sealed[:SIGNATURE], sealed[SIGNATURE:].rstrip()
    if key is not None and not hmac.compare_digest(signature, _signature(key, data)):
        return None
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _signature(key: bytes, data: bytes) -> bytes:
    return hmac.new(key, data, "sha256").hexdigest().encode()
