"""Real servers on loopback, started and stopped by the tests."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from allsky.cluster.session import write_private_home

BIN = Path(sys.executable).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=600, every_s=0.2):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(every_s)
    return found


def kill_family(process):
    """All at one moment, as when a machine is lost."""
    family = [process, *process.children(recursive=True)] if process.poll() is None else []
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for member in family:
            with suppress(psutil.NoSuchProcess):
                act(member)
    psutil.wait_procs(family, timeout=5)


@contextmanager
def running(command, log, **options):
    with log.open("a") as output:
        process = psutil.Popen(list(map(str, command)), stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        kill_family(process)


@contextmanager
def serving(command, port, log, **options):
    def listens():
        assert server.poll() is None, log.read_text()
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with running(command, log, **options) as server:
        until(listens, 240)
        yield server


@contextmanager
def ray_head(folder, cpus, cwd, options=(), variables=None, port=None):
    """Yields a function that runs a command under `ray job submit`."""
    write_private_home(folder)
    dashboard, agent = free_port(), free_port()
    env = os.environ | {
        "HOME": str(folder),
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_worker_niceness": "0",
    }
    env |= variables or {}
    command = [BIN / "ray", "start", "--head", "--block", f"--num-cpus={cpus}", "--num-gpus=0"]
    command += [f"--port={port or free_port()}", f"--dashboard-port={dashboard}", *options]
    command += [f"--dashboard-agent-listen-port={agent}", "--object-store-memory=500000000"]

    def submit(*entrypoint):
        address = f"--address=http://127.0.0.1:{dashboard}"
        arguments = [BIN / "ray", "job", "submit", address, "--", *map(str, entrypoint)]
        return subprocess.run(arguments, env=env, capture_output=True, text=True, timeout=900)

    # Jobs find their cluster through a file in Ray's temporary folder, so each head needs its own.
    # pytest's folders are too long for the sockets in it.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        serving([*command, f"--temp-dir={scratch}"], agent, folder / "head.log", env=env, cwd=cwd),
    ):
        yield submit


@contextmanager
def s3_server(folder):
    """Yields the environment in which S3 clients talk to it, and to nothing else."""
    port = free_port()
    with serving([BIN / "moto_server", "-H", "127.0.0.1", "-p", port], port, folder / "s3.log"):
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
        }


@contextmanager
def mlflow_server(folder, port=None):
    """Yields its address."""
    port = port or free_port()
    command = [BIN / "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri=sqlite:///{folder}/server.db"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with serving(command, port, folder / "mlflow.log", env=env, cwd=folder):
        yield f"http://127.0.0.1:{port}"
