"""What launchers store and send, and how they name a launch. All of it is pure."""

import pathlib

from muster.launcher._records import Beacon, Details, LogEntry, seal, unseal
from muster.launcher._run import launch_name


def test_every_record_of_format_1_is_read_and_written_byte_for_byte():
    """The fixture has each kind of record, with every field set."""
    fixture = pathlib.Path(__file__).with_name("fixtures") / "format-1-records"
    kinds = [LogEntry, Details, Beacon]
    for sealed, kind in zip(fixture.read_bytes().splitlines(), kinds, strict=True):
        assert seal(b"key", unseal(b"key", sealed, kind)) == sealed
        assert unseal(b"another key", sealed, kind) is None


def test_a_launch_is_named_only_where_the_next_one_gets_another_name():
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2"}
    requeued = step | {"SLURM_RESTART_COUNT": "1"}
    names = [launch_name(e, ["a.py"]) for e in (step, requeued, step | {"SLURM_STEP_ID": "1"})]
    names.append(launch_name(step, ["a.py", "--phase=2"]))
    assert all(names) and len(set(names)) == 4
    assert launch_name(step | {"SLURM_STEP_NUM_TASKS": "1"}, []) == launch_name({}, []) == ""
