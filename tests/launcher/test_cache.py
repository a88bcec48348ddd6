"""The compilation cache that launchers share through the rendezvous directory."""

import asyncio
import os
import random

import pytest
from jax._src.compilation_cache import compress_executable

from muster.launcher import _cache
from muster.launcher._agreement import MemoryFiles, RendezvousError
from muster.launcher._cache import CacheEntry, CompilationCache, surplus

PROGRAM = compress_executable(os.urandom(3000))


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr(_cache, "_PART", 1000)

    def host(name, shared, secret=b"secret", **files):
        """Starts a launcher and ends it, and returns what JAX would have found."""
        (folder := tmp_path / name).mkdir()
        for key, data in files.items():
            (folder / f"{key}-cache").write_bytes(data)

        async def run():
            cache = CompilationCache(folder, shared, secret, print)
            await cache.prepare()
            await cache.finish()

        asyncio.run(run())
        return {path.name.removesuffix("-cache"): path.read_bytes() for path in folder.iterdir()}

    return host


def test_other_hosts_get_whole_programs_and_the_directory_shows_none(host):
    shared = MemoryFiles()
    assert host("a", shared, step=PROGRAM, torn=PROGRAM[:2000]) == {"step": PROGRAM}
    assert host("b", shared) == {"step": PROGRAM}
    assert not any(b"step" in data or PROGRAM[50:80] in data for data in shared._files.values())


def test_nobody_without_the_secret_can_plant_or_change_a_program(host):
    shared = MemoryFiles()
    host("stranger", shared, b"a guess", step=compress_executable(b"harm"))
    assert host("a", shared) == {}
    shared._files.clear()
    host("b", shared, step=PROGRAM)
    first, second, *_ = sorted(shared._files)
    shared._files[first], shared._files[second] = shared._files[second], shared._files[first]
    assert host("c", shared) == {}


def test_a_directory_that_is_down_costs_only_the_programs(host, capsys):
    class Down(MemoryFiles):
        async def names(self, directory):
            raise RendezvousError("it is down")

    assert host("a", Down(), step=PROGRAM) == {"step": PROGRAM}
    assert capsys.readouterr().out.count("cannot share the compilation cache") == 1


def test_the_cache_stays_within_its_bounds_and_keeps_the_newest_large_program(monkeypatch):
    monkeypatch.setattr(_cache, "MOST_ENTRIES", 8)
    monkeypatch.setattr(_cache, "MOST_BYTES", 1000)
    rng = random.Random(0)
    for _ in range(300):
        entries = [CacheEntry(n, str(n), rng.randrange(1, 400)) for n in range(rng.randrange(20))]
        entries.append(newest := CacheEntry(99, "newest", 400))
        kept = set(entries) - set(surplus(entries))
        assert newest in kept and len(kept) <= 8 and sum(entry.size for entry in kept) <= 1000
