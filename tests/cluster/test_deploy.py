"""The files that launch clusters, as far as they can be checked without a cloud."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
import yaml

from allsky.cluster.session import write_private_home
from servers import BIN, free_port, running, s3_server, serving, until
from support import REPOSITORY, assignments

DEPLOY = REPOSITORY / "deploy"
AWS = yaml.safe_load((REPOSITORY / "ray_cluster.yaml").read_text())
RAY_JOB = yaml.safe_load((DEPLOY / "rayjob.yaml").read_text())


def test_the_aws_file_meets_rays_schema_and_ec2s():
    from botocore.session import get_session
    from botocore.validate import validate_parameters
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(json.loads(json.dumps(AWS)))
    validate_config(config)
    launch = get_session().get_service_model("ec2").operation_model("RunInstances").input_shape
    for node in config["available_node_types"].values():
        validate_parameters(node["node_config"] | {"MinCount": 1, "MaxCount": 1}, launch)
    # Ray's defaults would install a nightly build, and show the dashboard to the network.
    assert not re.search(r"ray-wheels|0\.0\.0\.0|IpPermissions", json.dumps(config))
    for key in ("setup_commands", "head_start_ray_commands", "worker_start_ray_commands"):
        subprocess.run(["bash", "-n", "-c", "\n".join(AWS[key])], check=True)


def test_aws_workers_are_spot_scale_from_zero_and_are_declared_on_the_head():
    workers = dict(AWS["available_node_types"])
    head = workers.pop("head")
    assert "InstanceMarketOptions" not in head["node_config"]
    for node in workers.values():
        assert node["min_workers"] == 0
        assert node["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    for kind in ("CPU", "GPU"):
        most = sum(
            node["max_workers"] * node["resources"].get(kind, 0) for node in workers.values()
        )
        assert head["resources"][f"allsky_max_{kind.lower()}s"] == most


def test_the_ray_jobs_pods_meet_kubernetes_schema_and_rays_autoscaler_reads_its_cluster():
    import kubernetes_validate
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr,
    )

    cluster = RAY_JOB["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, **group["template"]}
        kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)
    resource = {"metadata": {"name": "a", "namespace": "a"}, "spec": cluster}
    nodes = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]
    gpu, head = nodes.pop("gpu"), nodes.popitem()[1]
    assert head["resources"]["allsky_max_gpus"] == gpu["max_workers"] * gpu["resources"]["GPU"]
    assert gpu["min_workers"] == 0
    assert f"\nray=={cluster['rayVersion']}\n" in (REPOSITORY / "constraints.txt").read_text()


@pytest.mark.skipif("KUBERAY_CRD" not in os.environ, reason="KubeRay's schema is in no package")
def test_the_ray_job_meets_kuberays_schema():
    """KUBERAY_CRD is the path of KubeRay's ray.io_rayjobs.yaml."""
    import jsonschema

    versions = yaml.safe_load(Path(os.environ["KUBERAY_CRD"]).read_text())["spec"]["versions"]
    (schema,) = (v["schema"]["openAPIV3Schema"] for v in versions if v["name"] == "v1")
    jsonschema.validate(RAY_JOB, schema)


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.timeout(1200)
def test_the_slurm_script_saves_and_requeues_before_the_time_limit(chip_store, tmp_path):
    """Ray and the signal are real. Slurm's two commands are stand-ins."""
    stand_ins = {
        "srun": 'shift 4; exec "$@" --num-cpus=1 --object-store-memory=300000000',
        "scontrol": f'[ "$1" = show ] && echo 127.0.0.1 || echo "$@" > {tmp_path}/asked',
    }
    for name, line in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{line}\n")
        (tmp_path / name).chmod(0o755)
    write_private_home(tmp_path)
    job_id, log = str(free_port()), tmp_path / "log"
    journal = tmp_path / "runs" / f"slurm-{job_id}" / "metrics.jsonl"
    words = assignments(chip_store, {"train.steps": 10**5, "run.storage": tmp_path / "runs"})
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        env = os.environ | {"PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}", "HOME": str(tmp_path)}
        env |= {"SLURM_JOB_ID": job_id, "SLURM_JOB_NODELIST": "here", "SLURM_CPUS_ON_NODE": "1"}
        command = ["bash", DEPLOY / "slurm.sh", "svtoa-tiny", *words]
        with running(command, log, env=env | {"RAY_TMPDIR": scratch}, process_group=0) as script:
            try:
                until(lambda: journal.exists() or script.poll() is not None)
                script.send_signal(signal.SIGUSR1)
                assert script.wait() == 143, log.read_text()
            finally:
                os.killpg(script.pid, signal.SIGKILL)  # as Slurm ends a job's steps
    assert (tmp_path / "asked").read_text() == f"requeue {job_id}\n"
    assert list(journal.parent.glob("checkpoints/*/checkpoint.json"))


@pytest.mark.slow
@pytest.mark.processes
@pytest.mark.skipif(not shutil.which("litestream"), reason="Litestream is not installed")
def test_the_mlflow_server_outlives_its_machine(tmp_path, monkeypatch):
    import boto3
    from mlflow import MlflowClient

    def machine(name, port):
        env = os.environ | {"ALLSKY_HOME": str(tmp_path / name)}
        env["PATH"] = f"{BIN}{os.pathsep}{env['PATH']}"
        command = ["bash", DEPLOY / "mlflow_server.sh", "s3://own", port]
        return serving(command, port, tmp_path / f"{name}.log", env=env, cwd=tmp_path)

    monkeypatch.delenv("AWS_CA_BUNDLE", raising=False)  # Litestream refuses one
    with s3_server(tmp_path) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        boto3.client("s3").create_bucket(Bucket="own")
        with machine("first", port := free_port()):
            client = MlflowClient(f"http://127.0.0.1:{port}")
            run_id = client.create_run("0").info.run_id
            client.log_metric(run_id, "loss", 0.5)
            client.log_text(run_id, "weights", "model.txt")
            time.sleep(10)
        with machine("second", port := free_port()):
            client = MlflowClient(f"http://127.0.0.1:{port}")
            assert client.get_run(run_id).data.metrics == {"loss": 0.5}
            assert [file.path for file in client.list_artifacts(run_id)] == ["model.txt"]
