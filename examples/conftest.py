import pytest

from muster import testing


@pytest.fixture(autouse=True, scope="session")
def shared_launches():
    with testing.reuse_processes():
        yield
