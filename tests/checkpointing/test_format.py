"""What is on disk. `fixtures/format-N` holds a checkpoint of each released format version.

A fixture is never written again. For a new one: `python -m tests.checkpointing.test_format`.
"""

import json
import os
import pathlib
import random
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from muster import testing
from muster.checkpointing import CheckpointError
from tests.checkpointing import scenario as s
from tests.checkpointing import seams
from tests.helpers import logs

FIXTURES = pathlib.Path(__file__).with_name("fixtures")


def fixture_state(step, version=1):
    extras = {"key": jax.random.key(step), "own": np.full(2, jax.process_index()), "name": "é"}
    if version >= 2:
        stage = {"w": jnp.full(3, step), "count": step, "seen": {step}}
        extras |= {f"stage {jax.process_index()}": stage}
    return s.state(step) | extras | {"half": jnp.full(2, step, jnp.bfloat16), "none": None}


def write_fixture(root):
    """Step 2 is persistent, step 4 is local, and a rollback has abandoned step 5."""
    for steps in ([1, 2, 3, 5], [4]):
        with s.crashing(root, every=2 if len(steps) > 1 else 1000) as manager:
            if len(steps) == 1:
                manager.restore(fixture_state(0, seams.FORMAT), step=3)
            for step in steps:
                manager.save(
                    step,
                    fixture_state(step, seams.FORMAT),
                    metrics={"loss": 1 / step},
                    process_state=s.position(step),
                    custom_metadata=[step],
                )


@pytest.mark.compat
@testing.multiprocess(processes=2)
@pytest.mark.parametrize("version", range(1, seams.FORMAT + 1))
def test_every_released_format_opens_whole(tmp_path, version):
    root = tmp_path / "copy"
    s.once(shutil.copytree, FIXTURES / f"format-{version}", root)
    for hosts, step in (([0, 1], 4), ([1, 7], 4), ([8, 9], 2)):
        with s.crashing(root, hosts=hosts) as manager:
            restored = manager.restore(fixture_state(0, version))
        assert restored.metrics == ({"loss": 1 / step} if version >= 2 else None)
        assert (restored.step, restored.custom_metadata) == (step, [step])
        assert restored.process_state == s.position(step)
        s.assert_same(restored.state, fixture_state(step, version))


def parity_state(step):
    """Its 36 shards make the table's lists long enough to be packed."""
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
    values = {"frozen": s.values(0, (36, 20)), "trained": s.values(step, (72,))}
    return {
        name: jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
        for name, value in values.items()
    }


def write_parity_fixture(root):
    with s.crashing(root, store=None, parity=3) as manager:
        for step in (1, 2, 3):
            manager.save(step, parity_state(step), process_state=s.position(step))


@testing.multiprocess(processes=3)
@pytest.mark.parametrize("version", range(2, seams.FORMAT + 1))
@pytest.mark.parametrize("lost", range(3))
def test_every_released_format_of_parity_rebuilds_a_host(tmp_path, version, lost):
    root = tmp_path / "copy"
    s.once(shutil.copytree, FIXTURES / f"format-{version}-parity", root)
    s.once(shutil.rmtree, s.host(root, lost))
    with s.crashing(root, store=None, parity=3) as manager:
        for step in (3, 2):
            restored = manager.restore(parity_state(0), step=step)
            s.assert_same(restored.state, parity_state(step))
            assert restored.process_state == s.position(step)


def rewrite(path, change):
    record = json.loads(path.read_bytes())["record"]
    change(record)
    path.write_bytes(seams.encode_record(record))


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "pattern", ["host-0/*/slot-*.json", "store/muster-run.json", "store/*/muster/metadata"]
)
def test_a_format_from_the_future_is_refused_and_left_alone(tmp_path, pattern):
    s.train(tmp_path, [0])
    rewrite(next(tmp_path.glob(pattern)), lambda record: record.update(format=99))
    before = contents(tmp_path)
    with pytest.raises(CheckpointError, match=r"format version 99.*reads up to 3. Upgrade"):
        s.manager(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda record: record["save"].update(step="2"),
        lambda record: record["timeline"].pop("ancestors"),
        lambda record: record["bundles"]["0"].update(offset=-64),
        lambda record: record["bundles"]["0"]["description"].clear(),
        lambda record: record["table"]["leaves"][0][1].__setitem__(1, "object"),
        lambda record: record["table"]["leaves"][0][1].__setitem__(2, [-3, 48]),
    ],
)
def test_a_record_of_the_wrong_shape_counts_as_damage(tmp_path, change):
    s.train(tmp_path, [1, 2])
    rewrite(sorted(s.host(tmp_path).rglob("slot-*.json"))[1], change)
    with logs() as messages:
        s.recover(tmp_path, 1)
    assert any("malformed" in message for message in messages)


def test_text_that_is_not_unicode_survives_both_tiers(tmp_path):
    state = {"name": "\udc80"}
    with s.manager(tmp_path) as manager:
        manager.save(0, state, process_state="\ud800", custom_metadata=state)
    for host in (0, 1):
        with s.manager(tmp_path, hosts=[host]) as manager:
            found = manager.restore(state)
        assert (found.state, found.process_state, found.custom_metadata) == (state, "\ud800", state)


def test_subclasses_of_str_serve_as_an_item_name_and_as_keys(tmp_path):
    class Key(str):
        def __str__(self):
            return self

    with s.manager(tmp_path, item_name=np.str_("model")) as manager:
        manager.save(0, {Key("x"): 1})
    with s.manager(tmp_path, hosts=[1]) as manager:
        assert manager.restore({"x": 0}).state == {"x": 1}
    assert (tmp_path / "store" / "0" / "model").is_dir()


def test_a_manifest_cannot_name_a_path_and_links_are_not_followed(tmp_path):
    s.train(tmp_path, [1, 2, 3], keep=3)
    manifests = sorted(s.host(tmp_path).rglob("slot-*.json"))
    rewrite(manifests[2], lambda record: record["bundles"]["0"].update(file="../../secret"))
    outside = tmp_path / "outside"
    manifests[1].with_suffix(".own").rename(outside)
    manifests[1].with_suffix(".own").symlink_to(outside)
    before = outside.read_bytes()
    with s.manager(tmp_path) as manager:
        s.check(manager, 1)
        s.save(manager, range(2, 8))
    assert outside.read_bytes() == before


def test_a_huge_manifest_is_not_read(tmp_path):
    s.train(tmp_path, [1, 2])
    os.truncate(sorted(s.host(tmp_path).rglob("slot-*.json"))[1], 2**40)
    with logs() as messages:
        s.recover(tmp_path, 1)
    assert any("over the limit of 256.0 MiB" in message for message in messages)


@pytest.mark.compat
def test_no_damage_to_any_file_of_either_tier_yields_wrong_bytes(tmp_path):
    original, rng, fallbacks = tmp_path / "original", random.Random(0), 0
    with s.crashing(original, every=1) as manager:
        for step in (1, 2):
            manager.save(step, fixture_state(step), force=True)
    files = [*(original / "store" / "2").rglob("*"), *s.host(original).rglob("slot-0-1.*")]
    for number, (file, how) in enumerate((f, h) for f in files if f.is_file() for h in range(3)):
        root = shutil.copytree(original, tmp_path / str(number))
        path, data = root / file.relative_to(original), bytearray(file.read_bytes())
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
        path.unlink() if how == 0 else path.write_bytes(
            data if how == 1 else data[: len(data) // 2]
        )
        shutil.rmtree(s.host(root) if "store" in file.parts else root / "store" / "2")
        with s.crashing(root) as manager:
            restored = manager.restore(fixture_state(0))
        s.assert_same(restored.state, fixture_state(restored.step))
        fallbacks += restored.step == 1
    assert fallbacks >= 15


if __name__ == "__main__":
    testing.run(write_fixture, fixture := FIXTURES / f"format-{seams.FORMAT}")
    parity = FIXTURES / f"{fixture.name}-parity"
    testing.run(write_parity_fixture, parity, processes=3, devices_per_process=12)
    for file in fixture.rglob("timeline.json"):  # It would name the writer's own directory.
        rewrite(file, lambda record: record.update(store=None))
