"""The places at which tests inject faults: the store, slot files, the transport and the phases."""

import contextlib
from unittest import mock

import jax

from muster.checkpointing._base import _files
from muster.checkpointing._peers import _slot_access
from muster.checkpointing._save import _upload


@contextlib.contextmanager
def store_that(before_each_write):
    """Calls a function with the path of each small file that this process writes to the store."""
    write = _files.Store.write

    def changed(self, path, *rest):
        before_each_write(path)
        write(self, path, *rest)

    with (
        mock.patch.object(_files.Store, "write", changed),
        mock.patch.object(_upload, "_PAUSES", (0, 0)),
    ):
        yield


def is_down(path):
    """For `store_that`. Saves go on, and every upload fails."""
    if path != "muster-run.json":
        raise OSError("the store is down")


@contextlib.contextmanager
def after_phase(phase, action):
    """Calls a function with the step, whenever a save of this process ends that phase."""

    def listener(event, _, step=None, **__):
        if event.startswith("/muster") and event.endswith(f"/{phase}"):
            action(step)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def peer_that(before_each_answer):
    """Calls a function with the kind of each request that this process gets for its slots."""
    answer = _slot_access.answer

    def changed(tier, request):
        before_each_answer(request["ask"])
        return answer(tier, request)

    return mock.patch.object(_slot_access, "answer", changed)


def flip_in_slots(directory, values):
    """Changes a byte of an array in a host's own data, wherever it lies."""
    places = [(p, p.read_bytes().find(values.tobytes())) for p in directory.rglob("*.own")]
    places = [(path, offset) for path, offset in places if offset >= 0]
    assert places
    for path, offset in places:
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(bytes([values.tobytes()[0] ^ 1]))
