"""The time from SIGKILL to the next step, under `muster run`. See docs/benchmarks.md.

python -m benchmarks.restart
"""

import itertools
import json
import os
import subprocess
import sys
import time

import psutil

from benchmarks import common

TRAINER = os.path.join(os.path.dirname(__file__), "..", "examples", "train_transformer.py")
STAGES = ["end the job", "start Python and JAX", "trace and restore", "compile and step"]


def recover(processes, cache):
    with common.ram_directory() as root:
        command = [
            sys.executable,
            "-m",
            "muster.cli",
            "run",
            "-n",
            str(processes),
            "--restarts",
            "1",
            TRAINER,
        ]
        command += ["--text", __file__, "--local", f"{root}/{{process}}", "--steps", "25"]
        environment = os.environ | {
            "JAX_PLATFORMS": "cpu",
            "JAX_ENABLE_COMPILATION_CACHE": str(cache),
        }
        marks, firsts = [], {}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as launcher:
            for line in launcher.stdout:
                prefix, _, text = line.partition(" ")
                if "Restart 1" in line:
                    marks.append(time.perf_counter())
                elif text.startswith('{"event"'):
                    event = json.loads(text)
                    if len(marks) == 2:
                        firsts.setdefault(event["event"], {}).setdefault(
                            prefix, time.perf_counter()
                        )
                    elif not marks and event.get("step") == 5:
                        marks.append(time.perf_counter())
                        psutil.Process(launcher.pid).children()[-1].kill()
        assert launcher.returncode == 0
    marks += [max(firsts[kind].values()) for kind in ("started", "restored", "step")]
    spans = [end - start for start, end in itertools.pairwise(marks)]
    return [
        processes,
        "on" if cache else "off",
        *(f"{seconds:.2f}" for seconds in [*spans, sum(spans)]),
    ]


if __name__ == "__main__":
    common.print_machine()
    rows = [recover(processes, cache) for processes, cache in [(1, False), (1, True), (4, False)]]
    common.print_table(
        "Seconds from SIGKILL to the next step",
        ["processes", "compilation cache", *STAGES, "total"],
        rows,
    )
