"""Running jobs under real DeepSpeed over gloo, without Ray. One group of processes runs many."""

import os
import pickle
from contextlib import suppress

import torch

from allsky.train.events import Checkpointed
from allsky.train.world import World
from support import CPU, History


def _rank(rank, size, folder, jobs, stop_at):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    torch.set_num_threads(1)
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/group", rank=rank, world_size=size
    )
    histories = [History() for _ in jobs]
    for job, history in zip(jobs, histories, strict=True):

        def report(event, history=history):
            history(event)
            if event == Checkpointed(stop_at):
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            job.run(World(CPU, rank, size, size), report)
    if rank == 0:
        (folder / "histories").write_bytes(pickle.dumps([dict(each) for each in histories]))
    torch.distributed.destroy_process_group()


def run_on_ranks(jobs, size, folder, stop_at=None):
    folder.mkdir(exist_ok=True)
    torch.multiprocessing.spawn(_rank, (size, folder, jobs, stop_at), nprocs=size)
    return pickle.loads((folder / "histories").read_bytes())
