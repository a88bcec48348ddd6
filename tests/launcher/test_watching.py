"""What an operator gets from a real job: events, metrics in Prometheus, and the status."""

import contextlib
import http.server
import json
import os
import re
import shlex
import subprocess
import sys
import threading
import urllib.request

import yaml

from muster.cli import _run
from tests.helpers import (
    MUSTER,
    ONE_DEVICE,
    ROOT,
    WITH_TESTS,
    command,
    free_port,
    running,
    tool,
    until,
    write_script,
)

RULES = ROOT / "examples" / "alerts.yaml"
TRAINER = """
    import pathlib, sys, time
    from muster import runtime, training
    from tests.training import job

    runtime.initialize()
    root = pathlib.Path(sys.argv[1])
    with job.manager(root) as manager:
        loop = training.Loop(manager, job.first_state(), int, steps=10**6, max_skips=2)
        for step, batch in loop:
            if batch == 6:
                raise OSError(f"$(touch {root}/ran) `touch {root}/ran`")
            is_bad = batch == 3 or (root / "diverge").exists()
            job.spoil("nan" if is_bad else None, loop, batch, None)
            time.sleep(0.05)
"""


def fetch(url):
    with contextlib.suppress(OSError):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return opener.open(url, timeout=10).read().decode()
    return ""


def test_the_alert_rules_are_valid_and_fire(tmp_path):
    alert = {
        "exp_labels": {"job": "j", "severity": "page"},
        "exp_annotations": {"summary": "j has made no new step for 15 minutes."},
    }
    case = {
        "interval": "1m",
        "input_series": [{"series": 'muster_progress_age_seconds{job="j"}', "values": "0+60x30"}],
        "alert_rule_test": [
            {"alertname": "MusterNoProgress", "eval_time": "10m", "exp_alerts": []},
            {"alertname": "MusterNoProgress", "eval_time": "20m", "exp_alerts": [alert]},
        ],
    }
    tests = tmp_path / "tests.yaml"
    tests.write_text(yaml.dump({"rule_files": [str(RULES)], "tests": [case]}))
    for arguments in ("check", "rules", RULES), ("test", "rules", tests):
        result = command(tool("promtool"), *arguments)
        assert result.returncode == 0, result.stdout + result.stderr


def test_a_job_that_heals_and_then_diverges_tells_of_it_everywhere(tmp_path, cli):
    port, own, job, events = free_port(), free_port(), tmp_path / "job", tmp_path / "the events"
    scrape = {"job_name": "j", "static_configs": [{"targets": [f"127.0.0.1:{port}"]}]}
    settings = {"global": {"scrape_interval": "1s"}, "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(yaml.dump(settings))
    flags = ["--rendezvous", job, "--address", "127.0.0.1", "--restarts", "9", "--metrics", port]
    flags += ["--on-event", f"cat >> {shlex.quote(str(events))}; exit 3"]
    launch = [*MUSTER, "run", *flags, write_script(tmp_path, TRAINER), tmp_path]
    environment = os.environ | ONE_DEVICE | WITH_TESTS

    def scraped(name):
        answer = fetch(f"http://127.0.0.1:{own}/api/v1/query?query={name}")
        found = json.loads(answer)["data"]["result"] if answer else []
        return sum(float(series["value"][1]) for series in found)

    listen = f"--web.listen-address=127.0.0.1:{own}"
    with (
        running(tool("prometheus"), listen, cwd=tmp_path, stderr=subprocess.DEVNULL),
        running(*launch, env=environment, stderr=subprocess.PIPE, text=True) as launcher,
    ):
        until(lambda: scraped("muster_local_step") > 10, timeout=120)
        assert scraped("muster_restarts_total") == 2 and scraped("muster_skipped_batches") == 2
        assert 0 < scraped("muster_goodput_ratio") < 1 and scraped("muster_local_tier_bytes") > 0
        page = fetch(f"http://127.0.0.1:{port}/metrics")
        lint = subprocess.run([tool("promtool"), "check", "metrics"], input=page.encode())
        assert lint.returncode == 0
        assert all(f"\n{name}" in page for name in re.findall(r"muster_\w+", RULES.read_text()))
        assert "cannot listen" in cli("run", "--metrics", port, launch[-2]).stderr
        assert cli("status", job, "--exit-code").returncode == 3
        (tmp_path / "diverge").touch()
        log = launcher.communicate(timeout=120)[1]

    delivered = [json.loads(line) for line in events.read_text().splitlines()]
    assert [event["event"] for event in delivered if event["event"] != "uploading"] == [
        *("started", "rolled_back", "skipped", "restarted", "restarted", "skipped"),
        *("rolled_back", "diverged", "gave_up"),
    ]
    assert "$(touch" in delivered[3]["message"] and not (tmp_path / "ran").exists()
    assert launcher.returncode == 1 and "--on-event exited with status 3" in log
    for event in delivered[1:]:
        assert re.search(rf"(?m)^[\d-]+ [\d:]+ muster: {re.escape(event['message'])}", log)
    status = cli("status", job, "--exit-code")
    assert status.returncode == 1 and "Skipped batches: 2" in status.stdout
    assert json.loads(cli("status", job, "--json").stdout)["events"] == delivered


def test_a_stall_gets_the_hang_report_and_a_chat_alert_and_is_left_running(
    tmp_path, cli, monkeypatch
):
    source = """
        import os, pathlib, sys, time
        from muster import barrier

        def wait_for(alert):
            while not alert.exists():
                time.sleep(0.1)

        if os.environ["MUSTER_RESTART_COUNT"] == "0":
            sys.exit(5)
        barrier.progress(1)
        wait_for(pathlib.Path(sys.argv[1]))
    """
    texts = []

    class Chat(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            texts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            if "wait_for" in texts[-1]:
                (tmp_path / "alert").touch()
            self.send_response(200)
            self.end_headers()

    monkeypatch.setattr(_run, "_STALL", 5)
    hook = shlex.join([sys.executable, str(ROOT / "examples" / "alert.py")])
    with http.server.HTTPServer(("127.0.0.1", 0), Chat) as chat:
        threading.Thread(target=chat.serve_forever, daemon=True).start()
        arguments = "--restarts", "1", "--on-event", hook, write_script(tmp_path, source)
        place = {"WEBHOOK": f"http://127.0.0.1:{chat.server_port}", "no_proxy": "*"}
        result = cli("run", *arguments, tmp_path / "alert", **place)
        chat.shutdown()
    assert result.returncode == 0 and texts[-1].startswith("finished")
    assert re.match(r"stalled: no progress for 5 s: process 0 .* in wait_for", texts[-2])
    assert "muster: no progress for 5 s." in result.stdout
    assert "State: finished" in result.stderr and "exited with status 5" in result.stderr
