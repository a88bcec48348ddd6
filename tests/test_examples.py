"""The examples run, and the docs show them as they are."""

import importlib
import re
import sys

import jax
import kubernetes_validate
import numpy as np
import pytest
import yaml

from muster import testing
from tests.checkpointing import seams
from tests.helpers import MUSTER, ROOT, command, run_to_the_end

EXAMPLES = ROOT / "examples"
STACKS = sorted(path.stem for path in (EXAMPLES / "stacks").glob("*.py"))
# The reference is generated, and its Python is signatures and docstrings.
PAGES = [ROOT / "README.md", *sorted({*ROOT.glob("docs/*.md")} - {ROOT / "docs" / "reference.md"})]


def train(stack, root, steps=8):
    module = importlib.import_module(f"examples.stacks.{stack}")
    restored, state = module.train(root / stack / f"host-{jax.process_index()}", steps)

    def bits(leaf):
        if not isinstance(leaf, jax.Array):
            return np.asarray(leaf).tobytes()
        raw = (
            jax.random.key_data(leaf)
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            else leaf
        )
        return (
            str(leaf.dtype),
            leaf.sharding.memory_kind,
            [np.asarray(s.data).tobytes() for s in raw.addressable_shards],
        )

    return restored and (restored.step, restored.sources["local"]), [
        *map(bits, jax.tree.leaves(state))
    ]


@pytest.mark.compat
@pytest.mark.parametrize("stack", STACKS)
def test_a_stack_is_killed_wiped_and_resumed_bit_for_bit(tmp_path, stack):
    def run(root, **how):
        return testing.run(train, stack, root, processes=2, devices_per_process=2, **how)

    reference = run(tmp_path / "reference")
    with pytest.raises(testing.Killed):
        run(tmp_path, faults=[testing.Kill(process=1, step=5, after="snapshot")])
    testing.wipe_host(tmp_path / stack / "host-1")
    resumed = run(tmp_path)
    assert resumed[1][0] == (4, 0)
    assert [leaves for _, leaves in resumed] == [leaves for _, leaves in reference]


def test_quickstart_alone_and_then_under_the_launcher(tmp_path):
    arguments = [EXAMPLES / "quickstart.py", tmp_path / "local", tmp_path / "store"]
    assert command(sys.executable, *arguments).stdout == "Finished: True, at step 99.\n"
    assert (
        "[1] Finished: True, at step 99." in command(*MUSTER, "run", "-n", "2", *arguments).stdout
    )


def test_barriers():
    statuses, outputs = run_to_the_end(EXAMPLES / "barriers.py", 2)
    assert statuses == [0, 0] and all("{0: 0.0, 1: 0.25} 1234" in output for output in outputs)


def test_the_guide_to_hangs_quotes_its_example():
    def general(text):
        return re.sub(r"(process(es)? [\d, -]+) \([^)]*\)", r"\1", re.sub(r"for \d+ s", "", text))

    _, outputs = run_to_the_end(EXAMPLES / "hangs.py", 4)
    quoted = re.findall(r"```text\n(.*?)```", (ROOT / "docs" / "hangs.md").read_text(), re.DOTALL)
    assert len(quoted) == 4
    for message in quoted:
        assert general(message) in general("\n".join(outputs) + "\n")


def test_the_guide_to_hangs_quotes_the_watchdogs_report():
    result = command(*MUSTER, "run", "-n", "3", EXAMPLES / "watchdog.py")
    page = (ROOT / "docs" / "hangs.md").read_text()
    (report,) = re.findall(r"\n    (muster: no progress.*?)\n\n", page, re.DOTALL)
    for line in report.splitlines():
        pattern = ".*".join(map(re.escape, re.split(r"node-1|\.\.\.", line.strip())))
        assert re.search(pattern, result.stdout), result.stdout
    assert result.returncode == 124


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_in_the_docs_comes_from_code_that_runs(page):
    def lines(text):
        return "\n".join(line.strip() for line in text.splitlines() if line.strip())

    sources = [lines(path.read_text()) for path in EXAMPLES.rglob("*.py")]
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        assert any(lines(block) in source for source in sources), block


@pytest.mark.parametrize("recipe", ["slurm.sh", "slurm_hosts.sh", "kubernetes.yaml"])
def test_the_guide_to_clusters_quotes_its_recipes(recipe):
    assert (EXAMPLES / recipe).read_text() in (ROOT / "docs" / "cluster.md").read_text()


def test_the_kubernetes_manifest_fits_the_schema_and_the_command():
    manifest = yaml.safe_load((EXAMPLES / "kubernetes.yaml").read_text())
    kubernetes_validate.validate(manifest, "1.33", strict=True)
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    assert seams.parse_command("run", container["args"])["hosts"] == "16"
    manifest["spec"]["paralelism"] = 1
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(manifest, "1.33", strict=True)
