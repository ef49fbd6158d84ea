"""What the tests of studies share."""

from pathlib import Path

from allsky.tracking.client import connect
from allsky.train.journal import read_journal
from support import (
    MICRO,
    MICRO_GFM,
)


def without(changes, *keys):
    return {key: value for key, value in changes.items() if key not in keys}


CHIPS = without(MICRO, "model.width", "train.steps") | {
    "optimizer.warmup_steps": 2,
    "data.channels": "abi_c03,abi_c14",
}
GRID = {"study.sizes": [4, 8], "study.budgets": [20, 40], "study.distinct": 1, "study.probe": False}
FRAMES = MICRO_GFM["weathergfm-tiny"] | {
    "cluster.workers": 0,
    "objective.tasks": "vil-spatial-sr,vil-temporal-sr",
    "objective.unseen_tasks": "vil-spatial-sr-8x",
}


def words(changes):
    return [f"{key}={value}" for key, value in changes.items()]


def children(summary):
    client, experiment = connect()
    return client.search_runs([experiment], f"tags.mlflow.parentRunId = '{summary['run_id']}'")


def trained_steps(folder):
    """How often a step was trained, over all the cells of a study."""
    journals = Path(folder).glob("cells/*/*/metrics.jsonl")
    return sum("loss" in metrics for journal in journals for _, metrics in read_journal(journal))
