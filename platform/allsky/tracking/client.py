"""The connection to MLflow: the user's server, or else a SQLite file under `ALLSKY_HOME`."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from allsky.errors import UserError, without_secrets
from allsky.files import absolute, home

if TYPE_CHECKING:
    from mlflow import MlflowClient

EXPERIMENT = "allsky"
QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # the default waits minutes for a mistyped address
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}
"""MLflow otherwise contacts outside addresses, and prints to standard output."""


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{home() / 'mlflow.db'}"


def tracking_folders() -> list[Path]:
    """Those on a disk: without a server, that of the artifacts, and that of any SQLite file."""
    if (uri := tracking_uri()).startswith("http"):
        return []
    files = [absolute(uri.removeprefix("sqlite:///"))] if uri.startswith("sqlite:") else []
    return [home(), *(file.parent for file in files)]


def connect() -> tuple["MlflowClient", str]:
    """A client, and the id of the experiment that holds allsky's runs."""
    for name, value in QUIET_MLFLOW.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient, MlflowException

    for logger in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    uri = tracking_uri()
    home().mkdir(parents=True, exist_ok=True)
    # Processes that create the database at the same moment crash each other.
    with FileLock(home() / "mlflow.lock"):
        try:
            client = MlflowClient(uri, uri)
            experiment = client.get_experiment_by_name(EXPERIMENT)
        except MlflowException as error:
            raise UserError(
                f"MLflow cannot be used at {without_secrets(uri)} ({error.error_code}). "
                "Set MLFLOW_TRACKING_URI to a running server or a database, or unset it."
            ) from None
        if experiment is None:
            # Without a server, artifacts would go to `mlruns` in whatever the working folder is.
            artifacts = None if uri.startswith("http") else str(home() / "artifacts")
            return client, client.create_experiment(EXPERIMENT, artifacts)
    if experiment.lifecycle_stage != "active":
        raise UserError(
            f"The MLflow experiment '{EXPERIMENT}' was deleted. Bring it back with `mlflow "
            f"experiments restore -x {experiment.experiment_id}`, or purge it with `mlflow gc`."
        )
    return client, experiment.experiment_id
