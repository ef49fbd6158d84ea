"""What each of Ray Train's workers does around its work."""

import os
import socket
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import psutil
import ray.train
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, get_device
from torch import distributed as dist

from allsky.cluster.board import signed_in
from allsky.cluster.data import stream_batches
from allsky.cluster.resources import take_threads
from allsky.train.events import Pulse, Reporter
from allsky.train.job import BatchStream
from allsky.train.world import World

Work = Callable[[World, Reporter, BatchStream], None]
"""What every worker does, such as `Job.run`."""


class _NoGroup(Backend):
    share_cuda_visible_devices = True


@dataclass
class OwnGroup(TorchConfig):
    """Leaves the process group to `_join_group`, since Ray's would listen on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _NoGroup


def work_on_ray(work: Work, board: Any, neighbours: int, timeout_s: float) -> None:
    context, pulse = ray.train.get_context(), Pulse()
    rank, size = context.get_world_rank(), context.get_world_size()
    with signed_in(board, rank, pulse) as report:
        # DeepSpeed looks for these.
        os.environ.update(
            RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(context.get_local_rank())
        )
        hosts = _join_group(rank, size, timedelta(seconds=timeout_s))
        world = World(get_device(), rank, size, context.get_local_world_size(), hosts, pulse)
        take_threads(neighbours * world.local_size)
        work(world, report, stream_batches)


def _join_group(rank: int, size: int, timeout: timedelta) -> dist.ProcessGroup:
    """Start the default group, on the device, and return the same ranks' group of CPUs."""
    own_address = ray.util.get_node_ip_address()
    # Gloo would take whatever the host's name resolves to, which is often loopback.
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == own_address for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    listener = None if rank else socket.create_server((own_address, 0))
    address = listener.getsockname() if listener else None
    host, port = broadcast_from_rank_zero(address) if size > 1 else address  # type: ignore[misc]
    store = dist.TCPStore(
        host,
        port,
        size,
        not rank,
        timeout,
        master_listen_fd=listener.detach() if listener else None,
    )
    backend = dist.get_default_backend_for_device(get_device())
    dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store)
    return cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))
