"""What an adapter's rollback does in a bucket."""

import pytest

from muster import testing
from muster.checkpointing import _base, _store


def set_aside(url):
    """Without Orbax, which given a gs:// path calls a Google service that has no emulator."""
    store, files = _base.Store(url, 60), ["commit_success.txt", "state/d/1"]
    for path in files:
        for step in ("8", "80"):
            store.write(f"{step}/{path}", path.encode())
    _store.set_aside(store, "8")
    (folder,) = store.directories("muster-abandoned")
    assert store.directories() == ["80", "muster-abandoned"]
    assert [store.read(f"muster-abandoned/{folder}/8/{path}").decode() for path in files] == files


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
def test_a_step_is_set_aside_in_a_bucket_too(bucket):
    testing.run(set_aside, bucket, processes=1)
