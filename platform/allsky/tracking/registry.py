"""Registered models: putting a model folder in, and getting one out by its URI."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from allsky.errors import UserError, listing, unknown
from allsky.files import home, staged
from allsky.tracking.client import connect
from allsky.tracking.pyfunc import log_flavor
from allsky.tracking.runs import TrackedRun

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities.model_registry import ModelVersion

BEST_ALIAS = "best"

_ARTIFACT_PATH = "model"
_URI = re.compile(r"models:/(?P<name>[\w.-]+)(?:/(?P<version>\w+)|@(?P<alias>[\w-]+))?")


def register(
    run: TrackedRun, name: str, folder: Path, description: str, tags: Mapping[str, str]
) -> str:
    """Register a run's model, once however often this is called, and return the version's URI."""
    client = run.client
    versions = _versions(client, name)
    version = next((known for known in versions if known.run_id == run.id), None)
    if version is None:
        client.log_artifacts(run.id, str(folder), _ARTIFACT_PATH)
        log_flavor(client, run.id, _ARTIFACT_PATH)
        if not client.search_registered_models(f"name = '{name}'"):
            client.create_registered_model(name)
        source = f"{client.get_run(run.id).info.artifact_uri}/{_ARTIFACT_PATH}"
        version = client.create_model_version(
            name, source, run.id, tags=dict(tags), description=description
        )
    _mark_best(client, name, tags.get("data_fingerprint"))
    return f"models:/{name}/{version.version}"


def _mark_best(client: "MlflowClient", name: str, fingerprint: str | None) -> None:
    """Losses on other data cannot be compared. Of equal ones, the earliest stays."""
    losses = {
        version.version: loss
        for version in _versions(client, name)
        if fingerprint
        and version.tags.get("data_fingerprint") == fingerprint
        and math.isfinite(loss := float(version.tags.get("val_loss", "nan")))
    }
    if losses:
        client.set_registered_model_alias(name, BEST_ALIAS, min(losses, key=losses.__getitem__))


def registered_tags(name: str) -> list[dict[str, str]]:
    """Those of each version of a model."""
    return [version.tags for version in _versions(connect()[0], name)]


def _versions(client: "MlflowClient", name: str) -> list["ModelVersion"]:
    found = client.search_model_versions(f"name = '{name}'")
    return sorted(found, key=lambda version: int(version.version))


def find_version(uri: str) -> "ModelVersion":
    """The registered version that a URI names."""
    if not (match := _URI.fullmatch(uri)):
        raise UserError(
            f"'{uri}' is not a model URI. Write models:/NAME/latest, models:/NAME/3 or "
            "models:/NAME@alias."
        )
    client, _ = connect()
    name = match["name"]
    if not (versions := _versions(client, name)):
        raise unknown("model", name, (model.name for model in client.search_registered_models()))
    by_label = {str(version.version): version for version in versions} | {"latest": versions[-1]}
    aliases = client.get_registered_model(name).aliases
    by_label |= {f"@{alias}": by_label[str(number)] for alias, number in aliases.items()}
    label = f"@{match['alias']}" if match["alias"] else (match["version"] or "latest").lower()
    if label not in by_label:
        raise UserError(f"The model '{name}' has no version {label}. It has {listing(by_label)}.")
    return by_label[label]


def fetch(uri: str) -> Path:
    """The folder of a registered version, downloaded once if it is not on this machine."""
    version = find_version(uri)
    if Path(version.source or "").is_absolute():
        return Path(version.source or "")
    folder = home() / "downloads" / f"{version.run_id}-{version.name}-{version.version}"
    if not folder.exists():
        from mlflow.artifacts import download_artifacts

        client, _ = connect()
        with staged(folder) as draft:
            draft.mkdir()
            download_artifacts(
                f"models:/{version.name}/{version.version}",
                dst_path=str(draft),
                tracking_uri=client.tracking_uri,
                registry_uri=client.tracking_uri,
            )
    return folder
