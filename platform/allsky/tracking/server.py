"""MLflow's own server, on this machine alone."""

import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import requests

from allsky.errors import UserError
from allsky.files import home
from allsky.tracking.client import connect, tracking_uri

_HOST = "127.0.0.1"
_SQLITE = "sqlite:///"
_START_TIMEOUT_S = 120
_VIEW = "allsky"
_METRICS = ("val_loss", "loss", "samples", "flops")
_COLUMNS = ["attributes.`Models`", "params.`preset`", *(f"metrics.`{name}`" for name in _METRICS)]
_EXPERIMENT_TAGS = {
    # Without this, MLflow opens on its pages for language-model traces, which are empty.
    "mlflow.experimentKind": "custom_model_development",
    f"mlflow.sharedViewState.{_VIEW}": json.dumps({"selectedColumns": _COLUMNS}),
}


def runs_page(server: str) -> str:
    """The address of the table of runs, with the columns that every model has."""
    client, experiment_id = connect()
    for tag in _EXPERIMENT_TAGS.keys() - client.get_experiment(experiment_id).tags.keys():
        client.set_experiment_tag(experiment_id, tag, _EXPERIMENT_TAGS[tag])
    view = f"workflowType=machine_learning&viewStateShareKey={_VIEW}"
    return f"{server.rstrip('/')}/#/experiments/{experiment_id}/runs?{view}"


def database_uri() -> str:
    """The same from any working folder, since the server has its own."""
    uri = tracking_uri()
    file = uri.removeprefix(_SQLITE)
    return uri if file == uri else f"{_SQLITE}{Path(file).resolve()}"


@contextmanager
def serving(port: int) -> Iterator[tuple[str, psutil.Popen]]:
    """Yields the address of the table of runs once it answers. Port 0 is any that is free."""
    port = _free(port)
    address, log = f"http://{_HOST}:{port}", home() / f"ui-{port}.log"
    page = runs_page(address)
    command = [sys.executable, "-m", "mlflow", "server", f"--host={_HOST}", f"--port={port}"]
    variables = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": database_uri(),  # it may hold a password, which `ps` would show
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # a dozen processes that nothing here uses
    }
    with log.open("w") as output:
        server = psutil.Popen(
            [*command, "--workers=1"],
            env=variables,
            cwd=home(),
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        deadline_s = time.monotonic() + _START_TIMEOUT_S
        while not _answers(address):
            if server.poll() is not None or time.monotonic() > deadline_s:
                raise UserError(f"MLflow's server did not start. See {log}.")
            time.sleep(0.2)
        yield page, server
    finally:
        _stop(server)


def _free(port: int) -> int:
    try:
        with socket.create_server((_HOST, port)) as probe:
            return probe.getsockname()[1]
    except OSError as error:
        raise UserError(
            f"Port {port} cannot be used ({os.strerror(error.errno or 0)}). Choose another with "
            "--port, or any that is free with --port 0."
        ) from None


def _answers(address: str) -> bool:
    with suppress(requests.RequestException), requests.Session() as session:
        session.trust_env = False  # a proxy cannot reach loopback
        return session.get(f"{address}/health", timeout=2).ok
    return False


def _stop(server: psutil.Popen) -> None:
    """MLflow's command leaves the web server that it started running."""
    with suppress(psutil.NoSuchProcess):
        family = [*server.children(recursive=True), server]
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        for process in psutil.wait_procs(family, timeout=5)[1]:
            process.kill()
