"""Stores, runs, models and locks on a real S3 server."""

import subprocess
import sys

import boto3
import pytest
import torch
import xarray as xr
from s3fs import S3FileSystem

import allsky
from allsky import locks
from allsky.api.evaluate import evaluate
from allsky.api.prepare import prepare_abi
from allsky.api.train import train
from allsky.errors import UserError
from allsky.files import location
from servers import s3_server
from support import MICRO, tracked_history

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module", autouse=True)
def bucket(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as variables, pytest.MonkeyPatch.context() as env:
        for name, value in variables.items():
            env.setenv(name, value)
        S3FileSystem.clear_instance_cache()
        boto3.client("s3").create_bucket(Bucket="own")
        yield
    S3FileSystem.clear_instance_cache()


@pytest.fixture(scope="module")
def store(bucket, abi_files):
    prepare_abi(abi_files / "day", "s3://own/chips.zarr")
    prepare_abi(abi_files, "s3://own/chips.zarr", allow_missing=["abi_c02"])
    return "s3://own/chips.zarr"


def test_a_store_is_written_extended_and_read(store, chip_store):
    xr.testing.assert_equal(allsky.open_store(store).load(), allsky.open_store(chip_store).load())


def test_a_run_resumes_forks_and_is_a_parent(store, chip_store):
    base = MICRO | {"cluster.workers": 0, "train.checkpoint_every": 2, "train.log_every": 1}
    local = train("svtoa-tiny", base | {"data.store": str(chip_store)})
    base |= {"data.store": store, "run.storage": "s3://own/runs", "run.name": "in-bucket"}

    def interrupt(done, total, note=""):
        if done == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("svtoa-tiny", base, progress=interrupt)
    result = train("svtoa-tiny", base)
    assert (result.resumed_from, result.folder) == (2, "s3://own/runs/in-bucket/model")
    assert tracked_history(result.run_id)["loss"] == tracked_history(local.run_id)["loss"]
    kept = sorted(
        folder.name for folder in location("s3://own/runs/in-bucket/checkpoints").iterdir()
    )
    assert kept == ["step-0000000004", "step-0000000006"]
    for model in (result.folder, result.model):
        found, expected = allsky.load(model), allsky.load(local.folder)
        torch.testing.assert_close(found.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert evaluate(result.folder, store, split="val", max_samples=1).scores

    fork = train("svtoa-tiny", base | {"run.name": "bucket-fork", "run.fork_from": "in-bucket@4"})
    assert tracked_history(fork.run_id)["loss"] == tracked_history(local.run_id)["loss"]
    changes = {"run.name": "bucket-child", "train.init_from": local.folder, "train.steps": 1}
    child = train("svtoa-tiny", base | changes)
    assert tracked_history(child.run_id)["val_loss"][0] == pytest.approx(local.val_loss)


def test_what_is_not_there_is_named():
    with pytest.raises(UserError, match="Cannot reach s3://absent/a"):
        allsky.open_store("s3://absent/a.zarr")
    with pytest.raises(UserError, match="no store at s3://own/absent"):
        allsky.open_store("s3://own/absent")
    with pytest.raises(UserError, match="is not a model"):
        allsky.load("s3://own/absent")


_HOLDER = """
import time
from allsky import files, locks
locks.RENEW_EVERY_S = 0.2
with locks.exclusive(files.location("s3://own/lock"), "it"):
    print(flush=True)
    time.sleep(600)
"""


def test_a_lease_keeps_out_a_second_writer_and_ends_one_that_lost_it(monkeypatch):
    import psutil

    monkeypatch.setattr(locks, "RENEW_EVERY_S", 0.2)
    lock = location("s3://own/lock")
    holder = psutil.Popen([sys.executable, "-c", _HOLDER], stdout=subprocess.PIPE)
    try:
        holder.stdout.readline()
        with pytest.raises(UserError, match="Another process"), locks.exclusive(lock, "it"):
            pass
        holder.suspend()
        monkeypatch.setattr(locks, "EXPIRES_AFTER_S", 2)
        with locks.exclusive(lock, "it"):
            holder.resume()
            assert holder.wait(60) == 2
    finally:
        if holder.poll() is None:
            holder.kill()
    first, second = locks._Lease(lock, "it"), locks._Lease(lock, "it")
    first.number = second.number = 3
    first._write(b"first", mode="create")
    with pytest.raises(FileExistsError):
        second._write(b"second", mode="create")
