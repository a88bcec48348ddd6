"""The manifest, under a real API server and Job controller. The test plays the kubelets."""

import contextlib
import json
import ssl
import subprocess
import urllib.request

import pytest
import yaml

from tests.helpers import ROOT, command, free_port, running, tool, until

PODS, JOBS = "api/v1/namespaces/default/pods", "apis/batch/v1/namespaces/default/jobs"


@pytest.fixture
def call(tmp_path):
    store, peer, port = (free_port() for _ in range(3))
    key, etcd, quiet = tmp_path / "key", f"http://127.0.0.1:{store}", {"stderr": subprocess.DEVNULL}
    command("openssl", "genrsa", "-out", key, "2048").check_returncode()
    (tmp_path / "tokens").write_text("token,test,1,system:masters\n")
    place = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    settings = {
        "clusters": [{"name": "c", "cluster": place}],
        "users": [{"name": "u", "user": {"token": "token"}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    (tmp_path / "config").write_text(yaml.dump(settings))
    tls = ssl.create_default_context()
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=tls)

    def request(path, method="GET", body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": "Bearer token", "Content-Type": kind}
        data = body and json.dumps(body).encode()
        asked = urllib.request.Request(f"{place['server']}/{path}", data, headers, method=method)
        return json.load(urllib.request.build_opener(*handlers).open(asked, timeout=30))

    def is_up():
        with contextlib.suppress(OSError):
            return request("api/v1/namespaces/default")

    store_flags = [f"--data-dir={tmp_path}/etcd", f"--listen-peer-urls=http://127.0.0.1:{peer}"]
    store_flags += [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
    server_flags = [
        *(f"--etcd-servers={etcd}", f"--cert-dir={tmp_path}", f"--secure-port={port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        *("--endpoint-reconciler-type=none", "--disable-admission-plugins=ServiceAccount"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        *("--service-account-issuer=test", f"--token-auth-file={tmp_path}/tokens"),
    ]
    controller_flags = [f"--kubeconfig={tmp_path}/config", "--secure-port=0"]
    controller_flags += ["--leader-elect=false", "--controllers=job-controller"]
    with (
        running(tool("etcd"), *store_flags, **quiet),
        running(tool("kube-apiserver"), *server_flags, **quiet),
    ):
        until(is_up, 120)
        with running(tool("kube-controller-manager"), *controller_flags, **quiet):
            yield request


def test_only_giving_up_fails_the_job_and_a_suspended_one_resumes(call):
    manifest = yaml.safe_load((ROOT / "examples" / "kubernetes.yaml").read_text())
    (container,) = manifest["spec"]["template"]["spec"]["containers"]
    (flag,) = [arg for arg in container["args"] if arg.startswith("--failure-status=")]

    def live(job):
        found = call(f"{PODS}?labelSelector=job-name={job}")["items"]
        pods = [pod["metadata"] for pod in found if pod["status"]["phase"] == "Pending"]
        return {pod["name"]: pod["labels"] for pod in pods if "deletionTimestamp" not in pod}

    def start(job):
        call(JOBS, "POST", manifest | {"metadata": {"name": job}})
        return until(lambda: len(pods := live(job)) == 17 and pods)

    def end(pod, status):
        state = {"name": "train", "state": {"terminated": {"exitCode": status}}}
        body = {"status": {"phase": "Failed", "containerStatuses": [state]}}
        call(f"{PODS}/{pod}/status", "PATCH", body)

    def conditions(job):
        return {c["type"] for c in call(f"{JOBS}/{job}")["status"].get("conditions", [])}

    # One job for each status, since the controller doubles its pause after each failure.
    statuses = {f"status-{status}": status for status in (143, 255, 128, int(flag[-2:]))}
    for job, status in statuses.items():
        end(min(start(job)), status)
    before = start("suspended")
    call(f"{JOBS}/suspended", "PATCH", {"spec": {"suspend": True}})
    until(lambda: not live("suspended"))
    call(f"{JOBS}/suspended", "PATCH", {"spec": {"suspend": False}})
    after = until(lambda: len(pods := live("suspended")) == 17 and pods)
    assert before[min(before)] == after[min(after)]  # So MUSTER_JOB_ID is the same.
    *others, given_up = statuses
    until(lambda: "FailureTarget" in conditions(given_up) and not live(given_up))
    until(lambda: all(len(live(job)) == 17 for job in others))
    assert not any(map(conditions, others))
