import jax
import numpy as np

from muster import testing
from tests.checkpointing import scenario as s
from tests.checkpointing import seams


@testing.multiprocess(processes=2)
def test_many_cores_save_and_restore_the_same_bytes_also_past_damage(tmp_path):
    own = 100 * jax.process_index()
    state = [jax.device_put(s.values(own + leaf, (1 << 20,), np.int32)) for leaf in range(12)]
    with (
        seams.on_cores(16),
        seams.as_on("gpu"),
        s.manager(tmp_path, store=False, asynchronous=False) as manager,
    ):
        manager.save(1, state)
        s.once(testing.damage_file, s.host(tmp_path, 0))
        restored = manager.restore(state)
    s.assert_same(restored.state, state)
    assert restored.sources["peer"] == (0 if jax.process_index() else 4 << 20)
