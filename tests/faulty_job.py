"""`allsky train`, with a hook before each step on every worker: `faulty_job.py HOOK ARGUMENTS…`."""

import os
import sys
import time
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from allsky.cli.main import main
from allsky.train.job import Job


def first_time(folder):
    """Workers are new processes after a restart, so the run's folder remembers."""
    mark = Path(folder) / "fault"
    return not mark.exists() and not mark.touch()


def slow_unless_three(loop, step):
    time.sleep(0 if loop.engine.world.size == 3 else 4)


def slow(loop, step):
    time.sleep(1)


def tell_pid(loop, step):
    (loop.checkpoints.folder.parent / f"pid-{loop.engine.world.rank}").write_text(str(os.getpid()))


def hang_then_exhaust_memory(loop, step):
    import torch

    if loop.engine.world.rank == 1 and step == 2 and first_time(loop.checkpoints.folder.parent):
        time.sleep(10**6)
    if loop.engine.world.rank == 1 and step == 4 and loop.micro_batch_size > 1:
        torch.empty(1 << 50, dtype=torch.uint8)


@dataclass(frozen=True)
class HookedJob(Job):
    hook: object = None

    def run(self, *arguments):
        from allsky.train.loop import Loop

        step = Loop.step
        Loop.step = lambda loop, batches, n: self.hook(loop, n) or step(loop, batches, n)
        Job.run(self, *arguments)


if __name__ == "__main__":
    api = import_module("allsky.api.train")
    make_job, hook = api.make_job, globals()[sys.argv[1]]
    api.make_job = lambda *arguments: HookedJob(**vars(make_job(*arguments)), hook=hook)
    main(["train", "svtoa-tiny", *sys.argv[2:]])
