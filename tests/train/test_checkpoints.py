import os
import shutil
import subprocess
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from allsky.errors import UserError
from allsky.train import saving
from allsky.train.events import Checkpointed, Measured, Noted
from allsky.train.loop import Loop
from allsky.train.world import World
from support import CPU, History, assert_same_run, job_for, run_plain

EVERY_2 = {"train.checkpoint_every": 2, "train.log_every": 1}


@pytest.fixture(scope="module")
def reference(chip_store, tmp_path_factory):
    return run_plain(job_for(chip_store, tmp_path_factory.mktemp("reference")))


@pytest.fixture(scope="module")
def paused_folder(chip_store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paused")
    replace(job_for(chip_store, folder, EVERY_2), pause_at=4).run(World(CPU), History())
    return folder


@pytest.fixture
def paused(chip_store, paused_folder, tmp_path):
    return job_for(chip_store, shutil.copytree(paused_folder, tmp_path / "run"), EVERY_2)


def events_of(job):
    events = []
    job.run(World(CPU), events.append)
    return events


def cut(file):
    file.write_bytes(file.read_bytes()[:-8])


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-1000] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm"),
    [("rank-*", cut), ("rank-*", flip_a_bit), ("rank-*", os.unlink), ("checkpoint.json", cut)],
)
def test_a_damaged_checkpoint_falls_back_and_says_so(reference, paused, name, harm):
    (file,) = paused.checkpoints.at(4).glob(name)
    harm(file)
    (note,) = (event.text for event in events_of(paused) if isinstance(event, Noted))
    assert file.name in note and "step 2" in note
    torch.testing.assert_close(run_plain(paused)[1], reference[1], atol=0, rtol=0)
    assert paused.checkpoints.steps() == [4, 6]


def test_a_run_whose_checkpoints_are_all_damaged_does_not_begin_again(paused):
    for file in paused.checkpoints.folder.glob("*/rank-*"):
        cut(file)
    with pytest.raises(UserError, match="There is none before"):
        run_plain(paused)
    assert paused.checkpoints.steps() == [2, 4]


def test_steps_go_on_while_a_checkpoint_is_written(reference, chip_store, tmp_path, monkeypatch):
    later_step_done, write_shard = threading.Event(), saving.write_shard

    def slow_disk(*arguments):
        assert later_step_done.wait(60)
        write_shard(*arguments)

    def report(event):
        if isinstance(event, Measured) and 4 in event.by_step:
            later_step_done.set()

    monkeypatch.setattr(saving, "write_shard", slow_disk)
    job = job_for(chip_store, tmp_path, EVERY_2 | {"train.keep_checkpoints": 3})
    job.run(World(CPU), report)
    for path in (job.model_folder, job.checkpoints.at(4), job.checkpoints.at(6)):
        shutil.rmtree(path)
    assert_same_run(reference, run_plain(job), tolerance=0)


def test_checkpoints_are_taken_by_time_too(chip_store, tmp_path):
    job = job_for(chip_store, tmp_path, {"train.checkpoint_minutes": 1e-9})
    steps = [event.step for event in events_of(job) if isinstance(event, Checkpointed)]
    assert steps == [1, 2, 3, 4, 5, 6]
    assert job.checkpoints.steps() == [5, 6]


def test_time_and_flops_add_up_across_a_restart(paused):
    history, _ = run_plain(paused)
    assert history["train_seconds"][5] > history["train_seconds"][6] / 3
    assert history["flops"][6] == pytest.approx(history["flops"][5] * 6 / 5)


@contextmanager
def small_disk(folder):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=40m", "tmpfs", folder]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_loses_nothing_that_was_saved(reference, chip_store, paused_folder, tmp_path):
    with small_disk(tmp_path / "disk") as disk:
        job = job_for(chip_store, shutil.copytree(paused_folder, disk / "run"), EVERY_2)
        (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - 200_000))
        with pytest.raises(UserError, match="no room for the checkpoint"):
            run_plain(job)
        assert job.checkpoints.steps() == [2, 4]
        assert shutil.disk_usage(disk).free > 150_000
        (disk / "filler").unlink()
        assert_same_run(reference, run_plain(job), tolerance=0)


def greedy_above(most, monkeypatch):
    """Steps ask the real allocator for a petabyte, unless the micro-batch is small enough."""
    step = Loop.step

    def greedy_step(loop, *arguments):
        if loop.micro_batch_size > most:
            torch.empty(1 << 50, dtype=torch.uint8)
        return step(loop, *arguments)

    monkeypatch.setattr(Loop, "step", greedy_step)


def test_running_out_of_memory_halves_the_micro_batch(reference, paused, monkeypatch):
    greedy_above(1, monkeypatch)
    notes = [event.text for event in events_of(paused) if isinstance(event, Noted)]
    assert [note[-12:] for note in notes] == ["2 at a time.", "1 at a time."]
    torch.testing.assert_close(run_plain(paused)[1], reference[1], atol=1e-5, rtol=0)


def test_running_out_of_memory_on_one_sample_is_an_error(paused, monkeypatch):
    greedy_above(0, monkeypatch)
    with pytest.raises(UserError, match="ran out at a micro-batch of 1"):
        run_plain(paused)
