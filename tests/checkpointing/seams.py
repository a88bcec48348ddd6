"""The only door through which a test of behaviour reaches into Muster.

Faults go in at four places: the store, slot files, the transport and phase events. After those come
stand-ins for what this machine lacks, small sizes, and views of what no public name shows. A helper
that changes something returns a context manager, which undoes the change.
"""

import contextlib
from unittest import mock

import jax

from muster.barrier import _naming, _process, _roll_call
from muster.checkpointing import _base, _layout, _local, _pytree, _reading, _store
from muster.checkpointing._formats import _orbax_item, _stored_step
from muster.checkpointing._layout import _chunks
from muster.checkpointing._local import _slot
from muster.checkpointing._offline import _archive, _following, _tensor_export
from muster.checkpointing._peers import _slot_access, _transport, _tree
from muster.checkpointing._pytree import _pinned, _snapshot, _targets
from muster.checkpointing._reading import _gathering, _reader
from muster.checkpointing._save import _scrub, _upload
from muster.runtime import _internal, _jax
from muster.runtime._start import _compilation, _devices
from muster.testing import _processes

FORMAT, PHASES, encode_record = _base.FORMAT, _base.PHASES, _base.encode_record
Damage, Unreachable = _base.Damage, _base.Unreachable


def _around(owner, name, context):
    """Runs each call of a function inside `context(*its_arguments)`."""
    original = getattr(owner, name)

    def changed(*arguments, **keywords):
        with context(*arguments):
            return original(*arguments, **keywords)

    return mock.patch.object(owner, name, changed)


def _before(owner, name, action):
    return _around(owner, name, lambda *arguments: contextlib.nullcontext(action(*arguments)))


def _after(owner, name, action):
    @contextlib.contextmanager
    def context(*arguments):
        yield
        action(*arguments)

    return _around(owner, name, context)


@contextlib.contextmanager
def _together(*patches):
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def raises(error):
    """An action for any of the seams."""

    def action(*_):
        raise type(error)(*error.args)

    return action


# The store.


def no_pauses_between_uploads():
    return mock.patch.object(_upload, "_PAUSES", (0, 0))


def store_that(before_each_write):
    """Calls a function with the path of each small file that this process writes to the store."""
    write = _before(_base.Store, "write", lambda _, path, *rest: before_each_write(path))
    return _together(write, no_pauses_between_uploads())


def is_down(path):
    """For `store_that`. Saves go on, and every upload fails."""
    if path != "muster-run.json":
        raise OSError("the store is down")


def around_store_changes(context, kinds=("write", "rename", "delete", "delete_if", "copy")):
    """Makes each change to a file inside `context(store, kind, path)`. See `store_of`."""

    def patch(kind):
        return _around(_base.Store, kind, lambda store, path, *_: context(store, kind, path))

    return _together(*map(patch, kinds), no_pauses_between_uploads())


def around_array_writes(context):
    """The same for arrays, whose kinds of change are "write" and "merge"."""

    def patch(kind):
        return _around(
            _orbax_item.Item, kind, lambda item, *_: context(item._store, kind, "arrays")
        )

    return _together(patch("write"), patch("merge"))


def before_publishing(action):
    """Calls a function with each step, just before it appears in a directory."""
    return _before(_base.Store, "rename", lambda _, old, new: new.isdecimal() and action(int(new)))


def before_each_store_request(action):
    return _before(_base.Store, "errors", lambda *_: action())


def before_connecting_to_the_store(action):
    return _before(_base.Store, "_kvstore", lambda *_: action())


def before_reading_a_stored_step(action):
    """The reads then run one at a time, on the caller's thread."""
    return _together(
        _before(_stored_step.StoredStep, "read", lambda *_: action()),
        on_cores(1),
        mock.patch.object(_base, "in_parallel", lambda f, x, *_: [*map(f, x)]),
    )


def store_of(manager):
    return manager._session.tiers.persistent.store


def open_store(url):
    """Lets a test list, read and write the files of a directory or a bucket."""
    return _base.Store(str(url).rstrip("/"), 60)


def claims_in(url):
    return _store.Notes(open_store(url)).all(_store.Claim)


def requests_in(url):
    return _store.Notes(open_store(url)).all(_store.Request)


def leave_a_request_to_stop(url):
    request = _store.Request(stop=True, beat=3)
    _store.Notes(open_store(url)).write("from a command that was killed", request)


# Slot files.


def before_slot(operation, action):
    """Calls a function before this process does a "reserve", "write" or "commit" on a slot."""
    owner = _slot.DataFile if operation == "reserve" else _slot.Slot
    return _before(owner, operation, lambda *_: action())


def after_slot_commit(action):
    return _after(_slot.Slot, "commit", lambda _: action())


def around_slot_changes(context):
    """Makes each change to a manifest inside `context(local_directory)`."""

    def patch(kind):
        return _around(_slot.Slot, kind, lambda slot, *_: context(slot.stem.parent.parent))

    return _together(*map(patch, ("write", "commit", "free")))


def before_checking_shared_pieces(action):
    """Calls a function with the numbers of the pieces that a save checks where they lie."""
    return _before(
        _local.SlotWriter,
        "take_checksums",
        lambda writer, numbers: len(writer.homes) > 0 and action(numbers),
    )


def flip_in_slots(directory, values):
    """Changes a byte of an array in a host's own data, wherever it lies."""
    places = [(p, p.read_bytes().find(values.tobytes())) for p in directory.rglob("*.own")]
    places = [(path, offset) for path, offset in places if offset >= 0]
    assert places
    for path, offset in places:
        with open(path, "r+b") as file:
            file.seek(offset)
            file.write(bytes([values.tobytes()[0] ^ 1]))


def open_run(*directories):
    """The one run in these directories, as `muster ls` and `muster verify` read it."""
    (run,) = _archive.open_runs(directories)
    return run


# The transport.


def peer_that(before_each_answer):
    """Calls a function with the kind of each request that this process gets for its slots."""
    return _before(_slot_access, "answer", lambda _, request: before_each_answer(request["ask"]))


def after_receiving(action):
    """Calls a function with each list of buffers that this process has filled from a peer."""
    return _after(_transport, "_receive_into", lambda _, buffers: action(buffers))


def lose_the_answer_to_vote(number):
    def lose(tree, *_):
        if (tree.name, tree._round) == ("vote", number):
            raise Unreachable("the link broke")

    return _after(_tree.Tree, "_report", lose)


def stop_voting(manager):
    manager._session.votes.abandon(None)


def without_the_coordinator(manager):
    return mock.patch.object(type(manager._session.tiers.peers._group), "coordinator", None)


def address_of(manager, process):
    """The `ip` and `port` at which this process would reach another."""
    return manager._session.tiers.peers.address(process)


def client_of(manager, process):
    """This process's connection to another, and the address at its far end."""
    client = manager._session.tiers.peers[process].client
    return client, client._address


# Phase events, and instants that have no event.


@contextlib.contextmanager
def after_each_phase(action):
    """Calls a function with the phase and the step, whenever a save of this process ends one."""

    def listener(event, _, step=None, **__):
        if event.startswith(f"{_base.EVENT}/"):
            action(event.rpartition("/")[2], step)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def after_phase(phase, action):
    """Calls a function with the step, whenever a save of this process ends that phase."""
    return after_each_phase(lambda ended, step: ended == phase and action(step))


def before_staging(manager, action):
    """Calls a function whenever a save starts to take the state."""
    return _before(manager._saver._stager, "stage", lambda *_: action())


def before_waiting_for_the_step(action):
    """Calls a function whenever `save` makes the trainer wait for its devices."""
    return _before(_pytree, "await_step", lambda *_: action())


def around_deliveries(context):
    """Moves each shard from a device into its slot inside `context(in_flight)`.

    `in_flight()` gives the bytes that are on their way, and whether every shard has arrived.
    """

    def in_flight(snapshot):
        moving = [snapshot._sources[i] for i in list(snapshot._moving)]
        done = all(source is None for source in snapshot._sources)
        return sum(source.nbytes for source in moving if source is not None), done

    return _around(_snapshot.Snapshot, "_deliver", lambda s, *_: context(lambda: in_flight(s)))


def before_each_restore_wave(action):
    """Calls a function with the bytes of host memory that the wave takes."""

    def count(_, shards):
        action(sum(shard.array.nbytes for shard in shards))

    return _before(_gathering.SaveContents, "fill", count)


def before_close_starts_its_work(manager, action):
    return _before(_base.Task, "start", lambda task: task is manager._session._ending and action())


def before_inviting_a_spare(action):
    return _before(_internal, "invite_spare", lambda *_: action())


def before_probing(action):
    """Calls a function with each device that `wait_for_slices` is about to try."""
    return _before(_devices, "_compute", action)


def wait_for_the_local_save(manager, *timeout):
    """Unlike `wait_until_finished`, it does not wait for uploads."""
    manager._saver.wait(*timeout)


# Stand-ins for other machines.


def _copying_assembler(*arguments):
    """A GPU never keeps the host's buffer, as the CPU does."""
    assemble = _jax.assembler(*arguments)
    return lambda shards, devices: assemble([shard.copy() for shard in shards], devices)


def as_on(platform):
    """Takes the path of a "gpu" or a "tpu", or stays on that of the "cpu"."""
    if platform == "gpu":
        return _together(
            mock.patch.object(_pinned, "staging_memory", _pinned.pinned_memory),
            mock.patch.object(_internal, "assembler", _copying_assembler),
        )
    return mock.patch.object(_pinned, "needs_transfers", lambda: platform == "tpu")


def is_staged():
    """Whether saves go through pinned host memory."""
    return _pinned.is_staged()


def cache_variables(directory, processes):
    """The environment with which a launcher offers its compilation cache."""
    return _compilation.cache_variables(directory, processes)


def on_cores(count):
    return mock.patch("os.sched_getaffinity", lambda _: range(count))


def a_slice_for_each_process():
    return mock.patch.object(_devices, "slice_of", lambda device: device.process_index)


# Small sizes and short times, so that a small test takes the paths of a large job.


def small_blocks(size):
    """A piece of more bytes than this moves in blocks."""
    return _together(
        *(mock.patch.object(module, "BLOCK_BYTES", size) for module in (_chunks, _layout)),
        *(mock.patch.object(module, "LARGE", size) for module in (_reader, _reading)),
        mock.patch.object(_reader.batches, "__defaults__", (size,)),
    )


def small_restore_waves(size):
    return mock.patch.object(_targets, "_WAVE_BYTES", size)


def an_upload_batch_for_each_array():
    return mock.patch.object(_orbax_item, "_BATCH_BYTES", 1)


def small_safetensors_header(size):
    return mock.patch.object(_tensor_export, "_LARGEST_HEADER", size)


def scrub_by_saves_alone():
    """Neither a least number of bytes nor the clock makes a save check more shared pieces."""
    return mock.patch.multiple(_scrub, _LEAST_BYTES=0, _ROUND_SECONDS=1e9)


def narrow_vote_tree(fan_out):
    return mock.patch.object(_tree, "FAN_OUT", fan_out)


def short_claims(seconds):
    """How long retention spares a step for a follower that has gone silent."""
    return mock.patch.object(_following, "LEASE", seconds)


def log_long_waits_after(seconds):
    return mock.patch.object(_roll_call, "FIRST_LOG", seconds)


# Views of what no public name shows.

SAVES_BEFORE_A_LEAF_COUNTS_AS_FROZEN = _layout.PATIENCE


@contextlib.contextmanager
def without_planning_again(manager):
    """Fails if a save in the block does not use the plan that the manager has already."""
    planned = manager._saver._stager.template
    with mock.patch.object(_layout, "draw", side_effect=AssertionError):
        yield
    assert manager._saver._stager.template is planned


def id_of_the_first_save(manager):
    return manager._session.tiers.local.slots[0].manifest.save.id


@contextlib.contextmanager
def coordinator_requests():
    """A list of the requests that this process makes meanwhile."""
    coordinator = _jax.coordinator()
    with mock.patch.object(coordinator, "_client", wraps=coordinator._client) as client:
        yield client.method_calls


def all_at_the_coordinator():
    return str(_jax.coordinator().read_all("muster"))


def barrier_keys_at_the_coordinator():
    read_all = _process.member().coordinator.read_all
    return len(read_all("muster/roll")) + len(read_all("muster/values"))


def native_barrier_groups():
    """The service ids of each group that has waited, or None unless it uses JAX's own barrier."""
    channels = _process.member().channels.values()
    return [channel.service_ids if channel.native_proven else None for channel in channels]


def barrier_scope(context=None):
    """The current one, or that of a `contextvars.Context`."""
    return _naming.current_scope.get() if context is None else context.get(_naming.current_scope)


def without_shared_launches():
    return mock.patch.object(_processes, "_kept", [])


def parse_command(name, arguments):
    """The parameters that a `muster` command would get."""
    import typer  # Few processes need these.

    from muster.cli import _main

    return typer.main.get_command(_main.app).commands[name].make_context(name, arguments).params
