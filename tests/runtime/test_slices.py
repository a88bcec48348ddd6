"""How JAX's releases name a device's slice."""

import types

import pytest

from muster.runtime import _internal

pytestmark = pytest.mark.compat


def test_a_partition_index_counts_before_the_deprecated_slice_index():
    kinds = [
        {"partition_index": 0, "slice_index": 9},
        {"partition_index": 2},
        {"slice_index": 3},
        {},
    ]
    assert [_internal.slice_of(types.SimpleNamespace(**kind)) for kind in kinds] == [0, 2, 3, 0]
