import os

# Before JAX is imported. Tests in this process get four devices to shard over.
os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4")

import pytest

from muster import testing


@pytest.fixture(autouse=True, scope="session")
def shared_launches():
    with testing.reuse_processes():
        yield
