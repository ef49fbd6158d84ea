"""Clusters of several nodes: in network namespaces with no route out, and under the autoscaler."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest
import torch
import yaml

from allsky.cluster.session import write_private_home
from allsky.models.folder import load_weights
from allsky.train.journal import read_journal
from servers import BIN, free_port, kill_family, ray_head, running, until
from support import REPOSITORY, assert_same_run, assignments, job_for, registered, run_plain

pytestmark = [pytest.mark.processes, pytest.mark.slow, pytest.mark.timeout(2400)]

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
JOB = ("python", REPOSITORY / "tests" / "faulty_job.py")


@contextmanager
def namespaces():
    names = {HEAD: f"allsky-{os.getpid()}-head", OTHER: f"allsky-{os.getpid()}-other"}
    add = ["ip", "netns", "add", names[HEAD]]
    if not shutil.which("ip") or subprocess.run(add, capture_output=True).returncode:
        pytest.skip("network namespaces need root and iproute2")
    try:
        steps = [f"netns add {names[OTHER]}"]
        steps += [f"link add eth0 netns {names[HEAD]} type veth peer eth0 netns {names[OTHER]}"]
        for address, name in names.items():
            steps += [f"-n {name} address add {address}/24 dev eth0"]
            steps += [f"-n {name} link set {link} up" for link in ("eth0", "lo")]
        for step in steps:
            subprocess.run(["ip", *step.split()], check=True)
        yield names
    finally:
        for name in names.values():
            subprocess.run(["ip", "netns", "delete", name])


class Machines:
    """Each sees a disk of its own at `self.disk`, and nothing of the other's."""

    def __init__(self, stack, folder):
        self.stack, self.folder, self.names = stack, folder, stack.enter_context(namespaces())
        self.disk = stack.enter_context(tempfile.TemporaryDirectory())  # short, for Ray's sockets
        for address in self.names:
            (folder / address).mkdir()
            write_private_home(folder / address)
        self.env = os.environ | {
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "HOME": self.disk,
            "ALLSKY_HOME": f"{self.disk}/home",
            "RAY_TMPDIR": self.disk,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_worker_niceness": "0",
            "AWS_ENDPOINT_URL": f"http://{HEAD}:9000",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "MLFLOW_TRACKING_URI": f"http://{HEAD}:5000",
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        }
        del self.env["GLOO_SOCKET_IFNAME"]  # allsky finds eth0 by itself

    def start(self, address, log, *command):
        enter = 'mount --bind "$1" "$2" && cd "$2" && shift 2 && exec "$@"'
        inside = ["ip", "netns", "exec", self.names[address], "sh", "-c", enter, "-"]
        inside += [self.folder / address, self.disk, *command]
        return self.stack.enter_context(running(inside, self.folder / log, env=self.env))

    def run(self, address, *command):
        log = secrets.token_hex(4)
        return self.start(address, log, *command).wait(), (self.folder / log).read_text()

    def wait_for(self, port):
        until(lambda: not self.run(HEAD, "bash", "-c", f": > /dev/tcp/{HEAD}/{port}")[0], every_s=1)

    def start_ray(self, address, cpus, *options):
        command = ["ray", "start", "--block", f"--node-ip-address={address}", f"--num-cpus={cpus}"]
        options = options or [f"--address={HEAD}:6379"]
        return self.start(address, "ray.log", *command, "--object-store-memory=300000000", *options)


_FETCH = """
import allsky, shutil
from allsky.api.models import model_folder
from allsky.files import location
from allsky.tracking.client import connect
allsky.load("models:/elastic/latest")
shutil.copytree(model_folder("models:/elastic/latest"), "model")
client, experiment = connect()
(run,) = client.search_runs([experiment])
print(run.info.status, sorted(p.step for p in client.get_metric_history(run.info.run_id, "loss")))
print(run.data.params, run.data.tags)
parts = sorted(location("s3://own/runs/elastic").glob("metrics.jsonl*"))
open("metrics.jsonl", "w").write("".join(part.read_text() for part in parts))
"""


def test_a_run_without_a_shared_disk_loses_a_node_and_gains_a_larger_one(chip_store, tmp_path):
    changes = {"train.steps": 30, "train.checkpoint_every": 2, "train.log_every": 1}
    with ExitStack() as stack:
        machines = Machines(stack, tmp_path)
        machines.start(HEAD, "s3.log", "moto_server", "-H", HEAD, "-p", 9000)
        mlflow = ["mlflow", "server", f"--host={HEAD}", "--workers=1", "--allowed-hosts=*"]
        machines.start(HEAD, "mlflow.log", *mlflow, "--backend-store-uri=sqlite:///server.db")
        machines.start_ray(HEAD, 1, "--head", "--port=6379", f"--dashboard-host={HEAD}")
        for port in (9000, 5000, 8265, 52365):
            machines.wait_for(port)
        other = machines.start_ray(OTHER, 1)
        copy = f"fs = s3fs.S3FileSystem(); fs.mkdir('own'); fs.put('{chip_store}', 'own/s', True)"
        assert machines.run(HEAD, "python", "-c", f"import s3fs; {copy}")[0] == 0
        until(lambda: (tmp_path / "ray.log").read_text().count("Ray runtime started") == 2)

        submit = ["ray", "job", "submit", f"--address=http://{HEAD}:8265", "--"]
        job = [*JOB, "slow_unless_three", *assignments("s3://own/s", changes)]
        job += ["run.name=elastic", "cluster.workers=1-3", "cluster.grow_after_s=5"]
        status, refusal = machines.run(HEAD, *submit, "env", "MLFLOW_TRACKING_URI=", *job)
        assert status and "exit code 2" in refusal, refusal
        assert "put run.storage in a bucket" in refusal and "set MLFLOW_TRACKING_URI" in refusal
        assert not (tmp_path / HEAD / "home" / "runs" / "elastic").exists()

        driver = machines.start(HEAD, "job.log", *submit, *job, "run.storage=s3://own/runs")

        def said(words):
            assert driver.poll() is None, (tmp_path / "job.log").read_text()
            return words in (tmp_path / "job.log").read_text()

        until(lambda: said("workers: 2") and said("steps "))
        until(lambda: (tmp_path / "s3.log").read_text().count('checkpoint.json HTTP/1.1" 200'))
        kill_family(other)
        until(lambda: said("workers: 1"))
        machines.start_ray(OTHER, 2)
        assert driver.wait() == 0, (tmp_path / "job.log").read_text()
        status, fetched = machines.run(OTHER, "python", "-c", _FETCH)

    log = (tmp_path / "job.log").read_text()
    assert status == 0 and f"FINISHED {list(range(1, 31))}" in fetched, fetched
    assert "workers: 3" in log and "Traceback" not in log
    assert machines.env["AWS_SECRET_ACCESS_KEY"] not in log + fetched
    journal = list(read_journal(tmp_path / OTHER / "metrics.jsonl"))
    expected, weights = run_plain(job_for(chip_store, tmp_path / "plain", changes))
    losses = {step: metrics["loss"] for step, metrics in journal if "loss" in metrics}
    assert losses == pytest.approx(expected["loss"], abs=1e-5)
    # Each worker count rounds its sums differently, and thirty steps amplify that.
    torch.testing.assert_close(load_weights(tmp_path / OTHER / "model"), weights, atol=1e-4, rtol=0)


def autoscaling_config(port):
    provider = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
    worker = {"resources": {"CPU": 1, "object_store_memory": 300_000_000}, "node_config": {}}
    commands = ("initialization", "setup", "head_setup", "worker_setup")
    return {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 0.3,
        "upscaling_speed": 1,
        "provider": {
            "type": "external",
            "module": provider,
            "gcs_address": f"127.0.0.1:{port}",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "worker": worker | {"min_workers": 0, "max_workers": 2},
        },
        **{key: {} for key in ("auth", "docker", "file_mounts")},
        **{f"{key}_commands": [] for key in (*commands, "head_start_ray", "worker_start_ray")},
        **{key: [] for key in ("cluster_synced_files", "rsync_exclude", "rsync_filter")},
        "file_mounts_sync_continuously": False,
    }


def test_a_job_brings_workers_up_from_zero_and_they_go_when_it_ends(chip_store, tmp_path):
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID

    config, port = tmp_path / "cluster.yaml", free_port()
    config.write_text(yaml.safe_dump(autoscaling_config(port)))
    options = [f"--autoscaling-config={config}", '--resources={"allsky_max_cpus": 2}']
    variables = {"RAY_FAKE_CLUSTER": "1", "RAY_enable_autoscaler_v2": "1"}
    for name in ("RAY_CLOUD_INSTANCE_ID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING"):
        variables[name] = FAKE_HEAD_NODE_ID

    def nodes():
        found = 0
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                found += process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE
        return found

    with ray_head(tmp_path, 0, REPOSITORY, options, variables, port) as submit:
        assert nodes() == 1
        words = assignments(chip_store, {"cluster.workers": 2, "run.name": "autoscaled"})
        finished = submit(sys.executable, "jobs/pretrain_svtoa.py", *words)
        assert finished.returncode == 0, finished.stdout
        assert "workers: 2" in finished.stdout
        until(lambda: nodes() == 1, 150, every_s=1)
    assert_same_run(run_plain(job_for(chip_store, tmp_path / "plain")), registered("autoscaled"))
