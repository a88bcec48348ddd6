"""Tensorstore raises only ValueError, so its texts decide what is damage. This pins them."""

import os

import numpy as np
import pytest

from muster.checkpointing._base._errors import Damage, Unreachable
from muster.checkpointing._base._files import Store
from muster.checkpointing._formats._orbax_item import Item
from muster.checkpointing._formats._zarr import Array, Chunker, Storage

pytestmark = pytest.mark.compat

VALUES = np.arange(50_000, dtype=np.int32) // 7
BOX = ((0, len(VALUES)),)


def flip(position):
    def change(path):
        data = bytearray(path.read_bytes())
        data[position] ^= 0xFF
        path.write_bytes(data)

    return change


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def loop(path):
    """Reading it fails as on a sick file system, and proves nothing about the data."""
    path.unlink()
    path.symlink_to(path.name)


@pytest.mark.parametrize(
    ("file", "change", "kind", "text"),
    [
        ("manifest", os.unlink, Damage, "NOT_FOUND"),
        ("manifest", flip(20), Damage, "Error decoding"),
        ("manifest", halve, Damage, "DATA_LOSS"),
        ("manifest", loop, Unreachable, "symbolic links"),
        ("chunks", os.unlink, Damage, "NOT_FOUND"),
        ("chunks", halve, Damage, "OUT_OF_RANGE"),
        ("chunks", flip(0), Damage, "[zZ]std"),
        ("chunks", loop, Unreachable, "symbolic links"),
    ],
)
def test_real_damage_is_told_from_a_failure_to_read(tmp_path, file, change, kind, text):
    root = tmp_path / "NOT_FOUND zstd"  # The user's path must not sway the verdict.
    store, array = Store(str(root), 60), Array("x", VALUES.dtype, VALUES.shape, VALUES.shape)
    Item(store, "item").write(
        0, lambda put: Chunker(array, BOX, Storage(), put).add(BOX, VALUES), Storage()
    )
    Item(store, "item").merge(lambda put: array.put_metadata(Storage(), put), Storage())
    chunks = max(root.glob("item/ocdbt.process_0/d/*"), key=os.path.getsize)
    change(chunks if file == "chunks" else root / "item" / "manifest.ocdbt")
    with pytest.raises(kind, match=rf"/item: .*{text}"):
        Item(store, "item").read([("x", BOX, np.empty_like(VALUES))])
