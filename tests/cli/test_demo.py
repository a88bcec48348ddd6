import re

from tests.helpers import MUSTER, command


def test_the_demo_recovers_from_a_lost_host_and_a_hang_with_identical_weights(tmp_path):
    text, figure = tmp_path / "my book é.txt", tmp_path / "run.png"
    text.write_text("Kurz, aber genug. ☃\r\n", encoding="utf-16")
    result = command(*MUSTER, "demo", text, "--steps", "20", "--figure", figure, timeout=360)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert lines[-1].startswith("Identical weights")
    (victim,) = [line.split() for line in lines if line.startswith("2 ")]
    assert victim[1:3] == ["0", "B"] and float(victim[3]) > 0
    assert "Steps lost: " in result.stdout and "Time to recover: " in result.stdout
    assert re.search(r"no progress for 5 s.*\n.*process 2 \(.*\) is stopped at", result.stdout)
    assert re.search(r"Step 17 is bad: .* holds a NaN.* Replaying from step 16", result.stdout)
    assert figure.read_bytes().startswith(b"\x89PNG")
