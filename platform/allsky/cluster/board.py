"""Where workers leave their events and pulses for the driver, and learn that they should stop."""

import pickle
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray

from allsky.errors import listing

if TYPE_CHECKING:
    from allsky.train.events import Pulse, Reporter

_PULSE_EVERY_S = 1.0


@dataclass(frozen=True)
class Sign:
    """The last that was heard of a rank."""

    beats: int
    doing: str
    address: str
    silent_s: float = 0


@ray.remote(num_cpus=0)
class Board:
    """Lives on the driver's node, and dies with the driver."""

    def __init__(self) -> None:
        self._events: list[bytes] = []
        self._signs: dict[int, tuple[Sign, float]] = {}
        self._workers: list[Any] = []
        self._stop = False

    def join(self, worker: Any) -> None:
        self._workers.append(worker)

    def post(self, event: bytes) -> None:
        self._events.append(event)

    def sign(self, rank: int, sign: Sign) -> bool:
        self._signs[rank] = sign, time.monotonic()
        return self._stop

    def take(self, stop: bool) -> tuple[list[bytes], dict[int, Sign]]:
        events, self._events, self._stop = self._events, [], stop
        now_s = time.monotonic()
        return events, {
            rank: Sign(sign.beats, sign.doing, sign.address, now_s - heard_s)
            for rank, (sign, heard_s) in self._signs.items()
        }

    def kill_workers(self) -> None:
        for worker in self._workers:
            ray.kill(worker)


@contextmanager
def signed_in(board: Any, rank: int, pulse: "Pulse") -> Iterator["Reporter"]:
    """A worker's side. Yields its reporter, which only for rank 0 reaches the driver."""
    ray.get(board.join.remote(ray.get_runtime_context().current_actor))
    address, ended = ray.util.get_node_ip_address(), threading.Event()

    def keep_signing() -> None:
        with suppress(ray.exceptions.RayError):  # the driver has gone, and Ray ends us too
            while not ended.wait(_PULSE_EVERY_S):
                sign = Sign(pulse.beats, pulse.doing, address)
                pulse.stop_asked = ray.get(board.sign.remote(rank, sign))

    threading.Thread(target=keep_signing, daemon=True).start()
    try:
        yield lambda event: None if rank else ray.get(board.post.remote(pickle.dumps(event)))
    finally:
        pulse.beat("done")
        ended.set()
        board.sign.remote(rank, Sign(pulse.beats, pulse.doing, address))


def who_stalled(signs: dict[int, Sign], ranks: int, stalled_s: float) -> str:
    """Those that have fallen silent or, if all still answer, those that are furthest behind."""
    working = {rank: sign for rank, sign in signs.items() if sign.doing != "done"}
    if absent := [rank for rank in range(ranks) if rank not in signs]:
        return f"rank {listing(absent)} never started"
    if silent := [rank for rank, sign in working.items() if sign.silent_s > stalled_s / 2]:
        return listing(f"rank {rank} on {signs[rank].address} does not answer" for rank in silent)
    fewest = min((sign.beats for sign in working.values()), default=0)
    return listing(
        f"rank {rank} on {sign.address} is still {sign.doing}"
        for rank, sign in sorted(working.items())
        if sign.beats == fewest
    )
